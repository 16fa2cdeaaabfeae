//! The end-to-end tests. They are one program, so that it is linked once and all of them share the cores.

mod acp;
mod codegen;
mod durable;
mod sdk;
mod simulation;
