//! The agent's process, and all in its group. None of it outlives the bridge.

use std::ffi::OsString;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use crate::text::printable;

/// How long an agent may take to leave by itself once its input is closed.
const FAREWELL: Duration = Duration::from_secs(1);
const MAX_LOG_LINE_BYTES: u64 = 4096;

/// Ends the process group `$0` once its own input ends. That happens however the bridge dies.
const GUARD: &str = r#"
    read -r _
    kill -s TERM -- "-$0" || exit
    tenths=0
    while [ $((tenths += 1)) -le 30 ]; do
        sleep 0.1
        kill -s 0 -- "-$0" || exit
    done
    kill -s KILL -- "-$0"
"#;

pub(crate) struct Child {
    agent: tokio::process::Child,
    guard: tokio::process::Child,
}

/// In a group of its own, so that Ctrl-C reaches only the bridge, and without our credentials.
fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"BMA_"))
    {
        command.env_remove(name);
    }
    command.process_group(0).stdin(Stdio::piped());
    command
}

impl Child {
    pub(crate) fn spawn(words: &[OsString]) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let missing = || io::Error::from(io::ErrorKind::NotFound);
        let (program, arguments) = words.split_first().ok_or_else(missing)?;
        let mut agent = command(program)
            .args(arguments)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let group = agent.id().ok_or_else(missing)?.to_string();
        let guard = command("/bin/sh")
            .args(["-c", GUARD, &group])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let guard = guard.inspect_err(|_| drop(agent.start_kill()))?;
        tokio::spawn(log(agent.stderr.take().ok_or_else(missing)?));
        let (input, output) = agent.stdin.take().zip(agent.stdout.take()).ok_or_else(missing)?;
        Ok((Self { agent, guard }, input, output))
    }

    pub(crate) async fn exited(&mut self) {
        let _ = self.agent.wait().await;
    }

    /// Its input must be closed by now.
    pub(crate) async fn end(mut self) -> io::Result<ExitStatus> {
        let _ = timeout(FAREWELL, self.agent.wait()).await;
        // Waiting closes the guard's input. The agent is reaped meanwhile, or its group would last.
        tokio::select! {
            _ = self.guard.wait() => {}
            _ = self.agent.wait() => {
                let _ = self.guard.wait().await;
            }
        }
        let _ = self.agent.start_kill();
        self.agent.wait().await
    }
}

async fn log(stderr: ChildStderr) {
    let mut stderr = BufReader::new(stderr);
    let mut line = Vec::new();
    while let Ok(1..) = (&mut stderr).take(MAX_LOG_LINE_BYTES).read_until(b'\n', &mut line).await {
        tracing::info!("agent: {}", printable(String::from_utf8_lossy(&line).trim_end()));
        line.clear();
    }
}
