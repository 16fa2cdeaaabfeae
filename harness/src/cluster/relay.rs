//! Keeps the store's relay running, and acts on what other processes write.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bma_executor_rpc::json::to_raw;
use bma_executor_rpc::time::Backoff;
use bma_executor_rpc::{Error, ErrorKind, Result};
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};

use super::fleet::Fleet;
use super::members::Members;
use super::messages::{Failure, Question, RelayMessage};
use super::remote;
use crate::log::session_log::Live;
use crate::log::storage::Storage;
use crate::store::{Heard, Relay};
use crate::tasks::run_in_order;

/// How long after the start a call may wait to learn where its executor is.
const INTRODUCTIONS: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

pub(crate) fn start(members: &Arc<Members>) {
    let fleet = members.fleet().clone();
    let tasks = members.logs().tasks();
    tasks.spawn(keep_linked(
        Arc::downgrade(members),
        fleet.clone(),
        members.logs().storage().clone(),
    ));
    tasks.spawn(async move {
        sleep(INTRODUCTIONS).await;
        fleet.stop_awaiting(None);
    });
}

async fn keep_linked(members: Weak<Members>, fleet: Arc<Fleet>, storage: Storage) {
    /// Also when the harness stops, so that no call is left waiting.
    struct Unlink<'a>(&'a Fleet);
    impl Drop for Unlink<'_> {
        fn drop(&mut self) {
            self.0.set_peers(&[]);
        }
    }
    let relay = Relay::new(fleet.queue(), move |heard| {
        if let Some(members) = members.upgrade() {
            hear(&members, &heard);
        }
    });
    let mut failures = 0_u32;
    let mut last_cause = String::new();
    loop {
        let began = Instant::now();
        let unlink = Unlink(&fleet);
        let error = match storage.store().relay(&relay).await {
            Err(error) if !error.is_unsupported() => error,
            _ => return,
        };
        drop(unlink);
        if began.elapsed() > Duration::from_secs(60) {
            failures = 0;
            last_cause = String::new();
        }
        if std::mem::replace(&mut last_cause, error.to_string()) != last_cause {
            tracing::warn!(cause = ?last_cause, "other harness processes are out of reach");
        }
        sleep(RETRY.delay(failures)).await;
        failures = failures.saturating_add(1);
    }
}

fn hear(members: &Arc<Members>, heard: &Heard<'_>) {
    match *heard {
        Heard::Peers(peers) => {
            let (new, has_lost_any) = members.fleet().set_peers(peers);
            for peer in new {
                members.introduce_to(peer);
            }
            // It may have died between a commit and its notice.
            if has_lost_any {
                members.logs().wake(None);
            }
        }
        Heard::Letter(from, text) => match serde_json::from_str(text) {
            Ok(message) => act_on(members, from, message),
            Err(_) => tracing::warn!("a letter from another process cannot be read"),
        },
    }
}

fn act_on(members: &Arc<Members>, from: u64, message: RelayMessage) {
    let fleet = members.fleet();
    match message {
        RelayMessage::Executor(id, presence) => {
            let generation = presence.as_ref().map_or(0, |presence| presence.generation);
            if let Some(ours) = members.get(&id)
                && ours.generation() < generation
            {
                ours.close_as_replaced();
            }
            fleet.note_executor(from, id, presence);
            members.line().wake_all();
        }
        RelayMessage::AllTold => fleet.stop_awaiting(Some(from)),
        RelayMessage::Follows(topic, follows) => fleet.note_follower(from, topic, follows),
        RelayMessage::Delta(place, delta) => {
            members.logs().publish(&delta.session_id, Live::Delta(place, delta.clone()))
        }
        RelayMessage::Disconnect(id) => {
            if let Some(connection) = members.get(&id) {
                connection.close_as_drained();
            }
        }
        RelayMessage::HasNotices(id) => {
            if let Some(connection) = members.get(&id) {
                connection.on_notice().notify_one();
            }
        }
        RelayMessage::HasNews { executor_id, session_id } => {
            if let Some(connection) = members.get(&executor_id) {
                connection.ask_for_redelivery(&session_id);
            }
        }
        RelayMessage::HasWaitingTurns => members.on_chance_to_resume().notify_one(),
        RelayMessage::Ask(number, question) => {
            let members = members.clone();
            run_in_order(async move {
                let answer = answer(&members, question).await.map_err(Failure::from);
                members.fleet().post(from, &RelayMessage::Answer(number, answer));
            });
        }
        RelayMessage::Answer(number, answer) => {
            fleet.note_answer(from, number, answer.map_err(Into::into))
        }
    }
}

async fn answer(members: &Arc<Members>, question: Question) -> Result<Box<RawValue>> {
    let offline =
        || Error::new(ErrorKind::Offline, "the process no longer has what was asked of it");
    match question {
        Question::Call(request) => remote::call_here(members, request).await,
        Question::IsListed(executor_id, session_id) => to_raw(
            &members.get(&executor_id).ok_or_else(offline)?.caller(&session_id).listed_session,
        ),
        #[cfg(feature = "tools")]
        Question::Report(report) => {
            let taken = members.assignments().take(
                &report.executor_id,
                &report.method,
                report.params.get(),
            );
            to_raw(&taken.ok_or_else(offline)??)
        }
        #[cfg(not(feature = "tools"))]
        Question::Report(_) => Err(offline()),
    }
}
