//! The contract, the generator and the diff. The tests that build other crates are ignored unless
//! asked for: `cargo test --test all -- --ignored`.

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
mod typify;
mod user_crate;
