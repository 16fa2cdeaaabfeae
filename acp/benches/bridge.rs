//! A chunk's way through the bridge, and what the bridge weighs: `cargo bench --bench bridge`.
//! docs/speed.md has the method. Memory is read from Linux's `/proc`.

#[path = "../examples/small_agent.rs"]
mod small_agent;

use std::error::Error;
use std::time::SystemTime;

use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Harness, Update};
use tokio::process::Command;

const AS_AGENT: &str = "as-agent";
const CHUNKS: usize = 2000;

async fn measure() -> Result<(), Box<dyn Error>> {
    let harness = Harness::builder(MemoryStore::new()).token("token", "e").build()?;
    let mut bridge = Command::new(env!("CARGO_BIN_EXE_bma-acp"));
    bridge
        .env_clear()
        .env("BMA_WS_URL", harness.listen("127.0.0.1:0").await?)
        .env("BMA_WS_TOKEN", "token");
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    bridge.env("XDG_STATE_HOME", folder.path());
    bridge.args(["--log-level", "warn", "--"]).arg(std::env::current_exe()?).arg(AS_AGENT);
    let bridge = bridge.kill_on_drop(true).spawn()?;
    let session = harness.wait_for("e").await?.session("s");
    let mut updates = session.subscribe(0);
    let mut times = Vec::new();
    session.send(format!("clock {CHUNKS}")).await?;
    while let Some(update) = updates.next().await.filter(|it| it.turn_outcome().is_none()) {
        if let Update::Delta(delta) = update {
            times.push(
                SystemTime::UNIX_EPOCH.elapsed()?.as_micros().saturating_sub(delta.text.parse()?),
            );
        }
    }
    times.sort_unstable();
    let at = |percent: usize| times.get(times.len() * percent / 100).ok_or("no chunk arrived");
    println!(
        "From the agent's write to the subscriber: median {} µs, 99th percentile {} µs",
        at(50)?,
        at(99)?
    );
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", bridge.id().unwrap_or_default()))?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or_default();
    println!("Resident when idle, after that turn: {}", resident.trim());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().any(|word| word == AS_AGENT) {
        return Ok(small_agent::main()?);
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure())
}
