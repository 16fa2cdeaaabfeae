//! The `generate` command, as a library.

use std::path::{Path, PathBuf};

use crate::emit::emit;
use crate::error::Error;
use crate::load::Sources;
use crate::lower::lower;
use crate::output::Files;

/// Generates the bindings of a contract: `mod.rs` and its modules, which need only serde and
/// serde_json.
#[derive(Clone, Debug)]
pub struct Generator {
    contract: PathBuf,
    protocol: Option<String>,
}

impl Generator {
    /// For the folder that holds `executor.openrpc.yaml` and `schemas/`.
    pub fn new(contract: impl Into<PathBuf>) -> Self {
        Self { contract: contract.into(), protocol: None }
    }

    /// Keeps the methods that exist in a protocol version, such as `v1.0`, and the types that they
    /// reach. Members carry no version, so those types keep their later members.
    #[must_use]
    pub fn protocol(mut self, version: impl Into<String>) -> Self {
        self.protocol = Some(version.into());
        self
    }

    /// Writes the bindings into `out`, and removes files of an earlier run that are now stale.
    ///
    /// # Errors
    /// If the contract cannot be read or generated faithfully, or if a file that the generator did
    /// not write is in the way. `out` is then as it was.
    pub fn write(&self, out: impl AsRef<Path>) -> Result<(), Error> {
        self.files()?.write(out.as_ref())
    }

    /// The files in `out` that [`write`](Self::write) would add, change or remove.
    ///
    /// # Errors
    /// If the contract cannot be read or generated faithfully, or `out` cannot be read.
    pub fn stale_files(&self, out: impl AsRef<Path>) -> Result<Vec<PathBuf>, Error> {
        self.files()?.stale(out.as_ref())
    }

    /// For a build script: writes to `$OUT_DIR/bindings`, and has Cargo run the script again when
    /// the contract changes.
    ///
    /// # Errors
    /// As for [`write`](Self::write), and outside a build script.
    pub fn build(&self) -> Result<(), Error> {
        let out = std::env::var_os("OUT_DIR").ok_or_else(|| {
            Error::new("OUT_DIR", "it is not set", "call this from build.rs, or use `write`")
        })?;
        println!("cargo::rerun-if-changed={}", self.contract.display());
        self.write(Path::new(&out).join("bindings"))
    }

    fn files(&self) -> Result<Files, Error> {
        let sources = Sources::from_folder(&self.contract)?;
        let mut contract = lower(&sources)?;
        if let Some(asked) = &self.protocol {
            let protocol = contract.protocol(asked)?;
            if contract.goes_beyond(&protocol) {
                contract.keep(&protocol);
            }
        }
        let mut files = emit(&contract)?;
        files.add_digest(&sources.digest());
        Ok(files)
    }
}
