//! What a user sends, and where it went.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bma_executor_protocol::types::{
    AgentInputBlock, AgentInputBlockType, AgentTurnConfig, TurnStartParams,
};
use bma_executor_rpc::ids::{MAX_ID_BYTES, new_id};
use bma_executor_rpc::time::millis;

use super::attachments::Attachment;
use crate::ledger::digest::digest;
use crate::ledger::labels::LabelChanges;

/// What a user says, and the settings of the turn if it starts one. Make one from text or from
/// input blocks. It has an id, so sending a clone of it again adds nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct UserMessage {
    start: TurnStartParams,
    may_steer_anyway: bool,
    files: Vec<Arc<Attachment>>,
    delivery: Delivery,
    labels: LabelChanges,
}

/// What becomes of a message that cannot start a turn at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// It steers the running turn.
    #[default]
    Steer,
    /// It is refused with a conflict (-32013) while a turn runs.
    StartOnly,
    /// It waits in the session's queue for a turn of its own: until the turns before it have ended, and
    /// its executor is there and has room.
    NextTurn,
    /// It steers the running turn if that takes it and no message is queued, and else waits as with
    /// [`Self::NextTurn`].
    SteerOrQueue,
}

impl UserMessage {
    /// Replaces the id that the sdk made up, such as with a request's idempotency key.
    pub fn with_id(mut self, input_id: impl Into<String>) -> Self {
        self.start.input_id = input_id.into();
        self
    }

    /// Attaches a file, which the harness stores with the session and serves to its agent. The agent must
    /// have declared `file_inputs`. The limits are those of [`Session::upload`](crate::Session::upload).
    pub fn with_file(
        mut self,
        name: impl Into<String>,
        media_type: impl Into<String>,
        bytes: impl Into<Vec<u8>>,
    ) -> Self {
        let file = Attachment::new(name.into(), media_type.into(), bytes.into());
        self.start.input.push(file.block());
        self.files.push(file.into());
        self
    }

    /// Sets the model, the system prompt, the custom tools and so on.
    pub fn with_config(self, config: AgentTurnConfig) -> Self {
        Self { start: self.start.with_config(config), ..self }
    }

    /// Sets the turn's metadata. Only a salted digest of it is stored, so it may hold credentials.
    pub fn with_metadata(self, metadata: BTreeMap<String, String>) -> Self {
        Self { start: self.start.with_metadata(metadata), ..self }
    }

    /// Has the executor fail the turn after this time, if the message starts one.
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { start: self.start.with_deadline_ms(millis(deadline)), ..self }
    }

    /// Lets it steer a running turn whose metadata or config differs from its own. It then runs under
    /// that turn's credentials and policy. Without this, `send` refuses it with -32013.
    pub fn steer_anyway(self) -> Self {
        Self { may_steer_anyway: true, ..self }
    }

    /// Says whether it steers a running turn, is refused by one, or waits for the next.
    pub fn with_delivery(self, delivery: Delivery) -> Self {
        Self { delivery, ..self }
    }

    /// Sets a label of the session before the message is sent, as
    /// [`Session::set_labels`](crate::Session::set_labels) does.
    pub fn with_label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), Some(value.into()));
        self
    }

    pub(super) fn delivery(&self) -> Delivery {
        self.delivery
    }

    pub(super) fn labels(&self) -> &LabelChanges {
        &self.labels
    }

    pub(super) fn files(&self) -> &[Arc<Attachment>] {
        &self.files
    }

    pub(super) fn may_steer_anyway(&self) -> bool {
        self.may_steer_anyway
    }

    pub(super) fn into_start(self, session_id: &str) -> TurnStartParams {
        let mut start = self.start;
        start.session_id = session_id.to_owned();
        // From the message's id, so that a repeat names the same turn.
        start.turn_id = format!("turn_{}", start.input_id);
        if start.turn_id.len() > MAX_ID_BYTES {
            start.turn_id = format!("turn_{}", digest("", &start.input_id));
        }
        start
    }
}

impl From<Vec<AgentInputBlock>> for UserMessage {
    fn from(input: Vec<AgentInputBlock>) -> Self {
        Self {
            start: TurnStartParams::new(input, new_id("in"), "", ""),
            may_steer_anyway: false,
            files: Vec::new(),
            delivery: Delivery::default(),
            labels: LabelChanges::new(),
        }
    }
}

impl From<String> for UserMessage {
    fn from(text: String) -> Self {
        vec![AgentInputBlock::new(AgentInputBlockType::Text).with_text(text)].into()
    }
}

impl From<&str> for UserMessage {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

/// Where a message went.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Sent {
    /// The turn that took it, or that it will start.
    pub turn_id: String,
    /// The executor that has the session. For a queued message it may be empty, or change.
    pub executor_id: String,
    /// Its id in the log.
    pub input_id: String,
    /// Whether it started that turn. If not, it steered one that was running, or is queued.
    pub started_turn: bool,
    /// Whether it waits in the session's queue. As JSON it is left out unless true.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_queued: bool,
    /// Whether the agent said, at this start, that it has lost the earlier conversation and goes on
    /// without it.
    pub lost_context: bool,
    /// Whether it said that it has rebuilt the earlier conversation from the history.
    pub rebuilt_context: bool,
}
