//! The agent and all that it has started: its process group, and on Linux every descendant.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::Duration;
use std::{fs, io};

use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix;
use tokio::time::{sleep, timeout};

/// After each of TERM and KILL.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Family {
    agent: Pid,
    deaths: unix::Signal,
    status: Option<ExitStatus>,
}

/// A process whose parent dies becomes our child, so that none gets away.
pub(super) fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    process::set_child_subreaper(Some(process::getpid()))?;
    Ok(())
}

impl Family {
    /// The agent leads a group. `deaths` is SIGCHLD, from before its start.
    pub(super) fn of(agent: &Child, deaths: unix::Signal) -> Self {
        Self { agent: Pid::from_child(agent), deaths, status: None }
    }

    pub(super) async fn agent_ended(&mut self) {
        while self.status.is_none() {
            self.deaths.recv().await;
            self.reap();
        }
    }

    /// Gives the agent's status.
    pub(super) async fn end(&mut self) -> Option<ExitStatus> {
        self.signal(Signal::TERM);
        let terminated = async {
            while self.has_members() {
                sleep(PAUSE).await;
            }
        };
        let _ = timeout(PATIENCE, terminated).await;
        // Again and again, since one may have started another meanwhile.
        let killed = async {
            while self.has_members() {
                self.signal(Signal::KILL);
                sleep(PAUSE).await;
            }
        };
        let _ = timeout(PATIENCE, killed).await;
        self.status
    }

    /// Says whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.agent => {
                    self.status = Some(ExitStatus::from_raw(status.as_raw()))
                }
                Ok(Some(_orphan)) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn has_members(&mut self) -> bool {
        self.reap() || process::test_kill_process_group(self.agent).is_ok()
    }

    fn signal(&self, signal: Signal) {
        let elsewhere =
            descendants().into_iter().filter(|pid| process::getpgid(Some(*pid)) != Ok(self.agent));
        for pid in elsewhere {
            let _ = process::kill_process(pid, signal);
        }
        let _ = process::kill_process_group(self.agent, signal);
    }
}

/// None on a system without /proc.
fn descendants() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let mut others: Vec<(Pid, Pid)> = pids.filter_map(|pid| Some((pid, parent_of(pid)?))).collect();
    let mut found = Vec::new();
    let mut parents = vec![process::getpid()];
    while let Some(parent) = parents.pop() {
        for (child, _) in others.extract_if(.., |(_, its_parent)| *its_parent == parent) {
            found.push(child);
            parents.push(child);
        }
    }
    found
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?)
}
