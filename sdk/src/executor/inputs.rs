//! Inputs that arrive in mid-turn.

use super::Turn;
use crate::protocol::types::TurnInputParams;

/// The queue of a turn's later inputs, from [`Turn::inputs`]. Each input goes to one reader.
/// Dropping this does nothing; each input that is left unread gets a
/// [run](super::AgentHandler::run_turn) of its own.
#[derive(Clone, Debug)]
pub struct Inputs(pub(super) Turn);

impl Inputs {
    /// Waits for the next input. Gives `None` once the queue is closed and empty, which a cancel
    /// also brings about. Cancel safe.
    pub async fn next(&self) -> Option<TurnInputParams> {
        loop {
            let arrived = self.0.0.input_arrived.notified();
            {
                let state = &mut *self.0.0.shared.lock();
                let inputs = &mut self.0.live_in(state).ok()?.inputs;
                if inputs.is_closed || !inputs.waiting.is_empty() {
                    return inputs.waiting.pop_front();
                }
            }
            arrived.await;
        }
    }

    /// The next input, if one is waiting.
    #[must_use]
    pub fn try_next(&self) -> Option<TurnInputParams> {
        self.0.running_in(&mut self.0.0.shared.lock())?.inputs.waiting.pop_front()
    }

    /// The next input, or else closes the queue in the same step. End a model loop on its `None`:
    /// the harness then puts any later input in a new turn.
    #[must_use]
    pub fn next_or_close(&self) -> Option<TurnInputParams> {
        let state = &mut *self.0.0.shared.lock();
        let inputs = &mut self.0.running_in(state)?.inputs;
        inputs.is_closed |= inputs.waiting.is_empty();
        self.0.wake_readers();
        inputs.waiting.pop_front()
    }
}
