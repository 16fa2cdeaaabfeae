//! Fetches the inputs that come by reference, before admission sees their requests. A session's
//! later requests wait behind, so that all keep their order.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use super::turns::Turns;
use crate::executor::connect::download::{Downloads, has_reference};
use crate::executor::core::admission::Request;
use crate::rpc::Reply;
use crate::support::lock;

pub(super) struct References {
    /// A session is here until its last fetch is done.
    waiting: Mutex<HashMap<String, VecDeque<(Request, Reply)>>>,
    downloads: Arc<Downloads>,
    turns: Arc<Turns>,
}

impl References {
    pub(super) fn new(downloads: Arc<Downloads>, turns: Arc<Turns>) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::default(), downloads, turns })
    }

    pub(super) fn submit(self: &Arc<Self>, mut request: Request, reply: Reply) {
        let mut waiting = lock(&self.waiting);
        if let Some(queue) = waiting.get_mut(request.session_id()) {
            queue.push_back((request, reply));
        } else if self.downloads.is_a_machine()
            && request.input().is_some_and(|it| has_reference(it))
        {
            let id = request.session_id().to_owned();
            waiting.insert(id.clone(), [(request, reply)].into());
            tokio::spawn(self.clone().work_off(id));
        } else {
            drop(waiting);
            self.turns.submit(request, reply);
        }
    }

    fn next(&self, id: &str) -> Option<(Request, Reply)> {
        let mut waiting = lock(&self.waiting);
        let next = waiting.get_mut(id)?.pop_front();
        next.is_none().then(|| waiting.remove(id));
        next
    }

    async fn work_off(self: Arc<Self>, id: String) {
        while let Some((mut request, reply)) = self.next(&id) {
            // An input can be fetched only while its turn lasts, and a repeat needs none.
            let is_repeat = self.turns.is_repeat(&request);
            let fetched = match request.input().filter(|_| !is_repeat) {
                Some(input) => self.downloads.resolve(input).await,
                None => Ok(()),
            };
            match fetched {
                Err(error) if !self.turns.is_repeat(&request) => reply.fail(&error),
                _ => self.turns.submit(request, reply),
            }
        }
    }
}
