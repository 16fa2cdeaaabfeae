//! Two harnesses on one PostgreSQL, each with a thread of its own, and the agent on a third.

use std::time::Instant;

use bma_executor_sdk::executor::{AgentError, AgentHandler, Turn};
use bma_executor_sdk::harness::store::PostgresStore;
use bma_executor_sdk::harness::{Harness, Session};
use tokio::sync::oneshot;

use crate::ours::{client, serve};
use crate::threads::{loopback, two_ends};
use crate::{Result, TEXT_BYTES, percentile};

const SENDS: usize = 200;
const MESSAGES: usize = 1000;
const DELTAS_PER_MESSAGE: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caller {
    HoldsTheSocket,
    IsElsewhere,
}

/// Streams as many messages as its input names.
struct Streamer;

impl AgentHandler for Streamer {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        let part = "x".repeat(TEXT_BYTES / DELTAS_PER_MESSAGE);
        for _ in 0..turn.text().parse()? {
            let mut message = turn.message();
            for _ in 0..DELTAS_PER_MESSAGE {
                message.push(&part);
            }
            message.finish().await?;
            turn.flush().await?;
        }
        Ok(())
    }
}

/// The seconds until `send` returns, and until a subscriber has the turn's end.
async fn time_a_turn(session: Session, messages: usize) -> Result<(f64, f64)> {
    let began = Instant::now();
    session.send(messages.to_string()).await?;
    let sent = began.elapsed();
    let mut updates = session.subscribe(0);
    while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}
    Ok((sent.as_secs_f64(), began.elapsed().as_secs_f64()))
}

async fn measure(harness: Harness) -> Result<[f64; 2]> {
    let executor = harness.wait_for("e").await?;
    let mut sends = Vec::new();
    let new_session = || executor.session(&fastrand::u64(..).to_string());
    for _ in 0..SENDS {
        sends.push(time_a_turn(new_session(), 0).await?.0 * 1e6);
    }
    Ok([percentile(sends, 0.5), MESSAGES as f64 / time_a_turn(new_session(), MESSAGES).await?.1])
}

/// The median microseconds of a `send`, and the events per second of a streaming turn.
pub(crate) fn send_and_stream(url: &str, caller: Caller) -> Result<[f64; 2]> {
    let (listener, address) = loopback()?;
    let (report, reported) = oneshot::channel();
    let other_url = url.to_owned();
    let url = url.to_owned();
    let agent =
        async move { Ok(client(&format!("ws://{address}"), "token", Streamer).run().await?) };
    let holder = async move {
        let harness = serve(PostgresStore::connect(&url).await?, listener)?;
        if caller == Caller::IsElsewhere { reported.await? } else { measure(harness).await }
    };
    if caller == Caller::HoldsTheSocket {
        return two_ends(holder, agent);
    }
    let other = std::thread::spawn(move || {
        crate::threads::block_on(async {
            let measured = measure(Harness::new(PostgresStore::connect(&other_url).await?)).await;
            report.send(measured).map_err(|_| "the holder has gone".into())
        })
    });
    let measured = two_ends(holder, agent);
    other.join().map_err(|_| "the other harness panicked")?.and(measured)
}
