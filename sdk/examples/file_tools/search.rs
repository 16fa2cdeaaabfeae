//! The tools on many files.

use std::path::{Component, Path, PathBuf};

use bma_executor_sdk::executor::{ToolContext, ToolError};
use bma_executor_sdk::protocol::types::{GlobInput, GrepInput};
use globset::{GlobBuilder, GlobMatcher};

use crate::files::{MAX_FILE_BYTES, cut};
use crate::folder::Folder;

const MAX_MATCHES: usize = 200;
const MAX_WALKED: usize = 200_000;

fn matcher(pattern: &str) -> Result<GlobMatcher, ToolError> {
    let glob = GlobBuilder::new(pattern.trim_start_matches("./")).literal_separator(true).build();
    Ok(glob.map_err(ToolError::for_model)?.compile_matcher())
}

/// Where it began, and the files from there on, sorted. It enters no linked folder, so it cannot circle.
fn walk(
    folder: &Folder,
    from: Option<&str>,
    call: &ToolContext,
) -> Result<(PathBuf, Vec<PathBuf>), ToolError> {
    let (dir, from) = folder.locate(Path::new(from.unwrap_or("")));
    let from: PathBuf = from.components().filter(|part| *part != Component::CurDir).collect();
    let here = |path: &Path| Path::new(".").join(path);
    if dir.metadata(here(&from))?.is_file() {
        return Ok((from.parent().unwrap_or(&from).to_owned(), vec![from]));
    }
    let mut files = Vec::new();
    let mut unread = vec![from.clone()];
    let mut walked = 0;
    while let Some(parent) = unread.pop().filter(|_| !call.is_stopped()) {
        for entry in dir.read_dir(here(&parent)).into_iter().flatten().flatten() {
            let path = parent.join(entry.file_name());
            if entry.file_type()?.is_dir() {
                unread.push(path);
            } else if dir.metadata(&path).is_ok_and(|it| it.is_file()) {
                files.push(path);
            }
            walked += 1;
            if walked > MAX_WALKED {
                return Err(ToolError::for_model(format!(
                    "over {MAX_WALKED} files: name a narrower path"
                )));
            }
        }
    }
    files.sort();
    Ok((from, files))
}

pub(crate) fn glob(
    folder: &Folder,
    input: GlobInput,
    call: &ToolContext,
) -> Result<String, ToolError> {
    let wanted = matcher(&input.pattern)?;
    let (from, files) = walk(folder, input.path.as_deref(), call)?;
    let found =
        files.iter().filter(|path| wanted.is_match(path.strip_prefix(&from).unwrap_or(path)));
    Ok(cut(found.map(|path| path.to_string_lossy()).collect::<Vec<_>>().join("\n")))
}

/// A file that is too large, or is not text, has no matches.
pub(crate) fn grep(
    folder: &Folder,
    input: GrepInput,
    call: &ToolContext,
) -> Result<String, ToolError> {
    let pattern = regex::Regex::new(&input.pattern).map_err(ToolError::for_model)?;
    let wanted = matcher(&format!("**/{}", input.glob.as_deref().unwrap_or("*")))?;
    let files = walk(folder, input.path.as_deref(), call)?.1;
    let mut found = Vec::new();
    for path in files.iter().filter(|path| wanted.is_match(path)).take_while(|_| !call.is_stopped())
    {
        let text = folder.read(path, MAX_FILE_BYTES).unwrap_or_default();
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        for (line, number) in lines.filter(|(line, _)| pattern.is_match(line)) {
            if found.len() == MAX_MATCHES {
                return Ok(cut(found.join("\n") + "\n[cut at 200 matches]"));
            }
            found.push(format!("{}:{number}:{line:.2000}", path.display()));
        }
    }
    Ok(cut(found.join("\n")))
}
