//! Lists the supplied tools, and makes each call of one a call of the running turn.

use std::sync::Mutex;

use bma_executor_sdk::executor::{SuppliedTool, Turn};
use bma_executor_sdk::protocol::types::{AgentTurnConfig, ContentBlock, ContentBlockType};
use rmcp::model::{
    self, CallToolRequestParams, CallToolResponse, CallToolResult, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Map, Value, json};

use crate::link::lock;

/// Those of a turn's config.
#[derive(PartialEq)]
pub(crate) struct Tools(Vec<Tool>);

impl Tools {
    pub(crate) fn of(config: &AgentTurnConfig) -> Option<Self> {
        let custom = config
            .custom_tools
            .iter()
            .flatten()
            .cloned()
            .map(|it| Tool::new(it.name, it.description, it.input_schema));
        let supplied = SuppliedTool::all_in(config)
            .into_iter()
            .map(|it| Tool::new(it.name, it.description, it.input_schema));
        Some(Self(custom.chain(supplied).collect())).filter(|tools| !tools.0.is_empty())
    }
}

pub(super) struct Handler {
    tools: Tools,
    turn: Mutex<Option<Turn>>,
}

impl Handler {
    pub(super) fn new(tools: Tools) -> Self {
        Self { tools, turn: Mutex::default() }
    }

    pub(super) fn offers(&self, tools: &Tools) -> bool {
        self.tools == *tools
    }

    pub(super) fn serve_for(&self, turn: Option<Turn>) {
        *lock(&self.turn) = turn;
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.0.clone()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let failed = |why: &str| CallToolResult::error(vec![model::ContentBlock::text(why)]);
        let Some(turn) = lock(&self.turn).clone() else {
            return Ok(failed("The tool's session has no running turn.").into());
        };
        let result = tokio::select! {
            result = call(&turn, &request.name, request.arguments.unwrap_or_default()) => result.unwrap_or_else(|error| failed(&error.to_string())),
            _ = turn.stopped() => failed("The turn has ended."),
            () = context.ct.cancelled() => failed("The call was cancelled."),
        };
        Ok(result.into())
    }
}

async fn call(
    turn: &Turn,
    name: &str,
    input: Map<String, Value>,
) -> bma_executor_sdk::Result<CallToolResult> {
    let mut custom_tools =
        turn.params().config.iter().flat_map(|config| config.custom_tools.iter().flatten());
    let (content, is_error) = if custom_tools.any(|tool| tool.name == name) {
        let result = turn.request_custom_tool(name, input).await?.result().await?;
        (result.content, result.is_error == Some(true))
    } else {
        let result = turn.supplied_tools().await?.call(name, input).await?;
        ([result.content, result.images].concat(), result.is_error)
    };
    let content = content.iter().map(for_mcp).collect();
    Ok(if is_error { CallToolResult::error(content) } else { CallToolResult::success(content) })
}

fn for_mcp(block: &ContentBlock) -> model::ContentBlock {
    match (&block.type_, &block.text, &block.data, &block.mime_type) {
        (ContentBlockType::Image, _, Some(data), Some(media_type)) => {
            model::ContentBlock::image(data, media_type)
        }
        (_, Some(text), ..) => model::ContentBlock::text(text),
        _ => model::ContentBlock::text(json!(block).to_string()),
    }
}
