//! What a page of the list, a placement and a delete cost in a store of many sessions.

use std::time::{Duration, Instant};

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::store::{PostgresStore, SqliteStore};
use bma_executor_sdk::harness::{Harness, Session, SessionFilter, SessionState, UserMessage};
use bma_executor_sdk::protocol::types::{AgentCapability, EvaluatedPermissionType};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Runtime;

use crate::ours::Talker;
use crate::{Result, percentile};

const SAMPLES: usize = 50;
const CUSTOMERS: usize = 100;
/// They are all of the first customer, and spread evenly among its other sessions.
const WAITING: usize = 50;

/// Waits for an approval if it is told to `ask`.
struct Asker;

impl AgentHandler for Asker {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        if turn.text() == "ask" {
            turn.tool_call("tool", Default::default(), EvaluatedPermissionType::Ask)
                .await?
                .ask()
                .await?;
            return Ok(());
        }
        Talker(None).run_turn(turn).await
    }
}

pub(crate) struct Filled {
    harness: Harness,
    runtime: Runtime,
    _folder: tempfile::TempDir,
}

async fn await_end(session: &Session) {
    let mut updates = session.subscribe(0);
    while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}
}

impl Filled {
    /// In SQLite, or with a URL in a new schema of that database. Each session has had one turn.
    pub(crate) fn new(url: Option<&str>, count: usize) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let _folder = crate::disk::folder()?;
        let harness = runtime.block_on(async {
            let harness = match url {
                None => Harness::new(SqliteStore::open(_folder.path().join("store")).await?),
                Some(url) => {
                    Harness::new(PostgresStore::connect(&in_new_schema(url, count).await?).await?)
                }
            };
            let client =
                Client::over(harness.pair("e")).serve_agent(Asker, AgentCapability::new(true));
            tokio::spawn(client.run());
            let executor = harness.wait_for("e").await?;
            let turns = stream::iter(0..count).map(async |number| {
                let session = executor.session(&fastrand::u64(..).to_string());
                let waits = number % (count / WAITING) == 0;
                let message = UserMessage::from(if waits { "ask" } else { "1" });
                session
                    .send(message.with_label("customer", (number % CUSTOMERS).to_string()))
                    .await?;
                if !waits {
                    await_end(&session).await;
                }
                Result::Ok(())
            });
            turns.buffer_unordered(64).try_collect::<()>().await.map(|()| harness.clone())
        })?;
        Ok(Self { harness, runtime, _folder })
    }

    /// The median microseconds of each.
    pub(crate) fn times(&self) -> Result<[f64; 5]> {
        let mut times = [const { Vec::new() }; 5];
        let mut after = None;
        self.runtime.block_on(async {
            for _ in 0..SAMPLES {
                let began = Instant::now();
                after = self.harness.sessions(after.as_deref(), 50).await?.next;
                let listed = began.elapsed();
                let session = self.harness.pool().session(&fastrand::u64(..).to_string());
                session.send("1").await?;
                let placed = began.elapsed() - listed;
                await_end(&session).await;
                let began = Instant::now();
                session.delete().await?;
                let deleted = began.elapsed();
                let of =
                    |customer: usize| SessionFilter::new().label("customer", customer.to_string());
                let filtered = self.time_a_page(of(fastrand::usize(..CUSTOMERS))).await?;
                let inbox = self.time_a_page(of(0).state(SessionState::Waiting)).await?;
                for (times, time) in
                    times.iter_mut().zip([listed, placed, deleted, filtered, inbox])
                {
                    times.push(time.as_secs_f64() * 1e6);
                }
            }
            Ok(times.map(|times| percentile(times, 0.5)))
        })
    }

    async fn time_a_page(&self, filter: SessionFilter) -> Result<Duration> {
        let began = Instant::now();
        let page = self.harness.find_sessions(&filter, None, WAITING).await?;
        if page.sessions.len() == WAITING {
            Ok(began.elapsed())
        } else {
            Err("the page is short".into())
        }
    }
}

async fn in_new_schema(url: &str, count: usize) -> Result<String> {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    let name = format!("bench_{count}");
    client
        .batch_execute(&format!("DROP SCHEMA IF EXISTS {name} CASCADE; CREATE SCHEMA {name}"))
        .await?;
    Ok(format!("{url}{}options=-csearch_path%3D{name}", if url.contains('?') { '&' } else { '?' }))
}
