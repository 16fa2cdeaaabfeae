//! Gives a history to the author's compactor, for the harness or in the middle of a turn.

use std::sync::Arc;

use bma_executor_rpc::compaction::{identity_of, is_fit_summary};
use bma_executor_rpc::sync::lock;
use bma_executor_rpc::{Error, ErrorKind};

use super::compactor::{Compaction, Setting, Summarize};
use super::error::AgentError;
use super::history::{HistoryPages, Start, finished_steps};
use super::link::TurnLink;
use super::model_credentials::ModelCredentials;
use super::turn::Turn;
use crate::executor::core::history::{HistoryItem, MAX_HISTORY_BYTES};
use crate::executor::core::replay::Replay;
use crate::executor::core::summary::{Origin, Summary};
use crate::executor::runtime::{context_log, emitting};
use crate::protocol::types::{JsonRpcErrorCode as Code, SessionCompactParams};

const PART_BYTES: usize = MAX_HISTORY_BYTES / 2;

fn require_compactor(compactor: Option<&Summarize>) -> Result<&Summarize, Error> {
    compactor.ok_or_else(|| Error::new(ErrorKind::Invalid, "compacting needs Client::compact_with"))
}

/// Gathers a history, and has each part summarised that grows too large to hold.
struct Folding<'a> {
    summarize: &'a Summarize,
    setting: Arc<Setting>,
    part: Vec<HistoryItem>,
    part_bytes: usize,
    items_read: i64,
}

impl<'a> Folding<'a> {
    async fn read(
        summarize: &'a Summarize,
        setting: &Arc<Setting>,
        pages: &mut HistoryPages,
    ) -> Result<Self, AgentError> {
        let setting = setting.clone();
        let mut folding =
            Self { summarize, setting, part: Vec::new(), part_bytes: 0, items_read: 0 };
        let unread = |error| AgentError::new(format!("the history could not be read: {error}"));
        while let Some(items) = pages.next().await.map_err(unread)? {
            for item in items {
                folding.add(item).await?;
            }
        }
        Ok(folding)
    }

    async fn add(&mut self, item: HistoryItem) -> Result<(), AgentError> {
        // No call is open ahead of a message.
        let is_a_message = matches!(item, HistoryItem::User(_) | HistoryItem::Agent(_));
        if is_a_message && self.part_bytes > PART_BYTES {
            let so_far = HistoryItem::Summary(self.summarize_part().await?);
            self.part_bytes = so_far.weight();
            self.part.push(so_far);
        }
        self.items_read += 1;
        self.part_bytes += item.weight();
        self.part.push(item);
        Ok(())
    }

    async fn summarize_part(&mut self) -> Result<String, AgentError> {
        let compaction = Compaction::new(std::mem::take(&mut self.part), &self.setting);
        let summary = (self.summarize)(compaction).await?;
        let unfit = || AgentError::new("a summary must not be blank, and has at most 512 KiB");
        is_fit_summary(&summary).then_some(summary).ok_or_else(unfit)
    }
}

pub(super) async fn for_the_harness(
    link: &TurnLink,
    compactor: Option<&Summarize>,
    request: SessionCompactParams,
    latest: Option<Summary>,
) -> Result<Summary, AgentError> {
    let identity = identity_of(&request);
    let setting = Arc::new(Setting {
        session_id: link.turn().session_id().clone(),
        model: Some(request.model),
        credentials: ModelCredentials::in_metadata(&request.metadata),
        metadata: request.metadata,
        usage: Default::default(),
    });
    let mut pages = HistoryPages::new(link, Start::After(latest.map(Box::new)), None);
    let mut folding = Folding::read(require_compactor(compactor)?, &setting, &mut pages).await?;
    if pages.last_input_id() != identity.expected_last_input_id {
        return Err(AgentError::protocol(Code::CONFLICT, "expected_last_input_id is stale"));
    }
    let text = folding.summarize_part().await?;
    let usage = std::mem::take(&mut *lock(&setting.usage));
    Ok(Summary {
        text,
        context_version: identity.expected_context_version + 1,
        last_input_id: identity.expected_last_input_id.clone(),
        after: pages.read_through(),
        origin: Origin::Asked { identity, source_event_count: folding.items_read, usage },
    })
}

impl Turn {
    /// Replaces the conversation, with all that this turn has read and said, by a summary from the agent's
    /// [compactor](crate::executor::Client::compact_with), and gives that. Call it between two steps, when
    /// the model's window fills. From then on every [history](Self::history) begins with the summary, on any
    /// executor, and the [progress](Self::progress) of a resumed turn has only what came after it. A resumed
    /// run that starts over gets the summaries that the interrupted run had made.
    ///
    /// # Errors
    /// The compactor's, and those of [`Self::history`] and [`Self::flush`]. It also fails if there is no
    /// compactor, if a tool call has no result yet, or if the harness keeps no working log.
    ///
    /// # Cancel safety
    /// After a dropped call the history is the old one or the new one.
    pub async fn compact(&self) -> Result<String, AgentError> {
        let summarize = require_compactor(self.compactor())?;
        let link = self.link();
        let turn = link.turn();
        if let Some(made_before) = turn.replay(Replay::match_summary).flatten() {
            return Ok(made_before);
        }
        let recorded = turn.recording().count();
        let covered = finished_steps(turn.recording(), recorded)?;
        link.flush().await?;

        let latest = context_log::latest_summary(turn).await?;
        let context_version = latest.as_ref().map_or(0, |summary| summary.context_version);
        let setting = Arc::new(Setting {
            session_id: turn.session_id().clone(),
            model: self.params().config.as_ref().and_then(|config| config.model.clone()),
            metadata: self.params().metadata.clone().unwrap_or_default(),
            credentials: self.model_credentials().await,
            usage: Default::default(),
        });
        let mut pages = HistoryPages::new(link, Start::After(latest.map(Box::new)), Some(recorded));
        let text =
            async { Folding::read(summarize, &setting, &mut pages).await?.summarize_part().await };
        let text = text.await;
        let usage = std::mem::take(&mut *lock(&setting.usage));
        if !usage.is_empty() {
            emitting::report_usage(turn, usage)?;
        }
        let text = text?;

        let summary = Summary {
            text: text.clone(),
            context_version,
            last_input_id: pages.last_input_id().to_owned(),
            after: pages.read_through(),
            origin: Origin::Turn { covered: covered.clone() },
        };
        self.forget_past();
        context_log::store_in_turn(turn, summary).await?;
        turn.recording().set_covered(covered);
        Ok(text)
    }
}
