//! Memory and time for each session and each executor. The end that is weighed is this program
//! again, in a process of its own.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{Authenticator, Harness, Identity, Session};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::Result;
use crate::ours::{Talker, client};
use crate::threads::block_on;

pub(crate) const ROLE: &str = "BMA_BENCH_ROLE";
/// Turns that run at once.
const AT_A_TIME: usize = 32;

struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Process {
    fn spawn(role: &str) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .env(ROLE, role)
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        Ok(Self { child, lines })
    }

    fn line(&mut self) -> Result<String> {
        Ok(self.lines.next().ok_or("the child has exited")??)
    }

    fn kib(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let value =
            status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no such field")?;
        Ok(value.trim_matches(|letter: char| !letter.is_ascii_digit()).parse()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The token is the executor's id.
struct Trusting;

impl Authenticator for Trusting {
    async fn authenticate(&self, token: &str) -> bma_executor_sdk::Result<Identity> {
        Ok(Identity::new(token))
    }
}

async fn listen() -> Result<(Harness, String)> {
    let harness = Harness::builder(MemoryStore::new()).authenticator(Trusting).build()?;
    let url = harness.listen("127.0.0.1:0").await?;
    Ok((harness, url))
}

async fn one_turn(session: Session) -> Result<()> {
    let mut updates = session.subscribe(0);
    session.send("1").await?;
    while updates.next().await.ok_or("stopped")?.turn_outcome().is_none() {}
    Ok(())
}

/// `role` is a harness's URL for an agent, or else a number of executors to host.
pub(crate) fn play(role: &str) -> Result<()> {
    block_on(async {
        let Ok(executors) = role.parse::<usize>() else {
            return Ok(client(role, "e", Talker(None)).run().await?);
        };
        let (harness, url) = listen().await?;
        println!("{url}");
        for id in (0..executors).map(|number| number.to_string()) {
            one_turn(harness.wait_for(&id).await?.session(&id)).await?;
        }
        println!("done");
        std::future::pending().await
    })
}

/// The agent's MiB once connected, and then its bytes and microseconds for each session.
pub(crate) fn sessions(count: usize) -> Result<[f64; 3]> {
    block_on(async {
        let (harness, url) = listen().await?;
        let agent = Process::spawn(&url)?;
        let executor = harness.wait_for("e").await?;
        let run = |numbers: std::ops::Range<usize>| {
            let turns = stream::iter(numbers)
                .map(|n| one_turn(executor.session(&format!("session-{n:016}"))));
            turns.buffer_unordered(AT_A_TIME).try_collect::<()>()
        };
        run(0..AT_A_TIME).await?;
        let resident = agent.kib("VmRSS")?;
        let before = agent.kib("RssAnon")?;
        let began = Instant::now();
        run(AT_A_TIME..AT_A_TIME + count).await?;
        let micros = began.elapsed().as_secs_f64() * 1e6;
        let bytes = (agent.kib("RssAnon")? - before) * 1024.0;
        Ok([resident / 1024.0, bytes / count as f64, micros / count as f64])
    })
}

/// The harness's KiB and microseconds for each executor that connects and runs a turn.
pub(crate) fn executors(count: usize) -> Result<[f64; 2]> {
    let mut harness = Process::spawn(&count.to_string())?;
    let url = harness.line()?;
    let before = harness.kib("RssAnon")?;
    let began = Instant::now();
    block_on(async {
        for id in 0..count {
            let client = client(&url, &id.to_string(), Talker(None));
            let mut state = client.handle().state();
            tokio::spawn(client.run());
            state.changed().await?;
        }
        let harness =
            tokio::task::spawn_blocking(move || harness.line().map(|_| harness)).await??;
        let micros = began.elapsed().as_secs_f64() * 1e6;
        Ok([(harness.kib("RssAnon")? - before) / count as f64, micros / count as f64])
    })
}
