//! What a typed line means: a command, the answer to what the agent waits for, or else a message.

use std::io::Write;
use std::path::Path;

use bma_executor_sdk::harness::{CompactOptions, Session};
use bma_executor_sdk::protocol::types::{
    AgentInputBlock, AgentInputBlockType, InteractionQuestion, InteractionScope,
};
use bma_executor_sdk::{Error, ErrorKind, Result, text_content};

use crate::screen::Screen;

const COMMANDS: &str = "The commands are /attach PATH and /compact.";

/// The person at the terminal.
pub(crate) struct User {
    session: Session,
    /// The files for the next message.
    attached: Vec<AgentInputBlock>,
}

impl User {
    pub(crate) fn new(session: Session) -> Self {
        Self { session, attached: Vec::new() }
    }

    pub(crate) async fn act(&mut self, line: &str, screen: &mut Screen<impl Write>) {
        let outcome = match line.split_once(' ').unwrap_or((line, "")) {
            ("", _) => return,
            ("/attach", "") => Ok(Some(COMMANDS)),
            ("/attach", path) => self.attach(Path::new(path.trim())).await,
            ("/compact", "") => {
                screen.note("Compacting.");
                self.session.compact(CompactOptions::new()).await.map(|_| None)
            }
            _ => deliver(&self.session, line, &mut self.attached).await,
        };
        match outcome {
            Ok(None) => {}
            Ok(Some(remark)) => screen.note(remark),
            Err(error) => screen.note(&format!("Not sent: {error}")),
        }
    }

    async fn attach(&mut self, path: &Path) -> Result<Option<&'static str>> {
        let file = tokio::fs::File::open(path).await;
        let file = file.map_err(|error| {
            Error::new(ErrorKind::Invalid, format!("{}: {error}", path.display()))
        })?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let media_type = mime_guess::from_path(path).first_or_octet_stream();
        self.attached.push(self.session.upload(&name, media_type.as_ref(), file).await?);
        Ok(Some("It goes with your next message."))
    }
}

async fn deliver(
    session: &Session,
    line: &str,
    attached: &mut Vec<AgentInputBlock>,
) -> Result<Option<&'static str>> {
    let pending = session.pending().await?;
    if let Some(request) = pending.interactions.first() {
        let id = &request.interaction_id;
        match (&request.question, line.to_lowercase().as_str()) {
            (Some(question), _) => session.answer(id, answers(question, line)).await?,
            (None, "y" | "yes") => session.allow(id, InteractionScope::Once).await?,
            (None, "a" | "always") => session.allow(id, InteractionScope::Session).await?,
            (None, "n" | "no") => session.deny(id, "").await?,
            (None, _) => session.deny(id, line).await?,
        }
    } else if let Some((tool_use_id, _)) = pending.custom_tools.first() {
        session.finish_custom_tool(tool_use_id, Ok(text_content(line))).await?;
    } else {
        let mut message = vec![AgentInputBlock::new(AgentInputBlockType::Text).with_text(line)];
        message.append(attached);
        if session.send(message).await?.lost_context {
            return Ok(Some("The agent has restarted, and does not remember what came before."));
        }
    }
    Ok(pending.waits_for_executor.then_some("The agent is away, and gets that when it is back."))
}

/// The ids of the options whose numbers were typed, or else the line as free text.
fn answers(question: &InteractionQuestion, line: &str) -> Vec<String> {
    let option = |number: &str| {
        let index = number.trim().parse::<usize>().ok()?.checked_sub(1)?;
        Some(question.options.as_ref()?.get(index)?.id.clone())
    };
    line.split(',').map(option).collect::<Option<_>>().unwrap_or_else(|| vec![line.to_owned()])
}

#[cfg(test)]
mod tests {
    use bma_executor_sdk::protocol::types::InteractionQuestionOption as Choice;

    use super::*;

    #[test]
    fn numbers_pick_options_and_anything_else_is_text() {
        let options = vec![Choice::new("red", "Red"), Choice::new("blue", "Blue")];
        let question = InteractionQuestion::new("Which?").with_options(options);
        assert_eq!(answers(&question, "2, 1"), ["blue", "red"]);
        assert_eq!(answers(&question, "0, or green"), ["0, or green"]);
    }
}
