//! A session of the API, as the harness keeps it: in labels, and in notes in its log.

pub(crate) mod labels;
pub(crate) mod notes;
mod platform;
mod session;

pub(crate) use self::platform::Platform;
pub(crate) use self::session::{Hosted, status_of};
