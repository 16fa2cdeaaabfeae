//! Seeded cuts under tool calls: none runs twice, and within a lease no result is lost.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_sdk::executor::{Client, ToolContext};
use bma_executor_sdk::harness::{ToolRequest, ToolSession};
use bma_executor_sdk::protocol::types::BashInput;
use bma_executor_sdk::tools::Bash;
use bma_executor_sdk::{BlockText, ErrorKind, text_content};
use bma_tests::Network;
use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::sdk::fleet::two_harnesses;
use crate::sdk::seconds;

const CALLS: usize = 30;

fn millis(random: &mut Rng, up_to: u64) -> Duration {
    Duration::from_millis(random.u64(..=up_to))
}

/// Repeats the call only while it is told that nothing was sent.
async fn call(session: &ToolSession, number: usize, mut random: Rng) {
    sleep(millis(&mut random, 20_000)).await;
    let request = ToolRequest::new::<Bash>(BashInput::new(random.u64(..2000).to_string()))
        .with_id(number.to_string());
    loop {
        match session.start(request.clone()).unwrap().result().await {
            Err(error) if error.kind() == ErrorKind::Offline => sleep(seconds(1) / 4).await,
            result => return assert_eq!(result.unwrap().content.text(), number.to_string()),
        }
    }
}

async fn simulate(seed: u64) {
    fastrand::seed(seed);
    let (store, first, second) = two_harnesses();
    let network = Network::default();
    let mut random = Rng::with_seed(seed);
    let harnesses = [first, second];
    let runs = Arc::new(Mutex::new(BTreeMap::<String, usize>::new()));
    network.route_to(Some(&harnesses[0]));
    let counted = runs.clone();
    let tool = move |input: BashInput, call: ToolContext| {
        *counted.lock().unwrap().entry(call.tool_call_id().to_owned()).or_default() += 1;
        async move {
            sleep(Duration::from_millis(input.command.parse()?)).await;
            Ok(text_content(call.tool_call_id()))
        }
    };
    let client = Client::direct("", "token-a").link(network.link()).serve_tool::<Bash>(tool);
    tokio::spawn(
        client.reconnect_backoff(seconds(1) / 20, seconds(1)).request_timeout(seconds(3)).run(),
    );
    let session =
        harnesses[random.usize(..2)].wait_for("a").await.unwrap().assign("s").await.unwrap();

    let calls = join_all(
        (0..CALLS).map(|number| call(&session, number, random.fork())).collect::<Vec<_>>(),
    );
    let storm = async {
        for _ in 0..15 {
            network.set_latency(millis(&mut random, 200));
            store.post_office().set_latency(millis(&mut random, 200));
            sleep(millis(&mut random, 2500)).await;
            network.route_to(Some(&harnesses[random.usize(..2)]));
            match random.u8(..8) {
                0 => network.go_silent(),
                1 | 2 => store.post_office().cut(random.usize(..2)),
                _ => network.cut(),
            }
        }
    };
    timeout(seconds(600), async { tokio::join!(calls, storm) }).await.expect("a call hangs");
    assert_eq!(runs.lock().unwrap().values().copied().collect::<Vec<_>>(), [1; CALLS]);
}

#[test]
fn no_call_runs_twice_and_no_result_is_lost() {
    let seeds = std::env::var("TOOL_SEEDS").map_or(100, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let run = std::panic::AssertUnwindSafe(|| runtime.block_on(simulate(seed)));
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed}");
    }
}
