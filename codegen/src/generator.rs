//! The `generate` and `bump` commands, as a library.

use std::path::{Path, PathBuf};

use crate::bump::PlannedBump;
use crate::emit::Bindings;
use crate::error::Error;
use crate::load::Sources;
use crate::lower::lower;
use crate::retired::Retired;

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
    /// Each schema that stays JSON, or whose name was taken, gets a note on stderr.
    ///
    /// # Errors
    /// If the contract cannot be read or has faults, or if a file that the generator did not write
    /// is in the way. `out` is then as it was.
    pub fn write(&self, out: impl AsRef<Path>) -> Result<(), Error> {
        let bindings = self.bindings()?;
        bindings.files.edit(out.as_ref())?.apply()?;
        bindings.print_notes();
        Ok(())
    }

    /// The files in `out` that [`write`](Self::write) would add, change or remove.
    ///
    /// # Errors
    /// If the contract cannot be read or has faults, or `out` cannot be read.
    pub fn stale_files(&self, out: impl AsRef<Path>) -> Result<Vec<PathBuf>, Error> {
        self.bindings()?.files.stale(out.as_ref())
    }

    /// For a build script: writes to `$OUT_DIR/bindings`, and has Cargo run the script again when
    /// the contract changes. Notes become warnings of the build.
    ///
    /// # Errors
    /// As for [`write`](Self::write), and outside a build script.
    pub fn build(&self) -> Result<(), Error> {
        let out = std::env::var_os("OUT_DIR").ok_or_else(|| {
            Error::new("OUT_DIR", "it is not set", "call this from build.rs, or use `write`")
        })?;
        println!("cargo::rerun-if-changed={}", self.contract.display());
        let bindings = self.bindings()?;
        for note in &bindings.notes {
            println!("cargo::warning={note}");
        }
        bindings.files.edit(&Path::new(&out).join("bindings"))?.apply()
    }

    /// Works out what it means to replace the contract with `new`, which is a folder or
    /// `REVISION:PATH` in git. Nothing is written yet.
    ///
    /// # Errors
    /// If either contract cannot be read or has faults.
    pub fn bump(&self, new: impl AsRef<Path>) -> Result<PlannedBump, Error> {
        PlannedBump::new(&self.contract, new.as_ref(), self.protocol.as_deref())
    }

    fn bindings(&self) -> Result<Bindings, Error> {
        let sources = Sources::from_folder(&self.contract)?;
        let mut contract = lower(&sources)?;
        let mut retired = Retired::read(&self.contract)?;
        retired.restore(&mut contract);
        contract.narrow(self.protocol.as_deref())?;
        Bindings::new(&contract, &(sources.digest() + &retired.digest()))
    }
}
