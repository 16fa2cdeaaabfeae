//! Approvals and questions.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::Turn;
use super::closing::FAREWELL_TIMEOUT;
use super::session::OpenInteraction;
use super::state::{Shared, State, turn_over};
use crate::protocol::methods::{InteractionCancel, InteractionRequest};
use crate::protocol::types::{
    InteractionCancelParams, InteractionCancelReason, InteractionKind, InteractionOutcome,
    InteractionQuestion, InteractionRequestParams, InteractionResponseParams, InteractionScope,
};
use crate::support::{bounded, new_id, spawn_if_running, timestamp_in};
use crate::{Error, ErrorKind, Result};

/// Something to ask the user, through [`Turn::request_interaction`].
#[derive(Clone, Debug)]
pub struct Interaction {
    params: InteractionRequestParams,
    expires_in: Option<Duration>,
}

impl Interaction {
    /// Asks to allow the tool call whose `agent.tool_use` event has this id, and was evaluated as
    /// `ask`. [`Turn::tool_call`] does all of that in one.
    pub fn permission(tool_use_id: impl Into<String>) -> Self {
        Self::of_kind(InteractionKind::Permission, |params| params.with_tool_use_id(tool_use_id))
    }

    /// Asks a question.
    #[must_use]
    pub fn question(question: InteractionQuestion) -> Self {
        Self::of_kind(InteractionKind::Question, |params| params.with_question(question))
    }

    fn of_kind(
        kind: InteractionKind,
        fill: impl FnOnce(InteractionRequestParams) -> InteractionRequestParams,
    ) -> Self {
        fill(InteractionRequestParams::new(new_id("int"), kind, "", "")).into()
    }

    /// The id by which [`Turn::cancel_interaction`] withdraws it.
    #[must_use]
    pub fn id(&self) -> &str {
        &self.params.interaction_id
    }

    /// Replaces the id that the sdk made up.
    #[must_use]
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.params.interaction_id = id.into();
        self
    }

    /// Shows the user which tool is meant, and with what input.
    #[must_use]
    pub fn with_tool(mut self, name: impl Into<String>, input: Map<String, Value>) -> Self {
        self.params = self.params.with_tool_name(name).with_tool_input(input);
        self
    }

    /// Offers the user these scopes for an approval.
    #[must_use]
    pub fn with_scopes(mut self, scopes: Vec<InteractionScope>) -> Self {
        self.params.scopes = Some(scopes);
        self
    }

    /// Gives up this long after the request is made, online or not, with the outcome `expired`.
    #[must_use]
    pub fn expires_in(mut self, wait: Duration) -> Self {
        self.expires_in = Some(bounded(wait));
        self
    }
}

/// For members that have no builder here. The turn fills in its session and turn ids.
impl From<InteractionRequestParams> for Interaction {
    fn from(params: InteractionRequestParams) -> Self {
        Self { params, expires_in: None }
    }
}

impl Turn {
    /// Asks the user, once all earlier events are stored, and waits for the answer through any
    /// reconnects. An expiry or a [`Self::cancel_interaction`] is an answer too, with the outcome
    /// `expired` or `canceled`.
    ///
    /// # Errors
    /// [`ErrorKind::TurnOver`] when the turn is cancelled, [`ErrorKind::Refused`] if the harness
    /// refuses the request, [`ErrorKind::Invalid`] if the turn has used its id, and those of
    /// [`Self::flush`].
    ///
    /// # Cancel safety
    /// A dropped call withdraws the interaction.
    pub async fn request_interaction(
        &self,
        interaction: Interaction,
    ) -> Result<InteractionResponseParams> {
        let Interaction { mut params, expires_in } = interaction;
        params.session_id = self.session_id().to_owned();
        params.turn_id = self.turn_id().to_owned();
        let wait = expires_in.or_else(|| super::time_until(params.expires_at.as_deref()?));
        params.expires_at = expires_in.map(timestamp_in).or(params.expires_at);
        let expiry = Instant::now() + wait.unwrap_or_default();

        let id = &params.interaction_id;
        let mut answer = self.open_interaction(id)?;
        let mut open = WithdrawOnDrop { turn: self, id: Some(id) };
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            () = sleep_until(expiry), if wait.is_some() => {
                self.settle(id, InteractionCancelReason::Expired, InteractionOutcome::Expired);
                answer.await
            }
            Err(error) = self.send_interaction(&params) => return Err(error),
        };
        open.id = None;
        answer.map_err(|_| self.live_in(&mut self.0.shared.lock()).err().unwrap_or_else(turn_over))
    }

    /// Withdraws an interaction, and wakes its waiter with the outcome `canceled`. Says whether it
    /// was still waiting.
    pub fn cancel_interaction(
        &self,
        interaction_id: &str,
        reason: InteractionCancelReason,
    ) -> bool {
        self.settle(interaction_id, reason, InteractionOutcome::Canceled)
    }

    fn open_interaction(&self, id: &str) -> Result<oneshot::Receiver<InteractionResponseParams>> {
        let state = &mut *self.0.shared.lock();
        let running = self.live_in(state)?;
        if self.stop_cause().is_some() {
            return Err(turn_over());
        }
        if !running.used_interaction_ids.insert(id.to_owned()) {
            return Err(Error::new(ErrorKind::Invalid, "the turn has used that interaction id"));
        }
        let (answer, wait) = oneshot::channel();
        running.interactions.insert(id.to_owned(), OpenInteraction { answer, was_sent: false });
        Ok(wait)
    }

    async fn send_interaction(&self, params: &InteractionRequestParams) -> Result<()> {
        self.flush().await?;
        let mark_sent = |state: &mut State| {
            let running = self.running_in(state);
            let open = running.and_then(|turn| turn.interactions.get_mut(&params.interaction_id));
            open.map(|open| open.was_sent = true).is_some()
        };
        match self.0.shared.insist::<InteractionRequest>(params, mark_sent).await? {
            Some(result) if !result.accepted => {
                Err(Error::new(ErrorKind::Refused, "the harness did not accept the interaction"))
            }
            _ => Ok(()),
        }
    }

    fn settle(
        &self,
        id: &str,
        reason: InteractionCancelReason,
        outcome: InteractionOutcome,
    ) -> bool {
        let state = &mut *self.0.shared.lock();
        let open = self.running_in(state).and_then(|running| running.interactions.remove(id));
        let Some(open) = open else { return false };
        self.0.shared.withdraw(self.session_id(), id, &open, reason);
        let _ = open.answer.send(InteractionResponseParams::new(id, outcome, self.session_id()));
        true
    }
}

struct WithdrawOnDrop<'a> {
    turn: &'a Turn,
    id: Option<&'a String>,
}

impl Drop for WithdrawOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.turn.cancel_interaction(id, InteractionCancelReason::ToolCanceled);
        }
    }
}

impl Shared {
    pub(super) fn withdraw(
        self: &Arc<Self>,
        session_id: &str,
        id: &str,
        open: &OpenInteraction,
        reason: InteractionCancelReason,
    ) {
        if open.was_sent {
            let (shared, params) =
                (self.clone(), InteractionCancelParams::new(id, reason, session_id));
            spawn_if_running(async move {
                let withdrawal = shared.insist::<InteractionCancel>(&params, |_| true);
                let _ = timeout(FAREWELL_TIMEOUT, withdrawal).await;
            });
        }
    }
}
