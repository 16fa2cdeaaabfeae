//! In-process links that can be slow, cut, or silent.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_sdk::Link;
use bma_executor_sdk::harness::Harness;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, split};
use tokio::task::AbortHandle;

/// The way from one executor to whichever harness is up.
#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    harness: Option<Harness>,
    latency: Duration,
    time_per_byte: Duration,
    relays: Vec<AbortHandle>,
    /// Connections numbered below this swallow what is sent on them.
    silent_below: usize,
    /// Likewise, but only what the executor sends.
    mute_below: usize,
    connections: usize,
}

impl Network {
    /// Leads new connections to this harness, or refuses them.
    pub fn route_to(&self, harness: Option<&Harness>) {
        self.0.lock().unwrap().harness = harness.cloned();
    }

    pub fn set_latency(&self, latency: Duration) {
        self.0.lock().unwrap().latency = latency;
    }

    pub fn set_bytes_per_second(&self, rate: u32) {
        self.0.lock().unwrap().time_per_byte = Duration::from_secs(1) / rate;
    }

    /// Whether the latest connection swallows any of what is sent on it.
    pub fn is_silent(&self) -> bool {
        let state = self.0.lock().unwrap();
        state.mute_below == state.connections
    }

    pub fn connections(&self) -> usize {
        self.0.lock().unwrap().connections
    }

    pub fn cut(&self) {
        for relay in self.0.lock().unwrap().relays.drain(..) {
            relay.abort();
        }
    }

    /// The present connections stay open and carry nothing, not even a close.
    pub fn go_silent(&self) {
        let state = &mut *self.0.lock().unwrap();
        state.silent_below = state.connections;
        state.mute_below = state.connections;
    }

    /// The present connections still reach the executor, and lose all that it sends back.
    pub fn lose_receipts(&self) {
        let state = &mut *self.0.lock().unwrap();
        state.mute_below = state.connections;
    }

    pub fn link(&self) -> Link {
        let network = self.clone();
        Link::new(move || std::future::ready(network.connect()))
    }

    fn connect(&self) -> std::io::Result<tokio::io::DuplexStream> {
        let state = &mut *self.0.lock().unwrap();
        let harness = state.harness.clone().ok_or(std::io::ErrorKind::ConnectionRefused)?;
        let (executor_end, near) = duplex(1 << 16);
        let (far, harness_end) = duplex(1 << 16);
        tokio::spawn(async move { harness.accept(harness_end).await });
        let network = self.clone();
        let number = state.connections;
        let relay = tokio::spawn(async move {
            let (from_near, to_near) = split(near);
            let (from_far, to_far) = split(far);
            tokio::join!(
                network.carry(|state| number < state.mute_below, from_near, to_far),
                network.carry(|state| number < state.silent_below, from_far, to_near)
            );
        });
        state.connections += 1;
        state.relays.push(relay.abort_handle());
        Ok(executor_end)
    }

    async fn carry(
        &self,
        swallows: impl Fn(&State) -> bool,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) {
        let mut bytes = Vec::with_capacity(4096);
        let is_silent = || swallows(&self.0.lock().unwrap());
        while from.read_buf(&mut bytes).await.is_ok_and(|count| count > 0) {
            let latency = {
                let state = self.0.lock().unwrap();
                state.latency + state.time_per_byte * bytes.len() as u32
            };
            if !latency.is_zero() {
                tokio::time::sleep(latency).await;
            }
            if !is_silent() && to.write_all(&bytes).await.is_err() {
                break;
            }
            bytes.clear();
        }
        if !is_silent() {
            let _ = to.shutdown().await;
        }
    }
}
