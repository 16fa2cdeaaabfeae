//! Fetches the inputs that come by reference, before admission sees their calls. A session's later
//! calls wait behind, so that all keep their order.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use bma_executor_rpc::sync::lock;

use super::session_call::SessionCall;
use super::turns::Turns;
use crate::executor::connect::download::{Downloads, has_reference};

pub(crate) struct References {
    /// A session is here until its last fetch is done.
    waiting: Mutex<HashMap<String, VecDeque<SessionCall>>>,
    downloads: Arc<Downloads>,
    turns: Arc<Turns>,
}

impl References {
    pub(crate) fn new(downloads: Arc<Downloads>, turns: Arc<Turns>) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::default(), downloads, turns })
    }

    pub(crate) fn submit(self: &Arc<Self>, mut call: SessionCall) {
        let mut waiting = lock(&self.waiting);
        if let Some(queue) = waiting.get_mut(call.session_id()) {
            queue.push_back(call);
        } else if self.downloads.is_a_machine()
            && call.input().is_some_and(|input| has_reference(input))
        {
            let id = call.session_id().to_owned();
            waiting.insert(id.clone(), [call].into());
            tokio::spawn(self.clone().work_off(id));
        } else {
            drop(waiting);
            self.turns.submit(call);
        }
    }

    fn next(&self, id: &str) -> Option<SessionCall> {
        let mut waiting = lock(&self.waiting);
        let next = waiting.get_mut(id)?.pop_front();
        if next.is_none() {
            waiting.remove(id);
        }
        next
    }

    async fn work_off(self: Arc<Self>, id: String) {
        while let Some(mut call) = self.next(&id) {
            // An input can be fetched only while its turn lasts, and a repeat needs none.
            let is_repeat = self.turns.is_repeat(&call);
            let fetched = match call.input() {
                Some(input) if !is_repeat => self.downloads.resolve(input).await,
                _ => Ok(()),
            };
            match fetched {
                Err(error) if !self.turns.is_repeat(&call) => call.fail(&error),
                _ => self.turns.submit(call),
            }
        }
    }
}
