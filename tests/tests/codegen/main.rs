//! The contract, the generator and the diff. The tests that build other crates are ignored unless
//! asked for: `cargo test --test codegen -- --ignored`.

mod bindings;
mod builds;
mod bump;
mod command;
mod contract;
mod diff_properties;
mod diff_reports;
mod diff_rules;
mod refusals;
mod sample;
mod schemas;
mod user_crate;
