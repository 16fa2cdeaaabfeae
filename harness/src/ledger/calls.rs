//! The steps around the harness's own calls: one before a call is sent, and one for its answer.

use std::sync::Arc;

use bma_executor_protocol::methods::{self as m, Method};
use bma_executor_protocol::types::{
    AgentInputBlock, AgentTurnConfig, JsonRpcErrorCode as Code, TurnStartResult,
};
use bma_executor_rpc::ids::MAX_ID_BYTES;
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result, reasons};

use super::attempts::Ordinal;
use super::audit::CancelRequest;
use super::conversation::Stage;
use super::digest::digest;
use super::draft::{Draft, input_key};
use super::ending::Ending;
use super::entry::Record;
use super::owner::Caller;
use super::queue_records::DropCause;
use super::resumable::Reach;
use super::resume;
use super::state::Ledger;

/// One sending of a call.
pub(crate) struct Attempt<'a, M: Method> {
    pub(crate) to: Caller<'a>,
    pub(crate) params: &'a M::Params,
    /// No other attempt has it.
    pub(crate) id: &'a str,
    pub(crate) intent: Intent,
    /// Where a turn that it starts could be resumed, if anywhere.
    pub(crate) reach: Option<Reach>,
    /// Whether the executor has just closed the session, as [`Plan::CloseFirst`] asked.
    pub(crate) has_closed_first: bool,
    /// Whether the executor has declared `context_maintenance`.
    pub(crate) can_compact: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Intent {
    /// The application's own call, sent as it is wherever that is safe.
    Plain,
    /// A message is not sent once it has a turn, nor a close while a turn is open.
    Guarded,
    /// As `Guarded`, for a start that is sent only while its message is the next of the queue.
    Queued,
    /// An answer or an input is sent only while the ledger still owes it to the agent.
    Redelivery,
}

/// What is to become of a call.
#[derive(Debug, PartialEq)]
pub(crate) enum Plan<R> {
    Send(Ordinal),
    /// It is not sent, and this is its result.
    Answer(R),
    /// The executor is owed a close for this reason, which must be settled first.
    CloseFirst(Arc<str>),
}

pub(super) type Planned<M> = Result<Plan<<M as Method>::Result>>;
pub(super) type Answered<M> = Result<<M as Method>::Result>;

/// A method whose calls leave their mark in the ledger.
pub(crate) trait Recorded: Method + Sized {
    /// Whether the harness itself sends it again after a failure.
    const IS_REDELIVERED: bool = false;

    /// The session's, and then the others that are remembered.
    fn ids(params: &Self::Params) -> (&str, Vec<&str>);

    /// The user's message in it.
    fn input(_: &Self::Params) -> &[AgentInputBlock] {
        &[]
    }

    fn before(_: &Attempt<'_, Self>, _: &mut Ledger, _: &mut Draft<'_>) -> Planned<Self>;

    /// Run only for the session's owner: a call to another executor is sent, and not recorded.
    /// It may change the answer that the caller gets.
    fn after(
        _: &Attempt<'_, Self>,
        _: Ordinal,
        _: &mut Answered<Self>,
        _: &mut Ledger,
        _: &mut Draft<'_>,
    );
}

/// Whether the executor may have acted on a call all the same.
pub(super) fn is_unknown(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Protocol)
}

pub(super) fn was_not_sent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Offline | ErrorKind::Storage)
}

pub(crate) fn require_no_open_turn(ledger: &Ledger) -> Result<()> {
    ledger.holder().map_or(Ok(()), |_| Err(Error::refused(Code::CONFLICT, "a turn is open")))
}

/// Logs who asks to cancel the open turns, once for each.
pub(crate) fn note_cancel(actor_id: &str, ledger: &Ledger, draft: &mut Draft<'_>) {
    for turn_id in ledger.turns().ids() {
        let key = format!("cancel:{}", digest(&ledger.conversation().turn_key(turn_id), &actor_id));
        if draft.position_of(key.clone()).is_none() {
            let request =
                CancelRequest { turn_id: turn_id.to_string(), actor_id: actor_id.to_owned() };
            draft.append(Record::CancelRequested(request.into()), Some(key));
        }
    }
}

pub(super) fn compacting() -> Error {
    Error::refused(Code::CONFLICT, "the session is being compacted")
        .with_reason(reasons::COMPACTING)
}

pub(super) fn attach_if_owner(
    to: Caller<'_>,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<bool> {
    let is_owner = ledger.owner() == Some(to.executor_id);
    if is_owner { ledger.attach(to, draft).map(|()| true) } else { Ok(false) }
}

impl Recorded for m::TurnStart {
    fn ids(params: &Self::Params) -> (&str, Vec<&str>) {
        (&params.session_id, vec![&params.turn_id, &params.input_id])
    }

    fn input(params: &Self::Params) -> &[AgentInputBlock] {
        &params.input
    }

    /// Gives the session to the executor, and opens the turn.
    fn before(
        attempt: &Attempt<'_, Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Planned<Self> {
        let turn_id = &attempt.params.turn_id;
        let conflict = |why| Err(Error::refused(Code::CONFLICT, why));
        let started_at = draft.position_of(ledger.conversation().turn_key(turn_id));

        let is_owner = attach_if_owner(attempt.to, ledger, draft)?;
        if attempt.intent == Intent::Queued {
            let a_lease_ago = draft.now().saturating_sub(attempt.to.lease.as_micros() as u64);
            if ledger.next_to_start().is_none_or(|next| next.input_id() != attempt.params.input_id)
            {
                return conflict("the message is not the next of the queue");
            } else if ledger.turns().awaits_another_attempt(turn_id, attempt.id, a_lease_ago) {
                return conflict("another process is starting the message");
            } else if started_at.is_some() {
                return Err(Error::refused(
                    Code::INVALID_PARAMS,
                    "another message has had its turn id",
                ));
            }
        }
        if matches!(attempt.intent, Intent::Guarded | Intent::Queued) {
            let key = input_key(&attempt.params.input_id);
            if draft.knows(&key) || draft.position_of(key).is_some() {
                return conflict("the message is in the log");
            } else if ledger.turns().turn_holding(&attempt.params.input_id).is_some() {
                return conflict("the message was sent to another turn");
            } else if attempt.can_compact
                && ledger.compactions().unsettled().is_some()
                && !ledger.turns().is_open(turn_id)
            {
                // Any other executor goes by the whole history, so the outcome does not concern it.
                return Err(compacting());
            }
        }
        if !is_owner {
            if ledger.holder().is_some() {
                return conflict("a turn is open on another executor");
            } else if started_at.is_some() {
                return conflict("that turn ran on another executor");
            } else if !attempt.has_closed_first
                && let Some(reason) = draft.owed_close(attempt.to.executor_id)
            {
                // It may still hold a conversation of this id that was closed or deleted.
                return Ok(Plan::CloseFirst(reason));
            }
            ledger.hand_over(attempt.to, draft);
        }
        // Attaching can have ended this very turn.
        let started_at = draft.position_of(ledger.conversation().turn_key(turn_id));
        // Only an offer may start a turn that has lost its agent.
        let has_an_agent = resume::require_an_agent(turn_id, ledger).is_ok();
        let must_go_on =
            ledger.turns().resumable().is_some_and(|(id, _)| resume::must_store_input(id, ledger));
        match (started_at, ledger.conversation().stage()) {
            (None, _) if must_go_on => conflict("an earlier turn has yet to go on"),
            (Some(position), _) if has_an_agent && ledger.is_remembered(turn_id, position) => {
                Ok(Plan::Send(Ordinal::Uncounted))
            }
            (Some(_), _) => {
                let config = AgentTurnConfig::new();
                let name = ledger.conversation().session_ref().unwrap_or("");
                Ok(Plan::Answer(TurnStartResult::new(true, config, name, true, turn_id)))
            }
            // A close makes the executor forget its turns, so a start must not cross one.
            (None, Stage::Closing { reason, .. }) => Ok(Plan::CloseFirst(reason.clone())),
            (None, stage) => {
                // Late events have used sequences that the new conversation starts with.
                let is_used = stage.is_over() && ledger.numbering().acked() > 0;
                if is_used && !ledger.turns().is_open(turn_id) {
                    ledger.numbering_mut().begin_epoch(draft.next_position());
                }
                ledger.turns_mut().note_start(
                    attempt.params,
                    attempt.id,
                    attempt.reach,
                    draft.now(),
                )?;
                Ok(Plan::Send(Ordinal::Uncounted))
            }
        }
    }

    fn after(
        attempt: &Attempt<'_, Self>,
        _: Ordinal,
        answer: &mut Answered<Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) {
        let turn_id = &attempt.params.turn_id;
        let turns = ledger.turns_mut();
        match answer {
            Ok(TurnStartResult { accepted: true, executor_session_ref: name, .. }) => {
                let fit = Some(name.as_str()).filter(|name| name.len() <= 8 * MAX_ID_BYTES);
                ledger.accept(attempt.to, turn_id, fit, draft);
            }
            Err(error) if is_unknown(error) => turns.note_lost_answer(turn_id),
            // An attempt that was not sent, or not looked at, says nothing about another.
            Err(error) if error.is_retryable() => turns.drop_attempt(turn_id, attempt.id),
            _ => turns.drop_start(turn_id),
        }
    }
}

impl Recorded for m::SessionClose {
    fn ids(params: &Self::Params) -> (&str, Vec<&str>) {
        (&params.session_id, Vec::new())
    }

    fn before(
        attempt: &Attempt<'_, Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) -> Planned<Self> {
        if attempt.intent == Intent::Guarded {
            require_no_open_turn(ledger)?;
        }
        if attach_if_owner(attempt.to, ledger, draft)? {
            if ledger.turns().resumable().is_some_and(|(_, turn)| !turn.is_running()) {
                ledger.abandon(Ending::CLOSED, draft);
            }
            if !ledger.conversation().stage().is_closing() {
                ledger.queue_mut().drop_all(&DropCause::SessionClosed, None);
            }
            let stage = match ledger.conversation().stage().clone() {
                Stage::Closing { reason, only_attempt } => Stage::Closing {
                    reason,
                    only_attempt: only_attempt.filter(|only| **only == *attempt.id),
                },
                // With a start on its way, the session can open again ahead of this close.
                Stage::Closed if ledger.turns().is_empty() => Stage::Closed,
                _ => Stage::Closing {
                    reason: attempt.params.reason.as_str().into(),
                    only_attempt: Some(attempt.id.into()),
                },
            };
            ledger.conversation_mut().set_stage(stage);
        }
        Ok(Plan::Send(Ordinal::Uncounted))
    }

    fn after(
        attempt: &Attempt<'_, Self>,
        _: Ordinal,
        answer: &mut Answered<Self>,
        ledger: &mut Ledger,
        draft: &mut Draft<'_>,
    ) {
        let Stage::Closing { reason, only_attempt } = ledger.conversation().stage().clone() else {
            return;
        };
        let is_only_attempt = only_attempt.as_deref() == Some(attempt.id);
        match answer {
            Ok(result) => {
                ledger.close(&reason, draft);
                if let Some(owner) = ledger.owner_mut() {
                    owner.expect_ended(result.closed || !is_only_attempt);
                }
            }
            Err(error) if is_unknown(error) || (was_not_sent(error) && !is_only_attempt) => {}
            Err(_) => ledger.conversation_mut().set_stage(Stage::Open),
        }
    }
}
