//! Links between the processes of one database, over LISTEN and NOTIFY.
//!
//! A process has a row with its public key, and its listener holds the advisory lock of its id. Any
//! role can notify, so a notice is trusted only if it opens with a key from that table.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use bma_executor_rpc::sync::lock;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use tokio_postgres::Notification;

use super::envelope::{Channel, Keys, Parts};
use super::failure::Failure;
use super::pool::{Listener, PATIENCE, Pool};
use super::server::Server;
use crate::store::relay::{Letter, Relay};

const NOTIFY: &str = "SELECT pg_notify($1, '')";
/// A notice on it says that the table has changed.
const EVERYONE: &str = "bma_processes";
/// Whoever's lock is free has gone. Its row goes too, so that taking the lock cannot bring it back.
const ROLL_CALL: &str = "
    WITH gone AS (DELETE FROM bma_processes WHERE pg_try_advisory_xact_lock_shared(id) RETURNING id)
    SELECT id, public_key FROM bma_processes WHERE id NOT IN (SELECT id FROM gone)";
/// Gives no row if the receiver has gone.
const SEND: &str = "
    SELECT count(pg_notify('bma_' || $1::bigint, part)) FROM unnest($2::text[]) AS part
    WHERE (SELECT NOT pg_try_advisory_xact_lock_shared($1)) HAVING count(*) > 0";
/// How soon the death of another process is seen, if nothing is sent to it.
const ROLL_CALL_PAUSE: Duration = Duration::from_millis(500);
const ECHO_TIMEOUT: Duration = Duration::from_secs(5);

struct Links<'a> {
    pool: &'a Pool,
    relay: &'a Relay,
    keys: Keys,
    channels: Mutex<BTreeMap<u64, Channel>>,
    on_bounce: Notify,
}

/// Ends when a letter may have been lost. The next run has a new id and a new key.
pub(super) async fn run(server: &Server, pool: &Pool, relay: &Relay) -> Result<(), Failure> {
    let keys = Keys::new();
    let id = keys.id().cast_signed();
    let own = format!("bma_{}", keys.id());
    let (listener, mut notices) = Listener::open(server, &format!("LISTEN {own}")).await?;
    pool.query(NOTIFY, &[&own]).await?;
    if timeout(ECHO_TIMEOUT, notices.recv()).await.is_err() {
        return Err(Failure::new(
            "LISTEN does not work on this connection, as behind a pooler in transaction mode",
        ));
    }
    listener.execute(&format!("LISTEN {EVERYONE}; SELECT pg_advisory_lock({id})")).await?;
    let join =
        "WITH joined AS (INSERT INTO bma_processes VALUES ($1, $2)) SELECT pg_notify($3, '')";
    pool.write(join, &[&id, &keys.public_key().as_slice(), &EVERYONE]).await?;

    let links =
        Links { pool, relay, keys, channels: Default::default(), on_bounce: Default::default() };
    let stay_alive = async {
        loop {
            sleep(PATIENCE).await;
            listener.check().await?;
        }
    };
    tokio::select! {
        failed = links.receive(notices) => failed,
        failed = links.send() => failed,
        failed = stay_alive => failed,
    }
}

impl Links<'_> {
    async fn call_the_roll(&self) -> Result<(), Failure> {
        let mut present = BTreeMap::<u64, Vec<u8>>::new();
        for row in self.pool.write(ROLL_CALL, &[]).await? {
            present.insert(row.try_get::<_, i64>(0)?.cast_unsigned(), row.try_get(1)?);
        }
        present
            .remove(&self.keys.id())
            .ok_or_else(|| Failure::new("the server has lost our listener"))?;
        let mut channels = lock(&self.channels);
        let channel = |(id, key): (u64, Vec<u8>)| {
            Some((id, channels.remove(&id).or_else(|| self.keys.channel_to(id, &key))?))
        };
        *channels = present.into_iter().filter_map(channel).collect();
        let peers: Vec<_> = channels.keys().copied().collect();
        drop(channels);
        self.relay.set_peers(&peers);
        Ok(())
    }

    /// A process announces itself before it writes to anyone, so its key is known by then.
    async fn receive(&self, mut notices: mpsc::Receiver<Notification>) -> Result<(), Failure> {
        let mut parts = Parts::default();
        loop {
            self.call_the_roll().await?;
            let is_alone = lock(&self.channels).is_empty();
            let mut pause = std::pin::pin!(sleep(ROLL_CALL_PAUSE));
            loop {
                let notice = tokio::select! {
                    () = self.on_bounce.notified() => break,
                    () = &mut pause, if !is_alone => break,
                    notice = notices.recv() => notice.ok_or_else(|| Failure::new("the listener's connection closed"))?,
                };
                if notice.channel() == EVERYONE {
                    break;
                } else if let Some((from, envelope)) =
                    parts.add(notice.process_id(), notice.payload())
                {
                    let letters =
                        lock(&self.channels).get_mut(&from).and_then(|it| it.open(&envelope));
                    for text in letters.iter().flatten() {
                        self.relay.receive(from, text);
                    }
                }
            }
        }
    }

    async fn send(&self) -> Result<(), Failure> {
        loop {
            let mut by_receiver = BTreeMap::<u64, Vec<Letter>>::new();
            for letter in self.relay.outgoing().await {
                by_receiver.entry(letter.to()).or_default().push(letter);
            }
            for (to, letters) in by_receiver {
                let texts: Vec<_> = letters.iter().map(Letter::text).collect();
                let parts = lock(&self.channels).get_mut(&to).and_then(|it| it.seal(&texts));
                if self.pool.query(SEND, &[&to.cast_signed(), &parts]).await?.is_empty() {
                    for letter in letters {
                        letter.bounce();
                    }
                    self.on_bounce.notify_one();
                }
            }
        }
    }
}
