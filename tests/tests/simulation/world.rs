//! Three executors and two harnesses on one store, and the ways to start and stop each.

use crate::simulation::resuming::agent::{Facts, Worker};
use crate::simulation::resuming::memory::summarize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio_util::sync::CancellationToken;

use bma_executor_sdk::executor::{Client, ClientHandle, ConnectionState};
use bma_executor_sdk::harness::{Executor, Harness};

use bma_tests::{Disk, Fault, FaultyStore, Network, capability};
use fastrand::Rng;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::simulation::agent::Talker;
use crate::simulation::diary::Diary;
use crate::simulation::{millis, seconds};

pub const EXECUTORS: [&str; 3] = ["e0", "e1", "e2"];
/// The first two never leave the executors of their numbers. The first of those has no file.
/// The last is placed by the pool.
pub const SESSIONS: [&str; 4] = ["s0", "s1", "roaming-a", "roaming-b"];
pub const LEASE: Duration = seconds(8);
const HEALTH_CHECK: Duration = Duration::from_millis(250);

pub struct Machine {
    pub network: Network,
    /// While it is set, the agent stands still.
    pub is_frozen: watch::Sender<bool>,
    pub disk: Option<Arc<Disk>>,
    /// The harness that its connections lead to.
    pub route: Mutex<usize>,
    process: Mutex<Option<(JoinHandle<()>, ClientHandle)>>,
    /// Stops the process in good order.
    on_stop: Mutex<CancellationToken>,
}

#[derive(Default)]
pub struct Weather {
    pub has_store_faults: AtomicBool,
    pub is_store_read_only: AtomicBool,
}

pub struct World {
    pub machines: [Machine; 3],
    pub weather: Arc<Weather>,
    /// A raw start that is repeated after a close is a new turn, so a run has one or the other.
    pub has_closes: bool,
    /// If the agents resume their turns: what they really did.
    pub facts: Option<Arc<Mutex<Facts>>>,
    store: FaultyStore,
    harnesses: Mutex<[Harness; 2]>,
    diary: Arc<Mutex<Diary>>,
}

fn new_harness(store: &FaultyStore, number: usize) -> Harness {
    let builder = Harness::builder(store.in_process(number));
    let builder = EXECUTORS.iter().fold(builder, |builder, id| builder.token(*id, id));
    builder.heartbeat(seconds(1)).lease(LEASE).request_timeout(seconds(3)).build().unwrap()
}

impl World {
    pub fn new(random: &mut Rng, facts: Option<Arc<Mutex<Facts>>>) -> Self {
        let weather = Arc::new(Weather::default());
        let dice = Mutex::new(random.fork());
        weather.has_store_faults.store(random.u8(..4) > 0, Relaxed);
        let outside = weather.clone();
        let store = FaultyStore::new(move |_| {
            let dice = &mut dice.lock().unwrap();
            let faults = [Fault::Fail, Fault::FailAfterwards, Fault::Delay(millis(dice, 1500))];
            let fault = faults.get(dice.usize(..50)).copied();
            let fault = fault.filter(|_| outside.has_store_faults.load(Relaxed));
            outside.is_store_read_only.load(Relaxed).then_some(Fault::Fail).or(fault)
        });
        let machines = [false, true, random.bool()].map(|has_file| Machine {
            network: Network::default(),
            is_frozen: watch::Sender::new(false),
            disk: has_file.then(Arc::default),
            route: Mutex::new(0),
            process: Mutex::new(None),
            on_stop: Mutex::default(),
        });
        let harnesses = Mutex::new([0, 1].map(|number| new_harness(&store, number)));
        let has_closes = random.u8(..3) > 0;
        let diary = Arc::new(Mutex::new(Diary::new()));
        let world = Self { machines, weather, has_closes, facts, store, harnesses, diary };
        for executor in 0..EXECUTORS.len() {
            world.route(executor, random.usize(..2));
            world.start_executor(executor, random);
        }
        world
    }

    pub fn diary(&self) -> MutexGuard<'_, Diary> {
        self.diary.lock().unwrap()
    }

    pub fn harness(&self, number: usize) -> Harness {
        self.harnesses.lock().unwrap()[number].clone()
    }

    pub fn any_harness(&self, random: &mut Rng) -> Harness {
        self.harness(random.usize(..2))
    }

    pub fn store(&self) -> &FaultyStore {
        &self.store
    }

    pub fn executor(&self, executor: usize, random: &mut Rng) -> Executor {
        self.any_harness(random).executor(EXECUTORS[executor])
    }

    pub fn route(&self, executor: usize, harness: usize) {
        *self.machines[executor].route.lock().unwrap() = harness;
        self.machines[executor].network.route_to(Some(&self.harness(harness)));
    }

    pub fn cut(&self, executor: usize) {
        self.machines[executor].network.cut();
        self.diary().note_absence(executor, LEASE / 4);
    }

    pub fn replace_harness(&self, number: usize) {
        self.harnesses.lock().unwrap()[number] = new_harness(&self.store, number);
    }

    pub fn start_executor(&self, executor: usize, random: &mut Rng) {
        let Machine { network, is_frozen, disk, process, on_stop, .. } = &self.machines[executor];
        let dice = random.fork();
        let client = Client::direct("", EXECUTORS[executor])
            .link(network.link())
            .keep_trying()
            .reconnect_backoff(Duration::from_millis(50), seconds(1))
            .request_timeout(seconds(random.u64(3..10)))
            .event_window([1, 4][random.usize(..2)])
            .shutdown_grace(seconds(2));
        let declared = capability().with_history_rebuild(executor != 0);
        let mut client = match &self.facts {
            Some(facts) => client.compact_with(summarize).serve_agent(
                Worker::new(facts.clone(), is_frozen.subscribe()),
                declared.with_turn_resume(true),
            ),
            None => client.serve_agent(
                Talker::new(
                    self.diary.clone(),
                    is_frozen.subscribe(),
                    executor,
                    disk.is_some(),
                    dice,
                ),
                declared,
            ),
        };
        if let Some(disk) = disk {
            let mut dice = random.fork();
            client = client.outbox_storage(disk.mount(move || millis(&mut dice, 40)));
        }
        let handle = client.handle();
        let stop = CancellationToken::new();
        *on_stop.lock().unwrap() = stop.clone();
        let task = tokio::spawn(async move {
            let stopped = client.run_until(stop.cancelled()).await;
            assert!(stopped.is_ok() && stop.is_cancelled(), "the client stopped: {stopped:?}");
        });
        *process.lock().unwrap() = Some((task, handle));
    }

    pub async fn stop_executor(&self, executor: usize) {
        let machine = &self.machines[executor];
        machine.on_stop.lock().unwrap().cancel();
        let (task, _) = machine.process.lock().unwrap().take().unwrap();
        task.await.unwrap();
    }

    pub async fn kill_executor(&self, executor: usize) {
        self.cut(executor);
        let (task, _) = self.machines[executor].process.lock().unwrap().take().unwrap();
        task.abort();
        assert!(task.await.unwrap_err().is_cancelled());
        let diary = &mut *self.diary();
        diary.note_absence(executor, LEASE / 4).is_crash = true;
        for run in diary.runs.iter_mut() {
            run.has_crashed |= run.executor == executor;
        }
    }

    /// Notes absences as the executors and their links see them, not as a harness does.
    pub async fn monitor_health(self: Arc<Self>) {
        loop {
            sleep(HEALTH_CHECK).await;
            for (executor, Machine { network, process, .. }) in self.machines.iter().enumerate() {
                let state = process.lock().unwrap().as_ref().map(|(_, it)| *it.state().borrow());
                if state != Some(ConnectionState::Connected) || network.is_silent() {
                    self.diary().note_absence(executor, LEASE / 4);
                }
            }
        }
    }

    pub fn check_that_all_run_and_are_acked(&self) {
        for machine in &self.machines {
            let (task, handle) = machine.process.lock().unwrap().take().unwrap();
            assert_eq!((task.is_finished(), handle.stats().unacked()), (false, 0));
            let kept = machine.disk.as_ref().map(|disk| disk.records());
            let event =
                kept.into_iter().flatten().find(|(_, json)| json.starts_with(r#"{"event""#));
            assert_eq!(event, None, "an acked event is still in its file");
        }
    }
}
