//! The two secrets: given in the environment, or made up once and kept beside the database.

use std::env::VarError;
use std::io::{self, Write};
use std::path::Path;

use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;
use tempfile::NamedTempFile;

use crate::wire::ids::random_id;

pub(crate) const API_KEY: &str = "BMA_API_KEY";
pub(crate) const SERVER_SECRET: &str = "BMA_SERVER_SECRET";

pub(crate) struct Secret {
    text: String,
    /// The variable, if it came from there.
    given_in: Option<&'static str>,
}

impl Secret {
    /// Without a database to keep it beside, it must be given.
    pub(crate) fn load(variable: &'static str, keep_beside: Option<&Path>) -> Result<Self, String> {
        match (std::env::var(variable), keep_beside) {
            (Ok(text), _) => Self::given(variable, &text),
            (Err(VarError::NotUnicode(_)), _) => Err(format!("{variable} is no text")),
            (Err(_), Some(database)) => Self::kept(variable, database),
            (Err(_), None) => {
                Err(format!("set {variable}: it is made up only on loopback with SQLite"))
            }
        }
    }

    pub(crate) fn given(variable: &'static str, text: &str) -> Result<Self, String> {
        let text = checked(text).ok_or_else(|| format!("{variable} {RULE}"))?;
        Ok(Self { text, given_in: Some(variable) })
    }

    fn kept(variable: &str, database: &Path) -> Result<Self, String> {
        let mut path = database.as_os_str().to_owned();
        path.push(format!(".{}", variable.trim_start_matches("BMA_").to_lowercase()));
        let path = Path::new(&path);
        let text = read_or_make(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let text = checked(&text).ok_or_else(|| format!("{} {RULE}", path.display()))?;
        Ok(Self { text, given_in: None })
    }

    pub(crate) fn reveal(&self) -> &str {
        &self.text
    }

    /// Compares digests, so that the time shows not even its length.
    pub(crate) fn is(&self, offered: &[u8]) -> bool {
        digest(&SHA256, self.text.as_bytes())
            .as_ref()
            .ct_eq(digest(&SHA256, offered).as_ref())
            .into()
    }

    /// One that was given is only named, since the output may go to a log.
    pub(crate) fn for_a_shell(&self) -> String {
        match self.given_in {
            Some(variable) => format!("\"${variable}\""),
            None => format!("'{}'", self.text.replace('\'', r"'\''")),
        }
    }
}

const RULE: &str = "must hold printable ASCII, and no byte order mark or inner space";

fn checked(text: &str) -> Option<String> {
    let text = text.trim();
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())).then(|| text.to_owned())
}

fn read_or_make(path: &Path) -> io::Result<String> {
    if !path.try_exists()? {
        // It is for its owner alone, and gets its name only when it is whole.
        let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        writeln!(file, "{}", random_id("bma"))?;
        file.as_file().sync_all()?;
        if let Err(failure) = file.persist_noclobber(path)
            && failure.error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(failure.error);
        }
    }
    std::fs::read_to_string(path)
}
