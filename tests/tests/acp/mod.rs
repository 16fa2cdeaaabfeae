//! `bma-acp` as a process, between a real harness and the example `small_agent`.

mod carrying;
mod faults;
mod lives;
mod rig;
mod turns;
