//! A harness that is driven by JSON lines, for testing an agent. It ends when its input does.
//!
//! In: `{"id": 1, "executor": "e", "method": "turn.start", "params": {…}}`, for any of the six
//! agent methods, or `{"id": 2, "do": "send", "session": "s", …}` for an [`actions::Action`] of the
//! session API. Out: the lines of [`platform::Line`], and each call's `result` or `error`.

mod actions;
mod platform;
#[path = "../shared/stop.rs"]
mod stop;

#[cfg(feature = "tools")]
mod tools;

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use bma_executor_sdk::ErrorKind;
use bma_executor_sdk::harness::store::{self, Store};
use bma_executor_sdk::harness::{Executor, Harness};
use bma_executor_sdk::protocol::ToExecutor;
use bma_executor_sdk::protocol::methods::{self, ExecutorServes};
use bma_executor_sdk::protocol::types::{JsonRpcError, JsonRpcErrorCode};
use clap::Parser;
use platform::{Line, Printing, print};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

/// A harness that takes calls as JSON lines on its input, and prints what happens.
#[derive(Parser)]
struct Options {
    /// The address to serve.
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: String,
    /// Admits an executor. Repeat it for more.
    #[arg(long, value_name = "TOKEN=EXECUTOR_ID", required = true)]
    token: Vec<String>,
    /// How often executors send a heartbeat.
    #[arg(long, default_value_t = 15_000)]
    heartbeat_ms: u64,
    /// How long an executor may be gone before its turns fail.
    #[arg(long, default_value_t = 60_000)]
    lease_ms: u64,
    /// sqlite:FILE or postgres://…, each with its feature. By default, memory.
    #[arg(long)]
    store: Option<String>,
    /// Prints no deltas, and of the events only those that end a turn.
    #[arg(long)]
    quiet: bool,
}

#[derive(Deserialize)]
struct Command {
    id: Value,
    executor: Option<String>,
    #[serde(default)]
    session: String,
    #[serde(rename = "do")]
    action: Option<String>,
}

async fn call(executor: &Executor, line: &str) -> bma_executor_sdk::Result<Value> {
    async fn send<M: ExecutorServes>(
        to: &Executor,
        params: M::Params,
    ) -> bma_executor_sdk::Result<Value> {
        to.call::<M>(params).await.map(|result| json!(result))
    }
    let invalid = |why: String| JsonRpcError::new(JsonRpcErrorCode::INVALID_PARAMS, why);
    match serde_json::from_str(line).map_err(|error| invalid(error.to_string()))? {
        ToExecutor::TurnStart(params) => send::<methods::TurnStart>(executor, params).await,
        ToExecutor::TurnInput(params) => send::<methods::TurnInput>(executor, params).await,
        ToExecutor::TurnCancel(params) => send::<methods::TurnCancel>(executor, params).await,
        ToExecutor::SessionClose(params) => send::<methods::SessionClose>(executor, params).await,
        ToExecutor::InteractionResponse(params) => {
            send::<methods::InteractionResponse>(executor, params).await
        }
        ToExecutor::AgentCustomToolResult(params) => {
            send::<methods::AgentCustomToolResult>(executor, params).await
        }
        _ => Err(invalid("that is no agent method".to_owned()).into()),
    }
}

async fn serve_line(harness: Harness, line: String) {
    let (id, executor) = match serde_json::from_str(&line) {
        Ok(Command { id, executor, session, action: Some(_) }) => {
            return match actions::run(&harness, executor.as_deref(), &session, &line).await {
                Ok(result) => print(&json!({"id": id, "result": result})),
                Err(error) => print(&json!({"id": id, "error": {"code": error.code(),
                    "message": error.to_string(), "kind": format!("{:?}", error.kind())}})),
            };
        }
        Ok(Command { id, executor: Some(executor), .. }) => (id, executor),
        _ => return eprintln!("a line must be a JSON object with id, and executor or do"),
    };
    match call(&harness.executor(&executor), &line).await {
        Ok(result) => print(&json!({"id": id, "result": result})),
        Err(error) => {
            let code = match error.kind() {
                ErrorKind::OutcomeUnknown => JsonRpcErrorCode::TIMEOUT,
                _ => JsonRpcErrorCode::INTERNAL_ERROR,
            };
            let kind = format!("{:?}", error.kind());
            let rpc =
                error.rpc_error().cloned().unwrap_or(JsonRpcError::new(code, error.to_string()));
            let mut error = json!(rpc);
            error["kind"] = kind.into();
            print(&json!({"id": id, "error": error}));
        }
    }
}

async fn serve(store: impl Store, options: &Options) -> Result<(), Box<dyn Error>> {
    let mut builder = Harness::builder(Printing::new(store, options.quiet))
        .heartbeat(Duration::from_millis(options.heartbeat_ms))
        .lease(Duration::from_millis(options.lease_ms));
    for pair in &options.token {
        let (token, executor_id) =
            pair.rsplit_once('=').ok_or("--token takes TOKEN=EXECUTOR_ID")?;
        builder = builder.token(token, executor_id);
    }
    let harness = builder.build()?;
    let mut stop_requested = Box::pin(stop::requested()?);
    print(&Line::Listening(&harness.listen(&options.listen).await?));

    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        let line = tokio::select! {
            line = lines.next_line() => line?,
            () = &mut stop_requested => {
                harness.shutdown().await;
                // The runtime would wait for the thread that reads stdin.
                std::process::exit(0);
            }
        };
        let Some(line) = line else { break };
        tokio::spawn(serve_line(harness.clone(), line.trim_start_matches('\u{feff}').to_owned()));
    }
    harness.shutdown().await;
    Ok(())
}

async fn open_and_serve(options: &Options) -> Result<(), Box<dyn Error>> {
    match options.store.as_deref().map(|url| (url, url.split_once(':'))) {
        None => serve(store::MemoryStore::new(), options).await,
        #[cfg(feature = "sqlite")]
        Some((_, Some(("sqlite", path)))) => {
            serve(store::SqliteStore::open(path).await?, options).await
        }
        #[cfg(feature = "postgres")]
        Some((url, Some(("postgres" | "postgresql", _)))) => {
            serve(store::PostgresStore::connect(url).await?, options).await
        }
        Some(_) => Err("--store takes sqlite:FILE or postgres://…, each with its feature".into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match open_and_serve(&Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
