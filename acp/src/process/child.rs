//! The bridge's end of the guard.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use super::ENDING_MARK;
use crate::text::printable;

const MAX_LOG_LINE_BYTES: u64 = 4096;

pub(crate) struct Child {
    guard: tokio::process::Child,
    lifeline: OwnedWriteHalf,
    ending: JoinHandle<Option<String>>,
}

impl Child {
    /// In a group of its own, so that Ctrl-C reaches only the bridge, and without our credentials.
    pub(crate) fn spawn(words: &[OsString]) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (reports, lifeline) = UnixStream::from_std(ours)?.into_split();
        let mut command = Command::new(this_program()?);
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"BMA_"))
        {
            command.env_remove(name);
        }
        command.args(["--guard", "--"]).args(words).process_group(0);
        let mut guard = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(OwnedFd::from(theirs))
            .spawn()?;
        let (input, output) =
            guard.stdin.take().zip(guard.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((Self { guard, lifeline, ending: tokio::spawn(log(reports)) }, input, output))
    }

    pub(crate) async fn exited(&mut self) {
        let _ = self.guard.wait().await;
    }

    /// Says how the agent has ended. Its input must be closed by now.
    pub(crate) async fn end(mut self) -> String {
        drop(self.lifeline);
        let _ = self.guard.wait().await;
        self.ending
            .await
            .ok()
            .flatten()
            .unwrap_or_else(|| "the agent's guard was killed".to_owned())
    }
}

/// The link in /proc lasts through an upgrade. It also gives the guard another name, so that `pkill bma-acp` spares it.
fn this_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// Gives the guard's last line.
async fn log(reports: OwnedReadHalf) -> Option<String> {
    let mut reports = BufReader::new(reports);
    let mut line = Vec::new();
    let mut ending = None;
    while let Ok(1..) = (&mut reports).take(MAX_LOG_LINE_BYTES).read_until(b'\n', &mut line).await {
        let text = String::from_utf8_lossy(&line);
        match text.trim_end().strip_prefix(ENDING_MARK) {
            Some(words) => ending = Some(words.to_owned()),
            None if text.trim().is_empty() => {}
            None => tracing::info!("agent: {}", printable(text.trim_end())),
        }
        line.clear();
    }
    ending
}
