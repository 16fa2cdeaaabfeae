//! Text, made to fit a log or an event.

/// Of one event's text. Escaping can make it six times as long, and an event has 16 MiB.
pub(crate) const MAX_TEXT_BYTES: usize = 1 << 20;

/// For a terminal or a log.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() })
        .collect()
}

/// Splits `text` between two characters, so that the first part is as long as `max_bytes` allows.
pub(crate) fn split_within(text: &str, max_bytes: usize) -> (&str, &str) {
    let end = (0..=max_bytes).rfind(|at| text.is_char_boundary(*at));
    text.split_at(end.unwrap_or_default())
}

pub(crate) fn cut(mut text: String, max_bytes: usize) -> String {
    if text.len() > max_bytes {
        let end = split_within(&text, max_bytes).0.len();
        text = format!("{}\n[{} more bytes left out]", &text[..end], text.len() - end);
    }
    text
}
