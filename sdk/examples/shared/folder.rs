//! A folder that no path leads out of, whether by `..` or by a link. For `model_agent` and `file_tools`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;

pub(crate) struct Folder {
    dir: Dir,
    place: PathBuf,
}

impl Folder {
    pub(crate) fn open(place: &Path) -> io::Result<Self> {
        Ok(Self {
            dir: Dir::open_ambient_dir(place, cap_std::ambient_authority())?,
            place: place.canonicalize()?,
        })
    }

    /// The way in, and the path from there. An absolute one is refused unless it begins with the folder's.
    pub(crate) fn locate<'a>(&self, path: &'a Path) -> (&Dir, &'a Path) {
        (&self.dir, path.strip_prefix(&self.place).unwrap_or(path))
    }

    pub(crate) fn read(&self, path: impl AsRef<Path>, max_bytes: u64) -> io::Result<String> {
        let (dir, path) = self.locate(path.as_ref());
        let file = dir.metadata(path)?;
        if !file.is_file() || file.len() > max_bytes {
            return Err(io::Error::other(format!(
                "that is not a plain file of up to {} KiB",
                max_bytes >> 10
            )));
        }
        io::read_to_string(dir.open(path)?.take(max_bytes))
    }

    /// Makes its parents too.
    pub(crate) fn write(&self, path: impl AsRef<Path>, content: &str) -> io::Result<()> {
        let (dir, path) = self.locate(path.as_ref());
        // Opening a pipe would wait for its other end.
        if dir.metadata(path).is_ok_and(|file| !file.is_file()) {
            return Err(io::Error::other("that is not a plain file"));
        }
        dir.create_dir_all(path.parent().unwrap_or(Path::new("")))?;
        dir.write(path, content)
    }
}
