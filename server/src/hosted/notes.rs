//! What the server notes in a session's log. Part of the stored format.

use bma_executor_sdk::harness::Entry;
use bma_executor_sdk::protocol::types::AgentTurnConfig;
use serde::{Deserialize, Serialize};

pub(crate) const SETTINGS: &str = "settings";
pub(crate) const ARCHIVED: &str = "archived";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Noted {
    /// What each turn of the session gets.
    Settings(Box<AgentTurnConfig>),
    /// A POST of events came. Whether they were taken shows in the entries after it.
    Post {
        digest: String,
        is_retry: bool,
    },
    /// Its key is the id of its event.
    Interrupt {
        turn_id: Option<String>,
    },
    /// The first answer to a request with an idempotency key.
    Answer {
        digest: String,
        json: String,
    },
    Archived,
}

impl Noted {
    pub(crate) fn of(entry: &Entry) -> Option<Self> {
        entry.note()?.data()
    }
}
