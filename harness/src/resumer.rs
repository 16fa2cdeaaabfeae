//! Finds the turns that wait for an executor, and starts them again.
//!
//! Each process offers turns only to the executors whose sockets it holds. If two try the same turn,
//! the ledger's version lets one of them through.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bma_executor_rpc::sync::lock;
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::trace::{add_traceparent, traceparent_of};
use bma_executor_rpc::{Error, ErrorKind, Result};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::cluster::connection::Connection;
use crate::cluster::members::Members;
use crate::cluster::messages::RelayMessage;
use crate::cluster::offer::offer;
use crate::cluster::remote::Remote;
use crate::cluster::supply::InterruptedTurn;
use crate::executor::Executor;
use crate::ledger::entry::Record;
use crate::ledger::resumable::Reach;
use crate::ledger::resume::{self, WaitingTurn};
use crate::ledger::state::NO_EXECUTOR;
use crate::log::notices::WITHDRAWN;
use crate::platform::{Hooks, Resumption};

const MAX_WAIT: Duration = Duration::from_secs(10 * 60);
const AT_A_TIME: usize = 64;
/// For turns that an executor may yet take, as one that is full.
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

/// One wait of one turn.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Wait {
    session_id: String,
    turn_id: String,
    earlier_resumes: u32,
}

/// What came of looking at a waiting turn.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    /// It has an agent again, or has ended.
    Settled,
    NoExecutor,
    TryAgain,
}

/// One look at all waiting turns.
struct Round<'a> {
    members: &'a Arc<Members>,
    hooks: &'a dyn Hooks,
    /// When this process first saw each. Its own clock counts, so an outage of the harness costs no turn.
    waits: &'a Mutex<BTreeMap<Wait, Instant>>,
    /// The open turns of each executor, with those that this round has offered it.
    loads: Mutex<BTreeMap<String, i64>>,
}

pub(crate) async fn keep_resuming(members: Weak<Members>, hooks: Arc<dyn Hooks>) {
    let Some((on_interruption, on_chance)) = members.upgrade().map(|members| signals_of(&members))
    else {
        return;
    };
    let waits = Mutex::default();
    let mut failures = 0_u32;
    while let Some(strong) = members.upgrade() {
        let round =
            Round { members: &strong, hooks: &*hooks, waits: &waits, loads: Mutex::default() };
        let mut pause = strong.leases().round();
        if round.run().await.unwrap_or(Look::TryAgain) == Look::TryAgain {
            pause = pause.min(RETRY.delay(failures));
            failures = failures.saturating_add(1);
        } else {
            failures = 0;
        }
        drop(strong);
        let is_news = tokio::select! {
            biased;
            // Its own refused offers ring this too, and must not make it spin.
            () = on_interruption.notified(), if failures == 0 => true,
            () = on_chance.notified() => false,
            () = sleep(pause) => on_interruption.notified().now_or_never().is_some(),
        };
        if is_news && let Some(members) = members.upgrade() {
            members.fleet().post_to_all(|| RelayMessage::HasWaitingTurns);
        }
    }
}

fn signals_of(members: &Members) -> (Arc<Notify>, Arc<Notify>) {
    (members.logs().tasks().on_interrupted_turn().clone(), members.on_chance_to_resume().clone())
}

impl Round<'_> {
    async fn run(&self) -> Result<Look> {
        let storage = self.members.logs().storage();
        let waiting = storage.open_sessions(Some(NO_EXECUTOR)).await?;
        let waiting: BTreeSet<_> = waiting.into_iter().map(|(session_id, _)| session_id).collect();
        lock(self.waits).retain(|wait, _| waiting.contains(&wait.session_id));
        if waiting.is_empty() {
            return Ok(Look::Settled);
        }
        self.members.introductions(None).await?;
        for (_, holder) in storage.open_sessions(None).await? {
            *lock(&self.loads).entry(holder).or_default() += 1;
        }
        let looks = stream::iter(waiting).map(|session_id| self.look_at(session_id));
        let looks: Vec<_> = looks.buffer_unordered(AT_A_TIME).collect().await;
        let must_retry =
            looks.into_iter().any(|look| look.unwrap_or(Look::TryAgain) == Look::TryAgain);
        Ok(if must_retry { Look::TryAgain } else { Look::Settled })
    }

    async fn look_at(&self, session_id: String) -> Result<Look> {
        let logs = self.members.logs();
        let turn =
            logs.change(&session_id, |ledger, draft| resume::waiting_turn(ledger, draft)).await?;
        let Some(turn) = turn else { return Ok(Look::Settled) };
        let wait =
            Wait { session_id, turn_id: turn.start.turn_id.clone(), earlier_resumes: turn.resumes };
        let first_seen = lock(self.waits).get(&wait).copied();
        if first_seen.is_some_and(|since| since.elapsed() >= MAX_WAIT) {
            return self.give_up(&turn, "no executor took the turn up within 10 minutes").await;
        }
        lock(self.waits).entry(wait).or_insert_with(Instant::now);

        let owner = Remote::new(self.members, &turn.owner).presence();
        if turn.reach == Reach::SameExecutor
            && owner.as_ref().is_some_and(|owner| !owner.can_resume())
        {
            return self.give_up(&turn, "the executor came back, and resumes no turns").await;
        }
        let mut candidates = self.members.all();
        candidates.retain(|connection| may_take(connection, &turn));
        // The hook may mint credentials, so it is not asked again while nobody could use them.
        if first_seen.is_some() && !candidates.iter().any(|connection| self.room_on(connection) > 0)
        {
            return Ok(if candidates.is_empty() { Look::NoExecutor } else { Look::TryAgain });
        }
        let resumption = match self.ask_the_platform(&turn).await {
            Ok(Some(resumption)) => resumption,
            Ok(None) if turn.had_metadata => {
                return self
                    .give_up(&turn, "the executor is gone, and the turn's metadata with it")
                    .await;
            }
            Ok(None) if turn.reach == Reach::FilteredPool && owner.is_none() => {
                return self.give_up(&turn, "the executor is gone").await;
            }
            Ok(None) if turn.reach == Reach::FilteredPool => {
                let owner = turn.owner.clone();
                Resumption::new().filter(move |executor| *executor.id() == *owner)
            }
            Ok(None) => Resumption::new(),
            Err(error) if error.is_retryable() => return Err(error),
            Err(_) => {
                return self.give_up(&turn, "the application does not let the turn go on").await;
            }
        };
        candidates.retain(|connection| {
            resumption.admits(&Executor::new(Remote::new(self.members, connection.executor_id())))
        });
        self.offer_to_one_of(candidates, &turn, resumption).await
    }

    async fn ask_the_platform(&self, turn: &WaitingTurn) -> Result<Option<Resumption>> {
        let interrupted = InterruptedTurn {
            session_id: turn.start.session_id.clone(),
            turn_id: turn.start.turn_id.clone(),
            executor_id: turn.owner.to_string(),
            labels: turn.labels.as_map().clone(),
            is_queued: false,
        };
        let answer =
            timeout(self.members.settings().request_timeout, self.hooks.resumption(&interrupted));
        answer
            .await
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Offline, "the hook did not answer")))
    }

    async fn give_up(&self, turn: &WaitingTurn, why: &str) -> Result<Look> {
        let session_id = &turn.start.session_id;
        // It may still hold the turn.
        let owner = Remote::new(self.members, &turn.owner);
        owner.leave_notice(session_id, WITHDRAWN).await?;
        self.members
            .logs()
            .change(session_id, |ledger, draft| resume::give_up(turn, why, ledger, draft))
            .await?;
        owner.hasten_news(session_id);
        Ok(Look::Settled)
    }

    fn room_on(&self, connection: &Connection) -> i64 {
        let limit = connection.presence().and_then(|presence| presence.agent()?.max_sessions);
        let load = lock(&self.loads).get(&**connection.executor_id()).copied();
        limit.unwrap_or(i32::MAX.into()) - load.unwrap_or(0)
    }

    fn change_load(&self, connection: &Connection, change: i64) {
        *lock(&self.loads).entry(connection.executor_id().to_string()).or_default() += change;
    }

    /// Tries the owner first, and then those with the most room.
    async fn offer_to_one_of(
        &self,
        mut candidates: Vec<Arc<Connection>>,
        turn: &WaitingTurn,
        resumption: Resumption,
    ) -> Result<Look> {
        if candidates.is_empty() {
            return Ok(Look::NoExecutor);
        }
        let log = self.members.logs().open(&turn.start.session_id);
        let opening = log.read(turn.started_at + 1, 1).await?.pop().map(|entry| entry.record);
        let Some(Record::Input(opening)) = opening else {
            return self.give_up(turn, "the turn's opening input cannot be read").await;
        };
        let mut start = turn.start.clone();
        start.input.clone_from(&opening.input);
        start.input_id.clone_from(&opening.input_id);
        start.metadata = resumption.into_metadata();
        add_traceparent(&mut start, traceparent_of(&turn.start).map(str::to_owned));

        candidates.sort_by_key(|connection| {
            (*connection.executor_id() == turn.owner, self.room_on(connection))
        });
        while let Some(connection) = candidates.pop() {
            let presence = connection.presence();
            let takes_input = presence
                .is_some_and(|it| start.input.iter().all(|block| it.check_block(block).is_ok()));
            if !takes_input || self.room_on(&connection) <= 0 {
                continue;
            }
            self.change_load(&connection, 1);
            if offer(self.members, &connection, &start).await? {
                return Ok(Look::Settled);
            }
            self.change_load(&connection, -1);
        }
        Ok(Look::TryAgain)
    }
}

fn may_take(connection: &Connection, turn: &WaitingTurn) -> bool {
    let Some(presence) = connection.presence() else { return false };
    let is_owner = *connection.executor_id() == turn.owner;
    if turn.reach == Reach::SameExecutor {
        is_owner && presence.can_resume()
    } else {
        presence.can_exchange_turns() && !presence.is_draining
    }
}
