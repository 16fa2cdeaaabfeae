//! An agent that does as it is told, for testing a harness. The text of a turn's input is a JSON
//! list of steps: see `script.rs`.

#[cfg(feature = "tools")]
mod bash;
mod script;
#[path = "../shared/stop.rs"]
mod stop;

use std::process::ExitCode;
use std::time::Duration;

use bma_executor_sdk::executor::{Client, Compaction};
use bma_executor_sdk::protocol::types::{
    AgentCapability, AgentModel, InteractionKind, ProtocolVersion,
};
use bma_executor_sdk::{Error, ErrorKind, Result};
use clap::Parser;

/// An agent that runs the JSON list of steps in each turn's input.
#[derive(Parser)]
struct Options {
    /// The harness to dial. Without it, the BMA_* variables say where to connect.
    #[arg(long, requires = "token")]
    url: Option<String>,
    /// The token for --url.
    #[arg(long, requires = "url")]
    token: Option<String>,
    /// How many turns may run at once.
    #[arg(long)]
    max_sessions: Option<i64>,
    /// How long a request may take.
    #[arg(long, default_value_t = 30_000)]
    timeout_ms: u64,
    /// How many of a session's events may be in flight.
    #[arg(long, default_value_t = 1)]
    event_window: usize,
    /// Keeps unacked events in this file. Needs the feature `sqlite`.
    #[arg(long)]
    outbox: Option<std::path::PathBuf>,
    /// Declares that it rebuilds a conversation from the harness's history.
    #[arg(long)]
    history_rebuild: bool,
    /// Declares that too, and that it resumes an interrupted turn.
    #[arg(long)]
    turn_resume: bool,
    /// Compacts a conversation when asked to, after a sleep of so many milliseconds.
    #[arg(long)]
    compact: Option<u64>,
    /// Declares that it takes files.
    #[arg(long)]
    files: bool,
    /// Serves the tool `bash` too, in up to 4 sessions. Its command is a JSON list of steps.
    #[cfg(feature = "tools")]
    #[arg(long)]
    tools: bool,
    /// The version to offer. v1.0 has no agents.
    #[arg(long, value_parser = ["v1.0", "v1.1"], default_value = "v1.1")]
    protocol: String,
}

async fn serve(options: Options) -> Result<()> {
    let stop_requested =
        stop::requested().map_err(|error| Error::new(ErrorKind::Invalid, error))?;
    let model = AgentModel::new("scripted").with_thinking_levels(vec!["low".into(), "high".into()]);
    let mut capability = AgentCapability::new(true)
        .with_models(vec![model])
        .with_permission_modes(vec!["default".into(), "plan".into()])
        .with_interaction_kinds(vec![InteractionKind::Permission, InteractionKind::Question])
        .with_custom_tools(true);
    capability.max_sessions = options.max_sessions;
    capability.turn_resume = options.turn_resume.then_some(true);
    capability.file_inputs = options.files.then_some(true);
    if options.history_rebuild || options.turn_resume {
        // By wire name, so that it builds on revision 1.25.0 too.
        let _ = capability.set_member("history_rebuild", true.into());
    }
    let is_set = |name| std::env::var(name).is_ok_and(|value| !value.trim().is_empty());
    if options.url.is_none() && is_set("BMA_MACHINE_ID") {
        capability = capability.with_input_by_reference(true).with_file_inputs(true);
    }

    let client = match options.url.zip(options.token) {
        Some((url, token)) => Client::direct(url, token),
        None => Client::from_env()?,
    };
    let client = match options.outbox {
        None => client,
        #[cfg(feature = "sqlite")]
        Some(path) => client.outbox_file(path),
        #[cfg(not(feature = "sqlite"))]
        Some(_) => {
            return Err(Error::new(ErrorKind::Invalid, "--outbox needs --features sqlite"));
        }
    };
    #[cfg(feature = "tools")]
    let client = if options.tools {
        client.serve_tool::<bma_executor_sdk::tools::Bash>(bash::run).max_tool_sessions(4)
    } else {
        client
    };
    let client = match options.compact {
        Some(sleep_ms) => client.compact_with(move |compaction: Compaction| async move {
            tokio::time::sleep(Duration::from_millis(sleep_ms)).await;
            Ok(format!("summary of {} items", compaction.history().len()))
        }),
        None => client,
    };
    let client = match options.protocol.as_str() {
        "v1.0" => client.offer([ProtocolVersion::BmaExecutorV1]),
        _ => client.serve_agent(script::Scripted, capability),
    };
    client
        .reconnect_backoff(Duration::from_millis(50), Duration::from_millis(500))
        .request_timeout(Duration::from_millis(options.timeout_ms))
        .event_window(options.event_window)
        .shutdown_grace(Duration::from_secs(1))
        .run_until(stop_requested)
        .await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match serve(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
