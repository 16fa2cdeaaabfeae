//! The ledger itself, and the changes that concern several of its parts.

use std::sync::Arc;

use bma_executor_protocol::types::{
    InteractionCancelReason, JsonRpcErrorCode as Code, SessionEndedParams,
};
use bma_executor_rpc::end_cause::EndCause;
use bma_executor_rpc::json::Unknown;
use bma_executor_rpc::usage::Usage;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::approvals::Approvals;
use super::compaction::Compactions;
use super::conversation::{Conversation, Stage, WorkingLogName};
use super::draft::{Draft, input_key};
use super::ending::Ending;
use super::entry::{Record, StartedTurn, StoredEvent, TurnUsage};
use super::labels::Labels;
use super::numbering::Numbering;
use super::owner::{Caller, FormerOwners, Owner};
use super::queue::{Queue, Waiting};
use super::resumable::{Loss, Resumable};
use super::times::Times;
use super::turns::{Doubt, OpenTurns};
use super::upgrade;
use super::waits::Waits;

/// What the store lists a turn under while no agent has it. No executor has this id.
pub(crate) const NO_EXECUTOR: &str = "";

/// What a session is doing. As JSON it is in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionState {
    /// A turn is running, and needs nothing from the application.
    Running,
    /// An approval, a question or a custom tool call waits for its answer.
    Waiting,
    /// No turn is running. Messages may be queued.
    Idle,
}

/// The version of a ledger's stored form.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Format(u32);

impl Default for Format {
    fn default() -> Self {
        Self(2)
    }
}

/// A session's stored state. Part of every store's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    format: Format,
    /// The length of the log.
    next_position: u64,
    numbering: Numbering,
    /// `None` until a turn has been sent.
    owner: Option<Owner>,
    #[serde(default, skip_serializing_if = "FormerOwners::is_empty")]
    former_owners: FormerOwners,
    conversation: Conversation,
    #[serde(default, skip_serializing_if = "OpenTurns::is_empty")]
    turns: OpenTurns,
    #[serde(default, skip_serializing_if = "Waits::is_empty")]
    waits: Waits,
    #[serde(default, skip_serializing_if = "Queue::is_empty")]
    queue: Queue,
    #[serde(default, skip_serializing_if = "Approvals::is_empty")]
    approvals: Approvals,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
    #[serde(default, skip_serializing_if = "Compactions::is_unused")]
    compactions: Compactions,
    /// Of all its turns and compactions.
    #[serde(default, skip_serializing_if = "Usage::is_empty")]
    usage: Usage,
    /// Whether it may have a list of files in the store.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_files: bool,
    #[serde(flatten)]
    times: Times,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Ledger {
    pub(crate) fn parse(state: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: Format,
        }

        let ledger = match serde_json::from_str(state) {
            Ok(Header { format: Format(1) }) => {
                upgrade::from_format_1(state).and_then(serde_json::from_value).ok()
            }
            Ok(Header { format }) if format == Format::default() => {
                serde_json::from_str(state).ok()
            }
            _ => None,
        };
        ledger.ok_or_else(|| {
            Error::new(ErrorKind::Storage, "a session's state is damaged, or too new")
        })
    }

    pub(crate) fn next_position(&self) -> u64 {
        self.next_position
    }

    /// Ends every step.
    pub(crate) fn take_in(&mut self, draft: &mut Draft<'_>) {
        self.queue.settle(&self.turns, draft);
        self.next_position = draft.next_position();
    }

    pub(crate) fn times(&self) -> Times {
        self.times
    }

    /// Ends a step that changed `earlier`, or made the session. Gives the time if it has moved.
    pub(crate) fn note_activity(&mut self, earlier: Option<&Self>, now: u64) -> Option<u64> {
        self.times = match earlier {
            None => Times::beginning(now),
            Some(earlier) if earlier.labels != self.labels => self.times.after_entries(now)?,
            Some(earlier) if earlier.next_position == self.next_position => return None,
            Some(earlier) => {
                let is_within_a_turn = self.turns == earlier.turns
                    && self.waits == earlier.waits
                    && self.conversation == earlier.conversation;
                if is_within_a_turn {
                    self.times.after_routine_entries(now)?
                } else {
                    self.times.after_entries(now)?
                }
            }
        };
        Some(self.times.active_at())
    }

    pub(crate) fn numbering(&self) -> Numbering {
        self.numbering
    }

    pub(crate) fn numbering_mut(&mut self) -> &mut Numbering {
        &mut self.numbering
    }

    pub(crate) fn conversation(&self) -> &Conversation {
        &self.conversation
    }

    pub(crate) fn conversation_mut(&mut self) -> &mut Conversation {
        &mut self.conversation
    }

    pub(crate) fn turns(&self) -> &OpenTurns {
        &self.turns
    }

    pub(crate) fn turns_mut(&mut self) -> &mut OpenTurns {
        &mut self.turns
    }

    pub(crate) fn waits(&self) -> &Waits {
        &self.waits
    }

    pub(crate) fn waits_mut(&mut self) -> &mut Waits {
        &mut self.waits
    }

    pub(crate) fn state(&self) -> SessionState {
        if self.waits.unanswered().next().is_some() {
            SessionState::Waiting
        } else if self.turns.running().next().is_some() {
            SessionState::Running
        } else {
            SessionState::Idle
        }
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(crate) fn queue_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }

    pub(crate) fn next_to_start(&self) -> Option<&Waiting> {
        self.queue.next_to_start(&self.turns)
    }

    pub(crate) fn approvals(&self) -> &Approvals {
        &self.approvals
    }

    pub(crate) fn approvals_mut(&mut self) -> &mut Approvals {
        &mut self.approvals
    }

    pub(crate) fn labels(&self) -> &Labels {
        &self.labels
    }

    pub(crate) fn labels_mut(&mut self) -> &mut Labels {
        &mut self.labels
    }

    pub(crate) fn compactions(&self) -> &Compactions {
        &self.compactions
    }

    pub(crate) fn compactions_mut(&mut self) -> &mut Compactions {
        &mut self.compactions
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.usage
    }

    pub(crate) fn add_usage(&mut self, usage: &Usage) {
        self.usage.add_all(usage);
    }

    pub(crate) fn has_files(&self) -> bool {
        self.has_files
    }

    pub(crate) fn expect_files(&mut self) {
        self.has_files = true;
    }

    pub(crate) fn former_owners(&self) -> &FormerOwners {
        &self.former_owners
    }

    pub(crate) fn former_owners_mut(&mut self) -> &mut FormerOwners {
        &mut self.former_owners
    }

    pub(crate) fn owner_mut(&mut self) -> Option<&mut Owner> {
        self.owner.as_mut()
    }

    /// The owner's id.
    pub(crate) fn owner(&self) -> Option<&Arc<str>> {
        self.owner.as_ref().map(Owner::id)
    }

    pub(crate) fn is_owner_on_trial(&self) -> bool {
        self.owner.as_ref().is_some_and(Owner::is_on_trial)
    }

    /// The owner, while an open turn keeps the session from moving.
    pub(crate) fn holder(&self) -> Option<&Arc<str>> {
        self.owner().filter(|_| self.turns.hold_the_session())
    }

    pub(crate) fn has_waiting_turn(&self) -> bool {
        self.turns.resumable().is_some_and(|(_, resumable)| resumable.is_waiting())
    }

    /// The holder, as the store is told it.
    pub(crate) fn listed_holder(&self) -> Option<Arc<str>> {
        if self.has_waiting_turn() { Some(NO_EXECUTOR.into()) } else { self.holder().cloned() }
    }

    pub(crate) fn working_log(&self) -> WorkingLogName {
        WorkingLogName { created_at: self.times.created_at(), closes: self.conversation.closes() }
    }

    /// Whether the session has been touched by this connection, and by no later one.
    pub(crate) fn is_current_connection(&self, caller: Caller<'_>) -> bool {
        self.owner.as_ref().is_some_and(|owner| {
            owner.id() == caller.executor_id && owner.generation() == caller.generation
        })
    }

    /// Whether an answer or an input may not have reached the agent.
    pub(crate) fn owes_the_agent(&self) -> bool {
        self.turns.resumable().is_some_and(|(_, resumable)| resumable.owed().is_some())
            || self.waits.undelivered_answers().next().is_some()
            || self.turns.inputs_in_doubt(&[]).next().is_some()
    }

    /// Whether this executor owns the session, and has had no later connection than that.
    fn is_latest_connection(&self, executor_id: &str, generation: u64) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|owner| **owner.id() == *executor_id && owner.generation() <= generation)
    }

    /// Whether a delta of this turn, on this connection, is a preview of what is yet to be stored.
    pub(crate) fn expects_delta(&self, caller: Caller<'_>, turn_id: &str) -> bool {
        self.is_latest_connection(caller.executor_id, caller.generation)
            && self.turns.is_open(turn_id)
    }

    /// Checks that the caller owns the session, and takes note of a new connection of its.
    pub(crate) fn attach(&mut self, caller: Caller<'_>, draft: &mut Draft<'_>) -> Result<()> {
        let Some(owner) = &mut self.owner else {
            return Err(Error::refused(Code::SESSION_NOT_ACTIVE, "no such session"));
        };
        if owner.id() != caller.executor_id {
            return Err(Error::refused(Code::FORBIDDEN, "the session belongs to another executor"));
        } else if caller.generation < owner.generation() {
            return Err(Error::new(ErrorKind::Offline, "the executor has a newer connection"));
        } else if caller.generation == owner.generation() {
            return Ok(());
        }
        // What is in doubt may be sent again only to a process that would remember it.
        let is_same_process = owner.process() == caller.process;
        owner.note_connection(caller);
        self.turns.note_lost_connection();
        if !caller.listed_session {
            if is_same_process {
                let lease = u64::try_from(caller.lease.as_micros()).unwrap_or(u64::MAX);
                self.turns.lapse_starts_after(draft.now().saturating_sub(lease));
            }
            self.resume_or_fail_turns(Loss::Crash, Ending::CAME_BACK_WITHOUT, draft);
            self.numbering.begin_epoch(draft.next_position());
        } else if self
            .turns
            .resumable()
            .is_some_and(|(_, turn)| !is_same_process || !turn.is_running())
        {
            self.interrupt(Loss::Crash, Ending::CAME_BACK_WITHOUT, draft);
        } else if !is_same_process && self.turns.inputs_in_doubt(&[]).next().is_some() {
            self.abandon(Ending::INPUT_IN_DOUBT, draft);
        }
        Ok(())
    }

    /// Gives a session that no turn holds to another executor.
    pub(crate) fn hand_over(&mut self, to: Caller<'_>, draft: &mut Draft<'_>) {
        self.replace_owner(to);
        self.turns = OpenTurns::default();
        if let Stage::Closing { reason, .. } = self.conversation.stage().clone() {
            self.close(&reason, draft);
        }
        self.numbering.begin_epoch(draft.next_position());
    }

    pub(crate) fn replace_owner(&mut self, to: Caller<'_>) {
        self.former_owners.remove(to.executor_id);
        if let Some(last) = self.owner.replace(Owner::new(to)) {
            let has_refused = last.is_on_trial() && self.turns.is_empty();
            if !has_refused {
                self.former_owners.add(last);
            }
        }
    }

    /// Interrupts what an executor left open, unless it has been back since `generation`.
    pub(crate) fn expire(
        &mut self,
        executor_id: &str,
        generation: u64,
        loss: Loss,
        draft: &mut Draft<'_>,
    ) {
        if self.is_latest_connection(executor_id, generation) {
            let cause = if matches!(loss, Loss::OrderlyStop) {
                EndCause::Shutdown
            } else {
                EndCause::LeaseLost
            };
            self.interrupt(loss, Ending::new(cause, "the executor is gone"), draft);
        }
    }

    /// As [`Self::abandon`], but a turn that can be resumed waits for an executor.
    pub(crate) fn interrupt(&mut self, loss: Loss, ending: Ending<'_>, draft: &mut Draft<'_>) {
        self.turns.note_lost_connection();
        if let Some(latest) = self.resume_or_fail_turns(loss, ending, draft) {
            self.set_abandoned_turn(Some(latest));
        }
    }

    /// At the application's word: the turn moves if it can, and else fails.
    pub(crate) fn give_up_on_owner(&mut self, ending: Ending<'_>, draft: &mut Draft<'_>) {
        let can_move = self.turns.resumable().is_some_and(|(_, turn)| turn.can_move());
        match &self.owner {
            Some(owner) if can_move => {
                self.interrupt(Loss::Abandoned { generation: owner.generation() }, ending, draft)
            }
            _ => self.abandon(ending, draft),
        }
    }

    /// Gives the latest turn that it has ended.
    fn resume_or_fail_turns(
        &mut self,
        loss: Loss,
        ending: Ending<'_>,
        draft: &mut Draft<'_>,
    ) -> Option<Arc<str>> {
        if self.turns.running().next().is_none()
            && let Some(turn_id) = self.turns.starting(Doubt::AnswerLost).first()
            && self.turns.can_resume(turn_id)
        {
            self.confirm_in_doubt(turn_id, draft);
        }
        let Some((turn_id, resumable)) = self.turns.resumable() else {
            return self.fail_turns(ending, None, draft);
        };
        let turn_id = turn_id.clone();
        if resumable.is_canceled() {
            self.log_inputs_in_doubt(&turn_id, draft);
            self.end_turn(&turn_id, draft);
            let idle = StoredEvent::of_canceled_turn(draft.session_id(), &turn_id);
            draft.append(Record::Event(idle.into()), None);
            return self.fail_turns(ending, None, draft).or(Some(turn_id));
        } else if self.conversation.stage().is_closing() {
            return self.fail_turns(ending, None, draft);
        }
        let owner = self.owner()?.clone();
        let goes_on = |resumable: &mut Resumable| resumable.interrupt(loss, &owner);
        if !self.turns.oldest_resumable_mut().is_some_and(goes_on) {
            return self.fail_turns(
                Ending::not_resumed("the turn was resumed 3 times and got no further"),
                None,
                draft,
            );
        }
        self.log_inputs_in_doubt(&turn_id, draft);
        self.turns.drop_lapsed();
        self.fail_turns(ending, Some(&turn_id), draft);
        None
    }

    /// Fails every open turn, though its executor may go on with it.
    pub(crate) fn abandon(&mut self, ending: Ending<'_>, draft: &mut Draft<'_>) {
        self.turns.note_lost_connection();
        if let Some(latest) = self.fail_turns(ending, None, draft) {
            self.set_abandoned_turn(Some(latest));
        }
    }

    pub(crate) fn abandoned_turn(&self) -> Option<&Arc<str>> {
        self.owner.as_ref()?.abandoned_turn()
    }

    pub(crate) fn is_abandoned(&self, turn_id: &str) -> bool {
        self.abandoned_turn().is_some_and(|id| **id == *turn_id)
    }

    fn set_abandoned_turn(&mut self, turn_id: Option<Arc<str>>) {
        if let Some(owner) = &mut self.owner {
            owner.set_abandoned_turn(turn_id);
        }
    }

    /// As [`Self::confirm`], for a start that may never have reached the executor. That may then still
    /// run the turn that was abandoned before it, and must be told of both.
    fn confirm_in_doubt(&mut self, turn_id: &str, draft: &mut Draft<'_>) -> bool {
        if let Some(owner) = &self.owner
            && let Some(earlier) = owner.abandoned_turn()
        {
            self.former_owners.add_abandoned_turn(owner.id(), earlier);
        }
        self.confirm(turn_id, draft)
    }

    /// The turns that have ended in the log, and may still be running on this executor.
    pub(crate) fn abandoned_on(&self, executor_id: &Arc<str>) -> Vec<Arc<str>> {
        let as_owner = self.abandoned_turn().filter(|_| self.owner() == Some(executor_id));
        self.former_owners.abandoned_on(executor_id).chain(as_owner).cloned().collect()
    }

    /// An event of a turn that has ended in the log tells whether the turn still runs.
    pub(crate) fn note_late_event(&mut self, stored: &StoredEvent) {
        if stored.is_idle() {
            if self.is_abandoned(&stored.turn_id) {
                self.set_abandoned_turn(None);
            }
        } else if self.turns.running().next().is_none() {
            self.set_abandoned_turn(Some(stored.turn_id.as_str().into()));
        }
    }

    /// Whether the turn is none of this log's, as one of a deleted session under the same id.
    pub(crate) fn is_foreign_turn(&self, turn_id: &str, draft: &mut Draft<'_>) -> bool {
        self.conversation.recent_turn_keys(turn_id).all(|key| draft.position_of(key).is_none())
    }

    /// Whether the owner surely remembers the turn that started at this position.
    pub(crate) fn is_remembered(&self, turn_id: &str, started_at: u64) -> bool {
        let is_recent = self.numbering.is_remembered(started_at, self.next_position);
        *self.conversation.stage() == Stage::Open && (is_recent || self.turns.is_open(turn_id))
    }

    /// Takes a turn as accepted, and says whether it is open.
    pub(crate) fn confirm(&mut self, turn_id: &str, draft: &mut Draft<'_>) -> bool {
        let (Some(held), Some(owner)) = (self.turns.start_of(turn_id).cloned(), &mut self.owner)
        else {
            return self.turns.is_open(turn_id);
        };
        owner.note_accepted_turn();
        if self.conversation.stage().is_over() {
            self.conversation.set_stage(Stage::Open);
        }
        let key = self.conversation.turn_key(turn_id);
        if draft.knows(&key) {
            self.turns.remove(turn_id);
            return false;
        }
        self.turns.mark_running(turn_id);
        let started = StartedTurn {
            turn_id: turn_id.to_owned(),
            executor_id: owner.id().to_string(),
            was_queued: self.queue.has(&held.input().input_id),
        };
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
        let was_starting = self.turns.start_of(turn_id).is_some();
        // A slow store can let the executor's return overtake its acceptance.
        let is_lost = self
            .owner
            .as_ref()
            .is_some_and(|owner| owner.has_lost_the_session_since(to.generation));
        if self.confirm(turn_id, draft) && was_starting && is_lost {
            if self.turns.resumable_of(turn_id).is_some() {
                self.resume_or_fail_turns(Loss::Crash, Ending::CAME_BACK_WITHOUT, draft);
            } else {
                self.fail_turn(turn_id, Ending::CAME_BACK_WITHOUT, draft);
            }
        }
        if !self.conversation.stage().is_over() {
            self.conversation.set_session_ref(session_ref);
        }
    }

    /// All but the idle event, which comes last.
    pub(crate) fn end_turn(&mut self, turn_id: &str, draft: &mut Draft<'_>) {
        if let Some(usage) = self.turns.usage_of(turn_id).cloned() {
            let used = TurnUsage { turn_id: turn_id.to_owned(), usage };
            draft.append(Record::TurnUsage(used.into()), None);
        }
        self.turns.remove(turn_id);
        for id in self.waits.end_all_of(turn_id) {
            draft.cancel_interaction(&id, InteractionCancelReason::TurnCanceled);
        }
    }

    /// The agent may have acted on these, and once they are in the log they never start another turn.
    fn log_inputs_in_doubt(&mut self, turn_id: &str, draft: &mut Draft<'_>) {
        let in_doubt =
            self.turns.inputs_in_doubt(&[]).filter(|held| held.input().turn_id == turn_id);
        let inputs: Vec<_> = in_doubt.map(|held| draft.whole_input(held)).collect();
        for input in inputs {
            self.turns.release_input(&input.input_id);
            let key = input_key(&input.input_id);
            draft.append_once(Record::Input(input), key);
        }
    }

    fn fail_turn(&mut self, turn_id: &str, ending: Ending<'_>, draft: &mut Draft<'_>) {
        self.log_inputs_in_doubt(turn_id, draft);
        self.end_turn(turn_id, draft);
        for event in StoredEvent::of_lost_turn(draft.session_id(), turn_id, ending) {
            draft.append(Record::Event(event.into()), None);
        }
    }

    /// Fails the running turns but for `spared`, and those whose start may have run. Gives the latest.
    fn fail_turns(
        &mut self,
        ending: Ending<'_>,
        spared: Option<&Arc<str>>,
        draft: &mut Draft<'_>,
    ) -> Option<Arc<str>> {
        let running: Vec<_> =
            self.turns.running().filter(|id| Some(*id) != spared).cloned().collect();
        let in_doubt = self.turns.starting(Doubt::AnswerLost);
        for turn_id in &running {
            self.fail_turn(turn_id, ending, draft);
        }
        for turn_id in &in_doubt {
            if self.confirm_in_doubt(turn_id, draft) {
                self.fail_turn(turn_id, ending, draft);
            }
        }
        if !in_doubt.is_empty() {
            // If one never arrived, the executor would run a repeat of it.
            self.numbering.forget_turns_before(draft.next_position());
        }
        in_doubt.last().or(running.last()).cloned()
    }

    /// Ends the conversation, whether the application or the executor has brought that about.
    pub(crate) fn close(&mut self, reason: &str, draft: &mut Draft<'_>) {
        self.fail_turns(Ending::CLOSED, None, draft);
        self.turns.drop_lapsed();
        self.set_abandoned_turn(None);
        self.numbering.begin_epoch(draft.next_position());
        if self.conversation.stage().is_closing() {
            self.former_owners.clear_ids();
            self.compactions = Compactions::default();
            self.approvals = Approvals::default();
        }
        let ended = SessionEndedParams::new(reason, draft.session_id());
        draft.append(Record::SessionClosed(ended.into()), None);
        self.conversation.end(draft.next_position());
    }
}
