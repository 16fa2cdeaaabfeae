//! Two tools inside one folder, the application's own, and those that the platform supplies.

use bma_executor_sdk::executor::{HistoryItem, OpenCall, ToolCall, Turn};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask, Deny};
use bma_executor_sdk::protocol::types::{
    CustomToolDefinition, InteractionScope, JsonRpcErrorCode, TurnStartParams,
};
use bma_executor_sdk::tools::TypedTool;
use bma_executor_sdk::{BlockText, Result, text_content};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::folder::Folder;
use crate::request::{Function, Tool};
use crate::supplied::Supplied;

/// Ends the result of that write, so that the history keeps the answer.
const ALWAYS_ALLOWED: &str = " The user allows all writes in this session.";
const NO_SUCH_TOOL: &str = "there is no such tool";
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

/// The tools of one run of a turn.
pub(crate) struct Toolbox<'a> {
    turn: &'a Turn,
    folder: &'a Folder,
    supplied: Supplied,
    /// Whether the user has allowed writing for the whole session.
    may_write: bool,
}

fn custom_tools(params: &TurnStartParams) -> impl Iterator<Item = &CustomToolDefinition> {
    params.config.iter().flat_map(|config| config.custom_tools.iter().flatten())
}

/// A tool of the application's that is named like one of ours.
pub(crate) fn name_clash(params: &TurnStartParams) -> Option<&str> {
    custom_tools(params)
        .map(|tool| tool.name.as_str())
        .find(|name| [ReadFile::NAME, WriteFile::NAME].contains(name))
}

fn may_write_after(history: &[HistoryItem]) -> bool {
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

impl<'a> Toolbox<'a> {
    pub(crate) async fn open(turn: &'a Turn, folder: &'a Folder) -> Result<Self> {
        Ok(Self { turn, folder, supplied: Supplied::to(turn).await?, may_write: false })
    }

    pub(crate) fn recall(&mut self, history: &[HistoryItem]) {
        self.may_write |= may_write_after(history);
    }

    pub(crate) fn tools(&self) -> Vec<Tool> {
        let own = [ReadFile::definition(), WriteFile::definition()];
        let own = own.into_iter().filter(|_| !self.turn.has_remote_tools());
        let all =
            own.chain(custom_tools(self.turn.params()).cloned()).chain(self.supplied.definitions());
        all.map(|tool| Tool::Function {
            name: tool.name,
            description: tool.description,
            parameters: tool.input_schema.into(),
        })
        .collect()
    }

    /// The images that the calls since the last time have given, as `data:` URLs.
    pub(crate) fn take_images(&mut self) -> Vec<String> {
        self.supplied.take_images()
    }

    /// Gives what the model is told. A tool's failure is an answer too, so that it can try again.
    pub(crate) async fn run(&mut self, function: &Function) -> Result<String> {
        let turn = self.turn;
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
        if let Some(result) = self.supplied.call(name, &input).await? {
            return Ok(told(&result.content.text(), result.is_error));
        } else if turn.has_remote_tools() {
            turn.tool_call(name, input, Deny).await?.fail(NO_SUCH_TOOL).await?;
            return Ok(told(NO_SUCH_TOOL, true));
        }
        let must_ask =
            name == WriteFile::NAME && WriteFile::parse(&input).is_ok() && !self.may_write;
        match turn.tool_call(name, input, if must_ask { Ask } else { Allow }).await {
            Err(no) if no.code() == Some(JsonRpcErrorCode::FORBIDDEN) => {
                Ok(told(&no.to_string(), true))
            }
            call => self.finish(call?).await,
        }
    }

    /// Finishes a call that was open when the agent was interrupted.
    pub(crate) async fn settle(&mut self, call: OpenCall) -> Result<()> {
        match call {
            OpenCall::Own(call) => {
                if let Some(own) = self.supplied.settle(*call).await? {
                    self.finish(own).await?;
                }
            }
            OpenCall::Custom(call) => {
                call.result().await?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn finish(&mut self, call: ToolCall) -> Result<String> {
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
            self.may_write = approval.scope() == InteractionScope::Session;
        }
        let name = call.name().to_owned();
        let input = call.input().clone();
        let is_write = name == WriteFile::NAME;
        let suffix = if is_write && self.may_write { ALWAYS_ALLOWED } else { "" };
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
            ReadFile::NAME => {
                Ok(self.folder.read(&ReadFile::parse(input)?.path, MAX_READ_BYTES)?)
            }
            WriteFile::NAME => {
                let WriteFile { path, content } = WriteFile::parse(input)?;
                self.folder.write(&path, &content)?;
                Ok(format!("Wrote {} bytes.", content.len()))
            }
            _ => Err(NO_SUCH_TOOL.into()),
        }
    }
}
