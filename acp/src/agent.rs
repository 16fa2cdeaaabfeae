//! One run of the agent, which serves all sessions.

use std::ffi::OsString;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use agent_client_protocol::ErrorCode;
use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::schema::{
    AGENT_METHOD_NAMES as METHODS, CancelNotification, Implementation, InitializeRequest,
    InitializeResponse, SessionId,
};
use bma_executor_sdk::executor::AgentError;
use bma_executor_sdk::protocol::types::AgentErrorCode as Code;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::inbox::Inbox;
use crate::link::{Backlog, Failure, Link, Outcome};
use crate::process::Child;
use crate::text::printable;
use crate::wire::parse;

const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);
/// For what an agent wrote before it exited, or closed its input.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub(crate) fn failure(code: Code, message: impl std::fmt::Display) -> AgentError {
    AgentError::new(message).with_code(code)
}

pub(crate) struct Agent {
    link: Link,
    inbox: Arc<Inbox>,
    hello: OnceLock<InitializeResponse>,
    is_retired: AtomicBool,
    /// The first that is known.
    cause_of_end: OnceLock<String>,
    on_stop: CancellationToken,
    on_gone: CancellationToken,
}

impl Agent {
    pub(crate) fn spawn(command: &[OsString]) -> io::Result<Arc<Self>> {
        let child = Child::spawn(command)?;
        let (link, backlog) = Link::new();
        let agent = Arc::new(Self {
            link,
            inbox: Inbox::new(),
            hello: OnceLock::new(),
            is_retired: AtomicBool::new(false),
            cause_of_end: OnceLock::new(),
            on_stop: CancellationToken::new(),
            on_gone: CancellationToken::new(),
        });
        tokio::spawn(agent.clone().attend(child, backlog));
        Ok(agent)
    }

    pub(crate) async fn initialize(&self) -> Result<(), AgentError> {
        let us = Implementation::new("bma-acp", env!("CARGO_PKG_VERSION"));
        let asked = self.request(
            METHODS.initialize,
            InitializeRequest::new(ProtocolVersion::V1).client_info(us),
        );
        let silent = |_| {
            failure(
                Code::AgentUnavailable,
                "the agent did not answer within 30 s. Does this command speak ACP?",
            )
        };
        let hello: InitializeResponse =
            timeout(INITIALIZE_TIMEOUT, asked).await.map_err(silent)??;
        if hello.protocol_version != ProtocolVersion::V1 {
            return Err(failure(
                Code::AgentProtocolError,
                format!("the agent speaks ACP {}, and not 1", hello.protocol_version),
            ));
        }
        self.hello.get_or_init(|| hello);
        Ok(())
    }

    /// What it said of itself in `initialize`.
    pub(crate) fn hello(&self) -> &InitializeResponse {
        self.hello.get_or_init(|| InitializeResponse::new(ProtocolVersion::V1))
    }

    pub(crate) fn inbox(&self) -> &Arc<Inbox> {
        &self.inbox
    }

    pub(crate) fn cancel(&self, session_id: &SessionId) {
        self.link.notify(METHODS.session_cancel, CancelNotification::new(session_id.clone()));
    }

    /// Its turns fail with this cause.
    pub(crate) fn stop(&self, cause: &str) {
        self.cause_of_end.get_or_init(|| cause.to_owned());
        self.on_stop.cancel();
    }

    pub(crate) async fn gone(&self) {
        self.on_gone.cancelled().await;
    }

    /// Has it replaced at the next turn that finds it without prompts.
    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    pub(crate) fn takes_turns(&self) -> bool {
        !self.on_stop.is_cancelled()
            && (!self.is_retired.load(Ordering::Relaxed) || self.inbox.has_prompts())
    }

    pub(crate) async fn request<A: DeserializeOwned + Send + 'static>(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<A, AgentError> {
        self.request_then(method, params, |answer, _| answer).await
    }

    /// `then` gets the answer before any update that follows it is taken.
    pub(crate) async fn request_then<A: DeserializeOwned, T: Send + 'static>(
        &self,
        method: &str,
        params: impl Serialize,
        then: impl FnOnce(A, &Inbox) -> T + Send + 'static,
    ) -> Result<T, AgentError> {
        let (sender, outcome) = oneshot::channel();
        let inbox = self.inbox.clone();
        self.link.request(method, params, move |outcome: Outcome| {
            let answer = outcome.and_then(|json| parse(&json).map_err(Failure::Unreadable));
            let _ = sender.send(answer.map(|answer| then(answer, &inbox)));
        });
        tokio::select! {
            biased;
            Ok(outcome) = outcome => outcome.map_err(|failed| self.error_for(method, failed)),
            () = self.gone() => Err(failure(Code::AgentUnavailable, self.cause_of_end.get().map_or("", String::as_str))),
        }
    }

    fn error_for(&self, method: &str, failed: Failure) -> AgentError {
        match failed {
            Failure::Unreadable(cause) => failure(
                Code::AgentProtocolError,
                format!("the answer to {method} is not as ACP has it: {cause}"),
            ),
            Failure::Refused(error) if error.code == ErrorCode::AUTH_REQUIRED => {
                self.retire();
                let remedy = "Sign in on the executor's machine, with the agent's own command.";
                failure(
                    Code::AgentAuthRequired,
                    format!("the agent needs a login: {}. {remedy}", words_of(&error)),
                )
            }
            Failure::Refused(error) => {
                failure(Code::AgentError, format!("the agent failed: {}", words_of(&error)))
            }
        }
    }

    /// Serves the link until either side ends it, and then ends the process.
    async fn attend(
        self: Arc<Self>,
        (mut child, input, output): (Child, ChildStdin, ChildStdout),
        backlog: Backlog,
    ) {
        let outcome = tokio::select! {
            outcome = self.link.read(output, |call| self.inbox.take(call)) => outcome,
            () = async { drop(backlog.write_to(input).await); sleep(LAST_WORDS).await } => Ok(()),
            () = async { child.exited().await; sleep(LAST_WORDS).await } => Ok(()),
            () = self.on_stop.cancelled() => Ok(()),
        };
        self.on_stop.cancel();
        let ending = child.end().await;
        let broken = outcome.err().map(|error| format!(", after its link failed: {error}"));
        let cause = self.cause_of_end.get_or_init(|| ending + &broken.unwrap_or_default());
        tracing::info!("{}", printable(cause));
        self.on_gone.cancel();
    }
}

/// Some agents have the cause in `data.details` alone.
fn words_of(error: &agent_client_protocol::Error) -> String {
    let details = error.data.as_ref().and_then(|data| data.get("details").unwrap_or(data).as_str());
    details.map_or_else(|| error.message.clone(), |details| format!("{}: {details}", error.message))
}
