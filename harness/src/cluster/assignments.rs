//! The sessions that this process has assigned, and what their executors report. None of it is stored.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bma_executor_protocol::ToHarness;
use bma_executor_protocol::types::{
    Ack, JsonRpcErrorCode as Code, SessionReadyParams, ToolProgressParams, ToolResultParams,
};
use bma_executor_rpc::ids::{hex, new_id};
use bma_executor_rpc::json::decode;
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::tool_calls::{Known, KnownCalls};
use bma_executor_rpc::{Error, ErrorExt, ErrorKind, Result};
use serde::Deserialize;
use subtle::ConstantTimeEq;
use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

const MAX_CALLS: usize = 1024;
const WAITING_NOTES: usize = 32;

/// The executor's id, and the session's.
pub(crate) type Key = (Arc<str>, Arc<str>);

/// Each with how many hold it.
#[derive(Default)]
pub(crate) struct Assignments(Mutex<BTreeMap<Key, (Arc<Assignment>, usize)>>);

#[derive(Clone)]
pub(crate) enum Phase {
    Assigning,
    Ready,
    /// With what a new call gets.
    Over(Error),
}

pub(crate) struct Assignment {
    id: String,
    lease_token: String,
    /// The calls that have a result or were never sent, until the session's record has forgotten them.
    settled_calls: Mutex<Vec<Arc<str>>>,
    record_writer: tokio::sync::Mutex<()>,
    phase: watch::Sender<Phase>,
    is_kept: AtomicBool,
    is_lost: AtomicBool,
    calls: Mutex<KnownCalls<Arc<str>, Arc<Call>>>,
}

/// A call, for all who wait for it.
pub(crate) struct Call {
    outcome: watch::Sender<Option<Result<Arc<ToolResultParams>>>>,
    notes: broadcast::Sender<String>,
    on_sent: CancellationToken,
}

/// The session that a report is about, whatever else it holds.
pub(crate) fn session_of(params: &str) -> Option<Arc<str>> {
    #[derive(Deserialize)]
    struct Report {
        session_id: Arc<str>,
    }
    decode(params).ok().map(|report: Report| report.session_id)
}

impl Assignments {
    fn get(&self, key: &Key) -> Option<Arc<Assignment>> {
        lock(&self.0).get(key).map(|(it, _)| it.clone()).filter(|it| it.check_open().is_ok())
    }

    /// The open session of this key, or a new one. Each hold must be [released](Self::release).
    pub(crate) fn hold(&self, key: &Key) -> Arc<Assignment> {
        let mut all = lock(&self.0);
        if let Some((known, holds)) = all.get_mut(key).filter(|(it, _)| it.check_open().is_ok()) {
            *holds += 1;
            return known.clone();
        }
        let assignment = Arc::new(Assignment {
            id: new_id("assignment"),
            lease_token: hex(&rand::random::<[u8; 16]>()),
            settled_calls: Mutex::default(),
            record_writer: Default::default(),
            phase: watch::Sender::new(Phase::Assigning),
            is_kept: AtomicBool::new(false),
            is_lost: AtomicBool::new(false),
            calls: Mutex::default(),
        });
        all.insert(key.clone(), (assignment.clone(), 1));
        assignment
    }

    /// The last release ends the session. Says whether its executor has yet to be told of that.
    pub(crate) fn release(&self, key: &Key, assignment: &Arc<Assignment>) -> bool {
        let mut all = lock(&self.0);
        let Some((_, holds)) = all.get_mut(key).filter(|(it, _)| Arc::ptr_eq(it, assignment))
        else {
            return false;
        };
        *holds -= 1;
        let was_open = *holds == 0 && all.remove(key).is_some() && assignment.check_open().is_ok();
        if was_open {
            assignment.end("the session was dropped");
        }
        was_open
    }

    pub(crate) fn open(&self) -> Vec<(Key, Arc<Assignment>)> {
        let all = lock(&self.0);
        let open = all.iter().filter(|(_, (assignment, _))| assignment.check_open().is_ok());
        open.map(|(key, (assignment, _))| (key.clone(), assignment.clone())).collect()
    }

    /// Acts on a report, unless this process has not assigned its session to this executor.
    pub(crate) fn take(
        &self,
        executor_id: &Arc<str>,
        method: &str,
        params: &str,
    ) -> Option<Result<Ack>> {
        let assignment = self.get(&(executor_id.clone(), session_of(params)?))?;
        let taken = match ToHarness::decode(method, params) {
            Ok(ToHarness::SessionReady(ready)) => assignment.note_ready(&ready),
            Ok(ToHarness::ToolResult(result)) => {
                assignment.note_result(result.into(), params.len())
            }
            Ok(ToHarness::ToolProgress(progress)) => {
                assignment.note_progress(progress);
                Ok(())
            }
            Ok(ToHarness::SessionEnded(ended)) => {
                assignment
                    .lose(&format!("the executor has ended the session: {:.1000}", ended.reason));
                Ok(())
            }
            Ok(_) => return None,
            Err(refusal) => Err(refusal.into()),
        };
        Some(taken.map(|()| Ack::new(true)))
    }
}

impl Assignment {
    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// Held while the session's record is written. It is fair, so calls keep their order.
    pub(crate) fn record_writer(&self) -> &tokio::sync::Mutex<()> {
        &self.record_writer
    }

    pub(crate) fn settled_calls(&self) -> Vec<Arc<str>> {
        lock(&self.settled_calls).clone()
    }

    pub(crate) fn forget_settled_calls(&self, count: usize) {
        lock(&self.settled_calls).drain(..count);
    }

    pub(crate) fn note_settled(&self, id: &Arc<str>) {
        lock(&self.settled_calls).push(id.clone());
    }

    pub(crate) fn lease_token(&self) -> &str {
        &self.lease_token
    }

    /// Says whether the caller is the first, and so must follow the executor.
    pub(crate) fn start_keeping(&self) -> bool {
        !self.is_kept.swap(true, Ordering::Relaxed)
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match &*self.phase.borrow() {
            Phase::Over(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) async fn reaches(&self, is_wanted: impl Fn(&Phase) -> bool) {
        let _ = self.phase.subscribe().wait_for(is_wanted).await;
    }

    /// Ends a session that the executor is known to have no longer.
    pub(crate) fn lose(&self, why: &str) {
        self.is_lost.store(true, Ordering::Relaxed);
        self.end(why);
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed)
    }

    /// The calls that still wait have an unknown outcome. The first reason counts.
    pub(crate) fn end(&self, why: &str) {
        let calls = lock(&self.calls);
        if self.check_open().is_ok() {
            self.phase.send_replace(Phase::Over(Error::refused(Code::SESSION_NOT_ACTIVE, why)));
            for call in calls.running() {
                call.settle(Err(Error::new(ErrorKind::OutcomeUnknown, why)));
            }
        }
    }

    /// Also says whether it is new, and so is to be sent.
    pub(crate) fn begin_call(&self, id: &Arc<str>) -> Result<(Arc<Call>, bool)> {
        let mut calls = lock(&self.calls);
        let call = Arc::new(Call {
            outcome: watch::Sender::new(None),
            notes: broadcast::Sender::new(WAITING_NOTES),
            on_sent: CancellationToken::new(),
        });
        match calls.get(id) {
            Some(Known::Running(known)) => return Ok((known, false)),
            Some(Known::Finished(result)) => {
                let gone = || {
                    Error::new(
                        ErrorKind::Stale,
                        "the call has run, and its result is no longer kept",
                    )
                };
                call.settle(result.ok_or_else(gone));
                return Ok((call, false));
            }
            None if calls.running().len() >= MAX_CALLS => {
                return Err(Error::busy("too many calls are waiting"));
            }
            None => self.check_open()?,
        }
        calls.begin(id.clone(), call.clone());
        Ok((call, true))
    }

    /// For a call that did not run.
    pub(crate) fn withdraw_call(&self, id: &Arc<str>, error: Error) {
        let mut calls = lock(&self.calls);
        if let Some(Known::Running(call)) = calls.get(id) {
            calls.withdraw(id);
            call.settle(Err(error));
        }
    }

    /// For a call that may have run. Its id stays taken.
    pub(crate) fn give_up_call(&self, id: &Arc<str>, cause: &Error) {
        if let Some(Known::Running(call)) = lock(&self.calls).get(id) {
            call.settle(Err(Error::new(ErrorKind::OutcomeUnknown, cause)));
        }
    }

    fn note_ready(&self, ready: &SessionReadyParams) -> Result<()> {
        if !bool::from(ready.lease_token.as_bytes().ct_eq(self.lease_token.as_bytes())) {
            return Err(Error::refused(Code::LEASE_EXPIRED, "that is not the session's lease"));
        }
        self.phase.send_if_modified(|phase| {
            let is_news = matches!(phase, Phase::Assigning);
            if is_news {
                *phase = Phase::Ready;
            }
            is_news
        });
        Ok(())
    }

    fn note_result(&self, result: Arc<ToolResultParams>, bytes: usize) -> Result<()> {
        let mut calls = lock(&self.calls);
        let id = result.tool_call_id.as_str().into();
        calls.get(&id).ok_or_else(|| Error::refused(Code::NOT_FOUND, "no such call"))?;
        if let Some(call) = calls.finish(&id, result.clone(), bytes) {
            self.note_settled(&id);
            call.settle(Ok(result));
        }
        Ok(())
    }

    fn note_progress(&self, progress: ToolProgressParams) {
        if let Some(Known::Running(call)) = lock(&self.calls).get(&progress.tool_call_id.into()) {
            let _ = call.notes.send(format!("{:.8000}", progress.message));
        }
    }
}

impl Call {
    fn settle(&self, outcome: Result<Arc<ToolResultParams>>) {
        self.outcome.send_if_modified(|known| {
            let is_first = known.is_none();
            known.get_or_insert(outcome);
            is_first
        });
    }

    pub(crate) fn mark_sent(&self) {
        self.on_sent.cancel();
    }

    /// Waits until it is on its way, or over.
    pub(crate) async fn sent(&self) {
        self.on_sent.run_until_cancelled(self.outcome()).await;
    }

    pub(crate) fn notes(&self) -> broadcast::Receiver<String> {
        self.notes.subscribe()
    }

    pub(crate) async fn outcome(&self) -> Result<Arc<ToolResultParams>> {
        let known =
            self.outcome.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        known.unwrap_or_else(|| Err(Error::new(ErrorKind::OutcomeUnknown, "the call has gone")))
    }
}
