//! What went wrong with the server.

use std::fmt;

use tokio::time::error::Elapsed;
use tokio_postgres::error::SqlState;

/// It keeps nothing of the server's detail, which can quote a row.
#[derive(Debug)]
pub(super) struct Failure {
    message: String,
    code: Option<SqlState>,
}

impl Failure {
    pub(super) fn new(what: impl Into<String>) -> Self {
        Self { message: what.into(), code: None }
    }

    pub(super) fn code(&self) -> Option<&SqlState> {
        self.code.as_ref()
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        match (error.as_db_error(), std::error::Error::source(&error)) {
            (Some(refusal), _) => {
                Self { message: refusal.message().into(), code: Some(refusal.code().clone()) }
            }
            (None, Some(cause)) => Self::new(format!("{error}: {cause}")),
            (None, None) => Self::new(error.to_string()),
        }
    }
}

impl From<Elapsed> for Failure {
    fn from(_: Elapsed) -> Self {
        Self::new("the server did not answer in time")
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
