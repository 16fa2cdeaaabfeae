//! Reads the working log: whether a turn is new and what it has done if not, and single entries.

use std::sync::Arc;

use bma_executor_rpc::json::to_json;
use bma_executor_rpc::{Error, ErrorKind, Result};

use super::live_turn::{LiveTurn, turn_over};
use super::table::SessionTable;
use crate::executor::core::history::MAX_HISTORY_BYTES;
use crate::executor::core::turn_record::{RecordedStep, TurnRecord, damaged};
use crate::protocol::methods::{Method, WorkingLogAppend, WorkingLogRead};
use crate::protocol::types::{
    JsonRpcErrorCode as Code, WorkingLogAppendParams, WorkingLogReadParams,
};

pub(crate) struct WorkingLog {
    pub(crate) last_sequence: i64,
    /// The latest entry that is about the context.
    pub(crate) context_at: Option<i64>,
    /// The error says why the turn cannot go on.
    pub(crate) record: Result<TurnRecord, String>,
}

/// Why reading has stopped.
pub(crate) enum Failure {
    Call(Error),
    Unreadable(String),
    /// The harness keeps no working log.
    NotKept,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.code() {
            _ if error.kind() == ErrorKind::Protocol => Self::Unreadable(damaged()),
            Some(Code::RESOURCE_UNAVAILABLE) => Self::Unreadable(damaged()),
            Some(Code::METHOD_NOT_FOUND) => Self::NotKept,
            _ => Self::Call(error),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Call(error) => error,
            Failure::Unreadable(why) => {
                Self::new(ErrorKind::Protocol, format!("the session cannot go on, since {why}"))
            }
            Failure::NotKept => {
                Self::new(ErrorKind::Invalid, "the harness keeps no working log to hold a summary")
            }
        }
    }
}

pub(super) async fn call<M: Method>(turn: &LiveTurn, params: &M::Params) -> Result<M::Result> {
    turn.uplink().insist(|peer| Some(peer.call::<M>(params))).await?.ok_or_else(turn_over)
}

/// Gives `None` if the harness keeps no working log.
pub(crate) async fn read(
    table: Arc<SessionTable>,
    turn: Arc<LiveTurn>,
) -> Result<Option<WorkingLog>> {
    let session_id = turn.session_id();
    // So the log's last entry is of the only turn that can be open.
    table.until_settled(|all| all.get(session_id).is_none_or(|it| it.outbox().is_settled())).await;
    let mut log =
        WorkingLog { last_sequence: 0, context_at: None, record: Ok(TurnRecord::default()) };
    match fill(&mut log, &turn).await {
        Ok(()) => Ok(Some(log)),
        Err(Failure::Unreadable(why)) => Ok(Some(WorkingLog { record: Err(why), ..log })),
        Err(Failure::NotKept) => Ok(None),
        Err(Failure::Call(error)) => Err(error),
    }
}

/// As far as it can be read.
async fn fill(log: &mut WorkingLog, turn: &LiveTurn) -> Result<(), Failure> {
    log.last_sequence = last_sequence(turn).await?;
    if log.last_sequence == 0 {
        return Ok(());
    }
    let place = read_step(turn, log.last_sequence).await?.next_place();
    log.context_at = place.context_at;
    if place.turn_id == **turn.turn_id() {
        let (steps, acked) = read_steps(turn, place.first_sequence, log.last_sequence).await?;
        log.record = TurnRecord::new(steps, acked);
    }
    Ok(())
}

pub(super) async fn last_sequence(turn: &LiveTurn) -> Result<i64, Failure> {
    let nothing = WorkingLogAppendParams::new(&**turn.session_id());
    match call::<WorkingLogAppend>(turn, &nothing).await {
        Ok(answer) => Ok(answer.last_sequence.clamp(0, 1 << 53)),
        // Some harnesses acknowledge whatever they do not know.
        Err(error) if error.kind() == ErrorKind::Protocol => Err(Failure::NotKept),
        Err(error) => Err(error.into()),
    }
}

pub(super) async fn read_step(turn: &LiveTurn, sequence: i64) -> Result<RecordedStep, Failure> {
    let (mut steps, _) = read_steps(turn, sequence, sequence).await?;
    steps.pop().ok_or_else(|| Failure::Unreadable(damaged()))
}

/// The steps from `first` to `last`, and the log's acked sequence.
async fn read_steps(
    turn: &LiveTurn,
    first: i64,
    last: i64,
) -> Result<(Vec<RecordedStep>, i64), Failure> {
    const MAX_PAGE: i64 = 500;
    let mut steps = Vec::new();
    let mut bytes = 0;
    let mut after = first - 1;
    loop {
        let params = WorkingLogReadParams::new(&**turn.session_id())
            .with_after(after)
            .with_limit(MAX_PAGE.min(last - after));
        let page = call::<WorkingLogRead>(turn, &params).await?;
        if page.entries.is_empty() {
            return Err(Failure::Unreadable(damaged()));
        }
        for entry in page.entries {
            bytes += to_json(&entry.payload).len();
            let step = RecordedStep::read(entry).map_err(Failure::Unreadable)?;
            after += 1;
            if step.sequence != after || after > last {
                return Err(Failure::Unreadable(damaged()));
            }
            steps.push(step);
        }
        if bytes > MAX_HISTORY_BYTES {
            return Err(Failure::Unreadable("its record is over 64 MiB".to_owned()));
        } else if after == last {
            return Ok((steps, page.acked_sequence));
        }
    }
}
