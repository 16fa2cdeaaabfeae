//! An agent under test, as a client on a link that can be cut.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use tokio_util::task::AbortOnDropHandle;

use super::kill_point::KillPoint;
use super::wire::Wire;
use crate::executor::{AgentHandler, Client, ClientHandle, Summarize};
use crate::harness::Harness;
use crate::protocol::types::AgentCapability;

pub(super) struct Agent {
    executor_id: String,
    client: ClientHandle,
    /// What takes its place at a kill point.
    successor: Option<(KillPoint, ClientHandle)>,
    wire: Arc<Wire>,
    running: AbortOnDropHandle<Result<()>>,
    compactor: Option<Summarize>,
}

debug_as!(Agent, |it| executor_id: it.executor_id);

/// What an agent's successor takes over from it.
pub(super) struct Setup {
    capability: AgentCapability,
    compactor: Option<Summarize>,
}

impl Setup {
    pub(super) fn for_agent(self, agent: impl AgentHandler) -> impl FnOnce(Client) -> Client {
        move |client| {
            let client = client.serve_agent(agent, self.capability);
            match self.compactor {
                Some(summarize) => client.compact_with(move |compaction| summarize(compaction)),
                None => client,
            }
        }
    }
}

fn client_on(wire: &Arc<Wire>) -> Client {
    let soon = Duration::from_millis(10);
    Client::over(wire.link()).reconnect_backoff(soon, soon * 10)
}

impl Agent {
    /// Returns once it is connected.
    pub(super) async fn start(
        harness: &Harness,
        executor_id: String,
        set_up: impl FnOnce(Client) -> Client,
    ) -> Result<Self> {
        let wire = Wire::new(harness.pair(&executor_id));
        let client = set_up(client_on(&wire));
        let handle = client.handle();
        let compactor = client.compactor();
        let agent = Self::connect(harness, executor_id, wire, handle, client.run()).await?;
        Ok(Self { compactor, ..agent })
    }

    /// The same, with a second client that starts when the first is killed.
    pub(super) async fn start_to_be_killed(
        harness: &Harness,
        executor_id: String,
        point: KillPoint,
        set_up: impl Fn(Client) -> Client,
    ) -> Result<Self> {
        let wire = Wire::new(harness.pair(&executor_id));
        let first = set_up(client_on(&wire));
        let second = set_up(client_on(&wire));
        let handle = first.handle();
        let successor = Some((point.clone(), second.handle()));
        let death = point.clone();
        let lives = async move {
            tokio::select! {
                biased;
                () = death.reached() => {}
                ended = first.run() => return ended,
            }
            second.run().await
        };
        let agent = Self::connect(harness, executor_id, wire, handle, lives).await?;
        agent.wire.break_at(point);
        Ok(Self { successor, ..agent })
    }

    async fn connect(
        harness: &Harness,
        executor_id: String,
        wire: Arc<Wire>,
        client: ClientHandle,
        run: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<Self> {
        let mut running = AbortOnDropHandle::new(tokio::spawn(run));
        tokio::select! {
            biased;
            connected = harness.wait_for(&executor_id) => {
                connected?;
            }
            ended = &mut running => {
                ended.unwrap_or(Ok(()))?;
                return Err(Error::new(ErrorKind::Stopped, "the client stopped before it connected"));
            }
        }
        Ok(Self { executor_id, client, successor: None, wire, running, compactor: None })
    }

    pub(super) fn executor_id(&self) -> &str {
        &self.executor_id
    }

    pub(super) fn client(&self) -> &ClientHandle {
        match &self.successor {
            Some((point, successor)) if point.is_reached() => successor,
            _ => &self.client,
        }
    }

    pub(super) fn setup(&self) -> Setup {
        let declared = self.client.uplink().capabilities(|all| all.agent.clone());
        let capability = declared.map_or_else(|| AgentCapability::new(true), |agent| *agent);
        Setup { capability, compactor: self.compactor.clone() }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.running.is_finished()
    }

    /// Returns once the harness has noticed.
    pub(super) async fn cut_link(&self, harness: &Harness, outage: Duration) {
        self.wire.cut(outage);
        while harness.executor(&self.executor_id).is_connected() {
            tokio::task::yield_now().await;
        }
    }

    pub(super) async fn kill(&self, harness: &Harness) {
        self.running.abort();
        self.cut_link(harness, Duration::from_secs(3600)).await;
        while !self.has_stopped() {
            tokio::task::yield_now().await;
        }
    }
}
