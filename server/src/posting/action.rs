//! What a client's event makes the session do.

use bma_executor_sdk::harness::Harness;
use bma_executor_sdk::protocol::types::{ContentBlock, InteractionScope};

use super::calls::{self, Waiting};
use super::message::Message;
use crate::error::{ApiError, Result};
use crate::hosted::Hosted;
use crate::hosted::notes::Noted;
use crate::wire::blocks::Block;
use crate::wire::user_events::{Decision, UserEvent};

/// Of an event's text or result, as JSON. It leaves room for the turn's config in one frame.
const MAX_CONTENT_BYTES: usize = 8 << 20;

pub(super) enum Action {
    Send(Message),
    Interrupt,
    Allow { interaction_id: String },
    Deny { interaction_id: String, message: String },
    Answer { interaction_id: String, answers: Vec<String> },
    Finish { call_id: String, result: std::result::Result<Vec<ContentBlock>, Vec<ContentBlock>> },
}

impl Action {
    /// Changes nothing.
    pub(super) async fn check(
        harness: &Harness,
        hosted: &Hosted,
        event: &UserEvent,
    ) -> Result<Self> {
        if hosted.is_archived() {
            return Err(ApiError::conflict("the session is archived"));
        }
        check_size(event)?;
        match event {
            UserEvent::Message { content } => {
                Ok(Self::Send(Message::check(harness, content).await?))
            }
            UserEvent::Interrupt {} => Ok(Self::Interrupt),
            UserEvent::ToolConfirmation { tool_use_id, result, deny_message } => {
                Self::confirmation(
                    calls::find(hosted.session(), tool_use_id).await?,
                    *result,
                    deny_message.clone(),
                )
            }
            UserEvent::CustomToolResult { custom_tool_use_id, content, is_error } => {
                let call = calls::find(hosted.session(), custom_tool_use_id).await?;
                Self::result(call, content.as_deref().unwrap_or_default(), *is_error == Some(true))
            }
        }
    }

    fn confirmation(
        call: Waiting,
        decision: Decision,
        deny_message: Option<String>,
    ) -> Result<Self> {
        let Waiting::Approval { interaction_id } = call else {
            return Err(ApiError::invalid("that call waits for a `user.custom_tool_result`"));
        };
        match (decision, deny_message) {
            (Decision::Allow, None) => Ok(Self::Allow { interaction_id }),
            (Decision::Allow, Some(_)) => {
                Err(ApiError::invalid("`deny_message` goes only with `deny`"))
            }
            (Decision::Deny, message) => {
                Ok(Self::Deny { interaction_id, message: message.unwrap_or_default() })
            }
        }
    }

    fn result(call: Waiting, content: &[Block], is_error: bool) -> Result<Self> {
        match call {
            Waiting::Approval { .. } => {
                Err(ApiError::invalid("that call waits for a `user.tool_confirmation`"))
            }
            Waiting::Question { interaction_id } => {
                let answers: Option<_> =
                    content.iter().map(|block| block.text().map(str::to_owned)).collect();
                let answers = answers.filter(|_| !is_error && !content.is_empty());
                let rule = || {
                    ApiError::invalid(
                        "`ask_user` is answered with text in `content`, and no `is_error`",
                    )
                };
                Ok(Self::Answer { interaction_id, answers: answers.ok_or_else(rule)? })
            }
            Waiting::CustomTool { call_id } => {
                let blocks = content.iter().map(Block::to_result).collect::<Result<_>>()?;
                Ok(Self::Finish {
                    call_id,
                    result: if is_error { Err(blocks) } else { Ok(blocks) },
                })
            }
        }
    }

    pub(super) async fn take(self, hosted: &Hosted, event_id: &str) -> Result<()> {
        let session = hosted.session();
        match self {
            Self::Send(message) => message.send(hosted, event_id).await?,
            Self::Interrupt => {
                session
                    .note(event_id, &Noted::Interrupt { turn_id: session.pending().await?.turn_id })
                    .await?;
                finish_interrupt(hosted, event_id).await?;
            }
            Self::Allow { interaction_id } => {
                session.allow(&interaction_id, InteractionScope::Once).await?
            }
            Self::Deny { interaction_id, message } => {
                session.deny(&interaction_id, &message).await?
            }
            Self::Answer { interaction_id, answers } => {
                session.answer(&interaction_id, answers).await?
            }
            Self::Finish { call_id, result } => {
                session.finish_custom_tool(&call_id, result).await?
            }
        }
        Ok(())
    }
}

/// If the event is an interrupt, cancels the turn that it was meant for, and never a later one.
pub(super) async fn finish_interrupt(hosted: &Hosted, event_id: &str) -> Result<()> {
    let note = hosted.session().find_note(event_id).await?;
    if let Some(Noted::Interrupt { turn_id: meant @ Some(_) }) = note.as_ref().and_then(Noted::of)
        && hosted.session().pending().await?.turn_id == meant
    {
        hosted.cancel().await?;
    }
    Ok(())
}

fn check_size(event: &UserEvent) -> Result<()> {
    let json = match event {
        // Its files go to the store, and not into the frame.
        UserEvent::Message { content } => {
            serde_json::to_vec(&Vec::from_iter(content.iter().filter_map(Block::text)))
        }
        _ => serde_json::to_vec(event),
    };
    if json.is_ok_and(|json| json.len() <= MAX_CONTENT_BYTES) {
        return Ok(());
    }
    Err(ApiError::too_large(format!(
        "an event has at most {MAX_CONTENT_BYTES} bytes, not counting a message's files"
    )))
}
