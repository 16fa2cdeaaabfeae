//! A link that can be cut.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{io, mem};

use bma_executor_rpc::sync::lock;
use bma_executor_rpc::{Link, open_link};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::kill_point::KillPoint;

#[derive(Debug)]
pub(super) struct Wire {
    to_harness: Link,
    state: Mutex<State>,
    kill: Mutex<Option<Countdown>>,
}

#[derive(Debug)]
struct Countdown {
    point: KillPoint,
    points_passed: usize,
}

#[derive(Debug)]
enum State {
    DownUntil(Instant),
    Up { _relay: AbortOnDropHandle<()> },
}

impl Wire {
    pub(super) fn new(to_harness: Link) -> Arc<Self> {
        Arc::new(Self {
            to_harness,
            state: Mutex::new(State::DownUntil(Instant::now())),
            kill: Mutex::default(),
        })
    }

    pub(super) fn link(self: &Arc<Self>) -> Link {
        let wire = self.clone();
        Link::new(move || wire.clone().open())
    }

    async fn open(self: Arc<Self>) -> io::Result<tokio::io::DuplexStream> {
        if matches!(*lock(&self.state), State::DownUntil(end) if Instant::now() < end) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (mut from_harness, to_harness) = tokio::io::split(open_link(&self.to_harness).await?);
        let (ours, near) = tokio::io::duplex(64 << 10);
        let (from_agent, mut to_agent) = tokio::io::split(near);
        let wire = Arc::downgrade(&self);
        let relay = async move {
            tokio::select! {
                biased;
                _ = carry_up(&wire, from_agent, to_harness) => {}
                _ = tokio::io::copy(&mut from_harness, &mut to_agent) => {}
            }
        };
        *lock(&self.state) = State::Up { _relay: AbortOnDropHandle::new(tokio::spawn(relay)) };
        Ok(ours)
    }

    /// The points are counted from now on.
    pub(super) fn break_at(&self, point: KillPoint) {
        *lock(&self.kill) = Some(Countdown { point, points_passed: 0 });
    }

    /// Says whether the agent dies here.
    fn pass_point(&self) -> bool {
        let mut kill = lock(&self.kill);
        let Some(countdown) = kill.as_mut() else { return false };
        countdown.points_passed += 1;
        countdown.point.pass(countdown.points_passed - 1)
    }

    pub(super) fn cut(&self, outage: Duration) {
        drop(mem::replace(&mut *lock(&self.state), State::DownUntil(Instant::now() + outage)));
    }
}

/// Ends at a kill point.
async fn carry_up(
    wire: &Weak<Wire>,
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let dies = || wire.upgrade().is_some_and(|wire| wire.pass_point());
    let mut bytes = Vec::with_capacity(64 << 10);
    while from.read_buf(&mut bytes).await? > 0 && !dies() {
        to.write_all(&bytes).await?;
        bytes.clear();
        if dies() {
            // The harness reads it before it finds the link gone.
            tokio::task::yield_now().await;
            break;
        }
    }
    Ok(())
}
