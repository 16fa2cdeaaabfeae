//! What an agent's author implements.

use std::any::Any;

use std::sync::Arc;

use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::{Error, ErrorExt, debug_as};

use super::compacting;
use super::compactor::SharedCompactor;
use super::error::AgentError;
use super::link::TurnLink;
use super::turn::Turn;
use crate::executor::core::summary::Summary;
use crate::executor::handle::ClientHandle;
use crate::executor::runtime::hooks::{Agent, EndedTurn, Hook, Work, run_hook};
use crate::executor::runtime::live_turn::LiveTurn;
use crate::protocol::types::{
    AgentTurnConfig, JsonRpcErrorCode, SessionCompactParams, TurnStartParams, TurnStartResult,
};

/// An agent. Only [`run_turn`](Self::run_turn) is needed; write the methods as `async fn`.
///
/// The calls for one session never overlap. Each runs in a task of its own, so a panic fails that
/// call alone. All but `run_turn` are given 30 seconds, and then dropped.
pub trait AgentHandler: Send + Sync + 'static {
    /// Does the work of one turn, which ends when this returns.
    ///
    /// If it returns `Ok` and has left [inputs](Turn::inputs) unread, it is run again for each, in
    /// order and within the same turn, with that input as [`Turn::text`].
    ///
    /// On a cancel, a deadline or a rejected event, the future is dropped at its next `await`, or
    /// after [`Client::cancel_grace`](crate::executor::Client::cancel_grace).
    ///
    /// # Errors
    /// An error ends the turn as failed, with a `session.error` event that holds its text.
    fn run_turn(&self, turn: Turn) -> impl Future<Output = Result<(), AgentError>> + Send;

    /// Decides, quickly, whether to take a turn. By default it takes each one.
    ///
    /// If `run_turn` has taken the [state](OpenedTurn::with_state) and must run again for an unread
    /// input, this is called again with that input. Only its state counts then, and an error fails
    /// the turn.
    ///
    /// # Errors
    /// An error refuses the turn: no event is emitted and the turn is not remembered. One from
    /// [`AgentError::protocol`] keeps its code.
    fn open_turn(
        &self,
        params: &TurnStartParams,
    ) -> impl Future<Output = Result<OpenedTurn, AgentError>> + Send {
        let _ = params;
        async { Ok(OpenedTurn::new()) }
    }

    /// Learns how an accepted turn ended, also after a cancel or a panic. The session's next turn
    /// waits for it.
    fn turn_ended(&self, ended: EndedTurn) -> impl Future<Output = ()> + Send {
        drop(ended);
        async {}
    }

    /// Frees what the agent holds for a session. A later turn begins a new conversation.
    ///
    /// `reason` is the harness's, or `lease_expired`, or `evicted` for the longest unused of more
    /// than 65,536 sessions. The session may be one from before a restart, or be closed already.
    ///
    /// # Errors
    /// An error goes to the harness that asked, and the session stays usable.
    fn close_session(
        &self,
        session_id: &str,
        reason: &str,
    ) -> impl Future<Output = Result<(), AgentError>> + Send {
        let _ = (session_id, reason);
        async { Ok(()) }
    }
}

/// The acceptance of a turn, from [`AgentHandler::open_turn`].
#[derive(Default)]
#[must_use]
pub struct OpenedTurn {
    session_ref: Option<String>,
    resumed: Option<bool>,
    effective: Option<AgentTurnConfig>,
    context_rebuilt: Option<bool>,
    state: Option<Box<dyn Any + Send>>,
}

impl OpenedTurn {
    /// Accepts the turn. Unless told otherwise, the sdk makes up a session ref at the first turn,
    /// and counts later turns as resumed for as long as it remembers the session and no other
    /// executor has had a turn of it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the conversation in the agent's own terms. The harness hands the name back as
    /// `executor_session_ref`, and the turn counts as resumed if the two are equal.
    pub fn with_session_ref(mut self, session_ref: impl Into<String>) -> Self {
        self.session_ref = Some(session_ref.into());
        self
    }

    /// Says whether the agent still has the conversation. With `false`, a made-up ref is a new one.
    pub fn with_resumed(mut self, resumed: bool) -> Self {
        self.resumed = Some(resumed);
        self
    }

    /// Reports the settings that the turn really runs with.
    pub fn with_effective(mut self, effective: AgentTurnConfig) -> Self {
        self.effective = Some(effective);
        self
    }

    /// Says whether the conversation was rebuilt from the harness's history. Without this, the sdk
    /// finds out, if `history_rebuild` is declared and the turn is not resumed.
    pub fn with_context_rebuilt(mut self, rebuilt: bool) -> Self {
        self.context_rebuilt = Some(rebuilt);
        self
    }

    /// Hands a value to `run_turn`, which gets it from [`Turn::take_state`].
    pub fn with_state(mut self, state: impl Any + Send) -> Self {
        self.state = Some(Box::new(state));
        self
    }

    /// `known_ref` is what this session's last turn reported.
    fn into_result(self, params: &TurnStartParams, known_ref: Option<String>) -> TurnStartResult {
        let sent_ref = params.executor_session_ref.clone().filter(|name| !name.is_empty());
        let earlier_ref = match (&self.session_ref, self.resumed) {
            (_, Some(false)) => None,
            (Some(_), _) | (_, Some(true)) => sent_ref.or(known_ref),
            // Another ref means that the conversation went on elsewhere.
            (None, None) => known_ref.filter(|known| sent_ref.is_none_or(|sent| sent == *known)),
        };
        let session_ref = self.session_ref.or_else(|| earlier_ref.clone());
        let resumed = self.resumed.unwrap_or(session_ref.is_some() && session_ref == earlier_ref);
        let session_ref = session_ref.unwrap_or_else(|| new_id("ref"));
        let effective = self.effective.unwrap_or_default();
        let mut result =
            TurnStartResult::new(true, effective, session_ref, resumed, &params.turn_id);
        result.context_rebuilt = self.context_rebuilt;
        result
    }
}

debug_as!(OpenedTurn, |it| session_ref: it.session_ref);

/// Presents a handler to the runtime.
pub(crate) struct Adapter<A> {
    handler: A,
    client: ClientHandle,
    compactor: SharedCompactor,
}

impl<A: AgentHandler> Adapter<A> {
    pub(crate) fn new(handler: A, client: ClientHandle, compactor: SharedCompactor) -> Self {
        Self { handler, client, compactor }
    }

    async fn open_turn(self: Arc<Self>, turn: Turn) -> Result<OpenedTurn, AgentError> {
        let mut opened = self.handler.open_turn(turn.params()).await?;
        turn.set_state(opened.state.take());
        Ok(opened)
    }

    /// Runs the handler, and again for each input that it has left unread.
    async fn run(self: Arc<Self>, first: Turn, session_ref: String) -> Result<(), AgentError> {
        let mut is_first_here = first.is_opening_input_answered();
        if !is_first_here {
            self.handler.run_turn(first.clone()).await?;
            first.finish_run();
        }
        while first.stop_cause().is_none()
            && first.has_lease()
            && let Some(input) = first.inputs().peek_or_close().await
        {
            let turn = first.for_input(&input, &session_ref, is_first_here);
            if turn.has_spent_its_state() || is_first_here {
                let open = self.clone().open_turn(turn.clone());
                run_hook(Box::pin(async { Ok(open.await.map(drop)) })).await??;
            }
            if turn.stop_cause().is_none() && turn.inputs().take(&input) {
                self.handler.run_turn(turn.clone()).await?;
                turn.finish_run();
                is_first_here = false;
            }
        }
        Ok(())
    }
}

impl<A: AgentHandler> Agent for Adapter<A> {
    fn open(
        self: Arc<Self>,
        live: Arc<LiveTurn>,
        params: TurnStartParams,
        known_ref: Option<String>,
    ) -> Hook<(TurnStartResult, Work)> {
        let turn = Turn::new(live, params, self.client.clone(), self.compactor.get().cloned());
        Box::pin(async move {
            let opened =
                self.clone().open_turn(turn.clone()).await.map_err(AgentError::into_refusal)?;
            let mut result = opened.into_result(turn.params(), known_ref);
            if let Err(violation) = result.validate() {
                return Err(Error::refused(
                    JsonRpcErrorCode::INTERNAL_ERROR,
                    format!("open_turn's answer cannot be sent: {violation}"),
                ));
            }
            turn.settle_context(&mut result).await.map_err(|error| {
                let why = format!("the history could not be read: {error}");
                Error::refused(JsonRpcErrorCode::INTERNAL_ERROR, why)
            })?;
            let run = self.run(turn, result.executor_session_ref.clone());
            let work = async { run.await.map_err(|error| (error.code(), error.to_string())) };
            Ok((result, Box::pin(work) as Work))
        })
    }

    fn ended(self: Arc<Self>, ended: EndedTurn) -> Hook<()> {
        Box::pin(async move {
            self.handler.turn_ended(ended).await;
            Ok(())
        })
    }

    fn summarize(
        self: Arc<Self>,
        scope: Arc<LiveTurn>,
        request: SessionCompactParams,
        latest: Option<Summary>,
    ) -> Hook<Summary> {
        Box::pin(async move {
            let link = TurnLink::new(scope, self.client.clone());
            let summary = compacting::for_the_harness(&link, self.compactor.get(), request, latest);
            summary.await.map_err(AgentError::into_refusal)
        })
    }

    fn close(self: Arc<Self>, session_id: Arc<str>, reason: String) -> Hook<()> {
        Box::pin(async move {
            self.handler.close_session(&session_id, &reason).await.map_err(AgentError::into_refusal)
        })
    }
}
