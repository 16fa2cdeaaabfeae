//! A turn's connection to the platform's tools endpoint, which speaks MCP, and when a request to it is
//! repeated.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::time::Backoff;
use rmcp::model::{
    CallToolRequestParams, CallToolResult, ClientConfig, Implementation, ProtocolVersion, Tool,
};
use rmcp::service::{ClientInitializeError, RunningService};
use rmcp::transport::DynamicTransportError;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransport, StreamableHttpClientTransportConfig,
};
use rmcp::{Peer, RoleClient, ServiceError, ServiceExt};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::tools_http::{DiscreetHttp, HttpError};
use super::uplink::Uplink;
use crate::protocol::methods::ToolsTokenRefresh;
use crate::protocol::types::ToolsTokenRefreshParams;

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(15));
/// For one call, with all its repeats.
const CALL_PATIENCE: Duration = Duration::from_secs(10 * 60);
/// After so long the endpoint is to say that a call is still in progress.
pub(crate) const SYNC_WAIT: Duration = Duration::from_secs(60);

pub(crate) struct ToolsEndpoint {
    uplink: Arc<Uplink>,
    turn: ToolsTokenRefreshParams,
    state: Mutex<State>,
}

struct State {
    url: String,
    token: String,
    service: Option<Arc<RunningService<RoleClient, ClientConfig>>>,
}

/// Why a request got no result. It quotes no HTTP body, since that may repeat the token.
pub(crate) struct Failure {
    pub(crate) why: String,
    /// Whether an attempt may have reached the tool.
    pub(crate) may_have_run: bool,
}

/// Why one attempt got none.
enum Setback {
    Unauthorized,
    /// A lost answer, a 5xx or a 429.
    Passing(&'static str),
    Final(String),
}

impl Setback {
    fn of_transport(error: &DynamicTransportError) -> Self {
        match error.error.downcast_ref::<HttpError>() {
            Some(HttpError::UnexpectedServerResponse(status)) if status == "HTTP 401" => {
                Self::Unauthorized
            }
            Some(HttpError::UnexpectedServerResponse(status)) if status.starts_with("HTTP 4") => {
                Self::Final(format!("it answered {status}"))
            }
            Some(HttpError::ResponseBodyTooLarge { .. }) => {
                Self::Final("its answer is too large".to_owned())
            }
            _ => Self::Passing("it cannot be reached, or keeps failing"),
        }
    }
}

impl From<ServiceError> for Setback {
    fn from(error: ServiceError) -> Self {
        match error {
            ServiceError::TransportSend(error) => Self::of_transport(&error),
            ServiceError::McpError(error) => Self::Final(format!("{:.2000}", error.message)),
            ServiceError::UnexpectedResponse | ServiceError::ResponseDecode { .. } => {
                Self::Final("its answer is malformed".to_owned())
            }
            _ => Self::Passing("its answer was lost"),
        }
    }
}

impl From<ClientInitializeError> for Setback {
    fn from(error: ClientInitializeError) -> Self {
        match error {
            ClientInitializeError::TransportError { error, .. } => Self::of_transport(&error),
            ClientInitializeError::ConnectionClosed(_) => Self::Passing("its answer was lost"),
            _ => Self::Final("it does not speak MCP 2025-06-18".to_owned()),
        }
    }
}

impl ToolsEndpoint {
    pub(crate) fn new(
        uplink: Arc<Uplink>,
        turn: ToolsTokenRefreshParams,
        url: &str,
        token: &str,
    ) -> Self {
        let state = State { url: url.to_owned(), token: token.to_owned(), service: None };
        Self { uplink, turn, state: state.into() }
    }

    pub(crate) async fn list(&self) -> Result<Vec<Tool>, Failure> {
        let list = |peer: Peer<RoleClient>| async move { Ok(peer.list_all_tools().await?) };
        self.repeat(self.uplink.request_timeout(), list).await
    }

    /// `params` has the key by which the endpoint knows a repeat.
    pub(crate) async fn call(
        &self,
        params: CallToolRequestParams,
    ) -> Result<CallToolResult, Failure> {
        let call = |peer: Peer<RoleClient>| {
            let params = params.clone();
            async move {
                let result = peer.call_tool(params).await?;
                let details = result.structured_content.as_ref();
                if details.is_some_and(|details| details["error_code"] == "in_progress") {
                    return Err(Setback::Passing("the call is still in progress"));
                }
                Ok(result)
            }
        };
        self.repeat(CALL_PATIENCE, call).await
    }

    async fn repeat<T, Answer: Future<Output = Result<T, Setback>>>(
        &self,
        patience: Duration,
        ask: impl Fn(Peer<RoleClient>) -> Answer,
    ) -> Result<T, Failure> {
        let give_up = Instant::now() + patience;
        let silence = self.uplink.request_timeout();
        let late = || Setback::Passing("it does not answer");
        let mut may_have_run = false;
        let mut has_new_token = false;
        let mut failures = 0;
        loop {
            let setback = match timeout(silence, self.connect()).await.unwrap_or(Err(late())) {
                Ok(service) => {
                    let answer =
                        timeout(patience.min(SYNC_WAIT + silence), ask(service.peer().clone()));
                    match answer.await.unwrap_or(Err(late())) {
                        Ok(answer) => return Ok(answer),
                        Err(Setback::Unauthorized) => Setback::Unauthorized,
                        Err(setback) => {
                            may_have_run = true;
                            setback
                        }
                    }
                }
                Err(setback) => setback,
            };
            self.state.lock().await.service = None;
            let why = match setback {
                Setback::Unauthorized if !has_new_token && self.refresh_token().await => {
                    has_new_token = true;
                    continue;
                }
                Setback::Passing(_) if Instant::now() < give_up => {
                    sleep(RETRY.delay(failures)).await;
                    failures += 1;
                    has_new_token = false;
                    continue;
                }
                Setback::Unauthorized => "it refuses the turn's token".to_owned(),
                Setback::Passing(why) => why.to_owned(),
                Setback::Final(why) => why,
            };
            return Err(Failure {
                why: format!("The tools endpoint failed: {why}."),
                may_have_run,
            });
        }
    }

    async fn connect(&self) -> Result<Arc<RunningService<RoleClient, ClientConfig>>, Setback> {
        let mut state = self.state.lock().await;
        if let Some(service) = &state.service {
            return Ok(service.clone());
        }
        let http = self.uplink.downloads().and_then(|downloads| downloads.http_client(&state.url));
        let http = DiscreetHttp::new(http.map_err(|error| Setback::Final(error.to_string()))?);
        let config =
            StreamableHttpClientTransportConfig::with_uri(&*state.url).auth_header(&state.token);
        let name = Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
        let client = ClientConfig::new(Default::default(), name)
            .with_protocol_version(ProtocolVersion::V_2025_06_18);
        let service =
            client.serve(StreamableHttpClientTransport::with_client(http, config)).await?;
        Ok(state.service.insert(service.into()).clone())
    }

    /// Says whether it has a new one.
    async fn refresh_token(&self) -> bool {
        let Ok(new) = self.uplink.call::<ToolsTokenRefresh>(self.turn.clone()).await else {
            return false;
        };
        *self.state.lock().await =
            State { url: new.tools_mcp_url, token: new.tools_mcp_token, service: None };
        true
    }
}
