//! The process between the bridge and the agent.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::ChildStderr;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::ENDING_MARK;
use super::family::{Family, adopt_orphans};

/// How long an agent may take to leave by itself once its input is closed.
const FAREWELL: Duration = Duration::from_secs(1);
const LAST_LOG_LINES: Duration = Duration::from_millis(200);

pub(crate) async fn run(words: &[OsString]) -> io::Result<()> {
    let socket = std::os::unix::net::UnixStream::from(io::stderr().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let (lifeline, mut reports) = UnixStream::from_std(socket)?.into_split();
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::NotFound)?;
    let ending = match watch(Command::new(program).args(arguments), lifeline, &mut reports).await {
        Ok(status) => format!("the agent has ended ({status})"),
        Err(error) => format!("cannot start {}: {error}", program.display()),
    };
    reports.write_all(format!("\n{ENDING_MARK}{ending}\n").as_bytes()).await
}

async fn watch(
    command: &mut Command,
    mut lifeline: OwnedReadHalf,
    reports: &mut OwnedWriteHalf,
) -> io::Result<String> {
    // A TERM that goes to every process leaves it to the bridge to stop the agent in good order.
    let _ignored = signal(SignalKind::terminate())?;
    let deaths = signal(SignalKind::child())?;
    adopt_orphans()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let mut agent = command.process_group(0).stderr(Stdio::piped()).spawn()?;
    // The pipes to the bridge are the agent's alone, so that each end sees the other close.
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    let mut log = ChildStderr::from_std(agent.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?)?;

    let mut family = Family::of(&agent, deaths);
    let life = async {
        tokio::select! {
            () = family.agent_ended() => {}
            () = async { drop(lifeline.read_u8().await); sleep(FAREWELL).await } => {}
        }
        family.end().await
    };
    let forwarding = async {
        let _ = tokio::io::copy(&mut log, reports).await;
        std::future::pending().await
    };
    let status = tokio::select! { biased; never = forwarding => never, status = life => status };
    let _ = timeout(LAST_LOG_LINES, tokio::io::copy(&mut log, reports)).await;
    Ok(status.map_or("it could not be killed".to_owned(), |status| status.to_string()))
}
