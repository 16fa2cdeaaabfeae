//! What resuming costs: the guard, one restart, and the restart of an executor with many turns.

use std::time::Instant;

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::store::SqliteStore;
use bma_executor_sdk::harness::{AgentPlatform, Executor, Session};
use bma_executor_sdk::protocol::types::{AgentCapability, EvaluatedPermissionType::Allow};
use bma_executor_sdk::text_content;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::disk::folder;
use crate::ours::serve;
use crate::threads::{loopback, two_ends};
use crate::{Result, percentile};

const CALLS: u32 = 300;
const RESTARTS: usize = 15;

/// Its input says what to do. It reports when it has begun to wait, or has made its calls.
struct Worker(UnboundedSender<Instant>);

impl AgentHandler for Worker {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        let order = turn.text();
        if order == "wait" {
            self.0.send(Instant::now())?;
            turn.stopped().await;
        } else if order == "say" {
            turn.say("hello").await?;
        } else {
            for _ in 0..CALLS {
                let call = turn.tool_call("noop", Default::default(), Allow).await?;
                if order == "guarded" {
                    call.run(async { Ok::<_, String>(text_content("done")) }).await?;
                } else {
                    call.finish(text_content("done")).await?;
                }
            }
            turn.flush().await?;
            self.0.send(Instant::now())?;
        }
        Ok(())
    }
}

/// Tells when an executor registers.
struct Platform {
    store: SqliteStore,
    on_registered: UnboundedSender<Instant>,
}

impl AgentPlatform for Platform {
    type Store = SqliteStore;

    fn store(&self) -> &SqliteStore {
        &self.store
    }

    fn registered(&self, _: &Executor) {
        let _ = self.on_registered.send(Instant::now());
    }
}

struct Rig {
    executor: Executor,
    registrations: UnboundedReceiver<Instant>,
    reports: UnboundedReceiver<Instant>,
    on_restart: UnboundedSender<()>,
}

impl Rig {
    async fn report(&mut self) -> Result<Instant> {
        Ok(self.reports.recv().await.ok_or("the agent has gone")?)
    }

    /// Kills the agent, and gives the time at which the next one has registered.
    async fn restart(&mut self) -> Result<Instant> {
        self.on_restart.send(())?;
        Ok(self.registrations.recv().await.ok_or("the harness has gone")?)
    }
}

fn with_rig<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
    resumes: bool,
    measure: impl FnOnce(Rig) -> F + Send + 'static,
) -> Result<T> {
    let (listener, address) = loopback()?;
    let (report, reports) = mpsc::unbounded_channel();
    let (on_restart, mut restarts) = mpsc::unbounded_channel();
    let agents = async move {
        let capability = AgentCapability::new(true).with_turn_resume(resumes);
        loop {
            let client = Client::direct(format!("ws://{address}"), "token").proxy(None);
            let client = client.serve_agent(Worker(report.clone()), capability.clone());
            tokio::select! {
                ended = client.run() => return Ok(ended?),
                Some(()) = restarts.recv() => {}
            }
        }
    };
    let harness = async move {
        let folder = folder()?;
        let (on_registered, mut registrations) = mpsc::unbounded_channel();
        let store = SqliteStore::open(folder.path().join("store")).await?;
        let executor = serve(Platform { store, on_registered }, listener)?.wait_for("e").await?;
        registrations.recv().await;
        measure(Rig { executor, registrations, reports, on_restart }).await
    };
    two_ends(harness, agents)
}

/// Which calls are timed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Calls {
    Guarded,
    Unguarded,
    /// By an agent that has not declared `turn_resume`.
    Unrecorded,
}

/// Microseconds for each call, until its result is acked.
pub(crate) fn call_time(calls: Calls) -> Result<[f64; 1]> {
    with_rig(calls != Calls::Unrecorded, move |mut rig| async move {
        let began = Instant::now();
        let order = if calls == Calls::Guarded { "guarded" } else { "unguarded" };
        rig.executor.session("s").send(order).await?;
        Ok([(rig.report().await? - began).as_secs_f64() * 1e6 / f64::from(CALLS)])
    })
}

async fn until_idle(
    session: &Session,
    action: impl Future<Output = bma_executor_sdk::Result<impl Sized>>,
) -> Result<()> {
    let mut updates = session.subscribe(session.pending().await?.next_position);
    action.await?;
    while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}
    Ok(())
}

/// The median microseconds until `run_turn`, after so many earlier turns.
pub(crate) struct Starts {
    /// From `send`.
    pub(crate) plain: f64,
    /// From the restarted agent's registration.
    pub(crate) resumed: f64,
}

pub(crate) fn start_times(earlier_turns: usize) -> Result<Starts> {
    with_rig(true, move |mut rig| async move {
        let session = rig.executor.session("s");
        for _ in 0..earlier_turns {
            until_idle(&session, session.send("say")).await?;
        }
        let mut plain = Vec::new();
        let mut resumed = Vec::new();
        for _ in 0..RESTARTS {
            let sent = Instant::now();
            session.send("wait").await?;
            plain.push((rig.report().await? - sent).as_secs_f64() * 1e6);
            // Its first event must be recorded, or the turn would count as new.
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            let registered = rig.restart().await?;
            resumed.push((rig.report().await? - registered).as_secs_f64() * 1e6);
            until_idle(&session, session.cancel()).await?;
        }
        Ok(Starts { plain: percentile(plain, 0.5), resumed: percentile(resumed, 0.5) })
    })
}

/// Microseconds for each turn, from the registration until all run again. It hangs if one is lost.
pub(crate) fn takeover_time(turns: usize) -> Result<[f64; 1]> {
    with_rig(true, move |mut rig| async move {
        let executor = rig.executor.clone();
        let starts = stream::iter(0..turns).map(|number| {
            let session = executor.session(&number.to_string());
            async move { session.send("wait").await }
        });
        starts.buffer_unordered(64).try_collect::<Vec<_>>().await?;
        for _ in 0..turns {
            rig.report().await?;
        }
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        let registered = rig.restart().await?;
        let mut last = registered;
        for _ in 0..turns {
            last = rig.report().await?;
        }
        Ok([(last - registered).as_secs_f64() * 1e6 / turns as f64])
    })
}
