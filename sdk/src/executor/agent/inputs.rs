//! Inputs that arrive in mid-turn.

use bma_executor_rpc::debug_as;
use bma_executor_rpc::resume::APPENDING_TURN;

use super::link::TurnLink;
use crate::executor::runtime::turn_waits::TurnWaits;
use crate::protocol::methods::WorkingLogAppend;
use crate::protocol::types::{TurnInputParams, WorkingLogAppendParams};

/// The queue of a turn's later inputs, from [`Turn::inputs`](crate::executor::Turn::inputs). Each
/// input goes to one reader. Dropping this does nothing; each input that is left unread gets a
/// [run](crate::executor::AgentHandler::run_turn) of its own.
#[derive(Clone)]
#[must_use]
pub struct Inputs {
    link: TurnLink,
}

impl Inputs {
    pub(super) fn of(link: &TurnLink) -> Self {
        Self { link: link.clone() }
    }

    /// Waits for the next input. Gives `None` once the queue is closed and empty, which a cancel
    /// also brings about. Cancel safe.
    pub async fn next(&self) -> Option<TurnInputParams> {
        loop {
            let change = self.link.turn().changed();
            self.link.turn().check_live().ok()?;
            let (next, may_get_more) =
                self.link.waits(|waits| (waits.pop_input(), waits.takes_input())).ok()?;
            if next.is_some() || !may_get_more {
                return next;
            }
            change.await;
        }
    }

    /// The next input, if one is waiting.
    #[must_use]
    pub fn try_next(&self) -> Option<TurnInputParams> {
        self.link.waits(TurnWaits::pop_input).ok()?
    }

    /// The next input, or else closes the queue in the same step. End a model loop on its `None`:
    /// the harness then puts any later input in a new turn. A resumed turn may yet be sent earlier inputs,
    /// so its queue stays open, and they get runs of their own.
    #[must_use]
    pub fn next_or_close(&self) -> Option<TurnInputParams> {
        let next = self.link.waits(|waits| {
            if waits.turn().resumed().is_none() {
                waits.close_inputs_if_none_waits();
            }
            waits.pop_input()
        });
        next.ok()?
    }

    pub(super) async fn peek_or_close(&self) -> Option<TurnInputParams> {
        if self.link.turn().resumed().is_some() {
            tokio::select! {
                biased;
                () = self.until_one_waits() => {}
                () = self.until_none_is_owed() => {}
            }
        }
        let next = self.link.waits(|waits| {
            waits.close_inputs_if_none_waits();
            waits.peek_input().cloned()
        });
        next.ok()?
    }

    /// Or until none can come.
    async fn until_one_waits(&self) {
        loop {
            let change = self.link.turn().changed();
            if self
                .link
                .waits(|waits| waits.peek_input().is_some() || !waits.takes_input())
                .unwrap_or(true)
            {
                return;
            }
            change.await;
        }
    }

    /// Our harness puts off an empty append that names the turn until it has sent all the turn's inputs.
    async fn until_none_is_owed(&self) {
        let turn = self.link.turn();
        let mut nothing = WorkingLogAppendParams::new(&**turn.session_id());
        let _ = nothing.set_member(APPENDING_TURN, turn.turn_id().to_string().into());
        let _ = turn.uplink().insist(|peer| Some(peer.call::<WorkingLogAppend>(&nothing))).await;
    }

    /// Says whether `input` was still the next.
    pub(super) fn take(&self, input: &TurnInputParams) -> bool {
        self.link
            .waits(|waits| waits.peek_input() == Some(input) && waits.pop_input().is_some())
            .unwrap_or(false)
    }
}

debug_as!(Inputs, |inputs| turn_id: inputs.link.turn().turn_id());
