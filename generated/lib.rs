//! The BMA Executor Protocol as Rust: [`types`], the message enums, [`methods`], the
//! [`capability`] descriptor and typed [`stubs`]. All of it is generated from the contract.

#[cfg(feature = "regenerate")]
include!(concat!(env!("OUT_DIR"), "/bindings/mod.rs"));
#[cfg(not(feature = "regenerate"))]
include!("mod.rs");
