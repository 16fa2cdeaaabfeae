//! The test that every store must pass.

use std::fmt::Debug;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::traits::{Commit, Committed, NewEntry, Store, StoreError, Versioned};
use crate::support::new_id;

/// Checks that `store` keeps the promises of [`Store`]. It writes under ids of its own, and leaves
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
    one_of_a_race_wins(store).await
}

fn expect<T: PartialEq + Debug>(promise: &str, found: T, expected: T) -> Result<(), StoreError> {
    if found == expected {
        return Ok(());
    }
    let (found, expected) = (format!("{found:?}"), format!("{expected:?}"));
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
    Commit { id: id.into(), version, state: state(version), holder: None, entries }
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
    let (id, other) = (&new_id("check"), &new_id("check"));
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
    commit.entries.iter_mut().for_each(|entry| entry.json = json.as_str().into());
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
    let (id, holders) = (new_id("check"), [new_id("holder\0"), new_id("holder")]);
    for (version, holder) in (1..).zip([holders.first(), holders.last(), None]) {
        let holder_id = holder.map(|holder| holder.as_str().into());
        store.commit(Commit { holder: holder_id, ..step(&id, version, 0, &[]) }).await?;
        let listed: Vec<_> = holder.iter().map(|holder| (id.clone(), (*holder).clone())).collect();
        let mut all = store.list_open(None).await?;
        all.retain(|(open, _)| *open == id);
        expect("the latest holder is listed", &all, &listed)?;
        for asked in &holders {
            let expected = if holder == Some(asked) { listed.clone() } else { Vec::new() };
            expect("a holder's own are listed", store.list_open(Some(asked)).await?, expected)?;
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
