//! Runs a coding agent that speaks the Agent Client Protocol as an executor. docs/acp.md is its manual.

mod agent;
mod bridge;
mod check;
mod conversation;
mod inbox;
mod input;
mod launcher;
mod link;
mod mapping;
mod owners;
mod past;
mod process;
mod prompt;
mod recorder;
mod settings;
mod state;
mod text;
mod toolbox;
mod wire;

use std::error::Error;
use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;

use std::sync::Arc;
use std::time::Duration;

use crate::state::State;
use bma_executor_sdk::executor::Client;
use bridge::Bridge;
use clap::Parser;
use launcher::Launcher;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How long running turns may go on after a signal.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
/// With this much unacked, the bridge stops reading the agent.
const MAX_OUTBOX_BYTES: usize = 16 << 20;

/// Runs a coding agent that speaks the Agent Client Protocol on stdio as a BMA executor.
///
/// It connects with BMA_WS_URL and BMA_WS_TOKEN, with BMA_ENVIRONMENT_ID and BMA_ENVIRONMENT_KEY, or
/// with BMA_MACHINE_TOKEN. This is no sandbox: the agent can do all that its user can.
#[derive(Parser)]
#[command(name = "bma-acp", version, after_help = "Example: bma-acp -- opencode acp")]
struct Options {
    /// Where sessions work. A harness may choose a folder inside it.
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    dir: PathBuf,
    /// How many turns may run at once.
    #[arg(long, value_name = "N")]
    max_sessions: Option<NonZeroU32>,
    /// Keeps unacked events in this file, and not in ~/.local/state/bma-acp.
    #[arg(long, value_name = "FILE")]
    outbox: Option<PathBuf>,
    /// Keeps unacked events in memory only, so that a crash loses them.
    #[arg(long, conflicts_with = "outbox")]
    no_outbox: bool,
    /// Runs as the guard of the agent's processes.
    #[arg(long, hide = true)]
    guard: bool,
    /// Runs as an agent's MCP server, for the socket that follows.
    #[arg(long, hide = true)]
    relay_tools: bool,
    /// Lets a harness choose this mode of the agent, besides its default. Some modes never ask.
    #[arg(long, value_name = "MODE")]
    allow_mode: Vec<String>,
    /// error, warn, info, debug or trace. The agent's stderr is logged as info.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,
    /// Starts the agent, prints what it supports, and connects nowhere.
    #[arg(long)]
    check: bool,
    /// The agent and its arguments. It runs without a shell.
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

async fn serve(
    options: &Options,
    launcher: &Arc<Launcher>,
    on_signal: &CancellationToken,
) -> Result<(), Box<dyn Error>> {
    let dir = options.dir.canonicalize().and_then(|dir| dir.read_dir().map(|_| dir));
    let dir = dir.map_err(|error| format!("--dir {}: {error}", options.dir.display()))?;
    if options.check {
        let report =
            on_signal.run_until_cancelled(check::print_report(launcher, &dir, &options.allow_mode));
        return report.await.unwrap_or_else(|| Err("interrupted".into()));
    }
    let client = Client::from_env()?.identify("bma-acp", env!("CARGO_PKG_VERSION"));
    let state = State::of(&dir)?;
    let outbox = match &options.outbox {
        None if !options.no_outbox => Some(state.outbox_file()?),
        given => given.clone(),
    };
    let Some(agent) = on_signal.run_until_cancelled(launcher.agent()).await else { return Ok(()) };
    let mut capability = bridge::capability(agent.map_err(|error| error.to_string())?.hello());
    capability.max_sessions = options.max_sessions.map(|count| count.get().into());
    let bridge =
        Bridge::new(launcher.clone(), client.handle(), dir, state, options.allow_mode.clone());
    let client = outbox.iter().fold(client, Client::outbox_file);
    let client = client.cancel_grace(prompt::CANCEL_GRACE).shutdown_grace(SHUTDOWN_GRACE);
    let client = client.max_outbox_bytes(MAX_OUTBOX_BYTES).serve_agent(bridge, capability);
    let unacked = client.run_until(on_signal.cancelled()).await?.unacked_events;
    if unacked > 0 {
        tracing::warn!("{unacked} events did not reach the harness");
    }
    Ok(())
}

/// The first signal stops it in good order, and the second at once.
async fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    process::hide_credentials()?;
    let launcher = Arc::new(Launcher::new(options.command.clone()));
    let on_signal = CancellationToken::new();
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let two_signals = async {
        for _ in 0..2 {
            tokio::select! {
                _ = interrupts.recv() => on_signal.cancel(),
                _ = terminations.recv() => on_signal.cancel(),
            }
        }
    };
    let outcome = tokio::select! {
        outcome = serve(options, &launcher, &on_signal) => outcome,
        () = two_signals => Err("stopped by a second signal".into()),
    };
    launcher.shut_down().await;
    outcome
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    // The MCP crate logs whole messages, and those hold whatever a tool has read.
    let levels = Targets::new().with_default(options.log_level).with_target("rmcp", None::<Level>);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry().with(lines).with(levels).init();
    let outcome = match &options.command[..] {
        command if options.guard => process::guard::run(command).await.map_err(Into::into),
        [socket] if options.relay_tools => {
            toolbox::relay::run(socket.as_ref()).await.map_err(Into::into)
        }
        _ => run(&options).await,
    };
    // Returning would wait for a relay's read of its input, which nothing can cancel.
    std::process::exit(match outcome {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("error: {}", text::printable(&error.to_string()));
            1
        }
    });
}
