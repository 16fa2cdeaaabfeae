//! The sdk through its public API. Those that need no socket run on paused time and in-process links.

mod audit_trail;
mod bounds;
mod compaction;
mod connection;
mod crossing_over;
mod delivery;
pub(crate) mod desk;
mod downloads;
mod feed;
mod files;
mod fleet;
mod guards;
mod history;
mod hosting;
mod kit;
mod labels;
mod layers;
mod lease_of_the_executor;
mod leases;
mod links;
mod notes;
mod pool;
mod queue;
mod restarts;
mod resume;
pub(crate) mod resume_on_the_harness;
mod sessions;
mod spans;
mod stores;
mod stress;
mod stubs;
mod supplied_tools;
mod tool_chaos;
mod tools;
mod transports;
mod truth;
mod turn_settings;
mod turns;
mod usage;
mod versions;
mod working_log;

use std::time::Duration;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
