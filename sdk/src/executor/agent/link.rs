//! A turn's way to the harness, which each of its handles has.

use std::sync::Arc;

use bma_executor_rpc::{Result, debug_as};

use crate::executor::core::outbox::NewEvent;
use crate::executor::core::replay::Match;
use crate::executor::handle::ClientHandle;
use crate::executor::runtime::emitting;
use crate::executor::runtime::live_turn::LiveTurn;
use crate::executor::runtime::turn_waits::TurnWaits;
use crate::protocol::types::{
    AgentCapabilityPlatformCredentialsItem, AgentEvent, Capabilities, EventDeltaType,
    InteractionCancelReason, InteractionOutcome, SessionEventDeltaParams, TurnStartParams,
};

/// A longer delta is dropped, since it could overrun the harness's frame limit.
const MAX_DELTA_BYTES: usize = 128 << 10;

#[derive(Clone)]
pub(super) struct TurnLink {
    turn: Arc<LiveTurn>,
    client: ClientHandle,
    has_remote_tools: bool,
}

/// An event that is emitted when this is dropped, unless it has been by then.
struct Owed<'a> {
    link: &'a TurnLink,
    event: Option<NewEvent>,
}

impl Drop for Owed<'_> {
    fn drop(&mut self) {
        if let Some(event) = self.event.take() {
            self.link.emit_now(event);
        }
    }
}

impl TurnLink {
    pub(super) fn new(turn: Arc<LiveTurn>, client: ClientHandle) -> Self {
        Self { turn, client, has_remote_tools: false }
    }

    /// Half a credential counts, so that its lack makes no tool run on the wrong machine.
    pub(super) fn for_turn(self, start: &TurnStartParams) -> Self {
        let has_endpoint =
            start.metadata.iter().flatten().any(|(name, _)| name.starts_with("tools_mcp_"));
        let is_brain = |declared: &Capabilities| {
            let credentials =
                declared.agent.as_ref().and_then(|agent| agent.platform_credentials.as_ref());
            credentials.is_some_and(|all| {
                all.contains(&AgentCapabilityPlatformCredentialsItem::BrainTools)
            })
        };
        Self {
            has_remote_tools: has_endpoint && self.client.uplink().capabilities(is_brain),
            ..self
        }
    }

    pub(super) fn has_remote_tools(&self) -> bool {
        self.has_remote_tools
    }

    pub(super) fn is_newly_compacted(&self) -> bool {
        let mut locked = self.client.table().lock();
        locked
            .sessions()
            .get(self.turn.session_id())
            .is_some_and(|session| session.is_newly_compacted())
    }

    pub(super) fn turn(&self) -> &Arc<LiveTurn> {
        &self.turn
    }

    pub(super) fn client(&self) -> &ClientHandle {
        &self.client
    }

    /// Fails once the turn is over.
    pub(super) fn waits<T>(&self, access: impl FnOnce(&mut TurnWaits) -> T) -> Result<T> {
        self.client.table().lock().waits_of(&self.turn).map(access).ok_or_else(|| self.turn.over())
    }

    /// Withdraws an interaction, and wakes its waiter with `outcome`. Says whether it was waiting.
    pub(super) fn settle(
        &self,
        id: &str,
        reason: InteractionCancelReason,
        outcome: InteractionOutcome,
    ) -> bool {
        self.waits(|waits| waits.settle(id, reason, outcome)).unwrap_or(false)
    }

    /// Empties `event` at the moment that it queues or refuses it.
    pub(super) fn emit(&self, event: &mut Option<NewEvent>) -> impl Future<Output = Result<()>> {
        emitting::emit(self.client.table(), &self.turn, event)
    }

    /// Emits the event even if the wait for room is dropped.
    pub(super) async fn emit_surely(&self, event: NewEvent) -> Result<()> {
        let mut owed = Owed { link: self, event: Some(event) };
        self.emit(&mut owed.event).await
    }

    /// For destructors, which cannot wait for room or report an error.
    pub(super) fn emit_now(&self, event: NewEvent) {
        emitting::emit_now(self.client.table(), &self.turn, event);
    }

    /// What an interrupted run has emitted in place of this event, if anything.
    pub(super) fn recorded_like(&self, event: &AgentEvent) -> Option<Match> {
        self.turn.replay(|replay| replay.match_event(event))?
    }

    pub(super) async fn flush(&self) -> Result<()> {
        emitting::flush(self.client.table(), &self.turn).await
    }

    pub(super) fn delta(&self, event_id: &str, kind: EventDeltaType, index: u32, text: &str) {
        let is_catching_up = self.turn.replay(|replay| replay.is_catching_up()) == Some(true);
        if text.len() <= MAX_DELTA_BYTES && !is_catching_up {
            let delta = SessionEventDeltaParams::new(
                event_id,
                kind,
                index.into(),
                &**self.turn.session_id(),
                text,
                &**self.turn.turn_id(),
            );
            emitting::send_delta(self.client.table(), &self.turn, delta);
        }
    }
}

debug_as!(TurnLink, |link| session_id: link.turn.session_id(), turn_id: link.turn.turn_id());
