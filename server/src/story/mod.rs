//! A session's log, told as the API's events. The same log gives the same events, in any process.

mod narrator;
mod reader;

pub(crate) use self::narrator::call_id_of;
pub(crate) use self::reader::{Backwards, Place, Reader, Retelling};
