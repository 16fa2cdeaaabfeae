//! What a message points at and does not hold: an input that is too large to send, or a file.

use std::sync::Arc;

use bma_executor_rpc::ids::hex;
use bma_executor_rpc::json::{decode, require};
use bma_executor_rpc::untrusted::{mend_surrogates, outweighs};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use hyper::StatusCode;
use ring::digest::{SHA256, digest};

use super::dial::{Dialer, path_segment};
use super::network::offline;
use crate::protocol::types::{AgentInputBlock, AgentInputBlockType, JsonRpcErrorCode as Code};

const MAX_BYTES: usize = 64 << 20;

pub(crate) struct Downloads {
    dialer: Arc<Dialer>,
    /// The URL that the machine's routes begin with, and their credential.
    machine: Option<(String, String)>,
}

pub(crate) fn has_reference(blocks: &[AgentInputBlock]) -> bool {
    blocks.iter().any(|block| block.type_ == AgentInputBlockType::InputRef)
}

fn too_large() -> Error {
    Error::too_large(format!("a download has at most {} MiB", MAX_BYTES >> 20))
}

impl Downloads {
    pub(crate) fn new(dialer: Arc<Dialer>, machine: Option<(String, String)>) -> Self {
        Self { dialer, machine }
    }

    pub(crate) fn is_a_machine(&self) -> bool {
        self.machine.is_some()
    }

    async fn get(&self, block: &AgentInputBlock, url: &str, secret: &str) -> Result<Vec<u8>> {
        const STEP: &str = "the download";
        if block.size_bytes.is_some_and(|size| size > MAX_BYTES as i64) {
            return Err(too_large());
        }
        let answer = self.dialer.in_time(STEP, Box::pin(self.dialer.get(url, secret, MAX_BYTES)));
        answer.await?.map(Vec::from).map_err(|status| match status {
            StatusCode::PAYLOAD_TOO_LARGE => too_large(),
            StatusCode::NOT_FOUND => Error::refused(Code::NOT_FOUND, "the download is not there"),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                offline(STEP, format!("HTTP {status}")).with_kind(ErrorKind::Unauthorized)
            }
            _ => offline(STEP, format!("HTTP {status}")),
        })
    }

    /// Puts in place of each reference the blocks that it stands for. Only a machine can.
    pub(crate) async fn resolve(&self, blocks: &mut Vec<AgentInputBlock>) -> Result<()> {
        let Some((routes, secret)) = self.machine.as_ref().filter(|_| has_reference(blocks)) else {
            return Ok(());
        };
        let mut resolved = Vec::new();
        let mut bytes = 0;
        for block in &*blocks {
            if block.type_ != AgentInputBlockType::InputRef {
                resolved.push(block.clone());
                continue;
            }
            let input_id = block.input_id.as_deref().unwrap_or_default();
            require(!input_id.is_empty(), "a reference needs input_id")?;
            let body = self
                .get(block, &format!("{routes}/inputs/{}", path_segment(input_id)), secret)
                .await?;
            let facts = (Some(body.len() as i64), Some(hex(digest(&SHA256, &body).as_ref())));
            require(
                facts == (block.size_bytes, block.sha256.clone()),
                "the input differs from its reference",
            )?;
            let json = String::from_utf8_lossy(&body);
            let json = mend_surrogates(&json);
            bytes += body.len();
            if bytes > MAX_BYTES || outweighs(&json, MAX_BYTES) {
                return Err(too_large());
            }
            resolved.extend(decode::<Vec<AgentInputBlock>>(&json)?);
        }
        require(
            !resolved.is_empty() && !has_reference(&resolved),
            "a reference must lead to input",
        )?;
        *blocks = resolved;
        Ok(())
    }

    /// `endpoint` is the URL and the token of the turn's tools endpoint.
    pub(crate) async fn file(
        &self,
        block: &AgentInputBlock,
        [session_id, turn_id]: [&str; 2],
        endpoint: Option<(&str, &str)>,
    ) -> Result<Vec<u8>> {
        let invalid = |why| Err(Error::new(ErrorKind::Invalid, why));
        let (AgentInputBlockType::File, Some(file_id)) = (&block.type_, &block.file_id) else {
            return invalid("that block is no file");
        };
        let [file_id, session_id, turn_id] = [file_id, session_id, turn_id].map(path_segment);
        let (folder, secret) = match (endpoint, &self.machine) {
            (Some((url, token)), _) => {
                let url = url.trim_end_matches('/');
                (format!("{}/files", url.strip_suffix("/mcp").unwrap_or(url)), token)
            }
            (None, Some((routes, secret))) => {
                (format!("{routes}/sessions/{session_id}/turns/{turn_id}/input_files"), &**secret)
            }
            (None, None) => {
                return invalid("a file needs a machine id, or a turn with tools_mcp_url");
            }
        };
        let url = format!("{folder}/{file_id}/content");
        self.get(block, &url, secret).await
    }
}
