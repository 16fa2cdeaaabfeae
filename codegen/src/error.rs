//! Why a run could not finish.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use crate::model::Place;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why a run could not finish. It displays each fault as its place, the problem and a remedy.
#[derive(Clone)]
pub struct Error {
    faults: Vec<String>,
}

impl Error {
    pub(crate) fn new(
        place: impl fmt::Display,
        problem: impl fmt::Display,
        remedy: impl fmt::Display,
    ) -> Self {
        let [place, problem, remedy] =
            [place.to_string(), problem.to_string(), remedy.to_string()].map(|it| printable(&it));
        Self { faults: vec![format!("{place}: {problem}\n  help: {remedy}")] }
    }

    pub(crate) fn io(path: &Path, error: &std::io::Error) -> Self {
        Self::new(path.display(), error, "check the path and its permissions")
    }
}

/// What is wrong so far, so that one run names it all.
#[derive(Default)]
pub(crate) struct Faults(BTreeSet<String>);

impl Faults {
    pub(crate) fn add(&mut self, error: Error) {
        self.0.extend(error.faults);
    }

    /// The value of `result`, or else nothing, with its error noted.
    pub(crate) fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.add(error)).ok()
    }

    pub(crate) fn finish(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(Error { faults: Vec::from_iter(self.0) }) }
    }
}

impl Place {
    pub(crate) fn error(&self, problem: impl fmt::Display, remedy: impl fmt::Display) -> Error {
        Error::new(self, problem, remedy)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.faults.len() > 1 {
            writeln!(f, "there are {} faults", self.faults.len())?;
        }
        f.write_str(&self.faults.join("\n"))
    }
}

// A build script that returns the error prints this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// `text` on one line, with whatever could steer a terminal or reorder a line spelled out.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}
