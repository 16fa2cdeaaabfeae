//! The steps of a script, and the agent that runs them. To *say* is to emit an `agent.message`.
//! A resumed turn starts the script over, and the sdk answers the steps that it has done from their record.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bma_executor_sdk::executor::{
    AgentError, AgentHandler, HistoryItem, Interaction, OpenedTurn, Turn,
};
use bma_executor_sdk::protocol::types::{
    AgentInputBlock, AgentToolUseEvent, AgentTurnConfig, ContentBlock, EvaluatedPermission,
    EvaluatedPermissionType, InteractionCancelReason, InteractionQuestion, JsonRpcErrorCode,
    SessionHistoryEventType, TurnStartParams,
};
use bma_executor_sdk::{BlockText, Tokens};
use serde::Deserialize;
use serde_json::Map;
use tokio::time::{sleep, timeout};

#[derive(Deserialize)]
#[serde(untagged, expecting = "a step, such as {\"say\": \"hello\"}")]
enum Step {
    /// With `times`, each message ends in its number.
    Say {
        say: String,
        times: Option<u64>,
    },
    SayBytes {
        say_bytes: u32,
        times: Option<u64>,
    },
    /// A delta for each part, and then the whole message.
    Stream {
        stream: Vec<String>,
    },
    /// Calls the tool `effect`, which adds a line to this file and then sleeps. It comes ahead of `Sleep`,
    /// which would match it too.
    Effect {
        effect: PathBuf,
        #[serde(default)]
        ask: bool,
        #[serde(default)]
        sleep_ms: u64,
    },
    Flush {
        flush: bool,
    },
    Sleep {
        sleep_ms: u64,
    },
    /// Says the text of so many further inputs.
    EchoInputs {
        echo_inputs: u64,
    },
    /// Asks to run this tool, and says the outcome.
    Approve {
        approve: String,
        expires_in_ms: Option<u64>,
        withdraw_after_ms: Option<u64>,
    },
    /// Says the answers, joined by commas.
    Ask {
        ask: String,
    },
    /// Says `<tool_use_id>=<text>`, or gives up after the timeout.
    CustomTool {
        custom_tool: String,
        timeout_ms: Option<u64>,
    },
    /// Says the new token, or `error <code>`.
    RefreshModelToken {
        refresh_model_token: bool,
    },
    /// Says a JSON list with a pair for each earlier item: its type, and its first text or its tool.
    History {
        history: bool,
    },
    /// Says `<size> <SHA-256>` of each file in the input.
    ReadFiles {
        read_files: bool,
    },
    /// The same for each file in the history.
    ReadEarlierFiles {
        read_earlier_files: bool,
    },
    /// Reports so many tokens, in and out.
    Usage {
        usage: (u64, u64),
    },
    /// Compacts the conversation in the middle of the turn.
    Compact {
        compact: bool,
    },
    Fail {
        fail: String,
    },
    Panic {
        panic: bool,
    },
}

pub(crate) struct Scripted;

impl AgentHandler for Scripted {
    async fn open_turn(&self, params: &TurnStartParams) -> Result<OpenedTurn, AgentError> {
        if let Some(delay) = params.metadata.as_ref().and_then(|data| data.get("open_delay_ms")) {
            sleep(Duration::from_millis(delay.parse()?)).await;
        }
        if params.config.as_ref().and_then(|config| config.cwd.as_deref()) == Some("/forbidden") {
            return Err(AgentError::protocol(
                JsonRpcErrorCode::FORBIDDEN,
                "that cwd is not allowed",
            ));
        }
        Ok(OpenedTurn::new().with_effective(AgentTurnConfig::new().with_model("scripted")))
    }

    async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
        for step in serde_json::from_str::<Vec<Step>>(first_text(&turn.params().input))? {
            run(&turn, step).await?;
        }
        Ok(())
    }
}

fn first_text(input: &[AgentInputBlock]) -> &str {
    input.first().and_then(|block| block.text.as_deref()).unwrap_or_default()
}

fn pair(item: &HistoryItem) -> Option<(SessionHistoryEventType, String)> {
    let first = |content: &[ContentBlock]| content.get(..1).unwrap_or_default().text();
    Some(match item {
        HistoryItem::Summary(text) => ("summary".into(), text.clone()),
        HistoryItem::User(said) => (SessionHistoryEventType::UserMessage, first(&said.content)),
        HistoryItem::Agent(said) => (SessionHistoryEventType::AgentMessage, first(&said.content)),
        HistoryItem::ToolCall(call) => (call.event_type.clone(), call.name.clone()),
        HistoryItem::ToolResult(result) => (result.event_type.clone(), first(&result.content)),
        _ => return None,
    })
}

fn millis(limit: Option<u64>) -> Duration {
    limit.map_or(Duration::MAX, Duration::from_millis)
}

async fn run(turn: &Turn, step: Step) -> Result<(), AgentError> {
    match step {
        Step::Say { say, times: None } => {
            turn.say(say).await?;
        }
        Step::Say { say, times: Some(times) } => {
            for number in 0..times {
                turn.say(format!("{say} {number}")).await?;
            }
        }
        Step::SayBytes { say_bytes, times } => {
            for _ in 0..times.unwrap_or(1) {
                turn.say("x".repeat(say_bytes as usize)).await?;
            }
        }
        Step::Stream { stream } => {
            let mut message = turn.message();
            for part in &stream {
                message.push(part);
            }
            message.finish().await?;
        }
        Step::Effect { effect, ask, sleep_ms } => run_effect(turn, &effect, ask, sleep_ms).await?,
        Step::Flush { flush: true } => turn.flush().await?,
        Step::Sleep { sleep_ms } => sleep(Duration::from_millis(sleep_ms)).await,
        Step::EchoInputs { echo_inputs } => {
            for _ in 0..echo_inputs {
                let next = turn.inputs().next().await.ok_or("the turn takes no more input")?;
                turn.say(first_text(&next.input)).await?;
            }
        }
        Step::Approve { approve, expires_in_ms, withdraw_after_ms } => {
            ask_to_run(turn, approve, expires_in_ms, withdraw_after_ms).await?;
        }
        Step::Ask { ask } => {
            let question = Interaction::question(InteractionQuestion::new(ask));
            let answers = turn.request_interaction(question).await?.answers;
            turn.say(answers.unwrap_or_default().join(",")).await?;
        }
        Step::CustomTool { custom_tool, timeout_ms } => {
            let call = turn.request_custom_tool(custom_tool, Map::new()).await?;
            let id = call.id().to_owned();
            // A call that is dropped emits the failed result.
            if let Ok(result) = timeout(millis(timeout_ms), call.result()).await {
                turn.say(format!("{id}={}", result?.content.get(..1).unwrap_or_default().text()))
                    .await?;
            }
        }
        Step::RefreshModelToken { refresh_model_token: true } => {
            let said = match turn.refresh_model_token().await {
                Ok(issued) => issued.model_token,
                Err(error) => format!("error {}", error.code().ok_or(error)?.get()),
            };
            turn.say(said).await?;
        }
        Step::History { history: true } => {
            let history = turn.history().await?;
            turn.say(serde_json::to_string(&Vec::from_iter(history.iter().filter_map(pair)))?)
                .await?;
        }
        Step::ReadFiles { read_files: true } => say_digests(turn, &turn.params().input).await?,
        Step::ReadEarlierFiles { read_earlier_files: true } => {
            for item in turn.history().await? {
                if let HistoryItem::User(message) = item {
                    say_digests(turn, &message.files).await?;
                }
            }
        }
        Step::Usage { usage: (input, output) } => {
            turn.report_usage("scripted", Tokens::new(input, output))?
        }
        Step::Compact { compact: true } => {
            turn.compact().await?;
        }
        Step::Fail { fail } => return Err(AgentError::new(fail)),
        Step::Panic { panic } => assert!(!panic, "the script asked for a panic"),
        Step::Flush { .. }
        | Step::RefreshModelToken { .. }
        | Step::History { .. }
        | Step::ReadFiles { .. }
        | Step::ReadEarlierFiles { .. }
        | Step::Compact { .. } => {}
    }
    Ok(())
}

async fn say_digests(turn: &Turn, blocks: &[AgentInputBlock]) -> Result<(), AgentError> {
    for block in blocks.iter().filter(|block| block.file_id.is_some()) {
        let bytes = turn.file(block).await?;
        let digest = ring::digest::digest(&ring::digest::SHA256, &bytes);
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        turn.say(format!("{} {hex}", bytes.len())).await?;
    }
    Ok(())
}

async fn run_effect(
    turn: &Turn,
    file: &Path,
    must_ask: bool,
    sleep_ms: u64,
) -> Result<(), AgentError> {
    let input = Map::from_iter([("file".to_owned(), file.to_string_lossy().into())]);
    let permission =
        if must_ask { EvaluatedPermissionType::Ask } else { EvaluatedPermissionType::Allow };
    let call = match turn.tool_call("effect", input, permission).await {
        // The tool policy has said no, and the call has its result.
        Err(error) if error.code() == Some(JsonRpcErrorCode::FORBIDDEN) => return Ok(()),
        call => call?,
    };
    if must_ask && !call.ask().await?.is_allowed() {
        return Ok(call.fail("it was not allowed").await?);
    }
    let effect = async {
        std::fs::File::options().create(true).append(true).open(file)?.write_all(b"ran\n")?;
        sleep(Duration::from_millis(sleep_ms)).await;
        std::io::Result::Ok(bma_executor_sdk::text_content("done"))
    };
    call.run(effect).await?;
    Ok(())
}

/// Spelled out, where `Turn::tool_call` would also emit a result.
async fn ask_to_run(
    turn: &Turn,
    tool: String,
    expires_in_ms: Option<u64>,
    withdraw_after_ms: Option<u64>,
) -> Result<(), AgentError> {
    let ask = EvaluatedPermission::new(EvaluatedPermissionType::Ask);
    let call = AgentToolUseEvent::new(Map::new(), &tool).with_evaluated_permission(ask);
    let mut request = Interaction::permission(turn.emit(call).await?).with_tool(tool, Map::new());
    if expires_in_ms.is_some() {
        request = request.expires_in(millis(expires_in_ms));
    }
    let id = request.id().to_owned();
    let mut answer = std::pin::pin!(turn.request_interaction(request));
    let response = match timeout(millis(withdraw_after_ms), &mut answer).await {
        Ok(response) => response?,
        Err(_) => {
            turn.cancel_interaction(&id, InteractionCancelReason::ResolvedLocally);
            answer.await?
        }
    };
    turn.say(response.outcome.as_str()).await?;
    Ok(())
}
