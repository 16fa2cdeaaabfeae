//! Inputs that arrive in mid-turn.

use bma_executor_rpc::debug_as;

use super::link::TurnLink;
use crate::executor::runtime::turn_waits::TurnWaits;
use crate::protocol::types::TurnInputParams;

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
    /// the harness then puts any later input in a new turn.
    #[must_use]
    pub fn next_or_close(&self) -> Option<TurnInputParams> {
        let next = self.link.waits(|waits| {
            waits.close_inputs_if_none_waits();
            waits.pop_input()
        });
        next.ok()?
    }

    pub(super) fn peek_or_close(&self) -> Option<TurnInputParams> {
        let next = self.link.waits(|waits| {
            waits.close_inputs_if_none_waits();
            waits.peek_input().cloned()
        });
        next.ok()?
    }

    /// Says whether `input` was still the next.
    pub(super) fn take(&self, input: &TurnInputParams) -> bool {
        self.link
            .waits(|waits| waits.peek_input() == Some(input) && waits.pop_input().is_some())
            .unwrap_or(false)
    }
}

debug_as!(Inputs, |inputs| turn_id: inputs.link.turn().turn_id());
