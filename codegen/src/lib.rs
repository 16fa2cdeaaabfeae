//! Generates Rust bindings from a contract of the BMA Executor Protocol, and tells what a change
//! of the contract breaks. The `bma-codegen` command is a thin layer over this library.
//!
//! In `build.rs`:
//!
//! ```no_run
//! fn main() -> Result<(), bma_codegen::Error> {
//!     bma_codegen::Generator::new("contract").protocol("v1.0").build()
//! }
//! ```
//!
//! The crate then needs serde (with `derive`) and serde_json, and takes the bindings in with
//! `pub mod wire { include!(concat!(env!("OUT_DIR"), "/bindings/mod.rs")); }`.

mod bump;
mod capabilities;
pub mod diff;
mod emit;
mod error;
mod generator;
mod load;
mod lower;
mod model;
mod names;
mod output;
mod retired;
mod select;

pub use self::bump::PlannedBump;
pub use self::error::Error;
pub use self::generator::Generator;
