//! What an executor can declare, and the methods behind each declaration.

use super::methods::{MethodInfo, TABLE};

/// A path into the capabilities that an executor declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Capability(pub(super) &'static str);

impl Capability {
    /// The member names that lead to it, joined by dots.
    #[must_use]
    pub const fn path(self) -> &'static str {
        self.0
    }

    /// The methods that need it.
    pub fn methods(self) -> impl Iterator<Item = &'static MethodInfo> {
        TABLE.iter().copied().filter(move |info| info.capability == Some(self))
    }
}

impl std::fmt::Display for Capability {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}
