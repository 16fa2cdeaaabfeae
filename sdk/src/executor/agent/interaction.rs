//! Approvals and questions.

use std::time::Duration;

use serde_json::{Map, Value};
use tokio::time::sleep;

use super::message::Voice;
use crate::error::{Error, ErrorKind, Result};
#[cfg(doc)]
use crate::executor::Turn;
use crate::executor::runtime::live_turn::{LiveTurn, turn_over};
use crate::protocol::methods::InteractionRequest;
use crate::protocol::types::{
    InteractionCancelReason, InteractionKind, InteractionOutcome, InteractionQuestion,
    InteractionRequestParams, InteractionResponseParams, InteractionScope,
};
use crate::rpc::Peer;
use crate::support::{bounded, new_id, time_until, timestamp_in};

/// Something to ask the user, through [`Turn::request_interaction`].
#[derive(Clone, Debug)]
#[must_use]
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
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.params.interaction_id = id.into();
        self
    }

    /// Shows the user which tool is meant, and with what input.
    pub fn with_tool(mut self, name: impl Into<String>, input: Map<String, Value>) -> Self {
        self.params = self.params.with_tool_name(name).with_tool_input(input);
        self
    }

    /// Offers the user these scopes for an approval.
    pub fn with_scopes(mut self, scopes: Vec<InteractionScope>) -> Self {
        self.params.scopes = Some(scopes);
        self
    }

    /// Gives up this long after the request is made, online or not, with the outcome `expired`.
    pub fn expires_in(mut self, wait: Duration) -> Self {
        self.expires_in = Some(bounded(wait));
        self
    }

    pub(super) async fn ask(self, voice: &Voice) -> Result<InteractionResponseParams> {
        let (Self { mut params, expires_in }, turn) = (self, voice.turn());
        (params.session_id, params.turn_id) =
            (turn.session_id().to_string(), turn.turn_id().to_string());
        let wait = expires_in.or_else(|| time_until(params.expires_at.as_deref()?));
        params.expires_at = expires_in.map(timestamp_in).or(params.expires_at);

        let id = &params.interaction_id;
        let mut answer = turn.await_interaction(id)?;
        let _open = WithdrawOnDrop(turn, id);
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {
                turn.settle(id, InteractionCancelReason::Expired, InteractionOutcome::Expired);
                answer.await
            }
            Err(error) = send(voice, &params) => return Err(error),
        };
        turn.check_lease()?;
        answer.map_err(|_| turn.check_live().err().unwrap_or_else(turn_over))
    }
}

/// For members that have no builder here. The turn fills in its session and turn ids.
impl From<InteractionRequestParams> for Interaction {
    fn from(params: InteractionRequestParams) -> Self {
        Self { params, expires_in: None }
    }
}

async fn send(voice: &Voice, params: &InteractionRequestParams) -> Result<()> {
    let (turn, client) = (voice.turn(), voice.client());
    client.delivery().flush(turn).await?;
    let call = |peer: &Peer| {
        turn.send_interaction(&params.interaction_id, || peer.call::<InteractionRequest>(params))
    };
    let result = client.uplink().insist(call).await?;
    let refused = || Error::new(ErrorKind::Refused, "the harness did not accept the interaction");
    result.is_none_or(|result| result.accepted).then_some(()).ok_or_else(refused)
}

/// It does nothing to an interaction that is settled.
struct WithdrawOnDrop<'a>(&'a LiveTurn, &'a str);

impl Drop for WithdrawOnDrop<'_> {
    fn drop(&mut self) {
        self.0.settle(self.1, InteractionCancelReason::ToolCanceled, InteractionOutcome::Canceled);
    }
}
