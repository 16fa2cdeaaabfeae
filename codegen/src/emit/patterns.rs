//! A schema's regular expression, as a `Pattern` of the bindings.

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use regex_syntax::hir::{Class, Hir, HirKind, Look};

/// RFC 3339, but for the number of days in each month.
pub(super) const TIMESTAMP: &str = "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])[Tt]\
    ([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\\.[0-9]+)?\
    ([Zz]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])$";

/// `None` if it needs what a `Pattern` lacks: look-around, a back reference or a word boundary.
pub(super) fn pattern(expression: &str) -> Option<TokenStream> {
    from_syntax(&regex_syntax::parse(&with_ascii_classes(expression)).ok()?)
}

/// Schemas use JavaScript's expressions, where `\d` and `\w` are ASCII. In Rust's they are not.
fn with_ascii_classes(expression: &str) -> String {
    let mut translated = String::new();
    let mut letters = expression.chars();
    while let Some(letter) = letters.next() {
        if letter != '\\' {
            translated.push(letter);
            continue;
        }
        match letters.next() {
            Some('d') => translated.push_str("[0-9]"),
            Some('D') => translated.push_str("[^0-9]"),
            Some('w') => translated.push_str("[0-9A-Za-z_]"),
            Some('W') => translated.push_str("[^0-9A-Za-z_]"),
            Some(escaped) => translated.extend(['\\', escaped]),
            None => translated.push('\\'),
        }
    }
    translated
}

fn from_syntax(syntax: &Hir) -> Option<TokenStream> {
    let each = |parts: &[Hir]| parts.iter().map(from_syntax).collect::<Option<Vec<_>>>();
    let variant = match syntax.kind() {
        HirKind::Empty => quote!(Text("")),
        HirKind::Look(Look::Start) => quote!(Start),
        HirKind::Look(Look::End) => quote!(End),
        HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) => return None,
        HirKind::Literal(literal) => {
            let text = str::from_utf8(&literal.0).ok()?;
            quote!(Text(#text))
        }
        HirKind::Class(Class::Unicode(class)) => {
            let firsts = class.iter().map(|range| range.start());
            let lasts = class.iter().map(|range| range.end());
            quote!(Class(&[#((#firsts, #lasts)),*]))
        }
        HirKind::Capture(group) => return from_syntax(&group.sub),
        HirKind::Concat(parts) => {
            let parts = each(parts)?;
            quote!(Sequence(&[#(#parts),*]))
        }
        HirKind::Alternation(choices) => {
            let choices = each(choices)?;
            quote!(Either(&[#(#choices),*]))
        }
        HirKind::Repetition(repetition) => {
            let pattern = from_syntax(&repetition.sub)?;
            let min = Literal::u32_unsuffixed(repetition.min);
            let max = super::optional(repetition.max.map(Literal::u32_unsuffixed));
            quote!(Repeat { pattern: &#pattern, min: #min, max: #max })
        }
    };
    Some(quote!(validation::Pattern::#variant))
}
