//! What the `validate` methods check with, and their error.

use std::collections::BTreeSet;
use std::fmt;

/// A value is outside a bound that the contract sets. It never quotes the value, which could be a
/// credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    member: String,
    rule: String,
}

impl Violation {
    /// The way to the value by wire names, such as `input[0].sha256`. A map's key shows as `*`.
    #[must_use]
    pub fn member(&self) -> &str {
        &self.member
    }

    /// The bound, in words, such as `must be at least 1`.
    #[must_use]
    pub fn rule(&self) -> &str {
        &self.rule
    }

    fn inside(mut self, step: &str) -> Self {
        if !self.member.is_empty() && !self.member.starts_with('[') {
            self.member.insert(0, '.');
        }
        self.member.insert_str(0, step);
        self
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.member.is_empty() {
            write!(f, "the value {}", self.rule)
        } else {
            write!(f, "`{}` {}", self.member, self.rule)
        }
    }
}

impl std::error::Error for Violation {}

pub(super) type Checked = Result<(), Violation>;

pub(super) fn require(holds: bool, rule: &str) -> Checked {
    if holds {
        Ok(())
    } else {
        Err(Violation { member: String::new(), rule: rule.to_owned() })
    }
}

pub(super) fn member<T>(name: &str, value: &T, check: impl FnOnce(&T) -> Checked) -> Checked {
    check(value).map_err(|violation| violation.inside(name))
}

pub(super) fn items<T>(items: &[T], check: impl Fn(&T) -> Checked) -> Checked {
    for (index, item) in items.iter().enumerate() {
        check(item).map_err(|violation| violation.inside(&format!("[{index}]")))?;
    }
    Ok(())
}

pub(super) fn are_unique<T: serde::Serialize>(items: &[T]) -> bool {
    let mut seen = BTreeSet::new();
    items.iter().all(|item| {
        let mut value = serde_json::to_value(item).unwrap_or_default();
        value.sort_all_objects();
        seen.insert(value.to_string())
    })
}

/// Whether `value` is in `list`, which is JSON text.
pub(super) fn is_among<T: serde::Serialize>(value: &T, list: &str) -> bool {
    let value = super::support::whole(serde_json::to_value(value).unwrap_or_default());
    let list = super::support::whole(serde_json::from_str(list).unwrap_or_default());
    list.as_array().is_some_and(|list| list.contains(&value))
}

pub(super) fn member_count<T: serde::Serialize>(object: &T) -> usize {
    let value = serde_json::to_value(object).unwrap_or_default();
    value.as_object().map_or(0, serde_json::Map::len)
}

/// A decimal step such as 0.1 has no exact float, so this allows for rounding.
pub(super) fn is_multiple(value: f64, step: f64) -> bool {
    let steps = value / step;
    (steps - steps.round()).abs() <= steps.abs() * 4.0 * f64::EPSILON
}

/// A regular expression that the generator has parsed, so that the bindings need no regex crate.
pub(super) enum Pattern {
    Start,
    End,
    Text(&'static str),
    /// One character within any of these ranges.
    Class(&'static [(char, char)]),
    Sequence(&'static [Pattern]),
    Either(&'static [Pattern]),
    Repeat { pattern: &'static Pattern, min: u32, max: Option<u32> },
}

/// Byte offsets into a text.
type Offsets = BTreeSet<usize>;

impl Pattern {
    /// Whether it matches anywhere in `text`.
    pub(super) fn is_found_in(&self, text: &str) -> bool {
        let starts = match self {
            Self::Sequence([Self::Start, ..]) => Offsets::from([0]),
            _ => (0..=text.len()).filter(|at| text.is_char_boundary(*at)).collect(),
        };
        !self.ends(text, starts).is_empty()
    }

    /// Where the matches that begin at `starts` end. Following all of them at once means that no
    /// text can cause backtracking.
    fn ends(&self, text: &str, starts: Offsets) -> Offsets {
        match self {
            Self::Start => starts.into_iter().filter(|at| *at == 0).collect(),
            Self::End => starts.into_iter().filter(|at| *at == text.len()).collect(),
            Self::Text(wanted) => {
                let matching = starts.into_iter().filter(|at| text[*at..].starts_with(wanted));
                matching.map(|at| at + wanted.len()).collect()
            }
            Self::Class(ranges) => {
                let after_letter = |at: usize| {
                    let letter = text[at..].chars().next()?;
                    let fits = ranges.iter().any(|(first, last)| (*first..=*last).contains(&letter));
                    fits.then_some(at + letter.len_utf8())
                };
                starts.into_iter().filter_map(after_letter).collect()
            }
            Self::Sequence(parts) => parts.iter().fold(starts, |starts, part| part.ends(text, starts)),
            Self::Either(choices) => choices.iter().flat_map(|choice| choice.ends(text, starts.clone())).collect(),
            Self::Repeat { pattern, min, max } => pattern.repeated_ends(text, starts, *min, *max),
        }
    }

    fn repeated_ends(&self, text: &str, starts: Offsets, min: u32, max: Option<u32>) -> Offsets {
        let mut latest = starts;
        for _ in 0..min {
            if latest.is_empty() {
                break;
            }
            latest = self.ends(text, latest);
        }
        let mut all = latest.clone();
        for _ in min..max.unwrap_or(u32::MAX) {
            latest = self.ends(text, latest);
            latest.retain(|end| all.insert(*end));
            if latest.is_empty() {
                break;
            }
        }
        all
    }
}
