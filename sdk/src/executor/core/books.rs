//! What all sessions draw on: the room in the outbox, its counters, and the journal.

use super::journal::Journal;
use crate::error::{Error, ErrorKind, Result};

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
    crate::json::to_json(&session_id).len() + 1
}

#[derive(Default)]
pub(crate) struct Books {
    limits: Limits,
    journal: Journal,
    stats: Stats,
    event_bytes: usize,
    held_delta_bytes: usize,
    unsettled_id_bytes: usize,
    has_run_out: bool,
}

impl Books {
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
        let fits = self.event_bytes >> u8::from(is_first_in_line) < max_outbox_bytes;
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

    pub(crate) fn remove_event(&mut self, weight: usize, is_acked: bool) {
        self.event_bytes -= weight;
        *(if is_acked { &mut self.stats.acked } else { &mut self.stats.discarded }) += 1;
    }

    /// What the ids of the sessions with events to deliver take in a list.
    pub(crate) fn unsettled_id_bytes(&self) -> usize {
        self.unsettled_id_bytes
    }

    pub(crate) fn add_unsettled(&mut self, id_bytes: usize) {
        self.unsettled_id_bytes += id_bytes;
    }

    pub(crate) fn remove_unsettled(&mut self, id_bytes: usize) {
        self.unsettled_id_bytes -= id_bytes;
    }

    pub(crate) fn count_resend(&mut self, is_resend: bool) {
        self.stats.resent += u64::from(is_resend);
    }

    /// Says whether there is room for it.
    pub(crate) fn add_delta(&mut self, weight: usize) -> bool {
        let fits = self.held_delta_bytes < MAX_HELD_DELTA_BYTES;
        self.held_delta_bytes += if fits { weight } else { 0 };
        fits
    }

    pub(crate) fn remove_delta(&mut self, weight: usize) {
        self.held_delta_bytes -= weight;
    }
}
