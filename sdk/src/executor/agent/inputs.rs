//! Inputs that arrive in mid-turn.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::executor::runtime::live_turn::LiveTurn;
use crate::protocol::types::TurnInputParams;
use crate::support::debug_as;

/// The queue of a turn's later inputs, from [`Turn::inputs`](crate::executor::Turn::inputs). Each
/// input goes to one reader. Dropping this does nothing; each input that is left unread gets a
/// [run](crate::executor::AgentHandler::run_turn) of its own.
#[derive(Clone)]
#[must_use]
pub struct Inputs(Arc<LiveTurn>);

impl Inputs {
    pub(super) fn of(turn: &Arc<LiveTurn>) -> Self {
        Self(turn.clone())
    }

    fn pop(&self, unread: &mut VecDeque<TurnInputParams>) -> Option<TurnInputParams> {
        if unread.is_empty() || !self.0.has_lease() {
            return None;
        }
        let next = unread.pop_front()?;
        if self.0.recording().is_on() {
            self.0.recording().add_input(&next.input_id, &next.input);
        }
        Some(next)
    }

    /// Waits for the next input. Gives `None` once the queue is closed and empty, which a cancel
    /// also brings about. Cancel safe.
    pub async fn next(&self) -> Option<TurnInputParams> {
        loop {
            let change = self.0.changed(i64::MAX);
            self.0.check_live().ok()?;
            match self.0.inputs(|unread, is_closed| (self.pop(unread), *is_closed)) {
                (None, false) => change.await,
                (next, _) => return next,
            }
        }
    }

    /// The next input, if one is waiting.
    #[must_use]
    pub fn try_next(&self) -> Option<TurnInputParams> {
        self.0.inputs(|unread, _| self.pop(unread))
    }

    /// The next input, or else closes the queue in the same step. End a model loop on its `None`:
    /// the harness then puts any later input in a new turn.
    #[must_use]
    pub fn next_or_close(&self) -> Option<TurnInputParams> {
        self.0.inputs(|unread, is_closed| {
            *is_closed |= unread.is_empty();
            self.pop(unread)
        })
    }

    pub(super) fn peek_or_close(&self) -> Option<TurnInputParams> {
        self.0.inputs(|unread, is_closed| {
            *is_closed |= unread.is_empty();
            unread.front().cloned()
        })
    }

    /// Says whether `input` was still the next.
    pub(super) fn take(&self, input: &TurnInputParams) -> bool {
        self.0.inputs(|unread, _| unread.front() == Some(input) && self.pop(unread).is_some())
    }
}

debug_as!(Inputs, |it| turn_id: it.0.turn_id());
