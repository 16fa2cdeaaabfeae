//! The back end of a product: sessions over HTTP, on a pool of agents. Run as many copies as you
//! like on one PostgreSQL, behind any load balancer. docs/fleet.md shows it with curl.

mod routes;
#[path = "../shared/stop.rs"]
mod stop;
mod tokens;

use std::error::Error;
use std::process::ExitCode;

use axum::serve::ListenerExt;
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::{PostgresStore, SqliteStore};
use clap::Parser;
use tokens::Secret;
use tokio::net::TcpListener;

/// Serves sessions over HTTP. Callers need API_TOKEN, and agents connect as NAME:AGENT_TOKEN. Set
/// both in the environment, and DATABASE_URL for PostgreSQL.
#[derive(Parser)]
struct Options {
    /// The address to serve. There is no TLS, so put a proxy in front of any but loopback.
    #[arg(long, default_value = "127.0.0.1:7700")]
    listen: String,
    /// The SQLite file, if there is no DATABASE_URL.
    #[arg(long, default_value = "sessions.db")]
    db: String,
}

async fn serve(options: Options) -> Result<(), Box<dyn Error>> {
    let api_token = Secret::from_env("API_TOKEN")?;
    let agent_token = Secret::from_env("AGENT_TOKEN")?;
    let builder = match std::env::var("DATABASE_URL") {
        Ok(url) => Harness::builder(PostgresStore::connect(&url).await?),
        Err(_) => Harness::builder(SqliteStore::open(&options.db).await?),
    };
    let harness = builder.authenticator(agent_token).build()?;
    let app = routes::for_users(harness.clone())
        .route_layer(axum::middleware::from_fn_with_state(api_token, tokens::require))
        .nest_service("/executors", harness.axum_route()?);

    let stop_requested = stop::requested()?;
    let listener = TcpListener::bind(&options.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    let stop = async move {
        stop_requested.await;
        harness.shutdown().await;
    };
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    Ok(axum::serve(listener, app).with_graceful_shutdown(stop).await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match serve(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
