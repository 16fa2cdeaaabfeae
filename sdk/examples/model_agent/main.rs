//! A real agent: a model loop against any OpenAI-compatible chat endpoint, with two file tools.
//! It connects as the `BMA_*` variables say; the `chat` example prints them.

mod agent;
mod chunk;
mod conversation;
mod failure;

#[path = "../shared/folder.rs"]
mod folder;
mod model;
mod request;
#[path = "../shared/stop.rs"]
mod stop;
mod summary;
mod supplied;
#[cfg(test)]
mod tests;
mod tools;

use std::path::PathBuf;
use std::process::ExitCode;

use agent::ModelAgent;
use bma_executor_sdk::executor::Client;
use clap::Parser;
use model::Endpoint;

/// An agent that runs a model from an OpenAI-compatible endpoint. Its key, if it needs one, comes
/// from MODEL_API_KEY.
#[derive(Parser)]
struct Options {
    /// The endpoint's base URL, which usually ends in /v1. A turn that brings the platform's model
    /// credentials uses those instead.
    #[arg(long)]
    url: Option<String>,
    /// The model to ask for. Repeat it for others that a turn may name.
    #[arg(long, required = true)]
    model: Vec<String>,
    /// The folder that the tools may read and write.
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Lets an interrupted turn fail. Use it with a harness that keeps no working log.
    #[arg(long)]
    no_resume: bool,
    /// Compacts the conversation once it has about so many tokens. Keep it well below the model's window.
    #[arg(long, value_name = "TOKENS", default_value_t = 100_000)]
    compact_at: usize,
}

async fn serve(options: Options) -> Result<(), Box<dyn std::error::Error>> {
    let key = std::env::var("MODEL_API_KEY").unwrap_or_default().trim().to_owned();
    let endpoint = options.url.map(|url| Endpoint { url, key });
    let http = model::http_client().build()?;
    let agent = ModelAgent::new(http, endpoint, options.model, &options.dir, options.compact_at)?;
    let client = agent.serve_on(Client::from_env()?, !options.no_resume);
    eprintln!("Serving. Ctrl-C stops.");
    let left = client
        .shutdown_grace(std::time::Duration::from_secs(2))
        .run_until(stop::requested()?)
        .await?;
    if left.unacked_events > 0 {
        eprintln!("{} events did not reach the harness", left.unacked_events);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    match serve(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
