//! The baseline: bare tokio-tungstenite over loopback TCP, with our frame sizes and read buffer, no
//! JSON work, and one flush for all that a read gave rise to.

use std::net::SocketAddr;
use std::time::Instant;

use futures_util::{FutureExt, SinkExt, StreamExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use crate::threads::{loopback, two_ends};
use crate::{Result, TEXT_BYTES};

/// What our frames have, with the ids of a run of this benchmark.
const EVENT_BYTES: usize = TEXT_BYTES + 349;
const ACK_BYTES: usize = 138;
const DELTA_BYTES: usize = TEXT_BYTES + 238;

type Socket = WebSocketStream<TcpStream>;

fn config() -> Option<WebSocketConfig> {
    Some(WebSocketConfig::default().read_buffer_size(16 << 10))
}

async fn connect(address: SocketAddr) -> Result<Socket> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(tokio_tungstenite::client_async_with_config("ws://local/", stream, config()).await?.0)
}

async fn accept(listener: std::net::TcpListener) -> Result<Socket> {
    let (stream, _) = TcpListener::from_std(listener)?.accept().await?;
    stream.set_nodelay(true)?;
    Ok(tokio_tungstenite::accept_async_with_config(stream, config()).await?)
}

/// Answers each of `count` frames with one of `bytes`.
async fn answer(socket: &mut Socket, bytes: usize, count: usize) -> Result<()> {
    let frame = Message::text("x".repeat(bytes));
    for _ in 0..count {
        let next = match socket.next().now_or_never() {
            Some(next) => next,
            None => {
                socket.flush().await?;
                socket.next().await
            }
        };
        next.ok_or("the peer has gone")??;
        socket.feed(frame.clone()).await?;
    }
    Ok(socket.flush().await?)
}

pub(crate) fn round_trip_rate(in_flight: usize, count: usize) -> Result<f64> {
    let (listener, address) = loopback()?;
    let sender = async move {
        let mut socket = connect(address).await?;
        let began = Instant::now();
        for _ in 0..in_flight {
            socket.feed(Message::text("x".repeat(EVENT_BYTES))).await?;
        }
        answer(&mut socket, EVENT_BYTES, count - in_flight).await?;
        socket.take(in_flight).count().await;
        Ok(count as f64 / began.elapsed().as_secs_f64())
    };
    two_ends(sender, async move { answer(&mut accept(listener).await?, ACK_BYTES, count).await })
}

/// Microseconds from before the send to after the receipt, one frame at a time.
pub(crate) fn one_way_times(count: usize) -> Result<Vec<f64>> {
    let (listener, address) = loopback()?;
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let sender = async move {
        let mut socket = connect(address).await?;
        let frame = Message::text("x".repeat(DELTA_BYTES));
        let mut times = Vec::new();
        for _ in 0..count {
            let sent = Instant::now();
            socket.send(frame.clone()).await?;
            let arrival: Instant = arrivals.recv().await.ok_or("the receiver has gone")?;
            times.push((arrival - sent).as_secs_f64() * 1e6);
        }
        Ok(times)
    };
    two_ends(sender, async move {
        let mut socket = accept(listener).await?;
        while let Some(Ok(_)) = socket.next().await {
            arrived.send(Instant::now())?;
        }
        Ok(())
    })
}
