//! The rules of a session's working log: who may use it, and what an append does to it.
//!
//! It is a record of its own in the store. A commit to it cannot also check the ledger, so each new
//! epoch that uses it leaves its number there, and an append of an earlier epoch is then refused.

use bma_executor_protocol::types::{JsonRpcErrorCode as Code, WorkingLogEntry};
use bma_executor_rpc::json::{Unknown, to_json};
use bma_executor_rpc::time::{from_micros, timestamp};
use bma_executor_rpc::{Error, ErrorExt, Result};
use serde::{Deserialize, Serialize};

use super::conversation::WorkingLogName;
use super::draft::Draft;
use super::owner::Caller;
use super::resumable::Resumable;
use super::state::Ledger;
use super::{reports, resume};
use crate::store::NewEntry;

pub(crate) const MAX_BATCH: usize = 500;
const MAX_KEY_BYTES: usize = 800;
const MAX_LOG_BYTES: u64 = 1 << 30;

/// The log's state. Part of every store's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Head {
    epoch: u64,
    length: u64,
    bytes: u64,
    acked_sequence: u64,
    #[serde(flatten)]
    unknown: Unknown,
}

/// What the ledger allows a caller.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) name: WorkingLogName,
    epoch: u64,
    /// Whether a turn is being resumed, whose earlier run must be shut out before the log is read.
    is_takeover: bool,
}

/// What a caller wants of the log. An append may name its turn.
#[derive(Clone, Copy)]
pub(crate) enum Use<'a> {
    Read,
    Append { turn_id: Option<&'a str> },
    AwaitInputs { turn_id: &'a str },
}

fn invalid(reason: &str, why: &str) -> Error {
    Error::refused(Code::INVALID_PARAMS, why).with_reason(reason)
}

pub(crate) fn check_batch(entries: &[WorkingLogEntry]) -> Result<()> {
    if entries.len() > MAX_BATCH {
        return Err(invalid("batch_too_large", "an append has at most 500 entries"));
    }
    let is_fit = |entry: &WorkingLogEntry| {
        entry.validate().is_ok() && entry.key.as_ref().is_none_or(|key| key.len() <= MAX_KEY_BYTES)
    };
    if !entries.iter().all(is_fit) {
        return Err(invalid(
            "invalid_entry",
            "an entry needs an id and a type, and a key of at most 800 bytes",
        ));
    }
    Ok(())
}

pub(crate) fn access(
    caller: Caller<'_>,
    wanted: Use<'_>,
    ledger: &mut Ledger,
    draft: &mut Draft<'_>,
) -> Result<Access> {
    reports::require_owner(caller, ledger, draft)?;
    // A compaction has no turn, and gives its own id.
    if let Use::Append { turn_id: Some(turn_id) } = wanted
        && !ledger.compactions().is_unsettled(turn_id)
    {
        reports::require_open(turn_id, ledger, draft)?;
    }
    let interrupted = ledger.turns().resumable().filter(|(_, resumable)| !resumable.is_running());
    match (wanted, interrupted) {
        (Use::Append { .. }, Some((turn_id, _))) => resume::require_an_agent(turn_id, ledger)?,
        (Use::AwaitInputs { turn_id }, _)
            if ledger.turns().resumable_of(turn_id).is_some_and(Resumable::owes_inputs) =>
        {
            return Err(Error::busy("the turn's inputs are being delivered"));
        }
        _ => {}
    }
    let epoch = ledger.numbering().epoch();
    Ok(Access { name: ledger.working_log(), epoch, is_takeover: interrupted.is_some() })
}

impl Head {
    pub(crate) fn length(&self) -> u64 {
        self.length
    }

    pub(crate) fn acked_sequence(&self) -> u64 {
        self.acked_sequence
    }

    /// Numbers `new`, which holds no known key, and gives what is to be stored.
    pub(crate) fn append(
        &mut self,
        access: Access,
        new: &[&WorkingLogEntry],
        acked_sequence: Option<i64>,
        now: u64,
    ) -> Result<Vec<NewEntry>> {
        if access.epoch < self.epoch {
            return Err(Error::busy("the session has begun a new epoch"));
        } else if access.is_takeover || !new.is_empty() {
            self.epoch = access.epoch;
        }
        let mut stored = Vec::new();
        for entry in new {
            let mut entry = (*entry).clone();
            entry.sequence = (self.length + 1).try_into().ok();
            entry.occurred_at.get_or_insert_with(|| timestamp(from_micros(now)));
            let json = to_json(&entry);
            self.bytes += json.len() as u64;
            let key = entry.key.filter(|key| !key.is_empty());
            stored.push(NewEntry { position: self.length, key, json: json.into() });
            self.length += 1;
        }
        if self.bytes > MAX_LOG_BYTES {
            let why = "a working log holds at most 1 GiB. Close the session to empty it";
            return Err(Error::refused(Code::PAYLOAD_TOO_LARGE, why));
        }
        let acked =
            u64::try_from(acked_sequence.unwrap_or(0)).ok().filter(|acked| *acked <= self.length);
        let acked = acked
            .ok_or_else(|| invalid("acked_beyond_log", "acked_sequence is outside the log"))?;
        self.acked_sequence = self.acked_sequence.max(acked);
        Ok(stored)
    }
}

#[test]
fn a_full_log_and_an_earlier_epoch_are_refused() {
    let entry = WorkingLogEntry::new("a", Default::default(), "note");
    let of_epoch =
        |epoch| Access { name: Ledger::default().working_log(), epoch, is_takeover: true };
    let mut head = Head::default();
    head.append(of_epoch(2), &[], None, 0).unwrap();
    assert_eq!(
        head.append(of_epoch(1), &[&entry], None, 0).unwrap_err().code(),
        Some(Code::EXECUTOR_BUSY)
    );
    head.bytes = MAX_LOG_BYTES;
    assert_eq!(
        head.append(of_epoch(2), &[&entry], None, 0).unwrap_err().code(),
        Some(Code::PAYLOAD_TOO_LARGE)
    );
}
