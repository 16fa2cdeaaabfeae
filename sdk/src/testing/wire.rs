//! A link that can be cut.

use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, mem};

use bma_executor_rpc::sync::lock;
use bma_executor_rpc::{Link, open_link};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

#[derive(Debug)]
pub(super) struct Wire {
    to_harness: Link,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    DownUntil(Instant),
    Up { _relay: AbortOnDropHandle<()> },
}

impl Wire {
    pub(super) fn new(to_harness: Link) -> Arc<Self> {
        Arc::new(Self { to_harness, state: Mutex::new(State::DownUntil(Instant::now())) })
    }

    pub(super) fn link(self: &Arc<Self>) -> Link {
        let wire = self.clone();
        Link::new(move || wire.clone().open())
    }

    async fn open(self: Arc<Self>) -> io::Result<tokio::io::DuplexStream> {
        if matches!(*lock(&self.state), State::DownUntil(end) if Instant::now() < end) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let mut far = open_link(&self.to_harness).await?;
        let (ours, mut near) = tokio::io::duplex(64 << 10);
        let relay = async move { drop(tokio::io::copy_bidirectional(&mut near, &mut far).await) };
        *lock(&self.state) = State::Up { _relay: AbortOnDropHandle::new(tokio::spawn(relay)) };
        Ok(ours)
    }

    pub(super) fn cut(&self, outage: Duration) {
        drop(mem::replace(&mut *lock(&self.state), State::DownUntil(Instant::now() + outage)));
    }
}
