//! What a message points at and does not hold: an input that is too large to send, or a file.

use std::sync::{Arc, Mutex};

use bma_executor_rpc::files::MAX_FILE_BYTES as MAX_BYTES;
use bma_executor_rpc::ids::sha256_hex;
use bma_executor_rpc::json::{decode, require};
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::untrusted::{mend_surrogates, outweighs};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Link, Result};
use hyper::StatusCode;

use super::dial::{Dialer, LINK_URL, path_segment};
use super::network::offline;
use super::token::Token;
use crate::protocol::types::{AgentInputBlock, AgentInputBlockType, JsonRpcErrorCode as Code};

pub(crate) struct Downloads {
    dialer: Arc<Dialer>,
    /// The URL that the machine's routes begin with, and their credential.
    machine: Option<(String, String)>,
    harness: Mutex<HarnessAccess>,
}

/// How the executor's latest connection reached its harness, and as whom.
#[derive(Clone, Default)]
struct HarnessAccess {
    token: Option<Token>,
    executor_id: String,
}

#[derive(Clone, Copy)]
pub(crate) struct FileOfTurn<'a> {
    pub(crate) session_id: &'a str,
    pub(crate) turn_id: &'a str,
    pub(crate) file_id: &'a str,
    pub(crate) size_bytes: Option<i64>,
}

impl FileOfTurn<'_> {
    /// Its route, below those of a machine.
    fn path(&self) -> String {
        let [session, turn, file] = [self.session_id, self.turn_id, self.file_id].map(path_segment);
        format!("sessions/{session}/turns/{turn}/input_files/{file}/content")
    }
}

pub(crate) fn has_reference(blocks: &[AgentInputBlock]) -> bool {
    blocks.iter().any(|block| block.type_ == AgentInputBlockType::InputRef)
}

fn too_large() -> Error {
    Error::too_large(format!("a download has at most {} MiB", MAX_BYTES >> 20))
}

impl Downloads {
    pub(crate) fn new(dialer: Arc<Dialer>, machine: Option<(String, String)>) -> Self {
        Self { dialer, machine, harness: Mutex::default() }
    }

    pub(crate) fn note_token(&self, token: &Token) {
        lock(&self.harness).token = Some(token.clone());
    }

    pub(crate) fn note_executor_id(&self, executor_id: &str) {
        executor_id.clone_into(&mut lock(&self.harness).executor_id);
    }

    #[cfg(feature = "mcp")]
    pub(super) fn http_client(&self, url: &str) -> Result<reqwest::Client> {
        self.dialer.network().http_client(url)
    }

    pub(crate) fn is_a_machine(&self) -> bool {
        self.machine.is_some()
    }

    async fn get(
        &self,
        size_bytes: Option<i64>,
        url: &str,
        secret: &str,
        link: Option<&Link>,
    ) -> Result<Vec<u8>> {
        const STEP: &str = "the download";
        if size_bytes.is_some_and(|size| size > MAX_BYTES as i64) {
            return Err(too_large());
        }
        let answer =
            self.dialer.in_time(STEP, Box::pin(self.dialer.get(url, secret, link, MAX_BYTES)));
        answer.await?.map_err(|status| match status {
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
                .get(
                    block.size_bytes,
                    &format!("{routes}/inputs/{}", path_segment(input_id)),
                    secret,
                    None,
                )
                .await?;
            let facts = (Some(body.len() as i64), Some(sha256_hex(&body)));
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

    pub(crate) async fn endpoint_file(
        &self,
        file: FileOfTurn<'_>,
        url: &str,
        token: &str,
    ) -> Result<Vec<u8>> {
        let url = url.trim_end_matches('/');
        let base = url.strip_suffix("/mcp").unwrap_or(url);
        let url = format!("{base}/files/{}/content", path_segment(file.file_id));
        self.get(file.size_bytes, &url, token, None).await
    }

    pub(crate) async fn machine_file(&self, file: FileOfTurn<'_>) -> Result<Vec<u8>> {
        let remedy = "that file needs a machine id, or a turn with tools_mcp_url";
        let (routes, secret) =
            self.machine.as_ref().ok_or_else(|| Error::new(ErrorKind::Invalid, remedy))?;
        self.get(file.size_bytes, &format!("{routes}/{}", file.path()), secret, None).await
    }

    /// The harness has a machine's routes below the URL of its socket.
    pub(crate) async fn harness_file(&self, file: FileOfTurn<'_>) -> Result<Vec<u8>> {
        let HarnessAccess { token, executor_id } = lock(&self.harness).clone();
        let token = token.ok_or_else(|| offline("the download", "the client has not connected"))?;
        let link = self.dialer.link_for(token.url());
        let base = if link.is_some() {
            LINK_URL
        } else {
            token.url().split('?').next().unwrap_or_default()
        };
        let url = format!(
            "{}/v1/machines/{}/{}",
            base.trim_end_matches('/'),
            path_segment(&executor_id),
            file.path()
        );
        let bytes = self.get(file.size_bytes, &url, token.secret(), link.as_ref()).await;
        let not_found = "the harness has no such file for this turn, \
            or requests below the URL of its socket do not reach it";
        bytes.map_err(|error| match error.code() {
            Some(Code::NOT_FOUND) => Error::refused(Code::NOT_FOUND, not_found),
            _ => error,
        })
    }
}
