//! What the ledger keeps of a turn that can go on after its agent is lost. Part of every store's format.

use std::ops::Range;
use std::sync::Arc;

use bma_executor_rpc::json::Unknown;
use serde::{Deserialize, Serialize};

/// A turn that crashes its agent each time must not go round for ever.
const MAX_FRUITLESS_RESUMES: u32 = 3;
/// As many as an executor queues.
const MAX_STORED_INPUTS: u32 = 256;

/// Where a turn may go on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reach {
    SameExecutor,
    Pool,
    /// The filter is code, so only the application can give it again.
    FilteredPool,
}

/// How a turn lost its agent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    /// Its executor came back without it, or stayed away.
    Crash,
    /// Its executor said goodbye, which is no fault of the turn's.
    OrderlyStop,
    /// The application gave up on this connection of its executor.
    Abandoned { generation: u64 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Holding {
    #[default]
    Running,
    /// No agent has it.
    Waiting,
    /// A start is on its way to the session's owner.
    Offered { attempt: Arc<str> },
}

/// A connection that is not to get the turn again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Shunned {
    executor_id: Arc<str>,
    generation: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resumable {
    reach: Reach,
    /// In microseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    deadline_at: Option<u64>,
    holding: Holding,
    /// How many starts have offered it, and how many of those were accepted.
    offers: u32,
    resumes: u32,
    /// The losses since its last new event, but for the first.
    fruitless_resumes: u32,
    has_new_event: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shunned: Option<Shunned>,
    /// The stretch of the log whose inputs and answers the agent may not have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owed: Option<Range<u64>>,
    /// How many inputs were logged in that stretch without being sent. After a resume it is at least
    /// 1, for those that the earlier agent got.
    stored_inputs: u32,
    /// Whether the agent refused an input that is in the log, since it was about to end the turn.
    has_refused_input: bool,
    is_canceled: bool,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Resumable {
    pub(crate) fn new(reach: Reach, deadline_at: Option<u64>) -> Self {
        Self {
            reach,
            deadline_at,
            holding: Holding::Running,
            offers: 0,
            resumes: 0,
            fruitless_resumes: 0,
            has_new_event: true,
            shunned: None,
            owed: None,
            stored_inputs: 0,
            has_refused_input: false,
            is_canceled: false,
            unknown: Unknown::new(),
        }
    }

    pub(crate) fn reach(&self) -> Reach {
        self.reach
    }

    pub(crate) fn can_move(&self) -> bool {
        self.reach != Reach::SameExecutor
    }

    pub(crate) fn deadline_at(&self) -> Option<u64> {
        self.deadline_at
    }

    pub(crate) fn offers(&self) -> u32 {
        self.offers
    }

    pub(crate) fn resumes(&self) -> u32 {
        self.resumes
    }

    pub(crate) fn is_running(&self) -> bool {
        self.holding == Holding::Running
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.holding == Holding::Waiting
    }

    /// The attempt that offers it, while that is unanswered.
    pub(crate) fn open_offer(&self) -> Option<&Arc<str>> {
        match &self.holding {
            Holding::Offered { attempt } => Some(attempt),
            Holding::Running | Holding::Waiting => None,
        }
    }

    pub(crate) fn is_canceled(&self) -> bool {
        self.is_canceled
    }

    pub(crate) fn cancel(&mut self) {
        self.is_canceled = true;
    }

    pub(crate) fn note_new_event(&mut self) {
        self.has_new_event = true;
        self.fruitless_resumes = 0;
    }

    /// Says whether it may go on.
    pub(crate) fn interrupt(&mut self, loss: Loss, executor_id: &Arc<str>) -> bool {
        if let Loss::Abandoned { generation } = loss {
            self.shunned = Some(Shunned { executor_id: executor_id.clone(), generation });
        }
        if loss != Loss::OrderlyStop && !self.is_waiting() && !self.has_new_event {
            self.fruitless_resumes += 1;
        }
        self.holding = Holding::Waiting;
        self.has_new_event = false;
        self.fruitless_resumes < MAX_FRUITLESS_RESUMES
    }

    pub(crate) fn shuns(&self, executor_id: &str, generation: u64) -> bool {
        self.shunned.as_ref().is_some_and(|shunned| {
            *shunned.executor_id == *executor_id && generation <= shunned.generation
        })
    }

    pub(crate) fn offer(&mut self, attempt: &str) {
        self.holding = Holding::Offered { attempt: attempt.into() };
        self.offers += 1;
    }

    /// For an offer that was refused for now, or has no answer.
    pub(crate) fn withdraw_offer(&mut self) {
        self.holding = Holding::Waiting;
    }

    /// `past` is the turn's stretch of the log, all of which the new agent is told.
    pub(crate) fn accept_offer(&mut self, past: Range<u64>) {
        self.holding = Holding::Running;
        self.resumes += 1;
        self.owed = Some(past);
        self.stored_inputs = self.stored_inputs.max(1);
        self.has_refused_input = false;
    }

    pub(crate) fn owed(&self) -> Option<Range<u64>> {
        self.owed.clone()
    }

    pub(crate) fn owe(&mut self, positions: Range<u64>) {
        let start =
            self.owed.as_ref().map_or(positions.start, |owed| owed.start.min(positions.start));
        self.owed = Some(start..positions.end);
    }

    /// Whether the stretch that is owed can hold an input.
    pub(crate) fn owes_inputs(&self) -> bool {
        self.stored_inputs > 0
    }

    /// Says whether there is room for one more.
    pub(crate) fn count_stored_input(&mut self) -> bool {
        let has_room = self.stored_inputs < MAX_STORED_INPUTS;
        self.stored_inputs += u32::from(has_room);
        has_room
    }

    /// The agent has been sent all that `sent` holds.
    pub(crate) fn note_replay(&mut self, sent: &Range<u64>, has_refused_input: bool) {
        self.has_refused_input |= has_refused_input;
        match &mut self.owed {
            // More came to be owed ahead of it meanwhile.
            Some(owed) if owed.start < sent.start => {}
            Some(owed) if owed.end > sent.end => owed.start = sent.end,
            _ => {
                self.owed = None;
                self.stored_inputs = 0;
            }
        }
    }

    pub(crate) fn has_refused_input(&self) -> bool {
        self.has_refused_input
    }
}
