//! One order of upgrade for a whole bump.

use serde::Serialize;

use super::finding::{Finding, Upgrade};
use super::rules::Level;

/// How to roll all the changes out, accepted ones included.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The order that every breaking change allows. Without any, the warnings decide if they agree.
    pub upgrade: Upgrade,
    /// The locations of the findings that need executors upgraded first, and so decide the order.
    pub executor_first: Vec<String>,
    /// Those that need harnesses upgraded first.
    pub harness_first: Vec<String>,
    /// Those that allow no order, even by themselves.
    pub together: Vec<String>,
    /// The warnings that this order does not cover. Neither end should rely on them until both are
    /// upgraded.
    pub hold_back: Vec<String>,
}

impl Plan {
    pub(super) fn new(findings: &[Finding]) -> Self {
        let needing = |level, wanted: &dyn Fn(Upgrade) -> bool| {
            let found = findings.iter().filter(|it| it.level == level && it.follows.is_none());
            let mut locations: Vec<_> =
                found.filter(|it| wanted(it.upgrade)).map(|it| it.location.clone()).collect();
            locations.dedup();
            locations
        };
        let orders = [Upgrade::ExecutorFirst, Upgrade::HarnessFirst, Upgrade::Together];
        let at = |level| orders.map(|order| needing(level, &|it| it == order));
        let mut deciding = at(Level::Breaking);
        if deciding.iter().all(Vec::is_empty) {
            let [executor, harness, _] = at(Level::Warning);
            if executor.is_empty() || harness.is_empty() {
                deciding = [executor, harness, Vec::new()];
            }
        }
        let upgrade = match deciding.each_ref().map(Vec::is_empty) {
            [true, true, true] => Upgrade::AnyOrder,
            [false, true, true] => Upgrade::ExecutorFirst,
            [true, false, true] => Upgrade::HarnessFirst,
            _ => Upgrade::Together,
        };
        let is_uncovered =
            |it| upgrade != Upgrade::Together && it != upgrade && it != Upgrade::AnyOrder;
        let [executor_first, harness_first, together] = deciding;
        let hold_back = needing(Level::Warning, &is_uncovered);
        Self { upgrade, executor_first, harness_first, together, hold_back }
    }
}
