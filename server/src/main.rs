//! `bma-server`: a harness behind the sessions API of Managed Agents. docs/server.md is its manual.

mod api;
mod attempt;
mod database;
mod error;
mod executors;
mod hosted;
mod listener;
mod options;
mod posting;
mod secrets;
mod story;
#[cfg(test)]
mod tests;
mod wire;

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::executors::{Group, Tokens};
use crate::options::{Command, Options};
use crate::secrets::{API_KEY, SERVER_SECRET, Secret};

/// Once for the requests in progress, and once for the harness.
const STOP_GRACE: Duration = Duration::from_secs(4);

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    tracing_subscriber::fmt().with_max_level(options.log).with_writer(std::io::stderr).init();
    let outcome = match &options.command {
        Some(Command::Token { agent, name }) => print_token(&options, agent, name),
        None => serve(&options).await,
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn print_token(options: &Options, agent: &Group, name: &str) -> Result<(), Box<dyn Error>> {
    let secret = Secret::load(SERVER_SECRET, options.db.file())?;
    println!("{}", Tokens::new(&secret)?.issue(agent, name)?);
    Ok(())
}

async fn serve(options: &Options) -> Result<(), Box<dyn Error>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let socket = TcpListener::bind(&options.listen).await;
    let socket = socket.map_err(|error| format!("cannot listen on {}: {error}", options.listen))?;
    let address = socket.local_addr()?;

    let keep_beside = options.db.file().filter(|_| address.ip().is_loopback());
    let api_key = Secret::load(API_KEY, keep_beside)?;
    let secret = Secret::load(SERVER_SECRET, keep_beside)?;
    if secret.is(api_key.reveal().as_bytes()) {
        return Err(format!("{API_KEY} and {SERVER_SECRET} must differ").into());
    }
    let tokens = Tokens::new(&secret)?;
    let first_token = tokens.issue(&"default".parse()?, "1")?;
    let harness = options.db.open().await?.authenticator(tokens).build()?;
    print_lines_to_paste(address, &first_token, &api_key);

    let stopping = CancellationToken::new();
    let router = api::router(&harness, api_key, &stopping)?;
    let serving = tokio::spawn(listener::serve(socket, router, stopping.clone()));
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    stopping.cancel();
    if timeout(STOP_GRACE, serving).await.is_err() {
        tracing::warn!("some requests were cut short");
    }
    if timeout(STOP_GRACE, harness.shutdown()).await.is_err() {
        tracing::warn!("the store did not answer in time");
    }
    Ok(())
}

fn print_lines_to_paste(address: SocketAddr, token: &str, api_key: &Secret) {
    println!("listening on {address}\n");
    println!("For an executor of the agent `default`:");
    println!("export BMA_WS_URL='ws://{address}/executors' BMA_WS_TOKEN={token}\n");
    println!("For a client:");
    println!(
        "export ANTHROPIC_BASE_URL='http://{address}' ANTHROPIC_API_KEY={}",
        api_key.for_a_shell()
    );
}
