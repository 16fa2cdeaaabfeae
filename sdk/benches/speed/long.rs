//! A history after a compaction, and a stored file on its way to the agent.

use std::time::Instant;

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Compaction, Turn};
use bma_executor_sdk::harness::store::SqliteStore;
use bma_executor_sdk::harness::{CompactOptions, Session, UserMessage};
use bma_executor_sdk::protocol::types::AgentCapability;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::disk::folder;
use crate::ours::{Talker, serve};
use crate::threads::{loopback, two_ends};
use crate::{Result, percentile};

const FILE_BYTES: usize = 32 << 20;

/// Tells when it began to fetch what it was asked for, and when it had it.
struct Reader(mpsc::UnboundedSender<[Instant; 2]>);

impl AgentHandler for Reader {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        let began = Instant::now();
        let is_whole = match turn.text().as_str() {
            "history" => !turn.history().await?.is_empty(),
            "file" => turn.file(&turn.params().input[1]).await?.len() == FILE_BYTES,
            _ => return Talker(None).run_turn(turn).await,
        };
        is_whole.then_some(()).ok_or("something is missing")?;
        Ok(self.0.send([began, Instant::now()])?)
    }
}

async fn run_turn(session: &Session, message: impl Into<UserMessage>) -> Result<()> {
    let mut updates = session.subscribe(session.pending().await?.next_position);
    session.send(message).await?;
    while updates.next().await.is_some_and(|update| update.turn_outcome().is_none()) {}
    Ok(())
}

/// Runs `measure` on a session of a SQLite store, with the reports of its [`Reader`].
fn with_reader<Time: Future<Output = Result<f64>> + Send>(
    measure: impl FnOnce(Session, mpsc::UnboundedReceiver<[Instant; 2]>) -> Time + Send + 'static,
) -> Result<[f64; 1]> {
    let (listener, address) = loopback()?;
    let (report, reports) = mpsc::unbounded_channel();
    let agent = async move {
        let client = Client::direct(format!("ws://{address}"), "token")
            .proxy(None)
            .event_window(128)
            .serve_agent(Reader(report), AgentCapability::new(true).with_file_inputs(true))
            .compact_with(|_: Compaction| async { Ok("x".repeat(2000)) });
        Ok(client.run().await?)
    };
    let harness = async move {
        let folder = folder()?;
        let harness = serve(SqliteStore::open(folder.path().join("store")).await?, listener)?;
        Ok([measure(harness.wait_for("e").await?.session("s"), reports).await?])
    };
    two_ends(harness, agent)
}

/// Microseconds from `send` until the agent has its history.
pub(crate) fn time_after_compaction(earlier_events: usize) -> Result<[f64; 1]> {
    with_reader(move |session, mut reports| async move {
        for _ in 0..10 {
            run_turn(&session, (earlier_events / 10).to_string()).await?;
        }
        session.compact(CompactOptions::new()).await?;
        let mut times = Vec::new();
        for _ in 0..20 {
            let sent = Instant::now();
            run_turn(&session, "history").await?;
            let [_, done] = reports.try_recv()?;
            times.push((done - sent).as_secs_f64() * 1e6);
        }
        Ok(percentile(times, 0.5))
    })
}

/// Milliseconds for `turn.file`.
pub(crate) fn file_time() -> Result<[f64; 1]> {
    with_reader(|session, mut reports| async move {
        let message = UserMessage::from("file").with_file("f", "a/b", vec![7; FILE_BYTES]);
        run_turn(&session, message).await?;
        let [began, done] = reports.try_recv()?;
        Ok((done - began).as_secs_f64() * 1e3)
    })
}

/// Milliseconds for an HTTP download of as many bytes, from memory into memory.
pub(crate) fn bare_download_time() -> Result<[f64; 1]> {
    let (listener, address) = loopback()?;
    let content = vec![7_u8; FILE_BYTES];
    let server = async move {
        let mut stream = BufReader::new(TcpListener::from_std(listener)?.accept().await?.0);
        while stream.read_line(&mut String::new()).await? > 2 {}
        stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n").await?;
        stream.write_all(&content).await?;
        stream.shutdown().await?;
        std::future::pending().await
    };
    let client = async move {
        let began = Instant::now();
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        let received = stream.read_to_end(&mut Vec::with_capacity(FILE_BYTES + 1024)).await?;
        (received > FILE_BYTES).then_some(()).ok_or("the download is short")?;
        Ok([began.elapsed().as_secs_f64() * 1e3])
    };
    two_ends(client, server)
}
