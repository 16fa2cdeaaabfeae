//! Both real ends under seeded chaos, on paused time. `SIMULATION_SEEDS=from..to` picks the seeds.

mod agent;
mod audit;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agent::{Diary, Talker};
use bma_executor_sdk::executor::Client;
use bma_executor_sdk::harness::{Entry, Harness, Session, Update, UserMessage};
use bma_executor_sdk::protocol::types::InteractionScope;
use bma_tests::{Fault, FaultyStore, Network, capability, log_of};
use fastrand::Rng;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::seconds;

const SESSIONS: [&str; 3] = ["s0", "s1", "s2"];
const MESSAGES_PER_SESSION: usize = 5;
/// Seeds beyond the usual range, with rare orders of events.
const RARE_SEEDS: [u64; 5] = [
    617,    // a start is repeated after a lost lease
    2463,   // a commit outlives its harness
    3453,   // a start is repeated during a close
    12_970, // the store fails under a repeated start
    32_268, // a turn ends while its start is being repeated
];

fn millis(random: &mut Rng, up_to: u64) -> Duration {
    Duration::from_millis(random.u64(..=up_to))
}

#[derive(Clone)]
struct World {
    store: FaultyStore,
    network: Network,
    harness: watch::Sender<Harness>,
    diary: Arc<Mutex<Diary>>,
    is_stormy: Arc<AtomicBool>,
}

fn new_harness(store: &FaultyStore) -> Harness {
    let builder = Harness::builder(store.clone()).token("token", "e");
    builder.heartbeat(seconds(1)).lease(seconds(5)).request_timeout(seconds(3)).build().unwrap()
}

impl World {
    fn new(random: &mut Rng) -> Self {
        let (is_stormy, dice) = (Arc::new(AtomicBool::new(true)), Mutex::new(random.fork()));
        let storm = is_stormy.clone();
        let store = FaultyStore::new(move |_| {
            let dice = &mut dice.lock().unwrap();
            let faults = [Fault::Fail, Fault::FailAfterwards, Fault::Delay(millis(dice, 1500))];
            faults.get(dice.usize(..50)).copied().filter(|_| storm.load(Ordering::Relaxed))
        });
        let (harness, network) = (new_harness(&store), Network::default());
        network.route_to(Some(&harness));
        Self {
            store,
            network,
            harness: watch::Sender::new(harness),
            diary: Arc::default(),
            is_stormy,
        }
    }

    fn session(&self, id: &str) -> Session {
        self.harness.borrow().executor("e").session(id)
    }

    fn start_agent(&self, random: &mut Rng) -> JoinHandle<()> {
        let client = Client::direct("", "token")
            .link(self.network.link())
            .keep_trying()
            .reconnect_backoff(Duration::from_millis(50), seconds(1))
            .request_timeout(seconds(random.u64(2..8)))
            .event_window([1, 4][random.usize(..2)])
            .serve_agent(Talker::new(self.diary.clone(), random.fork()), capability());
        tokio::spawn(async { panic!("the client stopped: {:?}", client.run().await) })
    }

    /// Returns the agent that is running when the storm is over.
    async fn storm(&self, mut random: Rng) -> JoinHandle<()> {
        let mut agent = self.start_agent(&mut random);
        for _ in 0..random.u8(4..14) {
            sleep(millis(&mut random, 3000)).await;
            let harness = self.harness.borrow().clone();
            match random.u8(..8) {
                0 | 1 => self.network.cut(),
                2 => self.network.go_silent(),
                3 => self.network.set_latency(millis(&mut random, 200)),
                4 => {
                    self.network.route_to(None);
                    self.network.cut();
                    sleep(millis(&mut random, 9000)).await;
                }
                5 => {
                    self.network.cut();
                    agent.abort();
                    assert!(agent.await.unwrap_err().is_cancelled());
                    self.diary.lock().unwrap().note_crash();
                    sleep(millis(&mut random, 3000)).await;
                    agent = self.start_agent(&mut random);
                }
                6 => {
                    self.network.cut();
                    harness.shutdown().await;
                    sleep(millis(&mut random, 3000)).await;
                    self.harness.send_replace(new_harness(&self.store));
                }
                _ => {
                    let session = self.session(SESSIONS[random.usize(..SESSIONS.len())]);
                    match random.u8(..4) {
                        0 => drop(session.close("tidy").await),
                        _ => drop(session.cancel().await),
                    }
                }
            }
            self.network.route_to(Some(&self.harness.borrow()));
        }
        self.is_stormy.store(false, Ordering::Relaxed);
        agent
    }

    /// Sends each message until it is taken, and gives the turn that took it.
    async fn user(self, id: &'static str, mut random: Rng) -> BTreeMap<String, String> {
        let mut taken = BTreeMap::new();
        for number in 0..MESSAGES_PER_SESSION {
            sleep(millis(&mut random, 4000)).await;
            let message = UserMessage::from("go on").with_id(format!("{id}-{number}"));
            let sent = loop {
                match self.session(id).send(message.clone()).await {
                    Ok(sent) => break sent,
                    Err(_) => sleep(seconds(1) / 2).await,
                }
            };
            taken.insert(sent.input_id, sent.turn_id);
        }
        taken
    }

    async fn approver(self, id: &'static str, mut random: Rng) {
        loop {
            sleep(millis(&mut random, 2000)).await;
            let session = self.session(id);
            let pending = session.pending().await.unwrap_or_default();
            for request in pending.interactions {
                let _ = match random.bool() {
                    true => session.allow(&request.interaction_id, InteractionScope::Once).await,
                    false => session.deny(&request.interaction_id, "no").await,
                };
            }
            for (tool_use_id, _) in pending.custom_tools {
                let _ = session.finish_custom_tool(&tool_use_id, Ok(Vec::new())).await;
            }
        }
    }

    /// Follows the log live, through each restart of the harness.
    async fn watcher(self, id: &'static str, seen: Arc<Mutex<Vec<Entry>>>) {
        let mut harnesses = self.harness.subscribe();
        loop {
            harnesses.mark_unchanged();
            let from = seen.lock().unwrap().len() as u64;
            let mut updates = self.session(id).subscribe(from);
            while let Some(update) = updates.next().await {
                seen.lock().unwrap().extend(Update::entry(&update).cloned());
            }
            harnesses.changed().await.unwrap();
        }
    }
}

async fn simulate(seed: u64, totals: &mut audit::Totals) {
    // The sdk's own jitter.
    fastrand::seed(seed);
    let mut random = Rng::with_seed(seed);
    let (world, mut helpers) = (World::new(&mut random), JoinSet::new());
    let sessions = SESSIONS.map(|id| {
        let seen = Arc::<Mutex<Vec<Entry>>>::default();
        helpers.spawn(world.clone().watcher(id, seen.clone()));
        helpers.spawn(world.clone().approver(id, random.fork()));
        (id, seen, tokio::spawn(world.clone().user(id, random.fork())))
    });
    let agent = world.storm(random.fork()).await;
    let mut finished = Vec::new();
    for (id, seen, user) in sessions {
        let taken = timeout(seconds(300), user).await.expect("a message was never taken").unwrap();
        finished.push((id, seen, taken));
    }
    sleep(seconds(60)).await;
    assert!(!agent.is_finished() && helpers.try_join_next().is_none());
    for (id, seen, taken) in finished {
        let session = world.session(id);
        let (log, pending) = (log_of(&session).await, session.pending().await.unwrap());
        assert_eq!(
            (pending.turn_id, pending.interactions, pending.custom_tools),
            (None, vec![], vec![])
        );
        assert!(*seen.lock().unwrap() == log, "the live subscriber of {id} saw another log");
        audit::check(id, &log, &taken, &world.diary.lock().unwrap(), totals);
    }
}

#[test]
fn nothing_is_lost_repeated_or_left_hanging() {
    let seeds: Vec<u64> = match std::env::var("SIMULATION_SEEDS") {
        Ok(range) => {
            let (from, to) = range.split_once("..").unwrap();
            (from.parse().unwrap()..to.parse().unwrap()).collect()
        }
        Err(_) => (0..500).chain(RARE_SEEDS).collect(),
    };
    let mut totals = audit::Totals::default();
    for &seed in &seeds {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let run = std::panic::AssertUnwindSafe(|| runtime.block_on(simulate(seed, &mut totals)));
        assert!(
            std::panic::catch_unwind(run).is_ok(),
            "failed: SIMULATION_SEEDS={seed}..{}",
            seed + 1
        );
    }
    println!("{totals:?}");
    assert!(seeds.len() < 100 || totals.covers_every_ending(), "the chaos is too mild: {totals:?}");
}
