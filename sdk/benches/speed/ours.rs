//! A real agent and a real harness, over loopback TCP.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bma_executor_sdk::executor::{AgentError, AgentHandler, Client, Turn};
use bma_executor_sdk::harness::store::MemoryStore;
use bma_executor_sdk::harness::{AgentPlatform, Harness, Update};
use bma_executor_sdk::protocol::types::{AgentCapability, EventDeltaType, ReadInput};
use bma_executor_sdk::tools::Read;
use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};

use crate::threads::{loopback, two_ends};
use crate::{Result, TEXT_BYTES};

#[derive(Clone)]
pub(crate) struct Load {
    pub(crate) sessions: usize,
    /// For each session.
    pub(crate) events: usize,
    pub(crate) window: usize,
    pub(crate) round_trip: Duration,
    pub(crate) outbox: Option<PathBuf>,
}

impl Load {
    pub(crate) fn new(sessions: usize, events: usize) -> Self {
        Self { sessions, events, window: 1, round_trip: Duration::ZERO, outbox: None }
    }
}

/// Says as many messages as its input names, and reports once they are acked.
pub(crate) struct Talker(pub(crate) Option<mpsc::UnboundedSender<Instant>>);

impl AgentHandler for Talker {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        let text = "x".repeat(TEXT_BYTES);
        for _ in 0..turn.text().parse()? {
            turn.say(&text).await?;
        }
        if let Some(done) = &self.0 {
            turn.flush().await?;
            done.send(Instant::now())?;
        }
        Ok(())
    }
}

pub(crate) fn client(url: &str, token: &str, agent: impl AgentHandler) -> Client {
    Client::direct(url, token).proxy(None).serve_agent(agent, AgentCapability::new(true))
}

pub(crate) fn serve(
    platform: impl AgentPlatform,
    listener: std::net::TcpListener,
) -> Result<Harness> {
    let harness = Harness::builder(platform).token("token", "e").build()?;
    harness.serve(TcpListener::from_std(listener)?)?;
    Ok(harness)
}

/// From the first `send` to the last ack.
pub(crate) fn event_rate<P: AgentPlatform>(
    platform: impl Future<Output = Result<P>> + Send + 'static,
    load: &Load,
) -> Result<f64> {
    let (listener, mut address) = loopback()?;
    let (done, mut finished) = mpsc::unbounded_channel();
    let Load { sessions, events, window, round_trip, outbox } = load.clone();
    let agent = async move {
        if !round_trip.is_zero() {
            address = slow_path(address, round_trip / 2).await?;
        }
        let client =
            client(&format!("ws://{address}"), "token", Talker(Some(done))).event_window(window);
        Ok(outbox.into_iter().fold(client, Client::outbox_file).run().await?)
    };
    let harness = async move {
        let executor = serve(platform.await?, listener)?.wait_for("e").await?;
        let run = fastrand::u32(..);
        let sessions: Vec<_> =
            (0..sessions).map(|n| executor.session(&format!("{run:08x}-{n:02}"))).collect();
        let began = Instant::now();
        try_join_all(sessions.iter().map(|session| session.send(events.to_string()))).await?;
        let mut ended = began;
        for _ in &sessions {
            ended = finished.recv().await.ok_or("the agent has gone")?;
        }
        Ok((sessions.len() * events) as f64 / (ended - began).as_secs_f64())
    };
    two_ends(harness, agent)
}

/// Listens for one connection, and passes it on to `to` with a delay each way.
async fn slow_path(to: SocketAddr, delay: Duration) -> Result<SocketAddr> {
    async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) -> Result<()> {
        let (sender, mut under_way) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
        tokio::spawn(async move {
            while let Some((due, bytes)) = under_way.recv().await {
                tokio::time::sleep_until(due.into()).await;
                let _ = to.write_all(&bytes).await;
            }
        });
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = from.read(&mut buffer).await? {
            sender.send((Instant::now() + delay, buffer[..count].to_vec()))?;
        }
        Ok(())
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let near = listener.accept().await?.0;
        let far = TcpStream::connect(to).await?;
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let (from_near, to_near) = near.into_split();
        let (from_far, to_far) = far.into_split();
        tokio::try_join!(carry(from_near, to_far, delay), carry(from_far, to_near, delay))
    });
    Ok(address)
}

struct Streamer {
    count: usize,
    arrivals: Mutex<mpsc::UnboundedReceiver<Instant>>,
    report: mpsc::UnboundedSender<Vec<f64>>,
}

impl AgentHandler for Streamer {
    async fn run_turn(&self, turn: Turn) -> std::result::Result<(), AgentError> {
        let id = turn.next_event_id();
        let text = "x".repeat(TEXT_BYTES);
        let mut times = Vec::new();
        let mut arrivals = self.arrivals.lock().await;
        turn.flush().await?;
        for _ in 0..self.count {
            let sent = Instant::now();
            turn.delta(&id, EventDeltaType::AgentMessage, 0, &text);
            let arrival = arrivals.recv().await.ok_or("the subscriber has gone")?;
            times.push((arrival - sent).as_secs_f64() * 1e6);
        }
        Ok(self.report.send(times)?)
    }
}

/// Microseconds from before `Turn::delta` to after `Subscription::next`, one delta at a time.
pub(crate) fn delta_times(count: usize) -> Result<Vec<f64>> {
    let (listener, address) = loopback()?;
    let (arrived, arrivals) = mpsc::unbounded_channel();
    let (report, mut reports) = mpsc::unbounded_channel();
    let streamer = Streamer { count, arrivals: Mutex::new(arrivals), report };
    let agent =
        async move { Ok(client(&format!("ws://{address}"), "token", streamer).run().await?) };
    let harness = async move {
        let session =
            serve(MemoryStore::new(), listener)?.wait_for("e").await?.session("00000000-00");
        let mut updates = session.subscribe(0);
        session.send("go").await?;
        while let Some(update) =
            updates.next().await.filter(|update| update.turn_outcome().is_none())
        {
            if let Update::Delta(_) = update {
                arrived.send(Instant::now())?;
            }
        }
        Ok(reports.try_recv()?)
    };
    two_ends(harness, agent)
}

/// Microseconds for each call of a tool that does nothing, from call to result, one at a time.
pub(crate) fn tool_call_time(count: usize) -> Result<f64> {
    let (listener, address) = loopback()?;
    let client = Client::direct(format!("ws://{address}"), "token").proxy(None);
    let executor =
        async { Ok(client.serve_tool::<Read>(async |_, _| Ok(Vec::new())).run().await?) };
    let harness = async move {
        let session = serve(MemoryStore::new(), listener)?.wait_for("e").await?.assign("s").await?;
        let began = Instant::now();
        for _ in 0..count {
            session.call::<Read>(ReadInput::new("a")).await?;
        }
        Ok(began.elapsed().as_secs_f64() * 1e6 / count as f64)
    };
    two_ends(harness, executor)
}
