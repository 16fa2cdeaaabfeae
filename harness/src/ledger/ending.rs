//! Why the harness ends a turn that its executor cannot.

use bma_executor_rpc::end_cause::EndCause;

#[derive(Clone, Copy)]
pub(crate) struct Ending<'a> {
    pub(crate) cause: EndCause,
    /// The message of the turn's error event.
    pub(crate) why: &'a str,
}

impl<'a> Ending<'a> {
    pub(crate) const CAME_BACK_WITHOUT: Self =
        Self::new(EndCause::ExecutorRestarted, "the executor came back without the session");
    pub(crate) const INPUT_IN_DOUBT: Self =
        Self::new(EndCause::Undeliverable, "it is unknown whether the agent took a message");
    pub(crate) const UNREADABLE: Self =
        Self::new(EndCause::Undeliverable, "the executor does not read a request of this size");
    pub(crate) const CLOSED: Self = Self::new(EndCause::SessionClosed, "the session was closed");

    pub(crate) const fn new(cause: EndCause, why: &'a str) -> Self {
        Self { cause, why }
    }

    pub(crate) const fn not_resumed(why: &'a str) -> Self {
        Self::new(EndCause::NotResumed, why)
    }
}
