//! Takes a new revision of a contract, and keeps what it removes.

mod surface;

use std::path::Path;

use crate::diff::{Report, Side, compare};
use crate::emit::Bindings;
use crate::error::Error;
use crate::load::Sources;
use crate::output::Edit;
use crate::retired::Retired;

/// A bump that is worked out, and not yet written. It comes from
/// [`Generator::bump`](crate::Generator::bump).
#[derive(Debug)]
#[must_use = "nothing changes until `write`"]
pub struct PlannedBump {
    report: Report,
    retired: Vec<String>,
    source_breaks: Vec<String>,
    contract: Edit,
    bindings: Bindings,
}

impl PlannedBump {
    pub(crate) fn new(folder: &Path, new: &Path, protocol: Option<&str>) -> Result<Self, Error> {
        let [old, new] =
            Side::both(Sources::from_folder(folder), Sources::from_folder_or_git(new))?;
        let mut retired = Retired::read(folder)?;
        let mut before = old.contract.clone();
        let mut after = new.contract.clone();
        retired.restore(&mut before);
        let names = retired.add(&old.sources, &old.contract, &new.contract)?;
        retired.restore(&mut after);
        before.narrow(protocol)?;
        after.narrow(protocol)?;

        let mut contract = Edit::default();
        retired.settle(folder, &mut contract);
        for (path, document) in &new.sources.documents {
            if old.sources.documents.get(path).is_none_or(|old| old.text != document.text) {
                contract.write(folder.join(path), &document.text);
            }
        }
        let gone =
            old.sources.documents.keys().filter(|it| !new.sources.documents.contains_key(*it));
        for path in gone {
            contract.remove(folder.join(path));
        }
        Ok(Self {
            bindings: Bindings::new(&after, &(new.sources.digest() + &retired.digest()))?,
            source_breaks: surface::breaks(&before, &after),
            report: compare(old, new, protocol)?,
            retired: names,
            contract,
        })
    }

    /// What changes on the wire.
    #[must_use]
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// What the new revision removes, and the bindings keep as deprecated.
    #[must_use]
    pub fn retired(&self) -> &[String] {
        &self.retired
    }

    /// Each change that code written for the present bindings would not survive, with its place.
    #[must_use]
    pub fn source_breaks(&self) -> &[String] {
        &self.source_breaks
    }

    /// Replaces the contract and writes the bindings into `out`, whatever the
    /// [`source_breaks`](Self::source_breaks). Notes go to stderr.
    ///
    /// # Errors
    /// If a file cannot be written, or one that the generator did not write is in the way. All new
    /// files are on disk before the first is put in place.
    pub fn write(&self, out: impl AsRef<Path>) -> Result<(), Error> {
        self.bindings.files.edit(out.as_ref())?.and(&self.contract).apply()?;
        self.bindings.print_notes();
        Ok(())
    }
}
