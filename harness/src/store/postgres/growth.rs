//! Tells other processes which logs have changed, and hears it from them.
//!
//! Commits that notify share one lock in the server, so the notices follow in statements of their
//! own. A process that is alone sends none.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bma_executor_rpc::ids::new_id;
use bma_executor_rpc::json::to_json;
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::time::Backoff;
use tokio::time::sleep;

use super::failure::Failure;
use super::pool::{Listener, PATIENCE, Pool};
use super::server::Server;

/// A notice is `<origin> <JSON list of ids>`, and without the list means any.
const NOTIFY: &str = "SELECT pg_notify('bma_entries', $1)";
/// The server takes 8,000 bytes of a notice.
const MAX_LIST_BYTES: usize = 7900;
const MAX_WAITING_IDS: usize = 10_000;
/// Notices leave at most this often.
const PACE: Duration = Duration::from_millis(25);

/// The lock marks a listener. It greets the others with an empty list.
const LISTEN: &str = "LISTEN bma_entries; SELECT pg_advisory_lock_shared(1112359283, 2)";
const LISTENERS: &str = "
    SELECT pid FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 1112359283 AND objid = 2 AND mode = 'ShareLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    ORDER BY pid";

pub(super) struct Growth {
    pool: Arc<Pool>,
    /// Marks this store's own notices.
    origin: String,
    news: Mutex<News>,
}

#[derive(Default)]
struct News {
    is_known_to_be_alone: bool,
    ids: BTreeSet<String>,
    is_about_any: bool,
    is_being_told: bool,
}

impl Growth {
    pub(super) fn new(pool: Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { pool, origin: format!("{} ", new_id("store")), news: Mutex::default() })
    }

    pub(super) fn note<'a>(self: &Arc<Self>, ids: impl IntoIterator<Item = &'a str>) {
        let mut news = lock(&self.news);
        if !news.is_known_to_be_alone {
            news.ids.extend(ids.into_iter().map(str::to_owned));
            if news.ids.len() > MAX_WAITING_IDS {
                news.ids = BTreeSet::new();
                news.is_about_any = true;
            }
            let has_news = news.is_about_any || !news.ids.is_empty();
            if has_news && !std::mem::replace(&mut news.is_being_told, true) {
                tokio::spawn(self.clone().tell());
            }
        }
    }

    pub(super) fn note_solitude(&self) {
        lock(&self.news).is_known_to_be_alone = true;
    }

    /// A listener that has just come may have read a log before its last change.
    fn note_company(self: &Arc<Self>) {
        let mut news = lock(&self.news);
        news.is_about_any |= std::mem::take(&mut news.is_known_to_be_alone);
        drop(news);
        self.note([]);
    }

    /// The next notice without its origin, and whether another is due at once.
    fn next_list(&self) -> Option<(String, bool)> {
        let mut news = lock(&self.news);
        let mut list = Vec::new();
        let mut bytes = 0;
        if std::mem::take(&mut news.is_about_any) {
            news.ids.clear();
            return Some((String::new(), false));
        }
        while let Some(size) = news.ids.first().map(|id| to_json(id).len() + 1)
            && (list.is_empty() || bytes + size <= MAX_LIST_BYTES)
        {
            bytes += size;
            list.extend(news.ids.pop_first());
        }
        news.is_being_told = !list.is_empty();
        news.is_being_told.then(|| (to_json(&list), !news.ids.is_empty()))
    }

    async fn tell(self: Arc<Self>) {
        while let Some((list, has_more)) = self.next_list() {
            if self.pool.query(NOTIFY, &[&[self.origin.as_str(), &list].concat()]).await.is_err() {
                if Arc::strong_count(&self) == 1 {
                    return;
                }
                lock(&self.news).is_about_any = true;
                sleep(Backoff::RETRY.delay(1)).await;
            } else if !has_more {
                sleep(PACE).await;
            }
        }
    }

    pub(super) async fn watch(
        self: &Arc<Self>,
        server: &Server,
        changed: &(impl Fn(Option<&str>) + Sync),
    ) {
        /// Nobody hears of a newcomer once the watch has ended.
        struct Watching<'a>(&'a Arc<Growth>);
        impl Drop for Watching<'_> {
            fn drop(&mut self) {
                lock(&self.0.news).is_known_to_be_alone = false;
            }
        }
        let _watching = Watching(self);
        loop {
            if let Err(error) = self.listen(server, changed).await {
                tracing::debug!(%error, "listening to PostgreSQL failed");
            }
            self.note_company();
            sleep(Backoff::RETRY.delay(1)).await;
        }
    }

    async fn listen(
        self: &Arc<Self>,
        server: &Server,
        changed: &(impl Fn(Option<&str>) + Sync),
    ) -> Result<(), Failure> {
        let (listener, mut notices) = Listener::open(server, LISTEN).await?;
        let mut earlier = None;
        let mut census = tokio::time::interval(PATIENCE);
        loop {
            tokio::select! {
                biased;
                _ = census.tick() => {
                    let rows = self.pool.query(LISTENERS, &[]).await?;
                    let listeners: Vec<i32> = rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?;
                    if listeners.len() == 1 {
                        lock(&self.news).is_known_to_be_alone = true;
                    } else {
                        self.note_company();
                    }
                    if earlier.is_none() && listeners.len() > 1 {
                        self.pool.query(NOTIFY, &[&format!("{}[]", self.origin)]).await?;
                    }
                    // One that has gone may have died between a commit and its notice.
                    if earlier.replace(listeners.clone()) != Some(listeners) {
                        changed(None);
                    }
                    if notices.is_empty() {
                        listener.check().await?;
                    }
                }
                notice = notices.recv() => {
                    let Some(notice) = notice else { return Ok(()) };
                    if notice.payload().starts_with(&self.origin) {
                        continue;
                    }
                    self.note_company();
                    for pids in earlier.iter_mut().filter(|pids| pids.len() == 1) { pids.clear(); }
                    let (_, list) = notice.payload().split_once(' ').unwrap_or_default();
                    match serde_json::from_str::<Vec<String>>(list) {
                        Ok(ids) => { for id in &ids { changed(Some(id)); } }
                        Err(_) => changed(None),
                    }
                }
            }
        }
    }
}
