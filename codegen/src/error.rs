//! Why a run could not finish.

use std::fmt;
use std::path::Path;

use crate::model::Place;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why a run could not finish. It displays as the place, the problem and a remedy.
pub struct Error {
    place: String,
    problem: String,
    remedy: String,
}

impl Error {
    pub(crate) fn new(
        place: impl fmt::Display,
        problem: impl fmt::Display,
        remedy: impl fmt::Display,
    ) -> Self {
        Self {
            place: printable(&place.to_string()),
            problem: printable(&problem.to_string()),
            remedy: printable(&remedy.to_string()),
        }
    }

    pub(crate) fn io(path: &Path, error: &std::io::Error) -> Self {
        Self::new(path.display(), error, "check the path and its permissions")
    }
}

impl Place {
    pub(crate) fn error(&self, problem: impl fmt::Display, remedy: impl fmt::Display) -> Error {
        Error::new(self, problem, remedy)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n  help: {}", self.place, self.problem, self.remedy)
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
