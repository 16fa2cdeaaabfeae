//! The command line.

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::database::Database;
use crate::executors::Group;

const ENVIRONMENT: &str = "\
Environment:
  BMA_API_KEY        The key of clients
  BMA_SERVER_SECRET  Signs the tokens of executors. At least 16 characters

On loopback with SQLite, one that is missing is made up and kept beside the database. Otherwise set both.

To start, run bma-server, and paste the lines that it prints: one before `bma-acp -- YOUR_AGENT`,
and one before a client, which then creates a session with the agent `default`.";

/// Hosts agents, and serves their sessions to the client libraries of Managed Agents.
#[derive(Parser)]
#[command(name = "bma-server", version, after_help = ENVIRONMENT)]
pub(crate) struct Options {
    /// The address to serve. There is no TLS, so put a proxy in front of any but loopback.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7700")]
    pub(crate) listen: String,
    /// A SQLite file, or a postgres:// URL to be one of a fleet. Give a URL with a password in the environment.
    #[arg(
        long,
        global = true,
        env = "BMA_DB",
        hide_env_values = true,
        default_value = "bma-server.db"
    )]
    #[arg(value_name = "FILE|URL")]
    pub(crate) db: Database,
    /// How much goes to stderr: off, error, warn, info or debug.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub(crate) log: LevelFilter,
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Prints the token of the executor AGENT/NAME.
    Token {
        /// What clients give as a session's `agent`.
        agent: Group,
        /// Tells this executor from the others of that agent.
        name: String,
    },
}
