//! A session's supplied tools, as an MCP server.
//!
//! Every agent takes a server on stdio. So it starts this program as a relay, which connects to the session's
//! socket. The relay's secret opens only that, and the platform's token stays in the bridge.

mod calls;
pub(crate) mod relay;

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use agent_client_protocol::v1::schema::{EnvVariable, McpServer, McpServerStdio};
use bma_executor_sdk::executor::Turn;
use rmcp::ServiceExt;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::calls::Handler;
pub(crate) use self::calls::Tools;
use crate::state::digest;

pub(crate) struct Toolbox {
    handler: Arc<Handler>,
    server: McpServer,
    _folder: TempDir,
    _serving: DropGuard,
}

impl Toolbox {
    pub(crate) fn open(session_id: &str, tools: Tools) -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("bma-acp")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let socket = folder.path().join("tools");
        let secret = format!("{:032x}", rand::random::<u128>());
        // Some agents keep the servers of all sessions in one table, by name.
        let name = format!("bma{:.6}", digest(&[session_id.as_bytes()]));
        let relay = McpServerStdio::new(name, std::env::current_exe()?)
            .args(vec!["--relay-tools".to_owned(), "--".to_owned(), socket.display().to_string()])
            .env(vec![EnvVariable::new(relay::SECRET_VARIABLE, &secret)]);

        let handler = Arc::new(Handler::new(tools));
        let on_drop = CancellationToken::new();
        tokio::spawn(listen(UnixListener::bind(socket)?, secret, handler.clone(), on_drop.clone()));
        Ok(Self {
            handler,
            server: McpServer::Stdio(relay),
            _folder: folder,
            _serving: on_drop.drop_guard(),
        })
    }

    pub(crate) fn server(&self) -> &McpServer {
        &self.server
    }

    pub(crate) fn offers(&self, tools: &Tools) -> bool {
        self.handler.offers(tools)
    }

    /// Calls go to this turn from now on.
    pub(crate) fn serve_for(&self, turn: Option<Turn>) {
        self.handler.serve_for(turn);
    }
}

async fn listen(
    listener: UnixListener,
    secret: String,
    handler: Arc<Handler>,
    on_drop: CancellationToken,
) {
    while let Some(Ok((stream, _))) = on_drop.run_until_cancelled(listener.accept()).await {
        let conversing = converse(stream, secret.clone(), handler.clone(), on_drop.child_token());
        tokio::spawn(on_drop.clone().run_until_cancelled_owned(conversing));
    }
}

async fn converse(
    mut stream: UnixStream,
    secret: String,
    handler: Arc<Handler>,
    on_drop: CancellationToken,
) {
    let mut offered = vec![0; secret.len()];
    // Digests are compared, so that the time says nothing of the secret.
    if stream.read_exact(&mut offered).await.is_ok()
        && digest(&[&offered]) == digest(&[secret.as_bytes()])
        && let Ok(service) = handler.serve_with_ct(stream, on_drop).await
    {
        let _ = service.waiting().await;
    }
}
