//! Ours beside its baseline, from one run: `cargo bench --bench speed [-- WORD]`, where `WORD` picks
//! the measures by name. docs/speed.md has the method. Memory is read from Linux's `/proc`.

mod bare;
mod catalog;
mod disk;
mod feed;
mod fleet;
mod footprint;
mod history;
mod large;
mod long;
mod ours;
mod resume;
mod threads;

use std::time::Duration;

use bma_executor_sdk::harness::store::MemoryStore;
use ours::Load;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: usize = 9;
const TEXT_BYTES: usize = 200;

fn percentile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

fn is_wanted(rows: &[(&str, &str)]) -> bool {
    let wanted = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    rows.iter().any(|(name, _)| name.contains(&wanted))
}

/// Runs both in turn, round after round, and prints the medians of each of their figures.
fn compare<const N: usize>(
    rows: [(&str, &str); N],
    ours: impl Fn() -> Result<[f64; N]>,
    baseline: impl Fn() -> Result<[f64; N]>,
) -> Result<()> {
    if !is_wanted(&rows) {
        return Ok(());
    }
    let rounds = (0..ROUNDS).map(|_| Ok((ours()?, baseline()?))).collect::<Result<Vec<_>>>()?;
    for (at, (name, target)) in rows.into_iter().enumerate() {
        let (ours, baseline) =
            rounds.iter().map(|(ours, baseline)| (ours[at], baseline[at])).unzip();
        let ours = percentile(ours, 0.5);
        let baseline = percentile(baseline, 0.5);
        println!("| {name} | {ours:.1} | {baseline:.1} | {:.2} | {target} |", ours / baseline);
    }
    Ok(())
}

/// Gives the rate of `count` events, and the processor's microseconds for each, on both ends together.
fn with_cost(count: usize, rate: impl Fn(usize) -> Result<f64>) -> Result<[f64; 2]> {
    let spent = || -> Result<f64> {
        let stat = std::fs::read_to_string("/proc/self/stat")?;
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        // User and system time, in hundredths of a second.
        after_name.skip(11).take(2).map(|ticks| Ok(ticks.parse::<f64>()? * 1e4)).sum()
    };
    let before = spent()?;
    Ok([rate(count)?, (spent()? - before) / count as f64])
}

fn on_postgres(url: &str) -> Result<()> {
    compare(
        [("Events/s to the PostgreSQL store", "")],
        || disk::postgres_store(url),
        || disk::postgres_baseline(url),
    )?;
    compare(
        [
            ("Relayed send against a local one, µs", "2 or less"),
            ("Streamed events/s to another process against the same", "0.8 or more"),
        ],
        || fleet::send_and_stream(url, fleet::Caller::IsElsewhere),
        || fleet::send_and_stream(url, fleet::Caller::HoldsTheSocket),
    )?;
    feed_cost("PostgreSQL", Some(url))?;
    compare(
        [("Feed: a change in another process against a subscriber's entry, µs", "2 or less")],
        || feed::delay(url, feed::Watcher::Feed),
        || feed::delay(url, feed::Watcher::Subscriber),
    )?;
    many_sessions("PostgreSQL", Some(url))
}

fn feed_cost(store: &str, url: Option<&str>) -> Result<()> {
    compare(
        [(
            &format!("Feed: events/s to {store} with it and a reader, against without"),
            "0.95 or more",
        )],
        || feed::event_rate(url, true),
        || feed::event_rate(url, false),
    )
}

fn many_sessions(store: &str, url: Option<&str>) -> Result<()> {
    let names = ["A page of the list", "A placement", "A delete", "A filtered page", "The inbox"];
    let names =
        names.map(|name| format!("{name} in {store}, µs, with 100,000 sessions against 10,000"));
    let rows = names.each_ref().map(|name| (name.as_str(), "1.5 or less"));
    if !is_wanted(&rows) {
        return Ok(());
    }
    let many = catalog::Filled::new(url, 100_000)?;
    let few = catalog::Filled::new(url, 10_000)?;
    compare(rows, || many.times(), || few.times())
}

fn resuming() -> Result<()> {
    use resume::{Calls, call_time, start_times, takeover_time};
    compare(
        [("Resume: a guarded call against an unguarded one, µs", "2.5 or less")],
        || call_time(Calls::Guarded),
        || call_time(Calls::Unguarded),
    )?;
    compare(
        [("Resume: a guarded call against one that is not recorded, µs", "")],
        || call_time(Calls::Guarded),
        || call_time(Calls::Unrecorded),
    )?;
    let plain = std::cell::Cell::new(0.0);
    let resumed = || {
        let starts = start_times(0)?;
        plain.set(starts.plain);
        Ok([starts.resumed])
    };
    compare([("Resume: until run_turn against a plain start, µs", "5 or less")], resumed, || {
        Ok([plain.get()])
    })?;
    compare(
        [("Resume: until run_turn after 1,000 turns against 100, µs", "1.5 or less")],
        || Ok([start_times(1000)?.resumed]),
        || Ok([start_times(100)?.resumed]),
    )?;
    compare(
        [("Resume: µs per turn, of 1,000 against 100", "1.3 or less")],
        || takeover_time(1000),
        || takeover_time(100),
    )
}

fn long_conversations() -> Result<()> {
    compare(
        [(
            "Long: a start and its history, µs, after 100,000 compacted events against 10,000",
            "1.5 or less",
        )],
        || long::time_after_compaction(100_000),
        || long::time_after_compaction(10_000),
    )?;
    compare(
        [("Long: a file of 32 MiB, ms, against a bare download", "3 or less")],
        long::file_time,
        long::bare_download_time,
    )
}

fn main() -> Result<()> {
    if let Ok(role) = std::env::var(footprint::ROLE) {
        return footprint::play(&role);
    }
    let in_memory = |load: Load| Ok([ours::event_rate(async { Ok(MemoryStore::new()) }, &load)?]);
    let spread = |times: Vec<f64>| [percentile(times.clone(), 0.5), percentile(times, 0.99)];
    println!("| Measure | Ours | Baseline | Ratio | Target |\n|---|--:|--:|--:|---|");
    for (sessions, name, count) in [(1, "1 session", 10_000), (32, "32 sessions", 96_000)] {
        let rate = format!("Acked events/s, {name}");
        let cost = format!("Processor µs per event, {name}");
        compare(
            [(&rate, ""), (&cost, "")],
            || with_cost(count, |count| Ok(in_memory(Load::new(sessions, count / sessions))?[0])),
            || with_cost(count, |count| bare::round_trip_rate(sessions, count)),
        )?;
    }
    let far = Load { round_trip: Duration::from_millis(50), ..Load::new(1, 20) };
    compare(
        [("Events/s at 50 ms round trip, window 8 against window 1", "5 or more")],
        || in_memory(Load { window: 8, events: 160, ..far.clone() }),
        || in_memory(far.clone()),
    )?;
    compare(
        [
            ("Delta to subscriber, median µs", "2 or less"),
            ("Delta to subscriber, 99th percentile µs", "2 or less"),
        ],
        || ours::delta_times(5000).map(spread),
        || bare::one_way_times(5000).map(spread),
    )?;
    compare(
        [("An empty tool call against a round trip, µs", "3 or less")],
        || Ok([ours::tool_call_time(10_000)?]),
        || Ok([1e6 / bare::round_trip_rate(1, 10_000)?]),
    )?;
    compare(
        [("Events/s to the outbox file", "8 or more")],
        disk::outbox_file,
        disk::sqlite_baseline,
    )?;
    compare(
        [("Events/s to the SQLite store", "8 or more")],
        disk::sqlite_store,
        disk::sqlite_baseline,
    )?;
    many_sessions("SQLite", None)?;
    feed_cost("SQLite", None)?;
    resuming()?;
    long_conversations()?;
    match std::env::var("BMA_BENCH_POSTGRES") {
        Ok(url) => on_postgres(&url)?,
        Err(_) => {
            eprintln!("left out PostgreSQL: set BMA_BENCH_POSTGRES to a scratch database's URL")
        }
    }
    compare(
        [
            ("Large entries: MiB read for a history, against served", "2 or less"),
            ("Large entries: MiB read for a stalled subscriber, against one entry", "3 or less"),
        ],
        large::reads,
        || Ok([large::ENTRIES as f64, 1.0]),
    )?;
    let read_from_the_store = std::cell::Cell::new(0.0);
    compare(
        [("History of 10,000 entries, ms, against the store", "2 or less")],
        || {
            let [ours, store] = history::times(10_000)?;
            read_from_the_store.set(store);
            Ok([ours])
        },
        || Ok([read_from_the_store.get()]),
    )?;
    compare(
        [("History, ms, of 10,000 entries against 1,000", "12 or less")],
        || Ok([history::times(10_000)?[0]]),
        || Ok([history::times(1000)?[0]]),
    )?;
    compare(
        [
            ("Connected agent, resident MiB", "12 MiB or less"),
            ("Bytes per idle session, of 10,000 against 1,000", "2 KiB, and 1.3, or less"),
            ("µs per session, of 10,000 against 1,000", "1.3 or less"),
        ],
        || footprint::sessions(10_000),
        || footprint::sessions(1000),
    )?;
    compare(
        [
            ("KiB per executor, of 1,000 against 100", "1.3 or less"),
            ("µs per executor, of 1,000 against 100", "1.3 or less"),
        ],
        || footprint::executors(1000),
        || footprint::executors(100),
    )
}
