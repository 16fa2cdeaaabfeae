//! What the bridge keeps on disk: a folder for each harness, identity and working folder.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use agent_client_protocol::v1::schema::SessionId;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// A name for a file. It is part of the stored format.
pub(crate) fn digest(parts: &[&[u8]]) -> String {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(part);
        digest.update(b"\0");
    }
    digest.finish().as_ref().iter().take(12).map(|byte| format!("{byte:02x}")).collect()
}

fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

pub(crate) struct State(PathBuf);

impl State {
    /// It makes nothing yet.
    pub(crate) fn of(working_folder: &Path) -> Result<Self, &'static str> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let given = variable("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let home = given
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
            .ok_or("set HOME or XDG_STATE_HOME")?;
        // A token stands for the identity only where nothing else does, since a new token is a new folder.
        let (harness, identity) = match variable("BMA_WS_URL") {
            Some(url) => (Some(url), variable("BMA_WS_TOKEN")),
            None => (
                variable("BMA_BASE_URL"),
                ["BMA_ENVIRONMENT_ID", "BMA_MACHINE_ID", "BMA_MACHINE_TOKEN"]
                    .into_iter()
                    .find_map(variable),
            ),
        };
        let parts =
            [harness.unwrap_or_default(), identity.unwrap_or_default(), working_folder.into()];
        Ok(Self(home.join("bma-acp").join(digest(&parts.each_ref().map(|part| part.as_bytes())))))
    }

    pub(crate) fn outbox_file(&self) -> Result<PathBuf, String> {
        make_private(&self.0).map_err(|error| {
            format!("{}: {error}. Use --outbox or --no-outbox", self.0.display())
        })?;
        Ok(self.0.join("outbox.sqlite"))
    }

    pub(crate) fn shelf(&self, session_id: &str) -> Shelf {
        Shelf(self.0.join("sessions").join(digest(&[session_id.as_bytes()])))
    }
}

/// The folder of one session.
pub(crate) struct Shelf(PathBuf);

/// Which conversations of the agent's a session has had. It is part of the stored format.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Conversations {
    pub ids: Vec<SessionId>,
    /// The one that has had no prompt yet, and so lacks the history.
    pub blank: Option<SessionId>,
}

impl Shelf {
    pub(crate) fn conversations(&self) -> Conversations {
        let json = fs::read(self.0.join("conversations.json")).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    /// A turn does not fail for this, since it matters only after a restart.
    pub(crate) fn record(&self, id: &SessionId, is_blank: bool) {
        let before = self.conversations();
        let mut now = Conversations { blank: is_blank.then(|| id.clone()), ..before.clone() };
        if !now.ids.contains(id) {
            now.ids.push(id.clone());
        }
        if now != before
            && let Err(error) = self.write(&now)
        {
            tracing::warn!(%error, folder = ?self.0, "cannot note the session's conversation");
        }
    }

    fn write(&self, conversations: &Conversations) -> io::Result<()> {
        make_private(&self.0)?;
        fs::write(self.0.join("new.json"), serde_json::to_vec(conversations)?)?;
        fs::rename(self.0.join("new.json"), self.0.join("conversations.json"))
    }

    /// A user chose the name, so only its harmless characters are kept.
    pub(crate) async fn store_file(
        &self,
        file_id: &str,
        name: &str,
        bytes: Vec<u8>,
    ) -> io::Result<PathBuf> {
        let folder = self.0.join("files").join(digest(&[file_id.as_bytes()]));
        make_private(&folder)?;
        let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && !".-_".contains(it), "_");
        let name = name[name.len().saturating_sub(100)..].trim_start_matches('.');
        let path = folder.join(if name.is_empty() { "file" } else { name });
        tokio::fs::write(&path, bytes).await?;
        Ok(path)
    }

    pub(crate) fn remove_files(&self) -> io::Result<()> {
        remove(&self.0.join("files"))
    }

    pub(crate) fn remove_all(&self) -> io::Result<()> {
        remove(&self.0)
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    if folder.try_exists()? { fs::remove_dir_all(folder) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_name_leaves_the_sessions_folder() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = State(folder.path().into()).shelf("../s");
        for (name, kept) in [("../../é b.txt", "_..___b.txt"), ("..", "file"), ("/etc", "_etc")] {
            let path = shelf.store_file("../f", name, vec![1]).await.unwrap();
            assert!(
                path.canonicalize().unwrap().starts_with(shelf.0.canonicalize().unwrap())
                    && path.ends_with(kept),
                "{path:?}"
            );
        }
    }

    #[test]
    fn the_stored_format_stands() {
        assert_eq!(digest(&[b"a", b"b"]), "8fb20ef63ced4145fc2e983f");
        let stored: Conversations =
            serde_json::from_str(r#"{"ids":["a","b"],"blank":"b"}"#).unwrap();
        assert_eq!((stored.ids.len(), stored.blank), (2, Some(SessionId::new("b"))));
    }
}
