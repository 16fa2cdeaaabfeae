//! What a running turn waits for from the harness: inputs, answers and the results of custom tools.
//!
//! It lives under the session table's lock, and each of those is acked before the turn can act on it.
//! So no event overtakes its cause on the wire.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::sync::spawn_if_running;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Reply, Result};
use tokio::sync::oneshot;

use super::live_turn::{LiveTurn, StopCause, turn_over};
use super::step_queue::Halt;
use crate::executor::core::admission::takes_no_input;
use crate::executor::core::turn_record::{RecordedStep, Step};
use crate::protocol::methods::{
    AgentCustomToolResult, InteractionCancel, InteractionResponse, TurnInput,
};
use crate::protocol::types::{
    Ack, AgentCustomToolResultParams, AgentEvent, CustomToolResultResult, InteractionCancelParams,
    InteractionCancelReason, InteractionOutcome, InteractionResponseParams,
    InteractionResponseResult, TurnInputParams,
};

/// How long a close waits for acks, and how long a last word to the harness is tried.
pub(crate) const FAREWELL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_QUEUED_INPUTS: usize = 256;

pub(crate) struct TurnWaits {
    turn: Arc<LiveTurn>,
    unread_inputs: VecDeque<TurnInputParams>,
    takes_input: bool,
    /// Settled ones stay, since a harness answers an id once.
    interactions: BTreeMap<String, Interaction>,
    custom_calls: BTreeMap<String, oneshot::Sender<AgentCustomToolResultParams>>,
    restored: Restored,
}

/// The waits of an interrupted run, until the resumed run takes them up. Answers can come before that.
#[derive(Default)]
struct Restored {
    /// How many of the unread inputs, from the first, the interrupted run had read.
    inputs: usize,
    answers: BTreeMap<String, oneshot::Receiver<InteractionResponseParams>>,
    custom_results: BTreeMap<String, oneshot::Receiver<AgentCustomToolResultParams>>,
    /// The recorded id of each interaction that the agent now knows by another.
    recorded_ids: BTreeMap<String, String>,
}

struct Interaction {
    waiter: Option<oneshot::Sender<InteractionResponseParams>>,
    /// Only what the harness may have seen needs withdrawing.
    was_sent: bool,
    /// Closes once the harness has been told of its withdrawal.
    withdrawal: Option<oneshot::Receiver<()>>,
}

impl TurnWaits {
    pub(crate) fn new(turn: Arc<LiveTurn>) -> Self {
        Self {
            turn,
            unread_inputs: VecDeque::new(),
            takes_input: true,
            interactions: BTreeMap::new(),
            custom_calls: BTreeMap::new(),
            restored: Restored::default(),
        }
    }

    pub(crate) fn turn(&self) -> &Arc<LiveTurn> {
        &self.turn
    }

    /// Waits for all that the interrupted run was waiting for, with the answers that it had.
    pub(crate) fn restore(&mut self, run: &[RecordedStep]) {
        for recorded in run {
            match &recorded.step {
                Step::Read(input) => {
                    self.unread_inputs.push_back(input.clone());
                    self.restored.inputs += 1;
                }
                Step::Asked(request) => {
                    let (waiter, answer) = oneshot::channel();
                    let id = &request.interaction_id;
                    self.interactions.insert(
                        id.clone(),
                        Interaction { waiter: Some(waiter), was_sent: true, withdrawal: None },
                    );
                    self.restored.answers.insert(id.clone(), answer);
                }
                Step::Answered(answer) => {
                    if let Some(waiter) = self
                        .interactions
                        .get_mut(&answer.interaction_id)
                        .and_then(|it| it.waiter.take())
                    {
                        let _ = waiter.send(answer.clone());
                    }
                }
                Step::Emitted(AgentEvent::AgentCustomToolUse(_)) => {
                    let (waiter, result) = oneshot::channel();
                    self.custom_calls.insert(recorded.id.clone(), waiter);
                    self.restored.custom_results.insert(recorded.id.clone(), result);
                }
                Step::CustomResult(result) => self.restore_custom_result(result.clone()),
                // The run had given up on it.
                Step::Emitted(AgentEvent::AgentToolResult(failure)) => {
                    let content = failure.content.clone().unwrap_or_default();
                    let result = AgentCustomToolResultParams::new(
                        content,
                        &**self.turn.session_id(),
                        &failure.tool_use_id,
                    );
                    self.restore_custom_result(result.with_is_error(true));
                }
                _ => {}
            }
        }
    }

    fn restore_custom_result(&mut self, result: AgentCustomToolResultParams) {
        if let Some(waiter) = self.custom_calls.remove(&result.tool_use_id) {
            let _ = waiter.send(result);
        }
    }

    /// The agent has been told of the inputs that the interrupted run had read.
    pub(crate) fn skip_restored_inputs(&mut self) {
        self.unread_inputs.drain(..std::mem::take(&mut self.restored.inputs));
    }

    /// An input that the resumed run has left unread gets a run of its own, and is recorded anew.
    pub(crate) fn finish_run(&mut self) {
        self.restored.inputs = 0;
        self.turn.record(|| Step::RunFinished);
    }

    pub(crate) fn note_recorded_id(&mut self, id: &str, recorded_id: &str) {
        self.restored.recorded_ids.insert(id.to_owned(), recorded_id.to_owned());
    }

    /// Tells the handler to stop, and withdraws what it waits for. A recorded turn that only this executor
    /// cannot go on with is handed over.
    pub(crate) fn stop(&mut self, cause: StopCause) {
        if let Some(steps) = self.turn.steps()
            && matches!(cause, StopCause::LeaseExpired | StopCause::Shutdown)
        {
            steps.halt(Halt::HandedOver);
        }
        if self.turn.is_handed_over() {
            return self.hand_over();
        }
        self.turn.signal_stop(cause);
        self.takes_input = false;
        self.custom_calls.clear();
        for id in Vec::from_iter(self.interactions.keys().cloned()) {
            self.withdraw(&id, InteractionCancelReason::TurnCanceled, InteractionOutcome::Canceled);
        }
    }

    /// Ends every wait and withdraws nothing, since whoever resumes the turn waits for the same.
    pub(crate) fn hand_over(&mut self) {
        self.turn.signal_end(turn_over());
        self.turn.signal_stop(StopCause::HandedOver);
        self.takes_input = false;
        self.unread_inputs.clear();
        self.restored = Restored::default();
        self.custom_calls.clear();
        self.interactions.clear();
    }

    /// Stops it, and fails with `error` all that it tries from now on.
    pub(crate) fn end(&mut self, cause: StopCause, error: Error) {
        self.turn.signal_end(error);
        self.stop(cause);
    }

    fn check_running(&self) -> Result<()> {
        if self.turn.stop_cause().is_some() { Err(self.turn.over()) } else { Ok(()) }
    }

    /// Says whether it was taken.
    pub(crate) fn offer_input(&mut self, input: TurnInputParams, reply: Reply<TurnInput>) -> bool {
        if !self.takes_input {
            reply.fail(&takes_no_input());
            return false;
        } else if self.unread_inputs.len() >= MAX_QUEUED_INPUTS {
            reply.fail(&Error::busy("the turn has too many unread inputs"));
            return false;
        }
        reply.ok(&Ack::new(true));
        self.unread_inputs.push_back(input);
        self.turn.signal_change();
        true
    }

    pub(crate) fn refuse_input(&mut self) {
        self.takes_input = false;
    }

    pub(crate) fn takes_input(&self) -> bool {
        self.takes_input
    }

    pub(crate) fn peek_input(&self) -> Option<&TurnInputParams> {
        self.unread_inputs.front()
    }

    pub(crate) fn pop_input(&mut self) -> Option<TurnInputParams> {
        if self.unread_inputs.is_empty() || !self.turn.has_lease() {
            return None;
        }
        let input = self.unread_inputs.pop_front()?;
        if self.restored.inputs > 0 {
            self.restored.inputs -= 1;
        } else {
            self.turn.recording().add_input(&input.input_id, &input.input);
            self.turn.record(|| Step::Read(input.clone()));
        }
        Some(input)
    }

    pub(crate) fn close_inputs_if_none_waits(&mut self) {
        if self.unread_inputs.is_empty() {
            self.takes_input = false;
            self.turn.signal_change();
        }
    }

    pub(crate) fn into_unread_inputs(self) -> Vec<TurnInputParams> {
        self.unread_inputs.into()
    }

    pub(crate) fn await_interaction(
        &mut self,
        id: &str,
    ) -> Result<oneshot::Receiver<InteractionResponseParams>> {
        self.check_running()?;
        if let Some(answer) = self.restored.answers.remove(id) {
            return Ok(answer);
        } else if self.interactions.contains_key(id) {
            return Err(Error::new(ErrorKind::Invalid, "the turn has used that interaction id"));
        }
        let (waiter, answer) = oneshot::channel();
        self.interactions.insert(
            id.into(),
            Interaction { waiter: Some(waiter), was_sent: false, withdrawal: None },
        );
        Ok(answer)
    }

    /// Calls `send` if the interaction still waits, so that no withdrawal can go ahead of it.
    pub(crate) fn send_interaction<T>(&mut self, id: &str, send: impl FnOnce() -> T) -> Option<T> {
        let interaction =
            self.interactions.get_mut(id).filter(|interaction| interaction.waiter.is_some())?;
        interaction.was_sent = true;
        Some(send())
    }

    /// Withdraws an interaction, and wakes its waiter with `outcome`. Says whether it was waiting.
    pub(crate) fn settle(
        &mut self,
        id: &str,
        reason: InteractionCancelReason,
        outcome: InteractionOutcome,
    ) -> bool {
        let id = &self.restored.recorded_ids.get(id).map_or(id, String::as_str).to_owned();
        let Some(waiter) = self.withdraw(id, reason, outcome.clone()) else { return false };
        let _ = waiter.send(InteractionResponseParams::new(id, outcome, &**self.turn.session_id()));
        true
    }

    fn withdraw(
        &mut self,
        id: &str,
        reason: InteractionCancelReason,
        outcome: InteractionOutcome,
    ) -> Option<oneshot::Sender<InteractionResponseParams>> {
        let interaction = self.interactions.get_mut(id)?;
        let waiter = interaction.waiter.take()?;
        self.turn.record(|| {
            Step::Answered(InteractionResponseParams::new(id, outcome, &**self.turn.session_id()))
        });
        if interaction.was_sent {
            let params = InteractionCancelParams::new(id, reason, &**self.turn.session_id());
            let turn = self.turn.clone();
            let (on_its_way, withdrawal) = oneshot::channel();
            interaction.withdrawal = Some(withdrawal);
            spawn_if_running(async move {
                let _on_its_way = on_its_way;

                // Or a resumed run would wait for a card that is gone.
                if turn.flush_record().await.is_err() && turn.is_handed_over() {
                    return;
                }
                let calls = turn
                    .uplink()
                    .repeat_until_answered(|peer| Some(peer.call::<InteractionCancel>(&params)));
                let _ = tokio::time::timeout(FAREWELL_TIMEOUT, calls).await;
            });
        }
        Some(waiter)
    }

    /// What to wait for, so that the log has the withdrawal ahead of the events that follow from it.
    pub(crate) fn take_withdrawal(&mut self, id: &str) -> Option<oneshot::Receiver<()>> {
        self.turn.uplink().peer()?;
        self.interactions.get_mut(id)?.withdrawal.take()
    }

    pub(crate) fn answer_interaction(
        &mut self,
        answer: InteractionResponseParams,
        reply: Reply<InteractionResponse>,
    ) {
        let interaction = self.interactions.get_mut(&answer.interaction_id);
        let waiter = interaction
            .and_then(|interaction| interaction.waiter.take())
            .filter(|waiter| !waiter.is_closed());
        reply.ok(&InteractionResponseResult::new(waiter.is_some()));
        if let Some(waiter) = waiter {
            self.turn.record(|| Step::Answered(answer.clone()));
            let _ = waiter.send(answer);
        }
    }

    pub(crate) fn await_custom_tool(
        &mut self,
        id: &str,
    ) -> Result<oneshot::Receiver<AgentCustomToolResultParams>> {
        self.check_running()?;
        if let Some(result) = self.restored.custom_results.remove(id) {
            return Ok(result);
        }
        let (waiter, answer) = oneshot::channel();
        self.custom_calls.insert(id.to_owned(), waiter);
        Ok(answer)
    }

    /// Says whether it was still waiting.
    pub(crate) fn give_up_custom_tool(&mut self, id: &str) -> bool {
        self.custom_calls.remove(id).is_some()
    }

    pub(crate) fn answer_custom_tool(
        &mut self,
        result: AgentCustomToolResultParams,
        reply: Reply<AgentCustomToolResult>,
    ) {
        let waiter = self.custom_calls.remove(&result.tool_use_id);
        reply.ok(&CustomToolResultResult::new(waiter.is_some()));
        if let Some(waiter) = waiter {
            self.turn.recording().add_custom_result(&result);
            self.turn.record(|| Step::CustomResult(result.clone()));
            let _ = waiter.send(result);
        }
    }
}
