//! What all sessions draw on: the room in the outbox, its counters, and the journal.

use bma_executor_rpc::{Error, ErrorKind, Result};

use super::journal::Journal;

/// Deltas that wait for earlier events are dropped beyond this.
const MAX_HELD_DELTA_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) event_window: usize,
    pub(crate) max_event_bytes: usize,
    pub(crate) max_outbox_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { event_window: 1, max_event_bytes: 16 << 20, max_outbox_bytes: 64 << 20 }
    }
}

/// Counts of events since the client started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Events that entered the outbox, from the file too.
    pub queued: u64,
    /// Events that the harness has stored.
    pub acked: u64,
    /// Times that an event was sent again.
    pub resent: u64,
    /// Events that were dropped because the harness, or the disk, rejected one.
    pub discarded: u64,
}

impl Stats {
    /// Events in the outbox now.
    #[must_use]
    pub fn unacked(&self) -> u64 {
        self.queued - self.acked - self.discarded
    }
}

/// What a session's id takes in a JSON list.
pub(crate) fn listed_bytes(session_id: &str) -> usize {
    bma_executor_rpc::json::to_json(&session_id).len() + 1
}

/// What one session, or all, take of an executor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// Those that are opening or running.
    pub(crate) running_turns: usize,
    /// Also those whose last hook has yet to return.
    pub(crate) unfinished_turns: usize,
    /// What the ids of the sessions in use take in a list.
    pub(crate) listed_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Budget {
    limits: Limits,
    journal: Journal,
    stats: Stats,
    event_bytes: usize,
    held_delta_bytes: usize,
    usage: Usage,
    has_run_out: bool,
}

impl Budget {
    pub(crate) fn limits(&mut self) -> &mut Limits {
        &mut self.limits
    }

    pub(crate) fn journal(&mut self) -> &mut Journal {
        &mut self.journal
    }

    pub(crate) fn stats(&self) -> Stats {
        self.stats
    }

    /// Whether an event fits now, or why it never will. A session with nothing queued may
    /// overdraw, so that a stalled one cannot stop the rest.
    pub(crate) fn has_room(&mut self, size: usize, is_first_in_line: bool) -> Result<bool> {
        let Limits { max_event_bytes, max_outbox_bytes, .. } = self.limits;
        if size > max_event_bytes {
            let message = format!("the event has {size} bytes, and the limit is {max_event_bytes}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let limit =
            if is_first_in_line { max_outbox_bytes.saturating_mul(2) } else { max_outbox_bytes };
        let fits = self.event_bytes < limit;
        self.has_run_out |= !fits;
        Ok(fits)
    }

    /// Says so once, and well below the limit, or every ack would wake every emitter.
    pub(crate) fn has_room_again(&mut self) -> bool {
        let limit = self.limits.max_outbox_bytes;
        self.event_bytes < limit - limit / 16 && std::mem::take(&mut self.has_run_out)
    }

    /// Whether not even a new turn's status events should be added.
    pub(crate) fn is_overdrawn(&self) -> bool {
        self.event_bytes >= self.limits.max_outbox_bytes.saturating_mul(2).max(1 << 20)
    }

    pub(crate) fn add_event(&mut self, weight: usize) {
        self.event_bytes += weight;
        self.stats.queued += 1;
    }

    pub(crate) fn remove_acked(&mut self, weight: usize) {
        self.event_bytes -= weight;
        self.stats.acked += 1;
    }

    pub(crate) fn remove_discarded(&mut self, weight: usize) {
        self.event_bytes -= weight;
        self.stats.discarded += 1;
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    /// For a session whose share has changed.
    pub(crate) fn replace_usage(&mut self, old: Usage, new: Usage) {
        let all = &mut self.usage;
        all.running_turns = all.running_turns + new.running_turns - old.running_turns;
        all.unfinished_turns = all.unfinished_turns + new.unfinished_turns - old.unfinished_turns;
        all.listed_bytes = all.listed_bytes + new.listed_bytes - old.listed_bytes;
    }

    pub(crate) fn count_resend(&mut self) {
        self.stats.resent += 1;
    }

    /// Says whether there is room for it.
    pub(crate) fn add_delta(&mut self, weight: usize) -> bool {
        let fits = self.held_delta_bytes < MAX_HELD_DELTA_BYTES;
        if fits {
            self.held_delta_bytes += weight;
        }
        fits
    }

    pub(crate) fn remove_delta(&mut self, weight: usize) {
        self.held_delta_bytes -= weight;
    }
}
