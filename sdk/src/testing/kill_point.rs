//! The points at which a test can kill its agent.

use std::fmt;

use tokio_util::sync::CancellationToken;

use crate::{Error, Result};

/// A moment at which the agent's process dies, for
/// [`TestSession::start_to_be_killed`](super::TestSession::start_to_be_killed).
///
/// Each write of the agent to its harness has two: just before it arrives, and just after. Nothing else
/// that an agent does can be seen from outside, so these are all the points that differ.
#[derive(Clone, Debug)]
pub struct KillPoint {
    number: usize,
    on_reached: CancellationToken,
}

impl KillPoint {
    /// The point of this number, counted from 0 once the agent has connected.
    #[must_use]
    pub fn new(number: usize) -> Self {
        Self { number, on_reached: CancellationToken::new() }
    }

    /// Whether the agent has been killed there.
    #[must_use]
    pub fn is_reached(&self) -> bool {
        self.on_reached.is_cancelled()
    }

    /// Says whether the agent dies, at the point of this number.
    pub(super) fn pass(&self, number: usize) -> bool {
        if number == self.number {
            self.on_reached.cancel();
        }
        number == self.number
    }

    pub(super) async fn reached(&self) {
        self.on_reached.cancelled().await;
    }
}

impl fmt::Display for KillPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kill point {}", self.number)
    }
}

/// Runs `test` once for each point, until one is never reached, and says how many there were. Each is
/// printed first, so that the output of a failed assertion names it. It is as safe to cancel as `test`.
///
/// # Errors
/// The first that `test` gives, with its point.
pub async fn at_every_kill_point(
    mut test: impl AsyncFnMut(KillPoint) -> Result<()>,
) -> Result<usize> {
    let mut number = 0;
    loop {
        let point = KillPoint::new(number);
        println!("{point}");
        test(point.clone())
            .await
            .map_err(|error| Error::new(error.kind(), format!("at {point}: {error}")))?;
        if !point.is_reached() {
            return Ok(number);
        }
        number += 1;
    }
}
