//! Approvals and questions.

use std::time::Duration;

use bma_executor_rpc::events::MCP_SERVER_NAME;
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::time::{bounded, time_until, timestamp_in};
use bma_executor_rpc::{Error, ErrorKind, Peer, Result};
use serde_json::{Map, Value};
use tokio::time::{sleep, timeout};

use super::link::TurnLink;
#[cfg(doc)]
use crate::executor::Turn;
use crate::executor::core::turn_record::Step;
use crate::protocol::methods::InteractionRequest;
use crate::protocol::types::{
    InteractionCancelReason, InteractionKind, InteractionOutcome, InteractionQuestion,
    InteractionRequestParams, InteractionResponseParams, InteractionScope,
};

/// Short, since a harness that does not answer must not keep an expired wait from ending.
const WITHDRAWAL_HEAD_START: Duration = Duration::from_secs(1);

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

    /// So that an approval for the session does not cover another server's tool of the same name.
    pub(super) fn with_mcp_server(mut self, name: Option<&str>) -> Self {
        if let Some(name) = name {
            // Only a member that the contract declares can be refused.
            let _ = self.params.set_member(MCP_SERVER_NAME, name.into());
        }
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

    pub(super) async fn ask(self, link: &TurnLink) -> Result<InteractionResponseParams> {
        let Self { mut params, expires_in } = self;
        let turn = link.turn();
        params.session_id = turn.session_id().to_string();
        params.turn_id = turn.turn_id().to_string();
        params.expires_at = expires_in.map(timestamp_in).or(params.expires_at);
        let is_recorded = adopt_recorded(link, &mut params)?;
        let wait = expires_in
            .filter(|_| !is_recorded)
            .or_else(|| time_until(params.expires_at.as_deref()?));
        let id = &params.interaction_id;
        let mut answer = link.waits(|waits| waits.await_interaction(id))??;
        if !is_recorded {
            turn.record(|| Step::Asked(params.clone()));
        }
        let _open = WithdrawOnDrop { link, id };
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            () = sleep(wait.unwrap_or_default()), if wait.is_some() => {
                link.settle(id, InteractionCancelReason::Expired, InteractionOutcome::Expired);
                answer.await
            }
            Err(error) = send(link, &params) => return Err(error),
        };
        if answer.is_ok()
            && let Ok(Some(withdrawal)) = link.waits(|waits| waits.take_withdrawal(id))
        {
            let _ = timeout(WITHDRAWAL_HEAD_START, withdrawal).await;
        }
        turn.check_lease()?;
        answer.map_err(|_| turn.over())
    }
}

/// For members that have no builder here. The turn fills in its session and turn ids.
impl From<InteractionRequestParams> for Interaction {
    fn from(params: InteractionRequestParams) -> Self {
        Self { params, expires_in: None }
    }
}

/// Puts the request that an interrupted run made in place of this one, if it asked the same. Says
/// whether it did.
fn adopt_recorded(link: &TurnLink, params: &mut InteractionRequestParams) -> Result<bool> {
    let turn = link.turn();
    let given_id = params.interaction_id.clone();
    let recorded = turn.replay(|replay| replay.match_question(params)).flatten();
    let is_recorded = recorded.is_some();
    if let Some(recorded) = recorded {
        *params = recorded;
    } else if turn.replay(|replay| replay.has_question_id(&given_id)) == Some(true) {
        // The answer to that id is an answer to something else.
        params.interaction_id = new_id("int");
    }
    if params.interaction_id != given_id {
        link.waits(|waits| waits.note_recorded_id(&given_id, &params.interaction_id))?;
    }
    Ok(is_recorded)
}

async fn send(link: &TurnLink, params: &InteractionRequestParams) -> Result<()> {
    link.flush().await?;
    link.turn().flush_record().await?;
    let call = |peer: &Peer| {
        let sent = link.waits(|waits| {
            waits.send_interaction(&params.interaction_id, || {
                peer.call::<InteractionRequest>(params)
            })
        });
        sent.ok()?
    };
    match link.client().uplink().insist(call).await? {
        Some(result) if !result.accepted => {
            Err(Error::new(ErrorKind::Refused, "the harness did not accept the interaction"))
        }
        _ => Ok(()),
    }
}

/// It does nothing to an interaction that is settled.
struct WithdrawOnDrop<'a> {
    link: &'a TurnLink,
    id: &'a str,
}

impl Drop for WithdrawOnDrop<'_> {
    fn drop(&mut self) {
        self.link.settle(
            self.id,
            InteractionCancelReason::ToolCanceled,
            InteractionOutcome::Canceled,
        );
    }
}
