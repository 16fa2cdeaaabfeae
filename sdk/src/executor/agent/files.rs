//! Finds the source of a file, and fetches it from there.

use bma_executor_rpc::files::STORED_FILE_PREFIX;
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

use super::link::TurnLink;
use crate::executor::connect::download::FileOfTurn;
use crate::protocol::methods::ToolsTokenRefresh;
use crate::protocol::types::{
    AgentInputBlock, AgentInputBlockType, ToolsTokenRefreshParams, TurnStartParams,
};

pub(super) async fn fetch(
    link: &TurnLink,
    start: &TurnStartParams,
    block: &AgentInputBlock,
) -> Result<Vec<u8>> {
    let (AgentInputBlockType::File, Some(file_id)) = (&block.type_, &block.file_id) else {
        return Err(Error::new(ErrorKind::Invalid, "that block is no file"));
    };
    let TurnStartParams { session_id, turn_id, .. } = start;
    let file = FileOfTurn { session_id, turn_id, file_id, size_bytes: block.size_bytes };
    let setting = |name| start.metadata.as_ref()?.get(name);
    if file_id.starts_with(STORED_FILE_PREFIX) {
        from_the_harness(link, file).await
    } else if let Some((url, token)) = setting("tools_mcp_url").zip(setting("tools_mcp_token")) {
        from_the_tools_endpoint(link, file, url, token).await
    } else {
        link.client().uplink().downloads()?.machine_file(file).await
    }
}

/// It waits through reconnects, as a history does.
async fn from_the_harness(link: &TurnLink, file: FileOfTurn<'_>) -> Result<Vec<u8>> {
    let uplink = link.client().uplink();
    let mut failing_since = None;
    let mut failures = 0;
    loop {
        link.turn().check_live()?;
        let peer = uplink.next_peer().await?;
        let error = match uplink.downloads()?.harness_file(file).await {
            Err(error) if error.kind() == ErrorKind::Offline => error,
            answer => return answer,
        };
        if peer.is_closed() {
            failing_since = None;
        } else if failing_since.get_or_insert_with(Instant::now).elapsed()
            >= uplink.request_timeout()
        {
            return Err(error);
        }
        sleep(Backoff::RETRY.delay(failures)).await;
        failures += 1;
    }
}

async fn from_the_tools_endpoint(
    link: &TurnLink,
    file: FileOfTurn<'_>,
    url: &str,
    token: &str,
) -> Result<Vec<u8>> {
    let uplink = link.client().uplink();
    let downloads = uplink.downloads()?;
    match downloads.endpoint_file(file, url, token).await {
        // That token expires, and a new epoch voids it.
        Err(error) if error.kind() == ErrorKind::Unauthorized => {
            let params = ToolsTokenRefreshParams::new(file.session_id, file.turn_id);
            let new = uplink.call::<ToolsTokenRefresh>(params).await.map_err(|_| error)?;
            downloads.endpoint_file(file, &new.tools_mcp_url, &new.tools_mcp_token).await
        }
        answer => answer,
    }
}
