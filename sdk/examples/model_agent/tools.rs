//! Two tools inside one folder, and the application's own.

use std::io;
use std::path::Path;

use bma_executor_sdk::executor::{HistoryItem, OpenCall, ToolCall, Turn};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask, Deny};
use bma_executor_sdk::protocol::types::{CustomToolDefinition, InteractionScope, TurnStartParams};
use bma_executor_sdk::tools::TypedTool;
use bma_executor_sdk::{BlockText, Result, text_content};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::folder::Folder;
use crate::model::{Function, Tool};

/// Ends the result of that write, so that the history keeps the answer.
const ALWAYS_ALLOWED: &str = " The user allows all writes in this session.";
const MAX_READ_BYTES: u64 = 256 << 10;

/// Reads a text file.
#[derive(Deserialize, JsonSchema)]
struct ReadFile {
    /// Relative to the working folder.
    path: String,
}

impl TypedTool for ReadFile {
    const NAME: &str = "read_file";
}

/// Writes a text file.
#[derive(Deserialize, JsonSchema)]
struct WriteFile {
    /// Relative to the working folder.
    path: String,
    content: String,
}

impl TypedTool for WriteFile {
    const NAME: &str = "write_file";
}

pub(crate) struct Workspace(Folder);

fn custom_tools(params: &TurnStartParams) -> impl Iterator<Item = &CustomToolDefinition> {
    params.config.iter().flat_map(|config| config.custom_tools.iter().flatten())
}

/// A tool of the application's that is named like one of ours.
pub(crate) fn name_clash(params: &TurnStartParams) -> Option<&str> {
    custom_tools(params)
        .map(|tool| tool.name.as_str())
        .find(|name| [ReadFile::NAME, WriteFile::NAME].contains(name))
}

/// Whether the user has allowed writing for the whole session.
pub(crate) fn may_write_after(history: &[HistoryItem]) -> bool {
    history.windows(2).any(|pair| match pair {
        [HistoryItem::ToolCall(call), HistoryItem::ToolResult(result)] => {
            call.name == WriteFile::NAME
                && !result.is_error
                && result.content.text().ends_with(ALWAYS_ALLOWED)
        }
        _ => false,
    })
}

/// A result as the model is told it.
pub(crate) fn told(text: &str, is_error: bool) -> String {
    format!("{}{text}", if is_error { "Error: " } else { "" })
}

impl Workspace {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        Folder::open(folder).map(Self)
    }

    pub(crate) fn tools(turn: &Turn) -> Vec<Tool> {
        let own = [ReadFile::definition(), WriteFile::definition()];
        let all = own.into_iter().chain(custom_tools(turn.params()).cloned());
        all.map(|tool| Tool::Function {
            name: tool.name,
            description: tool.description,
            parameters: tool.input_schema.into(),
        })
        .collect()
    }

    /// Gives what the model is told. A tool's failure is an answer too, so that it can try again.
    pub(crate) async fn run(
        &self,
        turn: &Turn,
        function: &Function,
        may_write: &mut bool,
    ) -> Result<String> {
        let name = function.name.as_str();
        // Some models send nothing at all for a tool without parameters.
        let json = Some(function.arguments.trim()).filter(|json| !json.is_empty()).unwrap_or("{}");
        let input: Map<String, Value> = match serde_json::from_str(json) {
            Ok(input) => input,
            Err(error) => {
                let why = format!("The arguments are not a JSON object: {error}");
                turn.tool_call(name, Map::new(), Deny).await?.fail(&why).await?;
                return Ok(told(&why, true));
            }
        };
        if custom_tools(turn.params()).any(|tool| tool.name == name) {
            let result = turn.request_custom_tool(name, input).await?.result().await?;
            return Ok(told(&result.content.text(), result.is_error == Some(true)));
        }
        let must_ask = name == WriteFile::NAME && WriteFile::parse(&input).is_ok() && !*may_write;
        let call = turn.tool_call(name, input, if must_ask { Ask } else { Allow }).await?;
        self.finish(call, may_write).await
    }

    /// Finishes a call that was open when the agent was interrupted.
    pub(crate) async fn settle(&self, call: OpenCall, may_write: &mut bool) -> Result<()> {
        match call {
            OpenCall::Own(call) => {
                self.finish(*call, may_write).await?;
            }
            OpenCall::Custom(call) => {
                call.result().await?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn finish(&self, call: ToolCall, may_write: &mut bool) -> Result<String> {
        if call.must_ask() {
            let approval = call.ask().await?;
            if !approval.is_allowed() {
                let why = format!(
                    "The user did not allow it. {}",
                    approval.deny_message().unwrap_or_default()
                );
                call.fail(why.trim_end()).await?;
                return Ok(told(&why, true));
            }
            *may_write = approval.scope() == InteractionScope::Session;
        }
        let name = call.name().to_owned();
        let input = call.input().clone();
        let is_write = name == WriteFile::NAME;
        let suffix = if is_write && *may_write { ALWAYS_ALLOWED } else { "" };
        let call = if is_write { call } else { call.repeatable() };
        let effect = async { self.run_own(&name, &input).map(|text| text_content(text + suffix)) };
        let result = call.run(effect).await?;
        Ok(told(&result.content.text(), result.is_error))
    }

    fn run_own(
        &self,
        name: &str,
        input: &Map<String, Value>,
    ) -> Result<String, Box<dyn std::error::Error + Send + Sync>> {
        match name {
            ReadFile::NAME => Ok(self.0.read(&ReadFile::parse(input)?.path, MAX_READ_BYTES)?),
            WriteFile::NAME => {
                let WriteFile { path, content } = WriteFile::parse(input)?;
                self.0.write(&path, &content)?;
                Ok(format!("Wrote {} bytes.", content.len()))
            }
            _ => Err("there is no such tool".into()),
        }
    }
}
