//! A store's relay between harnesses of one process, with the faults that a real one has.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use bma_executor_sdk::harness::store::{Relay, StoreError};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

enum Mail {
    Peers(Vec<u64>),
    Letter(u64, String),
}

#[derive(Default)]
pub struct PostOffice(Mutex<Boxes>);

#[derive(Default)]
struct Boxes {
    last_id: u64,
    latency: Duration,
    /// By id: its harness's number, and the way to it.
    all: BTreeMap<u64, (usize, mpsc::UnboundedSender<(Instant, Mail)>)>,
    carried: Vec<String>,
}

impl Boxes {
    fn tell_of_peers(&self) {
        for (id, (_, mailbox)) in &self.all {
            let peers = self.all.keys().copied().filter(|peer| peer != id).collect();
            let _ = mailbox.send((Instant::now() + self.latency, Mail::Peers(peers)));
        }
    }
}

struct Leaving<'a>(&'a PostOffice, u64);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        let mut boxes = self.0.0.lock().unwrap();
        boxes.all.remove(&self.1);
        boxes.tell_of_peers();
    }
}

impl PostOffice {
    pub fn set_latency(&self, latency: Duration) {
        self.0.lock().unwrap().latency = latency;
    }

    /// Ends this harness's link, and loses what is on its way there.
    pub fn cut(&self, process: usize) {
        self.0.lock().unwrap().all.retain(|_, (number, _)| *number != process);
    }

    /// The letters since this was last asked.
    pub fn take_carried(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap().carried)
    }

    pub(crate) async fn serve(&self, process: usize, relay: &Relay) -> Result<(), StoreError> {
        let (mailbox, mut arrivals) = mpsc::unbounded_channel();
        let Leaving(_, id) = &{
            let mut boxes = self.0.lock().unwrap();
            boxes.last_id += 1;
            let id = boxes.last_id;
            boxes.all.insert(id, (process, mailbox));
            boxes.tell_of_peers();
            Leaving(self, id)
        };
        let receive = async {
            while let Some((due, mail)) = arrivals.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                match mail {
                    _ if arrivals.is_closed() => break,
                    Mail::Peers(peers) => relay.set_peers(&peers),
                    Mail::Letter(from, text) => relay.receive(from, &text),
                }
            }
        };
        let send = async {
            loop {
                let letters = relay.outgoing().await;
                let mut boxes = self.0.lock().unwrap();
                for letter in letters {
                    let due = Instant::now() + boxes.latency;
                    let text = letter.text().to_owned();
                    match boxes.all.get(&letter.to()) {
                        Some((_, mailbox)) => {
                            drop(mailbox.send((due, Mail::Letter(*id, text.clone()))))
                        }
                        None => letter.bounce(),
                    }
                    boxes.carried.push(text);
                }
            }
        };
        tokio::select! {
            biased;
            () = receive => Err(StoreError::unavailable("the link was cut")),
            never = send => never,
        }
    }
}
