//! The promises about lists and the feed.

use bma_executor_rpc::ids::new_id;

use super::{expect, state, step};
use crate::store::{Commit, Listed, Listing, Store, StoreError, Stretch};

pub(super) async fn lists_follow_commits(store: &impl Store) -> Result<(), StoreError> {
    let list = &new_id("check");
    let prefix = new_id("check");
    let id = |name: &str| format!("{prefix}{name}");
    let rising = Stretch { list, is_rising: true, after: (0, ""), limit: 9 };
    if store.list_in(rising).await.is_err_and(|error| error.is_unsupported()) {
        return Ok(());
    }
    for (name, version, rank) in [
        ("B", 1, Some(5)),
        ("a", 1, Some(5)),
        ("c", 1, Some(1)),
        ("c", 2, Some(9)),
        // A conflict, which changes nothing.
        ("c", 2, None),
        ("d", 1, Some(7)),
        ("d", 2, None),
    ] {
        let listings = vec![Listing { list: list.clone(), rank }];
        store.commit(Commit { listings, ..step(&id(name), version, 0, &[]) }).await?;
    }
    let item = |name, rank, version| Listed::new(id(name), rank, state(version));
    let all = [item("B", 5, 1), item("a", 5, 1), item("c", 9, 2)];
    expect("a list rises by rank and by the ids' bytes", &store.list_in(rising).await?[..], &all)?;
    let next = Stretch { after: (5, &id("B")), limit: 1, ..rising };
    expect("a stretch begins after its cursor", &store.list_in(next).await?[..], &all[1..2])?;
    let falling = Stretch { is_rising: false, after: (u64::MAX, ""), ..rising };
    expect(
        "a list is read from its top",
        store.list_in(falling).await?,
        all.iter().rev().cloned().collect(),
    )?;
    if store.can_erase() {
        while store.erase(&id("a"), 1).await? {}
        store.commit(step(&id("a"), 1, 0, &[])).await?;
        expect("what is erased leaves its lists", store.list_in(rising).await?.len(), 2)?;
    }
    Ok(())
}

pub(super) async fn the_feed_has_each_change_once(store: &impl Store) -> Result<(), StoreError> {
    let end = match store.feed_end().await {
        Err(error) if error.is_unsupported() => return Ok(()),
        end => end?,
    };
    let id = &new_id("check");
    // In the form of real ones, since a reader of this store will meet them.
    let change = |number: u64| {
        format!(r#"{{"session_id":"{id}","type":"check","state":null,"at":{number}}}"#)
    };
    for (version, numbers) in [(1, vec![1, 2]), (1, vec![9]), (2, vec![3])] {
        let changes = numbers.into_iter().map(change).collect();
        store.commit(Commit { changes, ..step(id, version, 0, &[]) }).await?;
    }
    let rows = store.read_feed(end + 1, 1000).await?;
    let ours = rows.iter().map(|(_, json)| json.clone()).filter(|json| json.contains(id));
    expect(
        "the feed has what was committed, in order",
        ours.collect(),
        Vec::from([1, 2, 3].map(change)),
    )?;
    let has_no_gap =
        rows.iter().zip(end + 1..).all(|((position, _), expected)| *position == expected);
    expect("the feed's positions have no gap", has_no_gap, true)?;
    expect(
        "a read of the feed keeps to its limit",
        store.read_feed(end + 2, 1).await?.iter().eq(rows.get(1)),
        true,
    )?;
    expect("the feed's end is its last position", store.feed_end().await? >= end + 3, true)
}
