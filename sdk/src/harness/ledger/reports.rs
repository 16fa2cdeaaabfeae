//! The steps for what an executor reports: events, interactions, and the end of a session.

use std::sync::Arc;

use super::{Caller, Closure, Draft, Wait};
use crate::harness::entry::Received;
use crate::harness::{Record, StoredEvent};
use crate::protocol::types::{
    AgentEvent, InteractionCancelParams, InteractionRequestParams, JsonRpcError,
    JsonRpcErrorCode as Code, JsonRpcErrorData,
};
use crate::{Error, Result};

const MAX_OPEN_INTERACTIONS: usize = 64;
const MAX_OPEN_CUSTOM_CALLS: usize = 256;

impl Draft<'_> {
    /// Takes an event if it is the next, and gives the highest sequence that is acked.
    pub(in crate::harness) fn event(
        &mut self,
        caller: Caller<'_>,
        event: &Received,
    ) -> Result<i64> {
        let stored = &event.stored;
        self.attach(caller)?;
        let is_open = self.confirm(&stored.turn_id);
        let expected = self.ledger.acked + 1;
        match stored.sequence.unwrap_or_default() {
            sequence if sequence < expected => return Ok(self.ledger.acked),
            sequence if sequence > expected => {
                let gap = JsonRpcError::new(Code::CONFLICT, "an earlier event is missing");
                let data = JsonRpcErrorData::new().with_expected_sequence(expected);
                return Err(gap.with_data(data).into());
            }
            _ => {}
        }
        let key = match &stored.idempotency_key {
            Some(key) => ["key:", key].concat(),
            None => format!("event:{}:{}", self.ledger.epoch, stored.event_id),
        };
        if self.knows(&key) {
            // It takes its sequence, and is not stored again.
        } else if is_open {
            self.follow(stored)?;
            self.append_json(Record::Event(stored.clone()), Some(key), event.json.clone());
        } else {
            if matches!(stored.event, AgentEvent::SessionStatusIdle(_)) {
                self.ledger.abandoned_turn.take_if(|id| **id == *stored.turn_id);
            } else if self.ledger.running_turn().is_none() {
                self.ledger.abandoned_turn = Some(stored.turn_id.as_str().into());
            }
            self.append(Record::LateEvent(stored.clone()), Some(key), event.params());
        }
        self.ledger.acked = expected;
        Ok(expected)
    }

    /// What an event of an open turn does to the ledger.
    fn follow(&mut self, stored: &StoredEvent) -> Result<()> {
        match &stored.event {
            AgentEvent::SessionStatusIdle(_) => self.end_turn(&stored.turn_id),
            AgentEvent::AgentToolResult(result) => drop(self.end_wait(&result.tool_use_id, false)),
            AgentEvent::AgentCustomToolUse(_) => {
                if self.count_waits(&stored.turn_id, false) >= MAX_OPEN_CUSTOM_CALLS {
                    let rule =
                        format!("a turn has at most {MAX_OPEN_CUSTOM_CALLS} open custom calls");
                    return Err(Error::refused(Code::RESOURCE_UNAVAILABLE, rule));
                }
                self.ledger.waits.push(Wait {
                    id: stored.event_id.as_str().into(),
                    turn_id: stored.turn_id.as_str().into(),
                    position: self.ledger.next_position,
                    interaction: None,
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn count_waits(&self, turn_id: &str, of_interactions: bool) -> usize {
        let waits = self.ledger.waits.iter().filter(|wait| &*wait.turn_id == turn_id);
        waits.filter(|wait| wait.interaction.is_some() == of_interactions).count()
    }

    pub(in crate::harness) fn require_open_turn(
        &mut self,
        caller: Caller<'_>,
        turn_id: &str,
    ) -> Result<()> {
        self.attach(caller)?;
        if self.confirm(turn_id) {
            return Ok(());
        }
        let over = JsonRpcError::new(Code::SESSION_NOT_ACTIVE, "the turn is not open");
        Err(over.with_data(JsonRpcErrorData::new().with_reason("turn_inactive")).into())
    }

    pub(in crate::harness) fn open_interaction(
        &mut self,
        caller: Caller<'_>,
        params: &Arc<InteractionRequestParams>,
        received: &str,
    ) -> Result<()> {
        self.require_open_turn(caller, &params.turn_id)?;
        let about = Some((params.kind.clone(), params.tool_use_id.clone()));
        let is_it = |wait: &&Wait| wait.interaction.is_some() && *wait.id == *params.interaction_id;
        // An id is answered once in a turn, and the next turn may use it again.
        let InteractionRequestParams { turn_id, interaction_id, .. } = &**params;
        let key = format!("interaction:{}:{turn_id}:{interaction_id}", self.ledger.epoch);
        match self.ledger.waits.iter().find(is_it) {
            Some(wait) if wait.interaction != about => {
                Err(Error::refused(Code::CONFLICT, "that id names another interaction"))
            }
            Some(_) => Ok(()),
            None if self.knows(&key) => Ok(()),
            None if self.count_waits(&params.turn_id, true) >= MAX_OPEN_INTERACTIONS => {
                Err(Error::busy("the turn has too many open interactions"))
            }
            None => {
                let record = Record::Interaction(params.clone());
                let position = self.append(record, Some(key), Some(received));
                self.ledger.waits.push(Wait {
                    id: params.interaction_id.as_str().into(),
                    turn_id: params.turn_id.as_str().into(),
                    position,
                    interaction: about,
                });
                Ok(())
            }
        }
    }

    pub(in crate::harness) fn cancel_interaction(
        &mut self,
        caller: Caller<'_>,
        params: &InteractionCancelParams,
    ) -> Result<()> {
        self.attach(caller)?;
        if self.end_wait(&params.interaction_id, true) {
            self.append(Record::InteractionCanceled(params.clone().into()), None, None);
        }
        Ok(())
    }

    /// Another executor's word changes nothing, and neither does old news.
    pub(in crate::harness) fn session_ended(&mut self, caller: Caller<'_>, reason: &str) {
        if self.attach(caller).is_err() {
            return;
        }
        let is_old_news = std::mem::take(&mut self.ledger.expects_ended);
        if !is_old_news && self.ledger.closure != Closure::Closed {
            self.close(reason);
        }
    }
}
