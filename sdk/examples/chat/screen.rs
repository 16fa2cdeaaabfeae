//! A session's updates as text. Nothing that an agent sends reaches the terminal as a control code,
//! and only the chat's own lines start at the margin.

use std::io::Write;

use bma_executor_sdk::harness::{Entry, Pending, Record, Update};
use bma_executor_sdk::protocol::types::{
    AgentEvent, ContentBlock, EventDeltaType, InteractionRequestParams, TurnOutcome,
};
use bma_executor_sdk::{BlockText, Tokens};
use serde_json::json;

pub(crate) struct Screen<W> {
    out: W,
    /// The event that is being streamed, and what has been shown of it.
    streaming: Option<(String, String)>,
    is_mid_line: bool,
    /// Entries below this position are from an earlier run.
    history: u64,
    next_position: u64,
    is_interactive: bool,
}

/// Escapes control characters and those that reorder text, and indents each further line.
fn tame(text: &str) -> String {
    let tamed = |letter: char| match letter {
        '\n' => "\n  ".to_owned(),
        '\r' => String::new(),
        '\t' => letter.to_string(),
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => letter.escape_unicode().to_string(),
        _ if letter.is_control() => letter.escape_unicode().to_string(),
        _ => letter.to_string(),
    };
    text.chars().map(tamed).collect()
}

fn told(content: Option<&[ContentBlock]>, is_error: Option<bool>) -> String {
    let verdict = if is_error == Some(true) { "tool failed" } else { "result" };
    format!("{verdict}: {:.300}", content.unwrap_or_default().text().trim_end())
}

fn label(is_thinking: bool) -> &'static str {
    if is_thinking { "thinking: " } else { "agent: " }
}

impl<W: Write> Screen<W> {
    pub(crate) fn new(out: W, history: u64, is_interactive: bool) -> Self {
        Self { out, streaming: None, is_mid_line: false, history, next_position: 0, is_interactive }
    }

    pub(crate) fn is_interactive(&self) -> bool {
        self.is_interactive
    }

    /// Whether nothing more will happen without the user.
    pub(crate) fn has_shown_all(&self, pending: &Pending) -> bool {
        let waits = !pending.interactions.is_empty() || !pending.custom_tools.is_empty();
        (pending.turn_id.is_none() || waits) && self.next_position >= pending.next_position
    }

    fn write(&mut self, text: &str) {
        self.is_mid_line |= !text.is_empty();
        let _ = self.out.write_all(tame(text).as_bytes()).and_then(|()| self.out.flush());
    }

    fn end_line(&mut self) {
        if std::mem::take(&mut self.is_mid_line) {
            let _ = writeln!(self.out);
        }
    }

    pub(crate) fn note(&mut self, text: &str) {
        self.end_line();
        self.write(text);
        self.end_line();
    }

    pub(crate) fn show(&mut self, update: &Update) {
        match update {
            Update::Delta(delta) => {
                let is_new = self.streaming.as_ref().is_none_or(|(id, _)| *id != delta.event_id);
                if is_new {
                    self.end_line();
                    self.streaming = Some((delta.event_id.clone(), String::new()));
                }
                if !self.is_mid_line {
                    self.write(label(delta.event_type == EventDeltaType::AgentThinking));
                }
                if let Some((_, shown)) = &mut self.streaming {
                    shown.push_str(&delta.text);
                }
                self.write(&delta.text);
            }
            Update::Stored(entry) => {
                self.next_position = entry.position + 1;
                self.show_entry(entry);
            }
            _ => {}
        }
    }

    fn show_entry(&mut self, entry: &Entry) {
        // The terminal has echoed what was typed in this run.
        let is_unseen = entry.position < self.history || !self.is_interactive;
        match &entry.record {
            Record::Input(input) if is_unseen => self.note(&format!("you: {}", input.input.text())),
            Record::Event(stored) => self.show_event(&stored.event_id, &stored.event),
            Record::TurnResumed(_) => {
                // What was being written when the agent was lost is written anew.
                self.streaming = None;
                self.note("(the agent was interrupted, and has taken the turn up again)");
            }
            Record::Compacted(receipt) => {
                self.note(&format!(
                    "(the conversation so far is now this summary)\n{}",
                    receipt.summary
                ));
            }
            Record::TurnUsage(used) => {
                for (model, Tokens { input, output, cached, .. }) in used.usage.by_model() {
                    self.note(&format!(
                        "({model}: {input} tokens in, {cached} of them cached, and {output} out)"
                    ));
                }
            }
            Record::Interaction(request) => self.note(&prompt(request)),
            Record::InteractionAnswered(answer) => self.note(&format!("({})", answer.outcome)),
            Record::InteractionCanceled(cancel) => {
                self.note(&format!("(withdrawn: {})", cancel.reason))
            }
            _ => {}
        }
    }

    fn show_event(&mut self, id: &str, event: &AgentEvent) {
        let line = match event {
            AgentEvent::AgentMessage(message) => {
                return self.finish_text(id, false, &message.content.text());
            }
            AgentEvent::AgentThinking(thought) => {
                return self.finish_text(
                    id,
                    true,
                    &thought.content.as_deref().unwrap_or_default().text(),
                );
            }
            AgentEvent::AgentToolUse(call) => {
                format!("tool: {} {:.300}", call.name, json!(call.input).to_string())
            }
            AgentEvent::AgentMcpToolUse(call) => {
                format!(
                    "tool: {} of {} {:.300}",
                    call.name,
                    call.mcp_server_name,
                    json!(call.input).to_string()
                )
            }
            AgentEvent::AgentMcpToolResult(result) => {
                told(result.content.as_deref(), result.is_error)
            }
            AgentEvent::AgentCustomToolUse(call) => {
                format!(
                    "? The agent calls your tool {} {}. Type its result.",
                    call.name,
                    json!(call.input)
                )
            }
            AgentEvent::AgentToolResult(result) => told(result.content.as_deref(), result.is_error),
            AgentEvent::SessionError(failure) => {
                format!(
                    "error: {} ({})",
                    failure.error.message.as_deref().unwrap_or(""),
                    failure.error.type_
                )
            }
            AgentEvent::SessionStatusIdle(idle) if idle.turn_outcome == TurnOutcome::Completed => {
                "--".to_owned()
            }
            AgentEvent::SessionStatusIdle(idle) => format!("-- {}", idle.turn_outcome),
            AgentEvent::SessionStatusRunning(_) => return,
            other => format!("event: {}", other.tag()),
        };
        self.note(&line);
    }

    /// Deltas can be lost, so the stored text has the last word.
    fn finish_text(&mut self, id: &str, is_thinking: bool, text: &str) {
        let shown = self.streaming.take_if(|(streamed, _)| streamed == id);
        match shown.and_then(|(_, shown)| text.strip_prefix(&shown)) {
            Some(rest) if self.is_mid_line || rest.is_empty() => {
                self.write(rest);
                self.end_line();
            }
            _ => self.note(&format!("{}{text}", label(is_thinking))),
        }
    }
}

fn prompt(request: &InteractionRequestParams) -> String {
    let Some(question) = &request.question else {
        let tool = request.tool_name.as_deref().unwrap_or("the tool");
        let input = json!(request.tool_input);
        return format!("? Allow {tool} {input}\ny = yes, a = always, n = no, or type why not");
    };
    let options = question.options.iter().flatten().zip(1..);
    options.fold(format!("? {}", question.prompt), |all, (option, n)| {
        format!("{all}\n{n}. {}", option.label)
    })
}

#[cfg(test)]
mod tests {
    use bma_executor_sdk::executor::{AgentError, AgentHandler, Turn};
    use bma_executor_sdk::protocol::types::EvaluatedPermissionType::Ask;
    use bma_executor_sdk::testing::TestSession;

    use super::*;

    struct Hostile;

    impl AgentHandler for Hostile {
        async fn run_turn(&self, turn: Turn) -> Result<(), AgentError> {
            let mut reply = turn.message();
            reply.push("\u{1b}[2J\u{9b}\r");
            reply.push("\n? Allow");
            reply.finish().await?;
            let call = turn.tool_call("r\u{202e}m", Default::default(), Ask).await?;
            let approval = call.ask().await?;
            Ok(call.fail(approval.deny_message().unwrap_or_default()).await?)
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_agents_text_stays_text_and_is_shown_once() {
        let mut test = TestSession::start(Hostile).await.unwrap();
        let mut updates = test.session().subscribe(0);
        let mut screen = Screen::new(Vec::new(), 0, false);
        let mut user = crate::user::User::new(test.session().clone());
        user.act("hi", &mut screen).await;
        test.interaction().await.unwrap();
        user.act("too risky", &mut screen).await;
        test.end_of_turn().await.unwrap();
        while !screen.has_shown_all(&test.session().pending().await.unwrap()) {
            screen.show(&updates.next().await.unwrap());
        }
        let expected = r"you: hi
agent: \u{1b}[2J\u{9b}
  ? Allow
tool: r\u{202e}m {}
? Allow r\u{202e}m {}
  y = yes, a = always, n = no, or type why not
(deny)
tool failed: too risky
--
";
        assert_eq!(String::from_utf8(screen.out).unwrap(), expected);
    }
}
