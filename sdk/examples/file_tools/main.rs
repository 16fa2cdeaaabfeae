//! An executor with no agent. It serves `read`, `write`, `edit`, `glob` and `grep` inside one folder,
//! on v1.1 or v1.0, and connects as the `BMA_*` variables say.

mod files;
#[path = "../shared/folder.rs"]
mod folder;
mod search;
#[path = "../shared/stop.rs"]
mod stop;

#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use bma_executor_sdk::executor::{Client, ToolContext, ToolError};
use bma_executor_sdk::protocol::types::{ProtocolVersion, ToolCallParams};
use bma_executor_sdk::text_content;
use bma_executor_sdk::tools::{self, Case};
use clap::Parser;
use folder::Folder;

/// Serves file tools inside one folder. Every session sees the same files.
#[derive(Parser)]
struct Options {
    /// The folder that the tools may read and write.
    #[arg(long)]
    dir: PathBuf,
}

type Blocking<I> = fn(&Folder, I, &ToolContext) -> Result<String, ToolError>;

/// Files block, so each call gets a thread.
fn serve<T: Case<ToolCallParams>>(
    client: Client,
    folder: &Arc<Folder>,
    tool: Blocking<T::Value>,
) -> Client {
    let folder = folder.clone();
    client.serve_tool::<T>(move |input, call: ToolContext| {
        let folder = folder.clone();
        async move {
            Ok(text_content(
                tokio::task::spawn_blocking(move || tool(&folder, input, &call)).await??,
            ))
        }
    })
}

fn with_file_tools(client: Client, folder: Folder) -> Client {
    let folder = &Arc::new(folder);
    let client = serve::<tools::Read>(client, folder, files::read);
    let client = serve::<tools::Write>(client, folder, files::write);
    let client = serve::<tools::Edit>(client, folder, files::edit);
    let client = serve::<tools::Glob>(client, folder, search::glob);
    serve::<tools::Grep>(client, folder, search::grep)
}

async fn run(Options { dir }: Options) -> Result<(), Box<dyn std::error::Error>> {
    let folder = Folder::open(&dir).map_err(|error| format!("{}: {error}", dir.display()))?;
    let client = Client::from_env()?
        .offer([ProtocolVersion::BmaExecutorV11, ProtocolVersion::BmaExecutorV1]);
    with_file_tools(client, folder).run_until(stop::requested()?).await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
