//! Decides whether a turn is accepted, and what is to run for it.

use std::sync::Arc;

use bma_executor_rpc::Result;
use bma_executor_rpc::events::{failure_events, idle_event};
use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::json::{decode, to_raw};
use bma_executor_rpc::resume::RESUME_NUMBER;

use super::hooks::{Agent, Work, run_hook};
use super::live_turn::{LiveTurn, Safeguard};
use super::recorded_turn::Past;
use super::step_queue::StepQueue;
use super::table::SessionTable;
use super::{record_reader, recorded_turn};
use crate::executor::core::session::Keeping;
use crate::executor::core::turn_record::TurnRecord;
use crate::executor::core::turn_settings;
use crate::protocol::methods::{Method, TurnStart};
use crate::protocol::stubs::Refusal;
use crate::protocol::types::{
    AgentErrorCode, AgentEvent, AgentTurnConfig, StopReasonType, TurnOutcome, TurnStartParams,
    TurnStartResult,
};

/// A turn that is accepted.
pub(super) struct Opened {
    pub(super) result: TurnStartResult,
    pub(super) input_id: String,
    /// If it is to be recorded.
    pub(super) past: Option<Past>,
    pub(super) job: Job,
}

pub(super) enum Job {
    Run {
        agent: Arc<dyn Agent>,
        work: Work,
        deadline_ms: Option<i64>,
    },
    /// None of the agent's code runs.
    End {
        outcome: TurnOutcome,
        last_events: Vec<AgentEvent>,
    },
}

/// Asks the agent, and remembers the turn before the harness hears that it is accepted.
pub(super) async fn open(
    agent: Option<Arc<dyn Agent>>,
    table: &Arc<SessionTable>,
    turn: &Arc<LiveTurn>,
    params: TurnStartParams,
) -> Result<Opened> {
    turn.uplink().check_running()?;
    let agent = agent.ok_or_else(|| Refusal::unserved_by_executor(TurnStart::NAME))?;
    let skill_receipt =
        turn.uplink().capabilities(|declared| turn_settings::check(&params, declared))?;
    let (past, ending) = consult_working_log(table, turn, &params).await?;
    let keeping = match past {
        Some(_) => {
            let resume_number = params.member(RESUME_NUMBER).and_then(|number| number.as_u64());
            Keeping::WorkingLog { resume_number }
        }
        None => Keeping::Journal,
    };
    let input_id = params.input_id.clone();
    let sent_ref = params.executor_session_ref.clone().filter(|name| !name.is_empty());
    let began_elsewhere = sent_ref.is_some() || turn.resumed().is_some();
    let (mut result, job) = match ending {
        Some(job) => {
            let session_ref = sent_ref.unwrap_or_else(|| new_id("ref"));
            (
                TurnStartResult::new(
                    true,
                    AgentTurnConfig::new(),
                    session_ref,
                    false,
                    &params.turn_id,
                ),
                job,
            )
        }
        None => {
            let deadline_ms = params.deadline_ms;
            let opening = agent.clone().open(turn.clone(), params, known_ref(table, turn));
            let (result, work) = run_hook(opening).await?;
            (result, Job::Run { agent, work, deadline_ms })
        }
    };
    result.effective.input_skill_receipt = skill_receipt.map(Box::new);
    if began_elsewhere {
        table.lock().change(turn.session_id(), |session, _| session.ask_for_numbering());
    }
    remember(table, turn, &result, keeping).await?;
    Ok(Opened { result, input_id, past, job })
}

/// Gives the turn's past if it is to be recorded, and its ending if it must not run.
async fn consult_working_log(
    table: &Arc<SessionTable>,
    turn: &Arc<LiveTurn>,
    params: &TurnStartParams,
) -> Result<(Option<Past>, Option<Job>)> {
    if !turn.uplink().resumes_turns() {
        return Ok((None, None));
    }
    let Some(log) = run_hook(Box::pin(record_reader::read(table.clone(), turn.clone()))).await?
    else {
        tracing::warn!("the harness keeps no working log, so the turn cannot be resumed");
        if !table.lock().sessions().budget().journal().has_file() {
            turn.set_safeguard(Safeguard::None);
        }
        return Ok((None, None));
    };
    turn.set_safeguard(Safeguard::Record(StepQueue::default()));
    let (record, ending) = match log.record {
        Ok(record) => {
            let ending = record.final_outcome().map(|outcome| Job::End {
                last_events: vec![idle_event(StopReasonType::EndTurn, outcome.clone())],
                outcome,
            });
            (record, ending)
        }
        Err(why) => {
            let message = format!("the turn cannot run, since {why}");
            let events = failure_events(
                AgentErrorCode::AgentError.as_str(),
                &message,
                StopReasonType::EndTurn,
            );
            (
                TurnRecord::default(),
                Some(Job::End { outcome: TurnOutcome::Failed, last_events: events.into() }),
            )
        }
    };
    if !record.steps().is_empty() {
        recorded_turn::recall(turn, params, &record);
    }
    Ok((
        Some(Past { record, last_sequence: log.last_sequence, context_at: log.context_at }),
        ending,
    ))
}

/// On disk, if there is a file.
async fn remember(
    table: &Arc<SessionTable>,
    turn: &LiveTurn,
    result: &TurnStartResult,
    keeping: Keeping,
) -> Result<()> {
    let id = turn.session_id();
    let answer = to_raw(result)?;
    let (was_open, durable) = {
        let mut locked = table.lock();
        let was_open = locked.change(id, |session, budget| {
            session.accept_turn(turn.turn_id(), answer, keeping, budget)
        });
        (was_open == Some(true), locked.durable(None))
    };
    let outcome = durable.await;
    if outcome.is_err() {
        table.lock().change(id, |session, budget| session.take_back_turn(was_open, budget));
    }
    outcome
}

/// The ref that the session's last turn reported, if the agent still has that conversation.
fn known_ref(table: &Arc<SessionTable>, turn: &LiveTurn) -> Option<String> {
    let mut locked = table.lock();
    let session = locked.sessions().get(turn.session_id()).filter(|session| session.is_open())?;
    // An agent that rebuilds holds nothing across a restart, whatever the file has.
    if turn.resumed().is_some() || (turn.uplink().rebuilds_history() && !session.has_run_here()) {
        return None;
    }
    let last: TurnStartResult = decode(session.latest_result()?.get()).ok()?;
    Some(last.executor_session_ref)
}
