//! The tools on one file.

use std::sync::Mutex;

use bma_executor_sdk::executor::{ToolContext, ToolError};
use bma_executor_sdk::protocol::types::{EditInput, ReadInput, WriteInput};

use crate::folder::Folder;

pub(crate) const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_ANSWER_BYTES: usize = 48 << 10;

/// Calls run at once, and of two edits of a file one would else be lost.
static CHANGING: Mutex<()> = Mutex::new(());

pub(crate) fn cut(mut text: String) -> String {
    if text.len() > MAX_ANSWER_BYTES {
        let end = (0..=MAX_ANSWER_BYTES).rfind(|at| text.is_char_boundary(*at));
        text.replace_range(end.unwrap_or(0).., "\n[cut at 48 KiB]");
    }
    text
}

pub(crate) fn read(
    folder: &Folder,
    input: ReadInput,
    _: &ToolContext,
) -> Result<String, ToolError> {
    let count = |number: i64| usize::try_from(number).unwrap_or(0);
    let skipped = count(input.offset.unwrap_or(1)).saturating_sub(1);
    let limit = input.limit.map(count).filter(|limit| *limit > 0).unwrap_or(usize::MAX);
    Ok(cut(folder
        .read(&input.path, MAX_FILE_BYTES)?
        .split_inclusive('\n')
        .skip(skipped)
        .take(limit)
        .collect()))
}

pub(crate) fn write(
    folder: &Folder,
    input: WriteInput,
    _: &ToolContext,
) -> Result<String, ToolError> {
    let _alone = CHANGING.lock();
    folder.write(&input.path, &input.content)?;
    Ok(format!("wrote {} bytes", input.content.len()))
}

pub(crate) fn edit(
    folder: &Folder,
    input: EditInput,
    _: &ToolContext,
) -> Result<String, ToolError> {
    let _alone = CHANGING.lock();
    let text = folder.read(&input.path, MAX_FILE_BYTES)?;
    let mut old = input.old_string;
    let mut new = input.new_string;
    // A model writes plain line ends, whatever the file has.
    if !text.contains(&old) && text.contains("\r\n") {
        [old, new] = [old, new].map(|it| it.replace("\r\n", "\n").replace('\n', "\r\n"));
    }
    match (text.find(&old), text.rfind(&old)) {
        (Some(first), Some(last)) if first == last => {
            folder.write(&input.path, &text.replacen(&old, &new, 1))?
        }
        (None, _) => return Err(ToolError::for_model("old_string is not in the file")),
        _ => return Err(ToolError::for_model("old_string is in the file more than once")),
    }
    Ok(format!("edited {}", input.path))
}
