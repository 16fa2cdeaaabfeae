//! A harness in the terminal, for talking to any executor.

mod screen;
#[path = "../shared/stop.rs"]
mod stop;
mod user;

use std::error::Error;
use std::io::{BufRead, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Harness, HarnessBuilder};
use clap::Parser;
use screen::Screen;
use tokio::sync::mpsc;

const EXECUTOR_ID: &str = "agent";

/// Chat with an agent. A line starts a turn or steers the running one. Ctrl-C cancels the turn,
/// and Ctrl-D leaves. `/attach PATH` adds a file to the next message, and `/compact` has the agent
/// summarise the conversation. The agent's token is new at each start, unless BMA_WS_TOKEN is set.
#[derive(Parser)]
struct Options {
    /// The address that the agent connects to.
    #[arg(long, default_value = "127.0.0.1:7700")]
    listen: String,
    /// Keeps the conversation in this SQLite file. Needs the feature `sqlite`.
    #[arg(long)]
    db: Option<PathBuf>,
    /// The name of the conversation.
    #[arg(long, default_value = "chat")]
    session: String,
}

async fn builder(db: Option<PathBuf>) -> Result<HarnessBuilder, Box<dyn Error>> {
    match db {
        None => Ok(Harness::builder(MemoryStore::new())),
        #[cfg(feature = "sqlite")]
        Some(path) => {
            Ok(Harness::builder(bma_executor_sdk::harness::store::SqliteStore::open(path).await?))
        }
        #[cfg(not(feature = "sqlite"))]
        Some(_) => Err("--db needs --features sqlite".into()),
    }
}

/// A token from the environment stays the same across restarts, and is not shown.
fn token() -> Result<(String, String), getrandom::Error> {
    if let Some(token) = std::env::var("BMA_WS_TOKEN").ok().filter(|token| !token.trim().is_empty())
    {
        return Ok((token.trim().to_owned(), "\"$BMA_WS_TOKEN\"".to_owned()));
    }
    let token = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    Ok((token.clone(), token))
}

/// On a thread of its own, since a read of the terminal cannot be cancelled.
fn typed_lines() -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        let typed = std::io::stdin().lock().split(b'\n').map_while(Result::ok);
        typed
            .map(|line| String::from_utf8_lossy(&line).trim().to_owned())
            .try_for_each(|line| sender.blocking_send(line))
    });
    lines
}

async fn chat(options: Options) -> Result<(), Box<dyn Error>> {
    let (token, shown_token) = token()?;
    let builder = builder(options.db).await?.token(token, EXECUTOR_ID);
    // Short, so that a turn whose agent was killed does not hold up the person for a minute.
    let harness =
        builder.heartbeat(Duration::from_secs(3)).lease(Duration::from_secs(15)).build()?;
    let url = harness.listen(&options.listen).await?;
    let executor = harness.executor(EXECUTOR_ID);
    let session = executor.session(&options.session);
    let mut terminated = Box::pin(stop::terminated()?);
    let history = session.pending().await?.next_position;
    let mut screen = Screen::new(std::io::stdout(), history, std::io::stdin().is_terminal());
    screen.note(&format!(
        "Start an agent with:\n  export BMA_WS_URL={url} BMA_WS_TOKEN={shown_token}"
    ));

    let mut updates = session.subscribe(0);
    let mut lines = typed_lines();
    let mut user = user::User::new(session.clone());
    let mut is_connected = false;
    let mut has_input = true;
    let mut interrupt = Box::pin(tokio::signal::ctrl_c());
    loop {
        tokio::select! {
            biased;
            () = &mut terminated => break,
            _ = &mut interrupt => {
                interrupt = Box::pin(tokio::signal::ctrl_c());
                if !session.cancel().await.unwrap_or(false) {
                    break;
                }
            }
            Some(update) = updates.next() => screen.show(&update),
            _ = harness.wait_for(EXECUTOR_ID), if !is_connected => {
                is_connected = true;
                let name = executor.info().map(|info| info.name).unwrap_or_default();
                screen.note(&format!("{name} is connected. Ctrl-C cancels a turn, and Ctrl-D leaves."));
            }
            line = lines.recv(), if has_input && (is_connected || screen.is_interactive()) => match line {
                Some(line) => {
                    user.act(&line, &mut screen).await;
                    is_connected = executor.is_connected();
                }
                None if screen.is_interactive() => break,
                None => has_input = false,
            },
        }
        // Piped input ends before the reply to it does.
        if !has_input && screen.has_shown_all(&session.pending().await?) {
            break;
        }
    }
    screen.note("Bye.");
    harness.shutdown().await;
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    match chat(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
