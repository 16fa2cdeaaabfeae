//! What the agents and the people did and saw, for the audit to hold against the log.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

use bma_executor_sdk::harness::Update;
use tokio::time::Instant;

/// A turn, from when its agent began on it. Its messages are `<index of the run> <number>`.
#[derive(Debug, Default)]
pub struct Run {
    pub session_id: String,
    pub turn_id: String,
    pub executor: usize,
    pub began: Duration,
    pub has_file: bool,
    pub emitted: usize,
    pub flushed: usize,
    pub answered: Vec<String>,
    /// The ids of the messages and calls in the history that it got, if it asked.
    pub history: Option<Vec<String>>,
    /// The results in that history, by call.
    pub recalled_results: BTreeMap<String, String>,
    pub acts: Vec<Act>,
    pub reported_unread: Vec<String>,
    pub has_ended: bool,
    /// Whether its own disk failed it.
    pub has_failed: bool,
    /// Whether its process died at any time afterwards.
    pub has_crashed: bool,
}

/// Something of a user's that an agent acted on.
#[derive(Debug)]
pub struct Act {
    pub cause: Cause,
    pub time: Duration,
    /// The number of the run's first message that follows from it.
    pub next_message: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Input(String),
    /// By the call's id. The agent has run the tool's effect.
    Allowed(String),
    Denied(String),
    CustomResult(String),
}

/// A time in which an executor was not in touch with a harness.
#[derive(Debug)]
pub struct Absence {
    pub executor: usize,
    pub time: Range<Duration>,
    pub is_crash: bool,
}

pub struct Diary {
    start: Instant,
    is_printed: bool,
    pub trace: Vec<String>,
    pub runs: Vec<Run>,
    pub absences: Vec<Absence>,
    /// By session: each message that was accepted, with the turn that took it.
    pub taken: BTreeMap<&'static str, BTreeMap<String, String>>,
    /// By session: what its live subscriber got, and when.
    pub seen: BTreeMap<&'static str, Vec<(Duration, Update)>>,
}

impl Diary {
    pub fn new() -> Self {
        let is_printed = std::env::var_os("SIMULATION_TRACE").is_some();
        Self {
            start: Instant::now(),
            is_printed,
            trace: Default::default(),
            runs: Default::default(),
            absences: Default::default(),
            taken: Default::default(),
            seen: Default::default(),
        }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// `what` must hold no id that the sdk made up, since those never repeat.
    pub fn note(&mut self, what: impl Display) {
        let line = format!("{:>8.3} {what}", self.now().as_secs_f64());
        if self.is_printed {
            println!("{line}");
        }
        self.trace.push(line);
    }

    /// Extends the executor's absence to now, or begins one if the last ended over `gap` ago.
    pub fn note_absence(&mut self, executor: usize, gap: Duration) -> &mut Absence {
        let now = self.now();
        let goes_on = |last: &Absence| last.executor == executor && last.time.end + gap >= now;
        let at = self.absences.iter().rposition(goes_on).unwrap_or_else(|| {
            self.absences.push(Absence { executor, time: now..now, is_crash: false });
            self.absences.len() - 1
        });
        self.absences[at].time.end = now;
        &mut self.absences[at]
    }
}
