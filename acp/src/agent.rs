//! One run of the agent, which serves all sessions, and the start of the next.

use std::ffi::OsString;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    CancelNotification, Implementation, InitializeRequest, InitializeResponse, SessionId,
};
use agent_client_protocol::{
    ErrorCode, JsonRpcRequest, JsonRpcResponse, Lines, UntypedMessage, is_connection_terminated,
    is_incoming_transport_closed, on_receive_notification, on_receive_request,
};
use bma_executor_sdk::executor::AgentError;
use bma_executor_sdk::protocol::types::AgentErrorCode as Code;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::child::Child;
use crate::inbox::{Inbox, Mailbox};

const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);
/// For what an agent wrote before it exited, while a process of its keeps the pipe open.
const LAST_WORDS: Duration = Duration::from_millis(500);

type Connection = ConnectionTo<agent_client_protocol::Agent>;

pub(crate) fn failure(code: Code, message: impl std::fmt::Display) -> AgentError {
    AgentError::new(message).with_code(code)
}

/// How a run ends.
#[derive(Default)]
struct Ending {
    /// The first that is known.
    cause: OnceLock<String>,
    on_stop: CancellationToken,
    on_gone: CancellationToken,
}

pub(crate) struct Agent {
    connection: Connection,
    inbox: Arc<Inbox>,
    ending: Arc<Ending>,
    hello: InitializeResponse,
    is_retired: AtomicBool,
}

impl Agent {
    /// What it said of itself.
    pub(crate) fn hello(&self) -> &InitializeResponse {
        &self.hello
    }

    pub(crate) fn mailbox(&self, session_id: &SessionId) -> Mailbox {
        self.inbox.open(session_id)
    }

    pub(crate) fn cancel(&self, session_id: &SessionId) {
        let _ = self.connection.send_notification(CancelNotification::new(session_id.clone()));
    }

    /// Its turns fail with this cause.
    pub(crate) fn stop(&self, cause: &str) {
        self.ending.stop(cause);
    }

    /// Has it replaced at the next turn that finds it without prompts.
    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    pub(crate) async fn request<R: JsonRpcRequest>(
        &self,
        request: R,
    ) -> Result<R::Response, AgentError> {
        let method = request.method().to_owned();
        let broken = |error| {
            failure(
                Code::AgentProtocolError,
                format!("{method} is not as ACP has it: {}", words_of(&error)),
            )
        };
        // Untyped, to tell an answer that cannot be read from an error of the agent's.
        let sent = self.connection.send_request(request.to_untyped_message().map_err(broken)?);
        let answer = tokio::select! {
            biased;
            answer = sent.block_task() => answer,
            () = self.ending.on_gone.cancelled() => return Err(self.ending.failure().await),
        };
        match answer {
            Ok(result) => R::Response::from_json(&method, result).map_err(broken),
            Err(error)
                if is_incoming_transport_closed(&error)
                    || is_connection_terminated(&error)
                    || self.ending.on_stop.is_cancelled() =>
            {
                Err(self.ending.failure().await)
            }
            Err(error) if error.code == ErrorCode::AUTH_REQUIRED => {
                self.retire();
                let remedy = "Sign in on the executor's machine, with the agent's own command.";
                Err(failure(
                    Code::AgentAuthRequired,
                    format!("the agent needs a login: {}. {remedy}", words_of(&error)),
                ))
            }
            Err(error) => {
                Err(failure(Code::AgentError, format!("the agent failed: {}", words_of(&error))))
            }
        }
    }
}

/// Some agents have the cause in `data.details` alone.
fn words_of(error: &agent_client_protocol::Error) -> String {
    let details = error.data.as_ref().and_then(|data| data.get("details").unwrap_or(data).as_str());
    details.map_or_else(|| error.message.clone(), |details| format!("{}: {details}", error.message))
}

impl Ending {
    fn stop(&self, cause: &str) {
        self.cause.get_or_init(|| cause.to_owned());
        self.on_stop.cancel();
    }

    async fn failure(&self) -> AgentError {
        self.on_gone.cancelled().await;
        failure(
            Code::AgentUnavailable,
            self.cause.get().map_or("the agent has gone", String::as_str),
        )
    }

    /// Serves the link until either side ends it, and then ends the process.
    async fn attend(
        self: Arc<Self>,
        mut child: Child,
        link: impl Future<Output = Result<(), agent_client_protocol::Error>>,
    ) {
        let broken = tokio::select! {
            ended = link => ended.err(),
            () = self.on_stop.cancelled() => None,
            () = async { child.exited().await; sleep(LAST_WORDS).await } => None,
        };
        self.on_stop.cancel();
        let status =
            child.end().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        let broken = broken.map(|error| format!(", after its link failed: {}", words_of(&error)));
        let cause = self.cause.get_or_init(|| {
            format!("the agent has ended ({status}){}", broken.unwrap_or_default())
        });
        tracing::info!("{}", crate::text::printable(cause));
        self.on_gone.cancel();
    }
}

async fn link(
    input: ChildStdin,
    output: ChildStdout,
    inbox: Arc<Inbox>,
    connected: oneshot::Sender<Connection>,
) -> Result<(), agent_client_protocol::Error> {
    let sink = futures_util::sink::unfold(input, async |mut input, line: String| {
        input.write_all((line + "\n").as_bytes()).await.map(|()| input)
    });
    let lines = inbox.clone().lines(output);
    let for_updates = inbox.clone();
    agent_client_protocol::Client
        .v1()
        .on_receive_notification(
            async move |message: UntypedMessage, _| {
                for_updates.take_update(message);
                Ok(())
            },
            on_receive_notification!(),
        )
        .on_receive_request(
            async move |message: UntypedMessage, responder, _| {
                inbox.take_request(message, responder)
            },
            on_receive_request!(),
        )
        .connect_with(
            Lines::new(Box::pin(sink), Box::pin(lines)),
            async |connection: Connection| {
                let _ = connected.send(connection.clone());
                connection.incoming_closed().await;
                Ok(())
            },
        )
        .await
}

#[derive(Default)]
struct Run {
    ending: Option<Arc<Ending>>,
    /// Once it has answered.
    agent: Option<Arc<Agent>>,
}

/// Starts the agent when it is needed.
pub(crate) struct Launcher {
    command: Vec<OsString>,
    latest: Mutex<Run>,
    on_shut_down: CancellationToken,
}

impl Launcher {
    pub(crate) fn new(command: Vec<OsString>) -> Self {
        Self { command, latest: Mutex::default(), on_shut_down: CancellationToken::new() }
    }

    /// A start goes on if this is dropped, so that a slow agent is there for the next turn.
    pub(crate) async fn agent(self: &Arc<Self>) -> Result<Arc<Agent>, AgentError> {
        let launcher = self.clone();
        let started = tokio::spawn(async move {
            launcher.on_shut_down.run_until_cancelled(launcher.running_or_new()).await
        });
        started
            .await?
            .unwrap_or_else(|| Err(failure(Code::AgentUnavailable, "the bridge is stopping")))
    }

    async fn running_or_new(&self) -> Result<Arc<Agent>, AgentError> {
        let Run { ending, agent } = &mut *self.latest.lock().await;
        let is_wanted = |agent: &Arc<Agent>| {
            let is_retired = agent.is_retired.load(Ordering::Relaxed);
            !agent.ending.on_stop.is_cancelled() && (!is_retired || agent.inbox.has_prompts())
        };
        if let Some(agent) = agent.clone().filter(is_wanted) {
            return Ok(agent);
        }
        if let Some(last) = ending {
            last.stop("the agent is being started again");
            last.on_gone.cancelled().await;
        }
        let program = self.command.first().map(|name| name.to_string_lossy()).unwrap_or_default();
        let unstarted = |error: io::Error| {
            failure(Code::AgentUnavailable, format!("cannot start {program}: {error}"))
        };
        let (child, input, output) = Child::spawn(&self.command).map_err(unstarted)?;
        let ending = ending.insert(Arc::default()).clone();
        let inbox = Inbox::new();
        let (connected, connection) = oneshot::channel();
        tokio::spawn(ending.clone().attend(child, link(input, output, inbox.clone(), connected)));
        let Ok(connection) = connection.await else { return Err(ending.failure().await) };

        let hello = InitializeResponse::new(ProtocolVersion::V1);
        let is_retired = AtomicBool::new(false);
        let mut new = Agent { connection, inbox, ending, hello, is_retired };
        new.hello = initialize(&new).await.inspect_err(|error| new.stop(&error.to_string()))?;
        Ok(agent.insert(new.into()).clone())
    }

    pub(crate) async fn shut_down(&self) {
        self.on_shut_down.cancel();
        if let Some(ending) = &self.latest.lock().await.ending {
            ending.stop("the agent was stopped with the bridge");
            ending.on_gone.cancelled().await;
        }
    }
}

async fn initialize(agent: &Agent) -> Result<InitializeResponse, AgentError> {
    let us = Implementation::new("bma-acp", env!("CARGO_PKG_VERSION"));
    let asked = agent.request(InitializeRequest::new(ProtocolVersion::V1).client_info(us));
    let silent = |_| {
        failure(
            Code::AgentUnavailable,
            "the agent did not answer within 30 s. Does this command speak ACP?",
        )
    };
    let hello = timeout(INITIALIZE_TIMEOUT, asked).await.map_err(silent)??;
    if hello.protocol_version != ProtocolVersion::V1 {
        let version = hello.protocol_version;
        return Err(failure(
            Code::AgentProtocolError,
            format!("the agent speaks ACP {version}, and not 1"),
        ));
    }
    Ok(hello)
}
