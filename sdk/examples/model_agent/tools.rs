//! Two tools inside one folder, and the application's own.

use std::io;
use std::path::Path;

use bma_executor_sdk::executor::{HistoryItem, Turn};
use bma_executor_sdk::protocol::types::EvaluatedPermissionType::{Allow, Ask, Deny};
use bma_executor_sdk::protocol::types::{CustomToolDefinition, InteractionScope, TurnStartParams};
use bma_executor_sdk::{BlockText, Result, text_content};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::folder::Folder;
use crate::model::{Function, Tool};

const READ: &str = "read_file";
const WRITE: &str = "write_file";
/// Ends the result of that write, so that the history keeps the answer.
const ALWAYS_ALLOWED: &str = " The user allows all writes in this session.";
const MAX_READ_BYTES: u64 = 256 << 10;

#[derive(Deserialize)]
struct Arguments {
    path: String,
    content: Option<String>,
}

pub(crate) struct Workspace(Folder);

fn custom_tools(params: &TurnStartParams) -> impl Iterator<Item = &CustomToolDefinition> {
    params.config.iter().flat_map(|config| config.custom_tools.iter().flatten())
}

/// A tool of the application's that is named like one of ours.
pub(crate) fn name_clash(params: &TurnStartParams) -> Option<&str> {
    custom_tools(params).map(|tool| tool.name.as_str()).find(|name| [READ, WRITE].contains(name))
}

/// Whether the user has allowed writing for the whole session.
pub(crate) fn may_write_after(history: &[HistoryItem]) -> bool {
    history.windows(2).any(|pair| match pair {
        [HistoryItem::ToolCall(call), HistoryItem::ToolResult(result)] => {
            call.name == WRITE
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
        let own = |name: &str, description: &str, members: &[&str]| {
            let strings =
                members.iter().map(|name| ((*name).to_owned(), json!({"type": "string"})));
            let properties: Map<_, _> = strings.collect();
            let parameters =
                json!({"type": "object", "properties": properties, "required": members});
            Tool::Function {
                name: name.to_owned(),
                description: description.to_owned(),
                parameters,
            }
        };
        let mut tools = vec![
            own(READ, "Reads a text file. The path is relative.", &["path"]),
            own(WRITE, "Writes a text file. The path is relative.", &["path", "content"]),
        ];
        tools.extend(custom_tools(turn.params()).map(|tool| Tool::Function {
            name: tool.name.clone(),
            description: tool.description.clone(),
            parameters: tool.input_schema.clone().into(),
        }));
        tools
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
        let arguments = Arguments::deserialize(&input).map_err(|error| error.to_string());
        let must_ask =
            name == WRITE && !*may_write && arguments.as_ref().is_ok_and(|it| it.content.is_some());
        let call = turn.tool_call(name, input, if must_ask { Ask } else { Allow }).await?;
        let mut denial = None;
        if must_ask {
            let approval = call.ask().await?;
            *may_write = approval.is_allowed() && approval.scope() == InteractionScope::Session;
            let why = approval.deny_message().unwrap_or_default();
            denial = (!approval.is_allowed()).then(|| format!("The user did not allow it. {why}"));
        }
        let outcome =
            denial.map_or(arguments, Err).and_then(|arguments| match (name, arguments.content) {
                (READ, _) => {
                    self.0.read(&arguments.path, MAX_READ_BYTES).map_err(|error| error.to_string())
                }
                (WRITE, Some(content)) => {
                    self.0.write(&arguments.path, &content).map_err(|error| error.to_string())?;
                    Ok(format!("Wrote {} bytes.", content.len())
                        + if *may_write { ALWAYS_ALLOWED } else { "" })
                }
                (WRITE, None) => Err("`content` is missing".to_owned()),
                _ => Err("there is no such tool".to_owned()),
            });
        match outcome {
            Ok(text) => call.finish(text_content(&text)).await.map(|()| text),
            Err(why) => call.fail(why.trim_end()).await.map(|()| told(&why, true)),
        }
    }
}
