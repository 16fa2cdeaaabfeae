//! The life of a resumable turn: taken up from its record, recorded as it runs, and handed over.

use std::collections::VecDeque;
use std::sync::Arc;

use bma_executor_rpc::json::to_json;
use bma_executor_rpc::resume::APPENDING_TURN;
use bma_executor_rpc::{Error, ErrorKind, Peer, Result};

use super::emitting::{self, push};
use super::live_turn::{LiveTurn, Resumed, StopCause, turn_over};
use super::step_queue::{Halt, QueuedStep, StepQueue};
use super::table::{Locked, Session, SessionTable};
use crate::executor::core::budget::Budget;
use crate::executor::core::outbox::NewEvent;
use crate::executor::core::replay::Replay;
use crate::executor::core::turn_record::{self, Place, Step, TurnRecord};
use crate::protocol::methods::WorkingLogAppend;
use crate::protocol::types::{JsonRpcErrorCode as Code, TurnStartParams, WorkingLogAppendParams};

/// What the working log has when a turn is opened.
pub(crate) struct Past {
    pub(crate) record: TurnRecord,
    pub(crate) last_sequence: i64,
    pub(crate) context_at: Option<i64>,
}

/// Writes one turn's steps to the working log.
pub(crate) struct Recorder {
    /// That of its next step.
    place: Place,
    last_sequence: i64,
    /// The recorded events that may be unacked, the oldest first.
    unacked: VecDeque<RecordedEvent>,
}

struct RecordedEvent {
    sequence: i64,
    serial: i64,
}

/// Gives a turn that is not new its past, for `history`, `progress` and the replay.
pub(crate) fn recall(turn: &LiveTurn, start: &TurnStartParams, record: &TurnRecord) {
    let recording = turn.recording();
    recording.begin(&start.input_id, &start.input);
    let run = record.unfinished_run();
    let is_first_run = !record.is_first_run_finished();
    let mut run_start = is_first_run.then_some(0);
    for recorded in record.steps() {
        if !is_first_run && run.first().is_some_and(|first| first.sequence == recorded.sequence) {
            run_start = Some(recording.count());
        }
        match &recorded.step {
            Step::Emitted(event) => recording.add_event(&recorded.id, &to_json(event)),
            Step::Read(input) => recording.add_input(&input.input_id, &input.input),
            Step::CustomResult(result) => recording.add_custom_result(result),
            _ => {}
        }
    }
    recording.set_covered(record.covered());
    turn.untold_usage().add_all(&record.untold_usage());
    let replay = Replay::new(run, &record.interrupted_calls());
    turn.set_resumed(Resumed { is_first_run, run_start, replay: Some(replay).into() });
}

impl Recorder {
    /// Holds back the turn's events from here on, and queues those that its record has and the harness
    /// may lack.
    pub(crate) fn begin(
        turn: &Arc<LiveTurn>,
        past: &Past,
        session: &mut Session,
        budget: &mut Budget,
    ) -> Self {
        let &Past { ref record, last_sequence, context_at } = past;
        session.activity_mut().recorded_turn = Some(turn.clone());
        session.set_recorded_through(Some(0));
        let mut unacked = VecDeque::new();
        for (step, event) in record.unacked_events() {
            let serial =
                session.push(turn.turn_id(), NewEvent::new(step.id.clone(), event), budget);
            session.set_recorded_through(Some(serial));
            unacked.push_back(RecordedEvent { sequence: step.sequence, serial });
        }
        for recorded in record.steps() {
            if let Step::Read(input) = &recorded.step {
                session.remember_input(&input.input_id);
            }
        }
        if let Some(waits) = &mut session.activity_mut().turn {
            waits.restore(record.unfinished_run());
        }
        if record.final_outcome().is_none() {
            for call in record.interrupted_calls() {
                let id = turn_record::result_id(&call.result.tool_use_id);
                push(turn, NewEvent::new(id, &call.result), session, budget);
            }
        }
        let first_sequence = record.steps().first().map_or(last_sequence + 1, |step| step.sequence);
        let place = Place { turn_id: turn.turn_id().to_string(), first_sequence, context_at };
        Self { place, last_sequence, unacked }
    }

    /// Records for as long as `running` lasts, and until its last event is stored.
    pub(crate) async fn beside(
        self,
        running: impl Future<Output = ()>,
        table: &Arc<SessionTable>,
        turn: &LiveTurn,
    ) {
        let mut both = std::pin::pin!(futures_util::future::join(running, self.run(table, turn)));
        tokio::select! {
            biased;
            _ = &mut both => return,
            () = hand_over_at_shutdown(table, turn) => {}
        }
        both.await;
    }

    async fn run(mut self, table: &Arc<SessionTable>, turn: &LiveTurn) {
        let Some(queue) = turn.steps() else { return };
        let outcome = tokio::select! {
            biased;
            () = queue.until_halted() => Ok(()),
            outcome = self.record_all(table, turn, queue) => outcome,
        };
        let mut locked = table.lock();
        match outcome {
            Ok(()) => {}
            // The session has moved, or the harness has given up on this executor.
            Err(error) if error.code() == Some(Code::FORBIDDEN) || !turn.has_lease() => {
                hand_over(&mut locked, turn);
            }
            Err(error) => {
                let is_over =
                    [Some(Code::SESSION_NOT_ACTIVE), Some(Code::NOT_FOUND)].contains(&error.code());
                queue.halt(Halt::Failed(if is_over { turn_over() } else { error }));
                if let Some(waits) = locked.waits(turn.session_id()) {
                    waits.stop(if is_over { StopCause::Canceled } else { StopCause::NotRecorded });
                }
            }
        }
        if turn.is_handed_over() {
            hand_over(&mut locked, turn);
        }
        locked.change(turn.session_id(), |session, _| {
            session.set_recorded_through(None);
            session.activity_mut().recorded_turn = None;
        });
    }

    async fn record_all(
        &mut self,
        table: &Arc<SessionTable>,
        turn: &LiveTurn,
        queue: &StepQueue,
    ) -> Result<()> {
        loop {
            let batch = queue.next_batch().await;
            if batch.is_empty() {
                return Ok(());
            }
            self.append(table, turn, &batch).await?;
            for step in &batch {
                self.last_sequence += 1;
                if let Some(serial) = step.serial {
                    self.unacked.push_back(RecordedEvent { sequence: self.last_sequence, serial });
                }
            }
            let mut locked = table.lock();
            if let Some(serial) = batch.iter().filter_map(|step| step.serial).next_back()
                && queue.halted().is_none()
            {
                locked.change(turn.session_id(), |session, _| {
                    session.set_recorded_through(Some(serial))
                });
            }
            queue.note_stored(batch.len());
        }
    }

    /// The sequence up to which the harness has all events.
    fn acked_sequence(&mut self, table: &Arc<SessionTable>, turn: &LiveTurn) -> i64 {
        let mut locked = table.lock();
        let first_unacked =
            locked.sessions().get(turn.session_id()).map_or(0, |it| it.outbox().first_serial());
        while self.unacked.front().is_some_and(|event| event.serial < first_unacked) {
            self.unacked.pop_front();
        }
        self.unacked.front().map_or(self.last_sequence, |event| event.sequence - 1)
    }

    async fn append(
        &mut self,
        table: &Arc<SessionTable>,
        turn: &LiveTurn,
        batch: &[QueuedStep],
    ) -> Result<()> {
        let mut entries = Vec::new();
        for (queued, sequence) in batch.iter().zip(self.last_sequence + 1..) {
            let entry = turn_record::entry_of(&queued.id, self.place.clone(), &queued.step);
            entries.push(entry.map_err(|error| Error::new(ErrorKind::Invalid, error))?);
            if queued.step.is_about_context() {
                self.place.context_at = Some(sequence);
            }
        }
        let mut params = WorkingLogAppendParams::new(&**turn.session_id())
            .with_entries(entries)
            .with_acked_sequence(self.acked_sequence(table, turn));
        let _ = params.set_member(APPENDING_TURN, turn.turn_id().to_string().into());

        // Under the lock, so that nothing is sent once the turn is handed over.
        let send = |peer: &Peer| {
            let _locked = table.lock();
            (turn.has_lease() && !turn.is_handed_over())
                .then(|| peer.call::<WorkingLogAppend>(&params))
        };
        let end = turn.uplink().insist(send).await?.ok_or_else(turn_over)?;
        if end.last_sequence != self.last_sequence + batch.len() as i64 {
            return Err(Error::new(
                ErrorKind::Protocol,
                "another writer has added to the working log",
            ));
        }
        Ok(())
    }
}

/// Drops a recorded turn with no ending, for the harness to start again here or elsewhere.
pub(crate) fn hand_over(locked: &mut Locked<'_>, turn: &LiveTurn) {
    if let Some(steps) = turn.steps() {
        steps.halt(Halt::HandedOver);
    }
    let was_held = locked.change(turn.session_id(), |session, budget| {
        if let Some(waits) = &mut session.activity_mut().turn {
            waits.hand_over();
        }
        session.drop_turn(turn.turn_id(), budget)
    });
    // The harness may believe that the lease holds.
    if was_held == Some(true) && !turn.has_lease() {
        turn.uplink().register_anew();
    }
}

/// A stop need not wait for a turn that can go on elsewhere, only for its running effects.
async fn hand_over_at_shutdown(table: &Arc<SessionTable>, turn: &LiveTurn) {
    let Some(steps) = turn.steps() else { return };
    turn.uplink().until_shutting_down().await;
    let _no_effects = steps.end_effects().await;
    let _ = emitting::flush(table, turn).await;
    let mut locked = table.lock();
    if turn.stop_cause().is_none() {
        hand_over(&mut locked, turn);
    }
}
