//! Finds out whether `LISTEN` works, as it does not behind a pooler in transaction mode. Without it
//! processes cannot reach each other, so such a process must be the only one on its database.
//!
//! Each listener holds one advisory lock shared. A process that cannot listen holds it alone.

use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::time::Backoff;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::failure::Failure;
use super::pool::{self, Listener, PATIENCE};
use super::server::Server;

const ECHO_TIMEOUT: Duration = Duration::from_secs(5);
const IS_SHARED: &str = "SELECT pg_try_advisory_xact_lock_shared(1112359283, 2)";
/// The open transaction keeps a pooler from giving the connection to another. It takes no snapshot
/// between its statements, and so holds up no vacuum.
const TAKE_ALONE: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_try_advisory_xact_lock(1112359283, 2)";
const REMEDY: &str = "connect every harness process directly, or through a pooler in session mode";

pub(super) enum Company {
    Possible,
    /// The task holds the lock.
    None {
        _holder: AbortOnDropHandle<()>,
    },
}

impl Company {
    pub(super) async fn find_out(server: &Arc<Server>) -> Result<Self, Failure> {
        let channel = new_id("bma_echo");
        let (listener, mut notices) = Listener::open(server, &format!("LISTEN {channel}")).await?;
        let (other, _task) = pool::connect(server, None).await?;
        timeout(PATIENCE, other.batch_execute(&format!("NOTIFY {channel}"))).await??;
        if let Ok(Some(_)) = timeout(ECHO_TIMEOUT, notices.recv()).await {
            if listener.ask(IS_SHARED).await? {
                return Ok(Self::Possible);
            }
            return Err(Failure::new(format!(
                "another harness process is on a connection where LISTEN does not work; {REMEDY}"
            )));
        }
        if !listener.ask(TAKE_ALONE).await? {
            return Err(Failure::new(format!(
                "another harness process uses it, and LISTEN does not work on this connection, as behind a pooler in transaction mode; {REMEDY}"
            )));
        }
        Ok(Self::None {
            _holder: AbortOnDropHandle::new(tokio::spawn(keep_alone(server.clone(), listener))),
        })
    }

    pub(super) fn is_possible(&self) -> bool {
        matches!(self, Self::Possible)
    }
}

/// Takes the lock again whenever its connection is lost.
async fn keep_alone(server: Arc<Server>, mut holder: Listener) {
    loop {
        while holder.execute("SELECT 1").await.is_ok() {
            sleep(PATIENCE).await;
        }
        holder = loop {
            sleep(Backoff::RETRY.delay(5)).await;
            let Ok((next, _)) = Listener::open(&server, "").await else { continue };
            match next.ask(TAKE_ALONE).await {
                Ok(true) => break next,
                Ok(false) => tracing::warn!(
                    "another harness process has come, and is out of reach; {REMEDY}"
                ),
                Err(_) => {}
            }
        };
    }
}
