//! The ledger itself: who owns a session, what is acked, and what is open.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::draft::{Draft, input_key};
use super::entry::{Record, StartedTurn, StoredEvent};
use super::times::Times;
use super::turns::{Doubt, OpenTurns};
use super::waits::{WaitKind, Waits};
use crate::error::{Error, ErrorKind, Result};
use crate::json::{Unknown, to_json};
use crate::protocol::types::{
    InteractionCancelReason, JsonRpcErrorCode as Code, SessionEndedParams,
};

const FORMAT: u32 = 1;
const MAX_EARLIER_OWNERS: usize = 8;
/// An event of a turn from before so many closes is refused.
const SEARCHED_CONVERSATIONS: u64 = 8;
/// An executor remembers 1,024 turns, and a turn has three entries at least.
const REMEMBERED_ENTRIES: u64 = 3 * 1024;
const CAME_BACK_WITHOUT: &str = "the executor came back without the session";
pub(super) const INPUT_IN_DOUBT: &str = "it is unknown whether the agent took a message";

/// An executor's connection, as far as one session is concerned.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'a> {
    pub(crate) executor_id: &'a Arc<str>,
    /// Rises with each registration of this executor, in any process.
    pub(crate) generation: u64,
    /// Whether it named the session when it registered.
    pub(crate) listed_session: bool,
    /// The same for all connections of one process of the executor.
    pub(crate) process: u64,
    /// How long an executor remembers a session while it is offline.
    pub(crate) lease: Duration,
}

/// A session's stored state, and part of every store's format. Most events change only the two
/// counters, so the rest is shared among clones and keeps its JSON.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Ledger {
    acked: i64,
    next_position: u64,
    #[serde(skip)]
    rest: Arc<Rest>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Rest {
    #[serde(skip)]
    json: OnceLock<String>,
    owner: Option<Arc<str>>,
    /// The owner's latest connection to have touched the session.
    generation: u64,
    /// The process behind that connection.
    #[serde(skip_serializing_if = "is_default")]
    process: u64,
    /// The latest connection that registered without the session.
    #[serde(skip_serializing_if = "is_default")]
    lost_at: u64,
    /// Whether the owner has yet to accept a turn.
    #[serde(skip_serializing_if = "is_default")]
    is_on_trial: bool,
    /// The executors that had this conversation before, and may still hold something for it.
    #[serde(skip_serializing_if = "is_default")]
    earlier_owners: Vec<Arc<str>>,
    /// The owner may have forgotten the turns that started before this position.
    #[serde(skip_serializing_if = "is_default")]
    remembered_from: u64,
    /// Sequences and event ids count within an epoch.
    epoch: u64,
    /// Turn ids count anew after each close, whoever asked for it.
    #[serde(skip_serializing_if = "is_default")]
    conversation: u64,
    /// The position after the last close that the application asked for. Release 0.1 drops it.
    #[serde(skip_serializing_if = "is_default")]
    history_start: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    was_last_close_asked: bool,
    #[serde(skip_serializing_if = "is_default")]
    closure: Closure,
    /// The attempt that asked for the close, unless there was more than one.
    #[serde(skip_serializing_if = "is_default")]
    close_attempt: Option<Arc<str>>,
    /// Whether a `session.ended` for a conversation that is already closed may still come.
    #[serde(skip_serializing_if = "is_default")]
    expects_ended: bool,
    #[serde(skip_serializing_if = "is_default")]
    session_ref: Option<Arc<str>>,
    /// A turn that has ended in the log, and may still be running on its executor.
    #[serde(skip_serializing_if = "is_default")]
    abandoned_turn: Option<Arc<str>>,
    /// The abandoned turns of earlier owners, each after its executor.
    #[serde(skip_serializing_if = "is_default")]
    stranded_turns: Vec<(Arc<str>, Arc<str>)>,
    #[serde(skip_serializing_if = "OpenTurns::is_empty")]
    turns: OpenTurns,
    #[serde(skip_serializing_if = "Waits::is_empty")]
    waits: Waits,
    /// Only read: [`Ledger::to_json`] writes it.
    #[serde(skip_serializing)]
    format: u32,
    #[serde(flatten)]
    times: Times,
    #[serde(flatten)]
    unknown: Unknown,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Closure {
    #[default]
    Open,
    /// A close was sent, for this reason.
    Asked(Arc<str>),
    Closed,
}

fn turn_key(conversation: u64, turn_id: &str) -> String {
    format!("turn:{conversation}:{turn_id}")
}

fn push_bounded<T>(list: &mut Vec<T>, item: Option<T>, limit: usize) {
    list.extend(item);
    list.drain(..list.len().saturating_sub(limit));
}

impl PartialEq for Ledger {
    fn eq(&self, other: &Self) -> bool {
        (self.acked, self.next_position) == (other.acked, other.next_position)
            && (Arc::ptr_eq(&self.rest, &other.rest) || self.rest_json() == other.rest_json())
    }
}

impl Ledger {
    pub(crate) fn parse(state: &str) -> Result<Self> {
        let parts =
            serde_json::from_str(state).and_then(|it| Ok((it, serde_json::from_str(state)?)));
        let Ok((ledger, mut rest @ Rest { format: FORMAT, .. })): Result<(Self, _), _> = parts
        else {
            return Err(Error::new(ErrorKind::Storage, "a session's state is damaged, or too new"));
        };
        // Release 0.1 kept an earlier owner's `lost_at`, and noted no position.
        if rest.lost_at != 0 && rest.remembered_from == 0 {
            rest.remembered_from = ledger.next_position;
        }
        rest.lost_at = rest.lost_at.min(rest.generation);
        let known = ["acked", "next_position", "may_have_returned", "unanswered_inputs"];
        rest.unknown.retain(|name, _| !known.contains(&name.as_str()));
        Ok(Self { rest: rest.into(), ..ledger })
    }

    fn rest_json(&self) -> &str {
        self.rest
            .json
            .get_or_init(|| format!(r#","format":{FORMAT},{}"#, &to_json(&self.rest)[1..]))
    }

    pub(crate) fn to_json(&self) -> String {
        let (mut acked, mut next) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (acked, next) = (acked.format(self.acked), next.format(self.next_position));
        [r#"{"acked":"#, acked, r#","next_position":"#, next, self.rest_json()].concat()
    }

    fn edit(&mut self) -> &mut Rest {
        let rest = Arc::make_mut(&mut self.rest);
        rest.json.take();
        rest
    }

    pub(crate) fn next_position(&self) -> u64 {
        self.next_position
    }

    pub(crate) fn take_in(&mut self, draft: &Draft<'_>) {
        self.next_position = draft.next_position();
    }

    pub(crate) fn times(&self) -> Times {
        self.rest.times
    }

    /// Ends a step that changed `earlier`, or made the session. Gives the time if it has moved.
    pub(crate) fn note_activity(&mut self, earlier: Option<&Self>, now: u64) -> Option<u64> {
        self.edit().times = match earlier {
            None => Times::beginning(now),
            Some(earlier) if earlier.next_position == self.next_position => return None,
            Some(earlier) => {
                self.times().after_entries(now, Arc::ptr_eq(&self.rest, &earlier.rest))?
            }
        };
        Some(self.times().active_at())
    }

    /// The epoch, and the highest sequence that is acked in it.
    pub(crate) fn numbering(&self) -> (u64, i64) {
        (self.rest.epoch, self.acked)
    }

    pub(crate) fn ack_next(&mut self) -> i64 {
        self.acked += 1;
        self.acked
    }

    pub(crate) fn turns(&self) -> &OpenTurns {
        &self.rest.turns
    }

    pub(crate) fn turns_mut(&mut self) -> &mut OpenTurns {
        &mut self.edit().turns
    }

    pub(crate) fn waits(&self) -> &Waits {
        &self.rest.waits
    }

    pub(crate) fn waits_mut(&mut self) -> &mut Waits {
        &mut self.edit().waits
    }

    /// Says whether it was waiting.
    pub(crate) fn end_wait(&mut self, id: &str, kind: WaitKind) -> bool {
        let was_waiting = self.waits().find(id, kind).is_some();
        if was_waiting {
            self.waits_mut().end(id, kind);
        }
        was_waiting
    }

    /// Whether an answer or an input may not have reached the agent.
    pub(crate) fn owes_the_agent(&self) -> bool {
        self.waits().undelivered_answers().next().is_some()
            || self.turns().inputs_in_doubt(&[]).next().is_some()
    }

    pub(crate) fn owner(&self) -> Option<&Arc<str>> {
        self.rest.owner.as_ref()
    }

    pub(crate) fn is_owner_on_trial(&self) -> bool {
        self.rest.is_on_trial
    }

    pub(crate) fn earlier_owners(&self) -> &[Arc<str>] {
        &self.rest.earlier_owners
    }

    /// The list is one short of full while the session is back with one of them.
    pub(crate) fn may_have_forgotten_owners(&self) -> bool {
        self.rest.earlier_owners.len() + 1 >= MAX_EARLIER_OWNERS
    }

    /// The owner, while an open turn keeps the session from moving.
    pub(crate) fn holder(&self) -> Option<&Arc<str>> {
        self.owner().filter(|_| self.turns().hold_the_session())
    }

    /// Whether a delta of this turn, on this connection, is a preview of what is yet to be stored.
    pub(crate) fn expects_delta(&self, caller: Caller<'_>, turn_id: &str) -> bool {
        self.owner() == Some(caller.executor_id)
            && self.rest.generation <= caller.generation
            && self.turns().is_open(turn_id)
    }

    /// Checks that the caller owns the session, and takes note of a new connection of its.
    pub(crate) fn attach(&mut self, caller: Caller<'_>, draft: &mut Draft<'_>) -> Result<()> {
        let owner = self
            .owner()
            .ok_or_else(|| Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"))?;
        if owner != caller.executor_id {
            return Err(Error::refused(Code::FORBIDDEN, "the session belongs to another executor"));
        } else if caller.generation < self.rest.generation {
            return Err(Error::new(ErrorKind::Offline, "the executor has a newer connection"));
        } else if caller.generation > self.rest.generation {
            self.note_new_connection(caller, draft);
        }
        Ok(())
    }

    /// What is in doubt may be sent again only to a process that would remember it.
    fn note_new_connection(&mut self, caller: Caller<'_>, draft: &mut Draft<'_>) {
        let rest = self.edit();
        let is_same_process = rest.process == caller.process;
        rest.generation = caller.generation;
        rest.process = caller.process;
        rest.turns.note_lost_connection();
        if !caller.listed_session {
            rest.lost_at = caller.generation;
            if is_same_process {
                let lease = u64::try_from(caller.lease.as_micros()).unwrap_or(u64::MAX);
                rest.turns.lapse_starts_after(draft.now().saturating_sub(lease));
            }
            self.lose_turns(CAME_BACK_WITHOUT, draft);
            self.begin_epoch(draft);
        } else if !is_same_process && rest.turns.inputs_in_doubt(&[]).next().is_some() {
            self.abandon(INPUT_IN_DOUBT, draft);
        }
    }

    /// All that is known of the last owner's connections means nothing for the next.
    pub(crate) fn hand_over(&mut self, to: Caller<'_>, draft: &mut Draft<'_>) {
        let rest = self.edit();
        let last = rest.owner.replace(to.executor_id.clone());
        let stranded = last.clone().zip(rest.abandoned_turn.take());
        push_bounded(&mut rest.stranded_turns, stranded, MAX_EARLIER_OWNERS);
        rest.earlier_owners.retain(|owner| owner != to.executor_id);
        let has_refused = std::mem::replace(&mut rest.is_on_trial, true) && rest.turns.is_empty();
        push_bounded(&mut rest.earlier_owners, last.filter(|_| !has_refused), MAX_EARLIER_OWNERS);
        (rest.generation, rest.lost_at, rest.expects_ended) = (to.generation, 0, false);
        rest.process = to.process;
        rest.turns = OpenTurns::default();
        if let Closure::Asked(reason) = rest.closure.clone() {
            self.close(&reason, draft);
        }
        self.begin_epoch(draft);
    }

    /// Ends what an executor left open, unless it has been back since `generation`.
    pub(crate) fn expire(&mut self, executor_id: &str, generation: u64, draft: &mut Draft<'_>) {
        if self.rest.owner.as_deref() == Some(executor_id) && self.rest.generation <= generation {
            self.abandon("the executor is gone", draft);
        }
    }

    pub(crate) fn abandon(&mut self, why: &str, draft: &mut Draft<'_>) {
        let earlier = self.abandoned_turn().cloned();
        let latest = self.lose_turns(why, draft);
        self.edit().abandoned_turn = latest.or(earlier);
    }

    pub(crate) fn is_abandoned(&self, turn_id: &str) -> bool {
        self.rest.abandoned_turn.as_deref() == Some(turn_id)
    }

    pub(crate) fn abandoned_turn(&self) -> Option<&Arc<str>> {
        self.rest.abandoned_turn.as_ref()
    }

    /// The turns that have ended in the log, and may still be running on this executor.
    pub(crate) fn abandoned_on(&self, executor_id: &Arc<str>) -> Vec<Arc<str>> {
        let own = self.owner().zip(self.abandoned_turn());
        let all = self.rest.stranded_turns.iter().map(|(on, turn_id)| (on, turn_id)).chain(own);
        all.filter(|(on, _)| *on == executor_id).map(|(_, turn_id)| turn_id.clone()).collect()
    }

    pub(crate) fn forget_stranded(&mut self, turn_id: &Arc<str>) {
        self.edit().stranded_turns.retain(|(_, stranded)| stranded != turn_id);
    }

    /// An event of a turn that has ended in the log tells whether the turn still runs.
    pub(crate) fn note_late_event(&mut self, turn_id: &str, is_idle: bool) {
        if is_idle {
            self.edit().abandoned_turn.take_if(|id| **id == *turn_id);
        } else if self.turns().running().next().is_none() {
            self.edit().abandoned_turn = Some(turn_id.into());
        }
    }

    pub(crate) fn begin_epoch(&mut self, draft: &Draft<'_>) {
        self.acked = 0;
        self.edit().epoch += 1;
        self.edit().remembered_from = draft.next_position();
    }

    pub(crate) fn turn_key(&self, turn_id: &str) -> String {
        turn_key(self.rest.conversation, turn_id)
    }

    /// Whether the turn is none of this log's, as one of a deleted session under the same id.
    pub(crate) fn is_foreign_turn(&self, turn_id: &str, draft: &mut Draft<'_>) -> bool {
        let latest = self.rest.conversation;
        let mut conversations = (latest.saturating_sub(SEARCHED_CONVERSATIONS)..=latest).rev();
        conversations
            .all(|conversation| draft.position_of(turn_key(conversation, turn_id)).is_none())
    }

    /// Whether the owner surely remembers the turn that started at this position.
    pub(crate) fn is_remembered(&self, turn_id: &str, started_at: u64) -> bool {
        let is_recent = started_at >= self.rest.remembered_from
            && self.next_position.saturating_sub(started_at) <= REMEMBERED_ENTRIES;
        self.rest.closure == Closure::Open && (is_recent || self.turns().is_open(turn_id))
    }

    /// Takes a turn as accepted, and says whether it is open.
    pub(crate) fn confirm(&mut self, turn_id: &str, draft: &mut Draft<'_>) -> bool {
        let Some(held) = self.turns().start_of(turn_id).cloned() else {
            return self.turns().is_open(turn_id);
        };
        let key = self.turn_key(turn_id);
        let rest = self.edit();
        if rest.closure == Closure::Closed {
            rest.closure = Closure::Open;
        }
        rest.is_on_trial = false;
        if draft.knows(&key) {
            rest.turns.remove(turn_id);
            return false;
        }
        rest.turns.mark_running(turn_id);
        rest.abandoned_turn = None;
        let executor_id = rest.owner.as_deref().unwrap_or_default().to_owned();
        let started = StartedTurn { turn_id: turn_id.to_owned(), executor_id };
        draft.append(Record::TurnStarted(started.into()), Some(key));
        let input = draft.whole_input(&held);
        draft.append(Record::Input(input), Some(input_key(&held.input().input_id)));
        true
    }

    /// As [`Self::confirm`], on the executor's answer to a start that was sent to `to`.
    pub(crate) fn accept(
        &mut self,
        to: Caller<'_>,
        turn_id: &str,
        session_ref: Option<&str>,
        draft: &mut Draft<'_>,
    ) {
        let was_starting = self.turns().start_of(turn_id).is_some();
        // A slow store can let the executor's return overtake its acceptance.
        if self.confirm(turn_id, draft) && was_starting && to.generation < self.rest.lost_at {
            self.fail_turn(turn_id, CAME_BACK_WITHOUT, draft);
        }
        if self.rest.closure != Closure::Closed {
            self.edit().session_ref = session_ref.map(Arc::from);
        }
    }

    pub(crate) fn session_ref(&self) -> Option<&str> {
        self.rest.session_ref.as_deref()
    }

    /// All but the idle event, which comes last.
    pub(crate) fn end_turn(&mut self, turn_id: &str, draft: &mut Draft<'_>) {
        self.turns_mut().remove(turn_id);
        for id in self.waits_mut().end_all_of(turn_id) {
            draft.cancel_interaction(&id, InteractionCancelReason::TurnCanceled);
        }
    }

    fn fail_turn(&mut self, turn_id: &str, why: &str, draft: &mut Draft<'_>) {
        // The agent may have acted on these, and once they are in the log they never run again.
        for held in self.turns().inputs_in_doubt(&[]).filter(|held| held.input().turn_id == turn_id)
        {
            let input = draft.whole_input(held);
            draft.append_once(Record::Input(input), input_key(&held.input().input_id));
        }
        self.end_turn(turn_id, draft);
        for event in StoredEvent::of_lost_turn(draft.session_id(), turn_id, why) {
            draft.append(Record::Event(event.into()), None);
        }
    }

    /// Fails the running turns, and those whose start may have run. Gives the latest.
    fn fail_turns(&mut self, why: &str, draft: &mut Draft<'_>) -> Option<Arc<str>> {
        let running: Vec<_> = self.turns().running().cloned().collect();
        let in_doubt = self.turns().starting(Doubt::AnswerLost);
        for turn_id in running.iter().chain(&in_doubt) {
            if self.confirm(turn_id, draft) {
                self.fail_turn(turn_id, why, draft);
            }
        }
        if !in_doubt.is_empty() {
            // If one never arrived, the executor would run a repeat of it.
            self.edit().remembered_from = draft.next_position();
        }
        in_doubt.last().or(running.last()).cloned()
    }

    fn lose_turns(&mut self, why: &str, draft: &mut Draft<'_>) -> Option<Arc<str>> {
        self.turns_mut().note_lost_connection();
        self.fail_turns(why, draft)
    }

    pub(crate) fn closure(&self) -> &Closure {
        &self.rest.closure
    }

    pub(crate) fn is_only_close_attempt(&self, attempt: &str) -> bool {
        self.rest.close_attempt.as_deref() == Some(attempt)
    }

    pub(crate) fn set_closure(&mut self, closure: Closure, only_attempt: Option<&str>) {
        let rest = self.edit();
        (rest.closure, rest.close_attempt) = (closure, only_attempt.map(Arc::from));
    }

    /// Sets whether a `session.ended` would be old news, and gives what held before.
    pub(crate) fn expect_ended(&mut self, is_expected: bool) -> bool {
        std::mem::replace(&mut self.edit().expects_ended, is_expected)
    }

    /// Where the history begins, unless only the log can tell.
    pub(crate) fn history_start(&self) -> Option<u64> {
        self.rest.history_start.or((self.rest.conversation == 0).then_some(0))
    }

    /// Keeps what the log has told, unless a close has settled it meanwhile.
    pub(crate) fn note_history_start(&mut self, position: u64) {
        self.edit().history_start.get_or_insert(position);
    }

    pub(crate) fn was_last_close_asked(&self) -> bool {
        self.rest.was_last_close_asked
    }

    /// Only a close that the application asked for ends the history, and the ref that names it.
    pub(crate) fn close(&mut self, reason: &str, draft: &mut Draft<'_>) {
        let (is_asked, start) = (matches!(self.closure(), Closure::Asked(_)), self.history_start());
        self.fail_turns("the session was closed", draft);
        self.begin_epoch(draft);
        self.set_closure(Closure::Closed, None);
        let rest = self.edit();
        rest.turns.drop_lapsed();
        rest.conversation += 1;
        if is_asked {
            rest.earlier_owners.clear();
        }
        (rest.abandoned_turn, rest.was_last_close_asked) = (None, is_asked);
        rest.session_ref.take_if(|_| is_asked);
        let ended = SessionEndedParams::new(reason, draft.session_id());
        draft.append(Record::SessionClosed(ended.into()), None);
        rest.history_start = if is_asked { Some(draft.next_position()) } else { start };
    }
}
