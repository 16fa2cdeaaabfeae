//! The scripted peers as child processes, and a client that can be pointed at any of them.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use bma_executor_sdk::executor::{Client, Token, TokenSource};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::watch;

/// `limits` is shell code that runs first.
pub(crate) fn spawn_agent(url: &str, outbox: &Path, window: u8, limits: &str) -> Child {
    Command::new("sh")
        .args([
            "-c",
            &format!("{limits}\nexec \"$0\" \"$@\""),
            env!("CARGO_BIN_EXE_agent-under-test"),
        ])
        .args(["--url", url, "--token", "token", "--event-window", &window.to_string(), "--outbox"])
        .arg(outbox)
        .env("NO_PROXY", "127.0.0.1")
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

pub(crate) struct HarnessProcess {
    pub(crate) child: Child,
    pub(crate) url: String,
    lines: Lines<BufReader<ChildStdout>>,
}

impl HarnessProcess {
    pub(crate) async fn spawn(store: &str, flags: &[&str]) -> Self {
        let mut child = Command::new(env!("CARGO_BIN_EXE_harness-under-test"))
            .args(["--token", "token=e", "--store", store])
            .args(flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut process = Self { child, url: String::new(), lines };
        process.url = process.next("listening").await.as_str().unwrap().to_owned();
        process
    }

    /// Skips to the next line of this kind.
    pub(crate) async fn next(&mut self, kind: &str) -> Value {
        loop {
            let line = self.lines.next_line().await.unwrap().expect("the harness has exited");
            if let Some(found) = serde_json::from_str::<Value>(&line).unwrap().get(kind) {
                return found.clone();
            }
        }
    }

    pub(crate) async fn send(&mut self, line: &Value) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }
}

struct Redirect(watch::Receiver<String>, &'static str);

impl TokenSource for Redirect {
    async fn token(&self) -> bma_executor_sdk::Result<Token> {
        Ok(Token::new(self.0.borrow().clone(), self.1))
    }
}

/// A client whose next connection goes to the URL last sent.
pub(crate) fn roaming_client(
    first_url: &str,
    token: &'static str,
) -> (Client, watch::Sender<String>) {
    let (url, urls) = watch::channel(first_url.to_owned());
    let soon = Duration::from_millis(10);
    let client = Client::with_token_source(Redirect(urls, token)).proxy(None).keep_trying();
    (client.reconnect_backoff(soon, soon * 5), url)
}
