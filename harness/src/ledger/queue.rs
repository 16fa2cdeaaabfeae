//! The messages that wait for a turn of their own. The log has their content. Part of every store's
//! format.

use std::sync::Arc;

use bma_executor_rpc::{Error, ErrorExt, Result, reasons};
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::entry::Record;
use super::queue_records::{DropCause, DroppedMessage, QueuedMessage};
use super::turns::OpenTurns;
use bma_executor_protocol::types::JsonRpcErrorCode as Code;

const MAX_QUEUED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Queue(Vec<Waiting>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waiting {
    input_id: Arc<str>,
    /// Of its [`Record::Queued`].
    position: u64,
    /// In microseconds since 1970.
    queued_at: u64,
    target: Target,
    supply: Supply,
    /// Set if it was dropped while its start was on its way. It goes unless that start has run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dropped: Option<DroppedMessage>,
}

/// Where its turn is to start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    Owner,
    Executor(Arc<str>),
    Pool,
}

/// Who has what is never stored: its metadata, and its pool's filter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Supply {
    NotNeeded,
    Platform,
    /// The sender alone can start it, and counts up for as long as it lives.
    Sender {
        renewals: u64,
    },
}

impl Waiting {
    pub(crate) fn input_id(&self) -> &str {
        &self.input_id
    }

    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    pub(crate) fn queued_at(&self) -> u64 {
        self.queued_at
    }

    pub(crate) fn target(&self) -> &Target {
        &self.target
    }

    pub(crate) fn supply(&self) -> Supply {
        self.supply
    }
}

impl Queue {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &Waiting> {
        self.0.iter()
    }

    pub(crate) fn get(&self, input_id: &str) -> Option<&Waiting> {
        self.0.iter().find(|waiting| *waiting.input_id == *input_id)
    }

    fn get_mut(&mut self, input_id: &str) -> Option<&mut Waiting> {
        self.0.iter_mut().find(|waiting| *waiting.input_id == *input_id)
    }

    pub(crate) fn has(&self, input_id: &str) -> bool {
        self.get(input_id).is_some()
    }

    /// The first message, if no turn but its own is open.
    pub(crate) fn next_to_start(&self, turns: &OpenTurns) -> Option<&Waiting> {
        let first = self.0.first().filter(|first| first.dropped.is_none())?;
        (!turns.hold_the_session_against(&first.input_id)).then_some(first)
    }

    /// A message that waits already keeps its place.
    pub(crate) fn add(
        &mut self,
        message: &Arc<QueuedMessage>,
        target: &Target,
        supply: Supply,
        draft: &mut Draft<'_>,
    ) -> Result<()> {
        if self.has(&message.input_id) {
            return Ok(());
        } else if self.0.len() >= MAX_QUEUED {
            let rule = format!("a session's queue has at most {MAX_QUEUED} messages");
            return Err(
                Error::refused(Code::RESOURCE_UNAVAILABLE, rule).with_reason(reasons::QUEUE_FULL)
            );
        }
        self.0.push(Waiting {
            input_id: message.input_id.as_str().into(),
            position: draft.next_position(),
            queued_at: draft.now(),
            target: target.clone(),
            supply,
            dropped: None,
        });
        draft.append(Record::Queued(message.clone()), None);
        Ok(())
    }

    pub(crate) fn renew(&mut self, input_id: &str) {
        if let Some(Waiting { supply: Supply::Sender { renewals }, .. }) = self.get_mut(input_id) {
            *renewals += 1;
        }
    }

    /// [`Self::settle`] carries it out.
    pub(crate) fn drop_one(&mut self, dropped: DroppedMessage) {
        if let Some(waiting) = self.get_mut(&dropped.input_id) {
            waiting.dropped.get_or_insert(dropped);
        }
    }

    /// [`Self::settle`] carries it out.
    pub(crate) fn drop_all(&mut self, cause: &DropCause, actor_id: Option<&str>) {
        for waiting in &mut self.0 {
            waiting.dropped.get_or_insert(DroppedMessage::new(
                &waiting.input_id,
                cause.clone(),
                actor_id,
            ));
        }
    }

    /// Ends a step. The messages that it has logged as input leave, and so do those that were dropped
    /// and surely have not reached an agent.
    pub(crate) fn settle(&mut self, turns: &OpenTurns, draft: &mut Draft<'_>) {
        for record in draft.records() {
            if let Record::Input(input) = record {
                self.0.retain(|waiting| *waiting.input_id != input.input_id);
            }
        }
        let is_over = |waiting: &mut Waiting| {
            waiting.dropped.is_some() && !turns.may_have_started_with(&waiting.input_id)
        };
        for dropped in self.0.extract_if(.., is_over).filter_map(|waiting| waiting.dropped) {
            draft.append(Record::Dropped(dropped.into()), None);
        }
    }
}
