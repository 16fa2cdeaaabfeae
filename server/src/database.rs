//! Opens the store that the command line names.

use std::path::{Path, PathBuf};

use bma_executor_sdk::Result;
use bma_executor_sdk::harness::store::{PostgresStore, SqliteStore};
use bma_executor_sdk::harness::{Harness, HarnessBuilder};

use crate::hosted::Platform;

/// It has no `Debug`, and parsing it cannot fail, so that no message repeats a password.
#[derive(Clone)]
pub(crate) enum Database {
    File(PathBuf),
    Url(String),
}

impl From<&str> for Database {
    fn from(text: &str) -> Self {
        if text.contains("://") { Self::Url(text.to_owned()) } else { Self::File(text.into()) }
    }
}

impl Database {
    pub(crate) fn file(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Url(_) => None,
        }
    }

    pub(crate) async fn open(&self) -> Result<HarnessBuilder> {
        Ok(match self {
            Self::File(path) => Harness::builder(Platform::new(SqliteStore::open(path).await?)),
            Self::Url(url) => Harness::builder(Platform::new(PostgresStore::connect(url).await?)),
        })
    }
}
