//! Reads a contract out of a git revision, leaving the work tree alone.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::path::Path;
use std::process::{Command, Stdio};

use super::{Document, MAX_FILE_BYTES, SCHEMAS, belongs, in_schemas, too_large};
use crate::error::{Error, Result};

const LINK_MODE: &str = "120000";

/// The path of the file at `path`, from the root of the repository that holds it.
pub(super) fn path_from_root(path: &Path) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let root = path.ancestors().find(|folder| folder.join(".git").exists())?;
    Some(path.strip_prefix(root).ok()?.to_str()?.replace(std::path::MAIN_SEPARATOR, "/"))
}

/// What git prints. `spec` is what it is asked about.
fn git(spec: &str, arguments: &[&str], input: &str) -> Result<Vec<u8>> {
    let run = || {
        let mut command = Command::new("git");
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        // A git that has left already says why in its exit status.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    };
    let output = run()
        .map_err(|error| Error::new(spec, format!("cannot run git: {error}"), "install git"))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let problem = String::from_utf8_lossy(&output.stderr);
    let remedy = "name a folder, or REVISION:PATH from inside a git repository";
    Err(Error::new(spec, format!("this is no folder, and git says: {}", problem.trim()), remedy))
}

fn git_text(spec: &str, arguments: &[&str], input: &str) -> Result<String> {
    git(spec, arguments, input).map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned())
}

struct Object {
    id: String,
    is_a_folder: bool,
    size: u64,
}

/// The object that `spec` names, through any symbolic links.
fn resolve(spec: &str) -> Result<Option<Object>> {
    let follow = if spec.ends_with(':') { "--no-follow-symlinks" } else { "--follow-symlinks" };
    let answer = git_text(spec, &["cat-file", "--batch-check", follow], &format!("{spec}\n"))?;
    let [id, kind @ ("blob" | "tree"), size] = answer.split(' ').collect::<Vec<_>>()[..] else {
        return Ok(None);
    };
    Ok(size.parse().ok().map(|size| Object {
        id: id.to_owned(),
        is_a_folder: kind == "tree",
        size,
    }))
}

/// Why `spec` names no folder.
fn not_found(spec: &str, revision: &str) -> Result<Error> {
    if resolve(&format!("{revision}:"))?.is_some() {
        let remedy = "count the path from the repository's root, or begin it with ./";
        return Ok(Error::new(spec, "the revision has no such folder", remedy));
    }
    let remotes = git_text(spec, &["remote"], "")?;
    // The command is for a shell, so it takes only a name that needs no quoting.
    let is_plain =
        |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let mut remotes: Vec<_> = remotes.lines().filter(is_plain).collect();
    remotes.sort_by_key(|name| (!revision.starts_with(&format!("{name}/")), *name != "origin"));
    let is_shallow = git_text(spec, &["rev-parse", "--is-shallow-repository"], "")? == "true";
    let remedy = match remotes.first() {
        None => "check its spelling".to_owned(),
        Some(remote) => format!(
            "a shallow or single-branch clone lacks other revisions. Get them with `git fetch {}\
             {remote} \"+refs/heads/*:refs/remotes/{remote}/*\" --tags`, or check out with \
             `fetch-depth: 0`",
            if is_shallow { "--unshallow " } else { "" }
        ),
    };
    Ok(Error::new(spec, "this is no folder, and git has no such revision", remedy))
}

pub(super) fn read(spec: &str) -> Result<BTreeMap<String, Result<Document>>> {
    let (revision, folder) = spec.split_once(':').unwrap_or((spec, ""));
    let Some(root) = resolve(spec)?.filter(|object| object.is_a_folder) else {
        return Err(not_found(spec, revision)?);
    };
    let folder = if folder.is_empty() {
        String::new()
    } else {
        format!("{}/", folder.trim_end_matches('/'))
    };
    let is_relative = folder.starts_with("./") || folder.starts_with("../");
    let here = if is_relative {
        git_text(spec, &["rev-parse", "--show-prefix"], "")?
    } else {
        String::new()
    };

    let mut documents = BTreeMap::new();
    let mut pending = vec![(String::new(), root.id)];
    while let Some((prefix, tree)) = pending.pop() {
        for entry in git_text(spec, &["ls-tree", "--full-tree", "-z", "-l", &tree], "")?.split('\0')
        {
            let Some((facts, name)) = entry.split_once('\t') else { continue };
            let [mode, kind, id, size] = facts.split_whitespace().collect::<Vec<_>>()[..] else {
                continue;
            };
            let path = format!("{prefix}{name}");
            let file = format!("{folder}{path}");
            let size = size.parse().unwrap_or(0);
            let shown = format!("{revision}:{file}");
            let object = match mode {
                LINK_MODE if path == SCHEMAS || belongs(&path) => {
                    resolve(&shown)?.ok_or_else(|| {
                        Error::new(
                            &shown,
                            "this link leads to nothing in the revision",
                            "commit its target",
                        )
                    })?
                }
                _ => Object { id: id.to_owned(), is_a_folder: kind == "tree", size },
            };
            if object.is_a_folder {
                if in_schemas(&path) {
                    pending.push((format!("{path}/"), object.id));
                }
            } else if belongs(&path) {
                let from_root = Some(super::beside(&here, &file));
                let document = if object.size > MAX_FILE_BYTES {
                    Err(too_large(&shown))
                } else {
                    Document::new(shown, git(spec, &["cat-file", "blob", &object.id], "")?)
                };
                documents.insert(path, document.map(|it| Document { file, from_root, ..it }));
            }
        }
    }
    Ok(documents)
}
