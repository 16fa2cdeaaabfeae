//! A contract's prose as rustdoc. It stays text: never a link, a heading, HTML or a doctest.

use proc_macro2::TokenStream;
use quote::quote;

use crate::error::printable;
use crate::model::{Deprecation, Rules, Shape};

const WIDTH: usize = 92;

/// Doc comments, built up by paragraphs, and the mark of an item that is deprecated.
#[derive(Default)]
pub(super) struct Docs {
    lines: Vec<String>,
    deprecation: Option<String>,
}

impl Docs {
    /// The contract's `text`, or `fallback` where it has none.
    pub(super) fn of(text: &str, fallback: &str) -> Self {
        let mut docs = Self::default();
        let lines: Vec<_> = if text.trim().is_empty() { fallback } else { text }.lines().collect();
        for paragraph in lines.split(|line| line.trim().is_empty()) {
            docs.paragraph(words(&paragraph.join(" ")));
        }
        docs
    }

    /// Adds Markdown of the generator's own.
    pub(super) fn and(mut self, markdown: &str) -> Self {
        if !self.lines.is_empty() {
            self.lines.push(String::new());
        }
        self.lines.extend(markdown.lines().map(|line| format!(" {line}")));
        self
    }

    /// Adds a sentence that holds names or values from the contract.
    pub(super) fn and_text(mut self, text: &str) -> Self {
        self.paragraph(words(text));
        self
    }

    pub(super) fn deprecated(self, deprecation: &Option<Deprecation>) -> Self {
        let deprecation = deprecation.as_ref().map(|deprecation| match deprecation {
            Deprecation::Declared => "the contract marks it as deprecated".to_owned(),
            // Rustdoc reads the note as Markdown.
            Deprecation::RemovedIn(revision) => {
                format!("removed in revision {} of the contract", words(revision).join(" "))
            }
        });
        Self { deprecation, ..self }
    }

    /// States the bounds that the Rust type does not enforce.
    pub(super) fn with_rules(self, rules: &Rules, of: &str) -> Self {
        let stated: Vec<_> = rules.iter().map(|(key, value)| format!("`{key}: {value}`")).collect();
        if stated.is_empty() {
            self
        } else {
            self.and_text(&format!("The contract says of {of}: {}.", stated.join(", ")))
        }
    }

    pub(super) fn with_shape(self, shape: &Shape) -> Self {
        let subjects = std::iter::once("it").chain(std::iter::repeat("each element"));
        shape
            .layers()
            .zip(subjects)
            .fold(self, |docs, (layer, of)| docs.with_rules(&layer.rules, of))
    }

    fn paragraph(&mut self, words: Vec<String>) {
        let mut line = String::new();
        if !self.lines.is_empty() && !words.is_empty() {
            self.lines.push(String::new());
        }
        for word in words {
            if !line.is_empty() && line.len() + word.len() > WIDTH {
                self.lines.push(std::mem::take(&mut line));
            }
            let word = if line.is_empty() { not_a_list_marker(word) } else { word };
            line.push(' ');
            line.push_str(&word);
        }
        self.lines.extend(Some(line).filter(|line| !line.is_empty()));
    }
}

impl quote::ToTokens for Docs {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let lines = &self.lines;
        let note = self.deprecation.iter();
        tokens.extend(quote!(#(#[doc = #lines])* #(#[deprecated(note = #note)])*));
    }
}

/// Escaped words. A code span is kept, as part of one word, so that no line begins inside it.
fn words(text: &str) -> Vec<String> {
    let text = printable(&text.split_whitespace().collect::<Vec<_>>().join(" "));
    let pieces: Vec<_> = text.split('`').collect();
    let spans_pair_up = pieces.len() % 2 == 1 && !text.contains("``");
    let pieces = if spans_pair_up { pieces } else { vec![text.as_str()] };
    let mut words = Vec::new();
    let mut word = String::new();
    for (at, piece) in pieces.into_iter().enumerate() {
        if at % 2 == 1 {
            word.extend(["`", piece, "`"]);
            continue;
        }
        for (at, part) in piece.split(' ').enumerate() {
            if at > 0 {
                words.push(std::mem::take(&mut word));
            }
            word.push_str(&escaped(part));
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

fn escaped(word: &str) -> String {
    // Rustdoc warns of a URL in running text, however it is escaped; a joiner ends the match.
    let word = word.replace("://", ":\u{2060}//");
    let letters: Vec<_> = word.chars().collect();
    let inside_a_name = |at: usize| {
        let neighbours = [at.checked_sub(1), Some(at + 1)];
        neighbours
            .iter()
            .all(|at| at.and_then(|at| letters.get(at)).is_some_and(|c| c.is_alphanumeric()))
    };
    let mut out = String::new();
    for (at, c) in letters.iter().enumerate() {
        if "\\`*[]<>#~|&".contains(*c) || *c == '_' && !inside_a_name(at) {
            out.push('\\');
        }
        out.push(*c);
    }
    out
}

fn not_a_list_marker(mut word: String) -> String {
    let digits = word.bytes().take_while(u8::is_ascii_digit).count();
    let is_marker = match digits {
        0 => word.bytes().all(|byte| b"-+=:".contains(&byte)),
        _ => matches!(&word[digits..], "." | ")"),
    };
    if is_marker {
        word.insert(digits, '\\');
    }
    word
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_stays_text() {
        for (text, shown) in [
            ("See [Ack] or <b>", r" See \[Ack\] or \<b\>"),
            ("```\npanic!()\n```", r" \`\`\` panic!() \`\`\`"),
            ("    indented\n- item", " indented - item"),
            ("1. first", r" 1\. first"),
            ("# Title", r" \# Title"),
            ("Keeps `a [b]`, and turn_id.", " Keeps `a [b]`, and turn_id."),
            ("a\u{202e}b", r" a\\u{202e}b"),
        ] {
            assert_eq!(Docs::of(text, "").lines, [shown]);
        }
    }
}
