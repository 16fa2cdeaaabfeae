//! The tools that the platform supplies to a turn, and runs behind its tools endpoint.

use bma_executor_rpc::events::{OUTCOME_UNKNOWN, text_content};
use bma_executor_rpc::ids::sha256_hex;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::time::millis;
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use rmcp::model::{
    self as mcp, CallToolRequestParams, CallToolResult, MetaObject, RequestMetaObject,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::tool::{Clearance, ToolCall};
use super::turn::Turn;
use crate::executor::connect::tools_endpoint::{Failure, SYNC_WAIT, ToolsEndpoint};
use crate::executor::core::history::PastToolResult;
use crate::executor::core::turn_record::Repetition;
use crate::protocol::types::{
    AgentMcpToolUseEvent, AgentToolResultEvent, AgentToolUseEvent, AgentTurnConfig, ContentBlock,
    ContentBlockType, EvaluatedPermission, EvaluatedPermissionType as Permission,
    ToolsTokenRefreshParams,
};

const META_PREFIX: &str = "ai.beeos.bma/";
/// Of those that only the endpoint lists, these change nothing. Any other is asked for.
const READ_ONLY_TOOLS: [&str; 5] = ["read", "glob", "grep", "web_search", "web_fetch"];

/// A tool to offer the model as it is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SuppliedTool {
    /// What the model calls it.
    pub name: String,
    /// What the model is told of it.
    pub description: String,
    /// The JSON Schema of its input.
    pub input_schema: Map<String, Value>,
    /// It holds unless the turn's [policy](Turn::tool_policy) says otherwise.
    pub permission: Permission,
    on_server: Option<OnServer>,
}

/// An MCP server's tool, as events name it.
#[derive(Clone, Debug, PartialEq)]
struct OnServer {
    server_name: String,
    tool_name: String,
}

/// How a supplied tool's call came out.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SuppliedResult {
    /// Its text blocks, as they are in the log.
    pub content: Vec<ContentBlock>,
    /// Its image blocks, for the model. They are not logged, so a resumed turn does not get them again.
    pub images: Vec<ContentBlock>,
    /// Whether it failed, was not allowed, or has an unknown outcome.
    pub is_error: bool,
}

/// The tools that the platform supplies to one turn, from [`Turn::supplied_tools`]. Dropping it ends its
/// connection to the endpoint.
pub struct SuppliedTools {
    turn: Turn,
    tools: Vec<SuppliedTool>,
    endpoint: Option<ToolsEndpoint>,
}

/// A `PlatformTool`, which the bindings of revision 1.25.0 lack.
#[derive(Deserialize)]
struct PlatformTool {
    name: String,
    description: String,
    input_schema: Map<String, Value>,
    permission: String,
}

/// One that is unknown today is asked for.
fn permission_named(name: &str) -> Permission {
    if name == Permission::Allow.as_str() { Permission::Allow } else { Permission::Ask }
}

fn tools_in(config: &AgentTurnConfig) -> Vec<SuppliedTool> {
    let of_the_host = config.host_tools.iter().flatten().map(|tool| SuppliedTool {
        name: tool.name.to_string(),
        description: tool.description.clone(),
        input_schema: tool.input_schema.clone(),
        permission: permission_named(tool.permission.as_ref().map_or("", |it| it.as_str())),
        on_server: None,
    });
    let of_servers = config.mcp_tools.iter().flatten().map(|tool| SuppliedTool {
        name: tool.name.clone(),
        description: tool.description.clone().unwrap_or_default(),
        input_schema: tool.input_schema.clone(),
        permission: permission_named(tool.permission.as_str()),
        on_server: Some(OnServer {
            server_name: tool.mcp_server_name.clone(),
            tool_name: tool.tool_name.clone(),
        }),
    });
    let listed = config.member("platform_tools").and_then(|list| Vec::deserialize(list).ok());
    let of_the_platform = listed.into_iter().flatten().map(|tool: PlatformTool| SuppliedTool {
        permission: permission_named(&tool.permission),
        name: tool.name,
        description: tool.description,
        input_schema: tool.input_schema,
        on_server: None,
    });
    of_the_host.chain(of_servers).chain(of_the_platform).collect()
}

impl SuppliedTool {
    /// The tools that a config lists, for an agent that must know them in `open_turn`.
    #[must_use]
    pub fn all_in(config: &AgentTurnConfig) -> Vec<Self> {
        tools_in(config)
    }

    fn of_endpoint(tool: mcp::Tool) -> Self {
        let is_read_only = READ_ONLY_TOOLS.contains(&&*tool.name);
        Self {
            name: tool.name.into_owned(),
            description: tool.description.unwrap_or_default().into_owned(),
            input_schema: Map::clone(&tool.input_schema),
            permission: if is_read_only { Permission::Allow } else { Permission::Ask },
            on_server: None,
        }
    }

    fn is_called_by(&self, call: &ToolCall) -> bool {
        match (&self.on_server, call.mcp_server_name()) {
            (Some(own), Some(server)) => own.server_name == server && own.tool_name == call.name(),
            (None, None) => self.name == call.name(),
            _ => false,
        }
    }
}

impl Turn {
    /// The tools that the platform supplies: those that the turn's config lists, and with `brain_tools` or
    /// the credential `platform_tools` also those that the endpoint lists. An agent that has declared none of
    /// this gets none. Cancel safe.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if the turn needs the endpoint and its metadata lacks the URL or the token,
    /// and [`ErrorKind::Offline`] if the endpoint gives no list within the request timeout.
    pub async fn supplied_tools(&self) -> Result<SuppliedTools> {
        let setting = |name: String| self.params().metadata.as_ref()?.get(&name);
        let access =
            |prefix| setting(format!("{prefix}_url")).zip(setting(format!("{prefix}_token")));
        let for_the_web = access("platform_tools_mcp");
        let endpoint = access("tools_mcp").or(for_the_web).map(|(url, token)| {
            let turn = ToolsTokenRefreshParams::new(self.session_id(), self.turn_id());
            ToolsEndpoint::new(self.link().client().uplink().clone(), turn, url, token)
        });
        let tools = self.params().config.as_deref().map(tools_in).unwrap_or_default();
        let mut supplied = SuppliedTools { turn: self.clone(), tools, endpoint };
        if self.has_remote_tools() || for_the_web.is_some() {
            let listed = Box::pin(supplied.endpoint()?.list()).await;
            for tool in listed.map_err(|failure| Error::new(ErrorKind::Offline, failure.why))? {
                if supplied.get(&tool.name).is_none() {
                    supplied.tools.push(SuppliedTool::of_endpoint(tool));
                }
            }
        } else if !supplied.tools.is_empty() {
            supplied.endpoint()?;
        }
        Ok(supplied)
    }
}

impl SuppliedTools {
    fn endpoint(&self) -> Result<&ToolsEndpoint> {
        let lack = "the turn's metadata lacks tools_mcp_url or tools_mcp_token";
        self.endpoint.as_ref().ok_or_else(|| Error::new(ErrorKind::Invalid, lack))
    }

    /// All of them.
    #[must_use]
    pub fn list(&self) -> &[SuppliedTool] {
        &self.tools
    }

    /// The one that the model calls by this name.
    #[must_use]
    pub fn get(&self, name: &str) -> Option<&SuppliedTool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// Whether this is a call of one of them, as an [open call](Turn::take_open_calls) can be.
    #[must_use]
    pub fn has_tool_of(&self, call: &ToolCall) -> bool {
        self.tools.iter().any(|tool| tool.is_called_by(call))
    }

    /// Logs a call of the tool, with its permission and the turn's policy, and then [runs](Self::run) it.
    ///
    /// # Errors
    /// Those of [`Self::run`], whose cancel safety this shares.
    pub async fn call(&self, name: &str, input: Map<String, Value>) -> Result<SuppliedResult> {
        let tool = self.get(name).ok_or_else(no_such_tool)?;
        let permission =
            EvaluatedPermission::new(self.turn.tool_policy().decide(name, &tool.permission));
        let event = match &tool.on_server {
            Some(OnServer { server_name, tool_name }) => {
                AgentMcpToolUseEvent::new(input, server_name, tool_name)
                    .with_evaluated_permission(permission)
                    .into()
            }
            None => {
                AgentToolUseEvent::new(input, name).with_evaluated_permission(permission).into()
            }
        };
        self.run(ToolCall::announce(self.turn.link(), event).await?).await
    }

    /// Asks the user if the call needs that, has the endpoint run it, and emits and gives its result. A no,
    /// and any failure of the endpoint, is a failed result.
    ///
    /// While the call is in progress, or its answer is lost, it is repeated for up to ten minutes under one
    /// idempotency key, by which the endpoint runs it once. A resumed turn has the same key. A call whose
    /// outcome the endpoint does not know is not repeated, and its result says `outcome_unknown`.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if no such tool is supplied, and those of [`ToolCall::ask`] and
    /// [`ToolCall::run`].
    ///
    /// # Cancel safety
    /// A dropped call emits a failed result, which says whether the tool may have run.
    pub async fn run(&self, mut call: ToolCall) -> Result<SuppliedResult> {
        let tool =
            self.tools.iter().find(|tool| tool.is_called_by(&call)).ok_or_else(no_such_tool)?;
        let endpoint = self.endpoint()?;
        let event = AgentToolResultEvent::new(call.id());
        if call.must_ask() {
            let answer = call.ask().await?;
            if !answer.is_allowed() {
                let refusal =
                    event.with_content(text_content(answer.refusal())).with_is_error(true);
                return Ok(SuppliedResult::new(call.settle(refusal).await?, Vec::new()));
            }
        }
        let _permit = match call.clear(Repetition::UnderItsKey).await? {
            Clearance::Run(permit) => permit,
            Clearance::Skip(stored) => return Ok(SuppliedResult::new(stored, Vec::new())),
        };
        let (event, images) = match Box::pin(endpoint.call(self.request(tool, &call))).await {
            Ok(result) => read_result(result, event),
            Err(Failure { why, may_have_run }) => {
                let outcome = if may_have_run || call.has_begun_before() {
                    OUTCOME_UNKNOWN
                } else {
                    "The call never ran."
                };
                (
                    event
                        .with_content(text_content(format!("{why} {outcome}")))
                        .with_is_error(true),
                    Vec::new(),
                )
            }
        };
        Ok(SuppliedResult::new(call.settle(event).await?, images))
    }

    fn request(&self, tool: &SuppliedTool, call: &ToolCall) -> CallToolRequestParams {
        let ids = [self.turn.session_id(), self.turn.turn_id(), call.id()];
        let members = [
            ("idempotency_key", Some(sha256_hex(to_json(&ids).as_bytes()).into())),
            ("tool_use_id", Some(call.id().into())),
            ("approval", call.approval_id().map(Value::from)),
            ("sync_wait_ms", Some(millis(SYNC_WAIT).into())),
        ];
        let meta = members
            .into_iter()
            .filter_map(|(name, value)| Some((format!("{META_PREFIX}{name}"), value?)));
        let mut request =
            CallToolRequestParams::new(tool.name.clone()).with_arguments(call.input().clone());
        request.meta = Some(RequestMetaObject(MetaObject(meta.collect())));
        request
    }
}

debug_as!(SuppliedTools, |it| count: it.tools.len());

impl SuppliedResult {
    fn new(logged: PastToolResult, images: Vec<ContentBlock>) -> Self {
        Self { content: logged.content, images, is_error: logged.is_error }
    }
}

fn no_such_tool() -> Error {
    Error::new(ErrorKind::Invalid, "the platform supplies no such tool")
}

/// Fills in the event, and gives the images apart from it.
fn read_result(
    result: CallToolResult,
    mut event: AgentToolResultEvent,
) -> (AgentToolResultEvent, Vec<ContentBlock>) {
    let mut content = Vec::new();
    let mut images = Vec::new();
    for block in result.content {
        match block {
            mcp::ContentBlock::Text(block) => content.extend(text_content(block.text)),
            mcp::ContentBlock::Image(image) => {
                images.push(
                    ContentBlock::new(ContentBlockType::Image)
                        .with_data(image.data)
                        .with_mime_type(image.mime_type),
                );
            }
            mcp::ContentBlock::Resource(embedded) => {
                content.extend(text_content(match embedded.resource {
                    mcp::ResourceContents::TextResourceContents { text, .. } => text,
                    _ => "[left out: a binary resource]".to_owned(),
                }))
            }
            mcp::ContentBlock::ResourceLink(link) => content.extend(text_content(link.uri)),
            _ => content.extend(text_content("[left out: a block that is no text or image]")),
        }
    }
    let details = result.structured_content.unwrap_or_default();
    let is_known = details["outcome"] == "executed" || details["outcome"] == "not_forwarded";
    let is_error = result.is_error == Some(true) || details["outcome"] == "unknown";
    if is_error && !is_known {
        content.extend(text_content("It may have taken effect all the same (outcome_unknown)."));
    }
    if let Some(files) = details.get("files")
        && event.set_member("bma_files", files.clone()).is_err()
    {
        content.extend(text_content("[left out: a malformed list of files]"));
    }
    (event.with_content(content).with_is_error(is_error), images)
}
