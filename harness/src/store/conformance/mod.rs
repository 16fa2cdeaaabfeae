//! The test that every store must pass.

mod finding;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::time::micros_now;
use futures_util::future::try_join_all;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::relay::{Heard, Relay, RelayQueue};
use super::traits::{Commit, Committed, Listed, NewEntry, Store, StoreError, Versioned};

const RELAY_TIMEOUT: Duration = Duration::from_secs(60);

/// Checks that `store` keeps the promises of [`Store`], and of those optional methods that it has.
/// It writes under ids of its own, and leaves
/// what it wrote, so give it a store made for tests.
///
/// # Errors
/// The store's own failure, or the first promise that it broke.
///
/// # Cancel safety
/// A dropped check can leave its own ids listed as open.
pub async fn check_conformance(store: &impl Store) -> Result<(), StoreError> {
    versions_hold(store).await?;
    keys_are_unique(store).await?;
    text_survives(store).await?;
    logs_are_read_in_pages(store).await?;
    long_logs_keep_apart(store).await?;
    open_sessions_are_listed(store).await?;
    active_states_are_listed(store).await?;
    logs_are_erased(store).await?;
    finding::lists_follow_commits(store).await?;
    finding::the_feed_has_each_change_once(store).await?;
    letters_are_relayed(store).await?;
    one_of_a_race_wins(store).await
}

fn expect<T: PartialEq + Debug>(promise: &str, found: T, expected: T) -> Result<(), StoreError> {
    if found == expected {
        return Ok(());
    }
    let found = format!("{found:?}");
    let expected = format!("{expected:?}");
    Err(StoreError::rejected(format!("{promise}: expected {expected:.200}, found {found:.200}")))
}

fn state(version: u64) -> String {
    format!("{{\"v\": {version}}}")
}

/// `keys` has one item per entry, and an empty one is no key.
fn step(id: &str, version: u64, first_position: u64, keys: &[&str]) -> Commit {
    let entry = |(position, key): (u64, &&str)| NewEntry {
        position,
        key: Some((*key).to_owned()).filter(|key| !key.is_empty()),
        json: position.to_string().into(),
    };
    let entries = (first_position..).zip(keys).map(entry).collect();
    Commit { entries, ..Commit::of(id, version, state(version)) }
}

async fn whole_log(store: &impl Store, id: &str) -> Result<Vec<Arc<str>>, StoreError> {
    let mut log = Vec::new();
    loop {
        let page = store.read(id, log.len() as u64, 7).await?;
        expect("a read keeps to its limit", page.len().max(7), 7)?;
        if page.is_empty() || log.len() > 1000 {
            return Ok(log);
        }
        log.extend(page);
    }
}

async fn versions_hold(store: &impl Store) -> Result<(), StoreError> {
    let id = &new_id("check");
    for (version, outcome, latest) in [
        (2, Committed::Conflict, 0),
        (1, Committed::Done, 1),
        (1, Committed::Conflict, 1),
        (3, Committed::Conflict, 1),
        (2, Committed::Done, 2),
    ] {
        let committed = store.commit(step(id, version, version - 1, &[""])).await?;
        expect("only the next version is committed", committed, outcome)?;
        let expected = (latest > 0).then(|| Versioned::new(latest, state(latest)));
        expect("load gives the latest commit", store.load(id).await?, expected)?;
        expect("a conflict appends nothing", whole_log(store, id).await?.len() as u64, latest)?;
    }
    Ok(())
}

async fn keys_are_unique(store: &impl Store) -> Result<(), StoreError> {
    let id = &new_id("check");
    let other = &new_id("check");
    store.commit(step(id, 1, 0, &["", "", "a"])).await?;
    let repeated = store.commit(step(id, 2, 3, &["b", "a"])).await?;
    expect("a known key is refused", repeated, Committed::Conflict)?;
    expect("a refused commit leaves no key", store.find(id, "b").await?, None)?;
    expect("a refused commit leaves no entry", whole_log(store, id).await?.len(), 3)?;
    expect("a key is found", store.find(id, "a").await?, Some(2))?;
    let distinct = store.commit(step(id, 2, 3, &["A", "a "])).await?;
    expect("keys differ by case and by spaces", distinct, Committed::Done)?;
    let elsewhere = store.commit(step(other, 1, 0, &["a"])).await?;
    expect("keys belong to one log", elsewhere, Committed::Done)
}

async fn text_survives(store: &impl Store) -> Result<(), StoreError> {
    let odd = format!("{}'; --\0é😀{}", new_id("check"), "%".repeat(1000));
    let json = format!("{{\"b\" :1.0,\"a\":\"\\u0000 é {}\",\"a\":1e400}}", "x".repeat(2 << 20));
    let mut commit = step(&odd, 1, 0, &[&odd]);
    commit.state.clone_from(&json);
    for entry in &mut commit.entries {
        entry.json = json.as_str().into();
    }
    store.commit(commit).await?;
    let loaded = store.load(&odd).await?;
    expect("a state comes back as it was", loaded, Some(Versioned::new(1, json.clone())))?;
    expect("an entry comes back as it was", whole_log(store, &odd).await?, vec![json.into()])?;
    expect("any text is a key", store.find(&odd, &odd).await?, Some(0))?;
    let before_nul = odd.split('\0').next().unwrap_or_default();
    expect("an id does not end at NUL", store.load(before_nul).await?, None)
}

async fn logs_are_read_in_pages(store: &impl Store) -> Result<(), StoreError> {
    let id = &new_id("check");
    store.commit(step(id, 1, 0, &[""; 20])).await?;
    store.commit(step(id, 2, 20, &[])).await?;
    store.commit(step(id, 3, 20, &[""; 5])).await?;
    let expected = (0..25).map(|position| position.to_string().into()).collect();
    expect("a log is read whole and in order", whole_log(store, id).await?, expected)?;
    expect("nothing is read past the end", store.read(id, u64::MAX, 7).await?, Vec::new())
}

async fn long_logs_keep_apart(store: &impl Store) -> Result<(), StoreError> {
    let ids = [new_id("check"), new_id("check")];
    for round in 0..9 {
        for id in &ids {
            store.commit(step(id, round + 1, round * 50, &[""; 50])).await?;
        }
    }
    let expected: Vec<_> = (0..450).map(|position| position.to_string().into()).collect();
    for id in &ids {
        expect("logs that grow in turns keep apart", &whole_log(store, id).await?, &expected)?;
    }
    Ok(())
}

async fn open_sessions_are_listed(store: &impl Store) -> Result<(), StoreError> {
    let id = new_id("check");
    let holders = [new_id("holder\0"), new_id("holder"), String::new()];
    for (version, holder) in (1..).zip(holders.iter().map(Some).chain([None])) {
        let holder_id = holder.map(|holder| holder.as_str().into());
        store.commit(Commit { holder: holder_id, ..step(&id, version, 0, &[]) }).await?;
        let listed: Vec<_> = holder.iter().map(|holder| (id.clone(), (*holder).clone())).collect();
        let mut all = store.list_open(None).await?;
        all.retain(|(open, _)| *open == id);
        expect("the latest holder is listed", &all, &listed)?;
        for asked in &holders {
            let expected = if holder == Some(asked) { listed.clone() } else { Vec::new() };
            let mut held = store.list_open(Some(asked)).await?;
            held.retain(|(open, _)| *open == id);
            expect("a holder's own are listed", held, expected)?;
        }
    }
    Ok(())
}

async fn one_of_a_race_wins(store: &impl Store) -> Result<(), StoreError> {
    let ids: Vec<_> = (0..4).map(|_| new_id("check")).collect();
    for version in 1..=3 {
        let rivals = ids.iter().cycle().take(16).map(|id| step(id, version, version - 1, &[""]));
        let outcomes = try_join_all(rivals.map(|commit| store.commit(commit))).await?;
        let winners = outcomes.iter().filter(|outcome| **outcome == Committed::Done).count();
        expect("one commit of a version wins", winners, ids.len())?;
    }
    for id in &ids {
        expect("only the winners append", whole_log(store, id).await?.len(), 3)?;
    }
    Ok(())
}

async fn active_states_are_listed(store: &impl Store) -> Result<(), StoreError> {
    if store.list((0, ""), 1).await.is_err_and(|error| error.is_unsupported()) {
        return Ok(());
    }
    // A stretch of the past that no other check has.
    let prefix = new_id("check");
    let base = fastrand::u64(1 << 32..micros_now().max(1 << 33));
    let id = |name: &str| format!("{prefix}{name}");
    for (name, version, time) in [
        ("B", 1, Some(5)),
        ("a", 1, Some(5)),
        ("c", 1, Some(1)),
        ("c", 2, Some(9)),
        ("c", 3, None),
        ("d", 1, None),
    ] {
        let active_at = time.map(|time| base + time);
        store.commit(Commit { active_at, ..step(&id(name), version, 0, &[]) }).await?;
    }
    let item = |name, time, version| Listed::new(id(name), base + time, state(version));
    let expected = [item("c", 9, 3), item("a", 5, 1), item("B", 5, 1)];
    let mut all = store.list((base + 10, ""), 9).await?;
    all.retain(|listed| listed.id.starts_with(&prefix));
    expect("the list has the latest time first", &all[..], &expected)?;
    expect(
        "a page keeps to its limit",
        &store.list((base + 10, ""), 2).await?[..],
        &expected[..2],
    )?;
    expect(
        "a page begins after the last",
        &store.list((base + 5, &id("a")), 1).await?[..],
        &expected[2..],
    )
}

async fn logs_are_erased(store: &impl Store) -> Result<(), StoreError> {
    if !store.can_erase() {
        return Ok(());
    }
    let id = &new_id("check");
    let high = micros_now();
    let neighbour = &format!("{id}0");
    let first = |version, keys| Commit {
        is_first: true,
        active_at: Some(high),
        ..step(id, version, 0, keys)
    };
    store.commit(step(neighbour, 1, 0, &["a"])).await?;
    expect(
        "a first commit has any version",
        store.commit(first(high, &["a"])).await?,
        Committed::Done,
    )?;
    expect(
        "there is one first commit",
        store.commit(first(high + 1, &[])).await?,
        Committed::Conflict,
    )?;
    store
        .commit(Commit { holder: Some(id.as_str().into()), ..step(id, high + 1, 1, &[""; 2500]) })
        .await?;
    expect("another version is not erased", store.erase(id, high).await?, false)?;
    expect("another version is not erased", store.find(id, "a").await?, Some(0))?;
    for _ in 0..=2501 {
        if !store.erase(id, high + 1).await? {
            break;
        }
    }
    let listed =
        store.list((high + 1, ""), 9).await.unwrap_or_default().iter().any(|it| it.id == *id);
    let left = (store.load(id).await?, store.read(id, 0, 1).await?, store.find(id, "a").await?);
    expect("nothing is left of what is erased", left, (None, Vec::new(), None))?;
    expect(
        "what is erased is not listed",
        (listed, store.list_open(Some(id)).await?),
        (false, Vec::new()),
    )?;
    let stale = store.commit(step(id, high + 2, 2501, &[""])).await?;
    expect("what is erased takes no commit", stale, Committed::Conflict)?;
    store.commit(first(high + 9, &["a", ""])).await?;
    expect("an erased id begins anew", whole_log(store, id).await?.len(), 2)?;
    expect("other logs stay", whole_log(store, neighbour).await?.len(), 1)
}

/// Has one end write to every process that it hears of, and the other listen.
async fn letters_are_relayed(store: &impl Store) -> Result<(), StoreError> {
    let mark = new_id("check");
    let letters =
        ["é".repeat(20_000), String::new(), String::new()].map(|it| format!("\"{mark}{it}\""));
    let queue = Arc::new(RelayQueue::default());
    let greeted = std::sync::Mutex::new(Vec::new());
    let bag = queue.clone();
    let texts = letters.clone();
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let writer = Relay::new(queue, move |heard| {
        let (Heard::Peers(peers), mut greeted) = (heard, bma_executor_rpc::sync::lock(&greeted))
        else {
            return;
        };
        for peer in peers.iter().filter(|peer| !greeted.contains(*peer)) {
            for text in &texts {
                drop(bag.post(*peer, text.clone(), true));
            }
        }
        *greeted = peers.to_vec();
    });
    let reader = Relay::new(Arc::default(), move |heard| match heard {
        Heard::Letter(_, text) if text.contains(&mark) => {
            let _ = arrived.send(text.to_owned());
        }
        _ => {}
    });
    let mut got = Vec::new();
    let read = async {
        let all = async {
            while got.len() < letters.len() && arrivals.recv_many(&mut got, 9).await > 0 {}
        };
        timeout(RELAY_TIMEOUT, all).await
    };
    let ended = tokio::select! {
        biased;
        ended = store.relay(&writer) => ended,
        ended = store.relay(&reader) => ended,
        _ = read => Ok(()),
    };
    match ended {
        Err(error) if error.is_unsupported() => Ok(()),
        ended => ended
            .and_then(|()| expect("letters arrive whole, once and in order", &got[..], &letters)),
    }
}
