//! What HTTP adds to a turn, and what an open stream costs. docs/speed.md has the method.

#[path = "../tests/running/mod.rs"]
mod running;

use std::error::Error;
use std::time::{Duration, Instant};

use bma_executor_sdk::executor::{AgentError, Client, Turn};
use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::harness::store::SqliteStore;
use bma_tests::{agent, capability};

use self::running::{Running, command, message, next_of};

const TURNS: usize = 500;
const STREAMS: usize = 2000;

async fn greeter(turn: Turn) -> Result<(), AgentError> {
    turn.say("Hello").await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let server = Running::start(&mut command(folder.path()), "127.0.0.1:0").await;
    tokio::spawn(server.executor().serve_agent(agent(greeter), capability()).run());

    let store = SqliteStore::open(folder.path().join("baseline.db")).await?;
    let harness = Harness::builder(store).token("token", "worker").build()?;
    let url = harness.listen("127.0.0.1:0").await?;
    let client = Client::direct(url, "token").proxy(None);
    tokio::spawn(client.serve_agent(agent(greeter), capability()).run());

    harness.wait_for("worker").await?;

    compare_turns(&server, &harness).await?;
    weigh_streams(&server).await
}

async fn compare_turns(server: &Running, harness: &Harness) -> Result<(), Box<dyn Error>> {
    let hosted = server.new_session().await;
    let embedded = harness.pool().session("s");
    let mut events = server.follow(&hosted, "").await;
    let mut updates = embedded.subscribe(0);
    let mut through_http = Vec::new();
    let mut through_send = Vec::new();
    for _ in 0..TURNS {
        let start = Instant::now();
        server.send(&hosted, message("Hi")).await;
        next_of(&mut events, "session.status_idle").await;
        through_http.push(start.elapsed());

        let start = Instant::now();
        embedded.send("Hi").await?;
        while updates.next().await.ok_or("the harness has stopped")?.turn_outcome().is_none() {}
        through_send.push(start.elapsed());
    }
    let ours = median(through_http);
    let baseline = median(through_send);
    println!(
        "A turn: {ours:.2?} through HTTP, {baseline:.2?} through send, ratio {:.2}",
        ours.div_duration_f64(baseline)
    );
    Ok(())
}

async fn weigh_streams(server: &Running) -> Result<(), Box<dyn Error>> {
    let before = resident_kib(server)?;
    let mut streams = Vec::new();
    for _ in 0..STREAMS {
        let session = server.new_session().await;
        let mut events = server.follow(&session, "").await;
        server.send(&session, message("Hi")).await;
        next_of(&mut events, "session.status_idle").await;
        streams.push(events);
    }
    println!(
        "Each of {} streams: {} KiB",
        streams.len(),
        (resident_kib(server)? - before) / STREAMS
    );
    Ok(())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn resident_kib(server: &Running) -> Result<usize, Box<dyn Error>> {
    let pid = server.child.id().ok_or("the server has ended")?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(resident.trim_end_matches("kB").trim().parse()?)
}
