//! Keeps a tool session's record in step with the process that has assigned it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bma_executor_rpc::sync::lock;
use bma_executor_rpc::{Error, ErrorKind, Result};
use tokio::time::sleep;

use super::record::ToolRecord;
use crate::cluster::assignments::Assignment;
use crate::cluster::remote::Remote;

pub(super) struct Registration {
    executor: Remote,
    session_id: Arc<str>,
    assignment: Arc<Assignment>,
    /// The calls that are about to be sent, each with its verdict once the store has given one.
    waiting: Mutex<BTreeMap<Arc<str>, Option<bool>>>,
}

impl Registration {
    pub(super) fn new(executor: &Remote, session_id: &str, assignment: &Arc<Assignment>) -> Self {
        Self {
            executor: executor.clone(),
            session_id: session_id.into(),
            assignment: assignment.clone(),
            waiting: Mutex::default(),
        }
    }

    /// Also forgets the calls that are settled by now. The caller holds the assignment's writer.
    async fn write<T>(&self, change: impl Fn(&mut ToolRecord) -> T) -> Result<T> {
        let settled = self.assignment.settled_calls();
        let storage = self.executor.members().logs().storage();
        let outcome = ToolRecord::update(storage, &self.session_id, |record| {
            record.forget_calls(&settled);
            change(record)
        });
        outcome.await.inspect(|_| self.assignment.forget_settled_calls(settled.len()))
    }

    async fn update<T>(&self, change: impl Fn(&mut ToolRecord) -> T) -> Result<T> {
        let _writer = self.assignment.record_writer().lock().await;
        self.write(change).await
    }

    /// Before `session.assign` is sent.
    pub(super) async fn open(&self) -> Result<()> {
        let offline = || {
            Error::new(ErrorKind::Offline, format!("executor {} is offline", self.executor.id()))
        };
        let process = self.executor.presence().ok_or_else(offline)?.process;
        self.update(|record| record.assign(self.executor.id(), process, self.assignment.id())).await
    }

    /// Before the call is sent, and says whether it may be. Calls that wait together share a commit.
    pub(super) async fn note_call(&self, call_id: &Arc<str>) -> Result<bool> {
        lock(&self.waiting).insert(call_id.clone(), None);
        let _writer = self.assignment.record_writer().lock().await;
        if let Some(Some(verdict)) = lock(&self.waiting).remove(call_id) {
            return Ok(verdict);
        }
        let others =
            lock(&self.waiting).clone().into_iter().filter(|(_, verdict)| verdict.is_none());
        let others: Vec<_> = others.map(|(id, _)| id).collect();
        let noted = self.write(|record| {
            let mut note = |id: &Arc<str>| record.note_call(self.executor.id(), id);
            (note(call_id), Vec::from_iter(others.iter().map(|id| (id.clone(), Some(note(id))))))
        });
        let (verdict, verdicts_of_others) = noted.await?;
        lock(&self.waiting).extend(verdicts_of_others);
        Ok(verdict)
    }

    /// Ends once another process has stopped the session.
    pub(super) async fn keep_renewing(&self) {
        loop {
            sleep(self.executor.members().leases().round()).await;
            if let Ok(false) = self.update(|record| record.renew(self.executor.id())).await {
                return;
            }
        }
    }

    /// Once the executor is known not to have the session. If this fails, a sweep does it later.
    pub(super) async fn close(&self) {
        let _ =
            self.update(|record| record.release(self.executor.id(), self.assignment.id())).await;
    }
}
