//! An agent's history from a SQLite store, against reading the same entries from that store.

use std::time::Instant;

use bma_executor_sdk::executor::{AgentError, AgentHandler, Turn};
use bma_executor_sdk::harness::store::{SqliteStore, Store};
use bma_executor_sdk::harness::{Harness, Record};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::Result;
use crate::disk::folder;
use crate::ours::{Talker, client};
use crate::threads::{loopback, two_ends};

/// Fills the log in its first turn, and times the history in its second.
struct Recaller(mpsc::UnboundedSender<f64>);

impl AgentHandler for Recaller {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        if !turn.is_continuation() {
            return Talker(None).run_turn(turn).await;
        }
        let began = Instant::now();
        let history = turn.history().await?;
        let time = began.elapsed();
        (history.len() > turn.text().parse()?).then_some(()).ok_or("the history is short")?;
        Ok(self.0.send(time.as_secs_f64() * 1e3)?)
    }
}

/// Milliseconds for `turn.history()`, and for `Store::read` with each entry decoded.
pub(crate) fn times(entries: usize) -> Result<[f64; 2]> {
    let (listener, address) = loopback()?;
    let (report, mut reports) = mpsc::unbounded_channel();
    let agent = async move {
        Ok(client(&format!("ws://{address}"), "token", Recaller(report))
            .event_window(128)
            .run()
            .await?)
    };
    let harness = async move {
        let folder = folder()?;
        let store = SqliteStore::open(folder.path().join("store")).await?;
        let harness = Harness::builder(store.clone()).token("token", "e").build()?;
        harness.serve(TcpListener::from_std(listener)?)?;
        let session = harness.wait_for("e").await?.session("s");
        for _ in 0..2 {
            let mut updates = session.subscribe(session.pending().await?.next_position);
            session.send(entries.to_string()).await?;
            while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}
        }
        let began = Instant::now();
        let mut log = Vec::new();
        while log.len() < entries {
            let page = store.read("session:s", log.len() as u64, 500).await?;
            (!page.is_empty()).then_some(()).ok_or("the log is short")?;
            log.extend(page.iter().map(Record::from_json));
        }
        Ok([reports.try_recv()?, began.elapsed().as_secs_f64() * 1e3])
    };
    two_ends(harness, agent)
}
