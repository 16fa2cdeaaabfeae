//! Rust names for wire names. Each depends on its wire name alone, so nothing added renames it.

use std::collections::BTreeMap;

use heck::ToSnakeCase;

const KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn else \
    enum extern false final fn for gen if impl in let loop macro match mod move mut override priv \
    pub ref return self static struct super trait true try type typeof unsafe unsized use virtual \
    where while yield";

/// Splits at a lone `_` or `.` between words, and spells out all other punctuation.
fn words(wire: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut rest = wire.chars().peekable();
    while let Some(c) = rest.next() {
        if c.is_ascii_alphanumeric() {
            word.push(c);
            continue;
        }
        let between_words =
            !word.is_empty() && rest.peek().is_some_and(char::is_ascii_alphanumeric);
        if !word.is_empty() {
            words.push(std::mem::take(&mut word));
        }
        if !(between_words && matches!(c, '_' | '.')) {
            words.push(spelled(c));
        }
    }
    if !word.is_empty() {
        words.push(word);
    }
    match words.first_mut() {
        Some(first) if first.starts_with(|c: char| c.is_ascii_digit()) => first.insert(0, 'n'),
        Some(_) => {}
        None => words.push("empty".to_owned()),
    }
    words
}

fn spelled(c: char) -> String {
    let name = match c {
        '_' => "underscore",
        '.' => "dot",
        '-' => "dash",
        '+' => "plus",
        '*' => "star",
        '/' => "slash",
        ':' => "colon",
        '$' => "dollar",
        '@' => "at",
        '#' => "hash",
        '=' => "equals",
        '<' => "less",
        '>' => "greater",
        ' ' => "space",
        other => return format!("u{:04x}", u32::from(other)),
    };
    name.to_owned()
}

/// The name of a type or variant. Capitals inside a word stay.
pub(crate) fn pascal(wire: &str) -> String {
    let mut name = String::new();
    for word in words(wire) {
        let mut letters = word.chars();
        if let Some(first) = letters.next() {
            name.push(first.to_ascii_uppercase());
        }
        name.extend(letters);
    }
    if name == "Self" {
        name.push('_');
    }
    name
}

/// The name of a field, function or module.
pub(crate) fn snake(wire: &str) -> String {
    let mut name = words(wire).join("_").to_snake_case();
    if KEYWORDS.split(' ').any(|keyword| keyword == name) {
        name.push('_');
    }
    name
}

/// The name of a constant.
pub(crate) fn shouted(wire: &str) -> String {
    stem(&snake(wire)).to_ascii_uppercase()
}

/// `name` as part of a longer name, where it is no keyword.
pub(crate) fn stem(name: &str) -> &str {
    name.trim_end_matches('_')
}

/// `wanted`, then the names to fall back on.
pub(crate) fn numbered(wanted: &str) -> impl Iterator<Item = String> {
    let fallbacks = (2..).map(move |number| format!("{}_{number}", stem(wanted)));
    std::iter::once(wanted.to_owned()).chain(fallbacks)
}

/// A name of its own for each pair of a wanted Rust name and a wire name. Of those that want the
/// same, the one that is spelled so on the wire gets it, or else the first; the rest are numbered.
pub(crate) fn distinct(wanted: &[(String, &str)]) -> Vec<String> {
    let mut winners = BTreeMap::new();
    for (at, (rust, wire)) in wanted.iter().enumerate() {
        let rank = (rust != wire, at);
        winners.entry(rust).and_modify(|best| *best = rank.min(*best)).or_insert(rank);
    }
    let mut spare = BTreeMap::new();
    let name = |(at, (rust, _)): (usize, &(String, &str))| match winners.get(rust) {
        Some((_, winner)) if *winner != at => {
            let last: &mut usize = spare.entry(rust.clone()).or_insert(1);
            loop {
                *last += 1;
                let name = format!("{}_{last}", stem(rust));
                if !winners.contains_key(&name) {
                    break name;
                }
            }
        }
        _ => rust.clone(),
    };
    wanted.iter().enumerate().map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clash_is_won_by_the_name_that_needs_no_respelling() {
        let wires = ["mimeType", "mime_type", "mime_type_2"];
        let names = distinct(&wires.map(|wire| (snake(wire), wire)));
        assert_eq!(names, ["mime_type_3", "mime_type", "mime_type_2"]);
    }

    #[test]
    fn names_follow_the_wire_name() {
        for (wire, type_name, field) in [
            ("agent.tool_use", "AgentToolUse", "agent_tool_use"),
            ("mimeType", "MimeType", "mime_type"),
            ("IOMode", "IOMode", "io_mode"),
            ("user-id", "UserDashId", "user_dash_id"),
            ("_meta", "UnderscoreMeta", "underscore_meta"),
            ("self", "Self_", "self_"),
            ("2fa", "N2fa", "n2fa"),
            ("é", "U00e9", "u00e9"),
            ("", "Empty", "empty"),
        ] {
            assert_eq!((pascal(wire).as_str(), snake(wire).as_str()), (type_name, field));
        }
    }
}
