//! Finds out from the working log whether a turn is new, and what it has done if it is not.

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
    /// The error says why the turn cannot go on.
    pub(crate) record: Result<TurnRecord, String>,
}

/// Why reading has stopped.
enum Failure {
    Call(Error),
    Unreadable(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.code() {
            _ if error.kind() == ErrorKind::Protocol => Self::Unreadable(damaged()),
            Some(Code::RESOURCE_UNAVAILABLE) => Self::Unreadable(damaged()),
            _ => Self::Call(error),
        }
    }
}

async fn call<M: Method>(turn: &LiveTurn, params: &M::Params) -> Result<M::Result> {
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
    let nothing = WorkingLogAppendParams::new(&**session_id);
    let last_sequence = match call::<WorkingLogAppend>(&turn, &nothing).await.map_err(Failure::from)
    {
        Ok(end) => end.last_sequence.clamp(0, 1 << 53),
        Err(Failure::Call(error)) if error.code() == Some(Code::METHOD_NOT_FOUND) => {
            return Ok(None);
        }
        Err(Failure::Call(error)) => return Err(error),
        Err(Failure::Unreadable(why)) => {
            return Ok(Some(WorkingLog { last_sequence: 0, record: Err(why) }));
        }
    };
    let record = match read_turn(&turn, last_sequence).await {
        Ok(record) => Ok(record),
        Err(Failure::Unreadable(why)) => Err(why),
        Err(Failure::Call(error)) => return Err(error),
    };
    Ok(Some(WorkingLog { last_sequence, record }))
}

async fn read_turn(turn: &LiveTurn, last_sequence: i64) -> Result<TurnRecord, Failure> {
    if last_sequence == 0 {
        return Ok(TurnRecord::default());
    }
    let (mut last, _) = read_steps(turn, last_sequence, last_sequence).await?;
    let Some(last) = last.pop().filter(|step| step.turn_id == **turn.turn_id()) else {
        return Ok(TurnRecord::default());
    };
    let (steps, acked_sequence) = read_steps(turn, last.first_sequence, last_sequence).await?;
    TurnRecord::new(steps, acked_sequence).map_err(Failure::Unreadable)
}

/// The steps from `first` to `last`, and the log's acked sequence.
async fn read_steps(
    turn: &LiveTurn,
    first: i64,
    last: i64,
) -> Result<(Vec<RecordedStep>, i64), Failure> {
    let mut steps = Vec::new();
    let mut bytes = 0;
    let mut after = first - 1;
    loop {
        let params = WorkingLogReadParams::new(&**turn.session_id()).with_after(after);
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
