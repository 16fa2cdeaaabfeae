//! A session's queue of steps, its commits and its subscribers.

pub(super) mod feed;
pub(super) mod files;
pub(super) mod history;
pub(super) mod logs;
pub(super) mod notices;
pub(super) mod records;
pub(super) mod session_log;
pub(super) mod storage;
pub(super) mod subscription;
pub(super) mod timing;
pub(super) mod working_log;
