//! The agent's processes. None outlives the bridge.
//!
//! The bridge starts a guard, which is this program again, and the guard starts the agent. The two
//! share a socket, as the guard's stderr. The guard writes the agent's log to it, and last how the agent
//! has ended. When the bridge's end closes, however that comes about, the guard ends all below it.

mod child;
mod family;
pub(crate) mod guard;

pub(crate) use self::child::Child;

/// Begins the guard's last line.
const ENDING_MARK: &str = "guard: ";

/// Other processes of this user can then read neither our environment in /proc nor our memory.
pub(crate) fn hide_credentials() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    Ok(())
}
