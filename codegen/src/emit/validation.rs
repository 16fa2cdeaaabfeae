//! The `validate` method of each type.
//!
//! The checks of a shape are statements about a reference named `value`.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use serde_json::Value;

use super::{ident, patterns};
use crate::model::{Contract, Form, Kind, Member, Place, Rules, Shape, TypeDef};

/// What a keyword can ask of a value.
#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Text,
    Integer,
    Number,
    List,
    Object,
    Other,
}

pub(super) struct Validator<'c> {
    contract: &'c Contract,
    /// The types that have a bound, or contain a type that has.
    bounded: BTreeSet<&'c str>,
}

impl<'c> Validator<'c> {
    pub(super) fn new(contract: &'c Contract) -> Self {
        let mut owners = BTreeMap::<&str, Vec<&str>>::new();
        for (name, def) in &contract.types {
            for inner in def.shapes().into_iter().flat_map(Shape::layers).filter_map(Shape::name) {
                owners.entry(inner).or_default().push(name);
            }
        }

        let mut validator = Self { contract, bounded: BTreeSet::new() };
        let with_own_bounds =
            contract.types.iter().filter(|(_, def)| !validator.type_checks(def).is_empty());
        let mut found: Vec<&str> = with_own_bounds.map(|(name, _)| name.as_str()).collect();
        while let Some(name) = found.pop() {
            if validator.bounded.insert(name) {
                found.extend(owners.remove(name).unwrap_or_default());
            }
        }
        validator
    }

    /// Every type but an alias has the method, so that a bound which is added later is checked
    /// with no change to the caller.
    pub(super) fn method(&self, name: &str, def: &TypeDef) -> TokenStream {
        if matches!(def.kind, Kind::Alias(_)) {
            return quote!();
        }
        let this = ident(name);
        let checks = self.type_checks(def);
        quote! {
            impl #this {
                /// Checks the contract's bounds and patterns, which reading does not.
                ///
                /// # Errors
                /// The first member that breaks one, and the bound.
                pub fn validate(&self) -> ::std::result::Result<(), validation::Violation> {
                    #checks
                    Ok(())
                }
            }
        }
    }

    fn type_checks(&self, def: &TypeDef) -> TokenStream {
        let (subject, parts) = match &def.kind {
            Kind::Object(members) => {
                let fields = members.iter().filter(|(_, member)| member.fixed().is_none());
                let checks = fields.map(|(wire, member)| {
                    let field = ident(&member.rust);
                    self.member_checks(wire, member, &quote!(self.#field))
                });
                (Subject::Object, checks.collect())
            }
            Kind::Tuple { items, rest } => {
                (Subject::Other, self.tuple_checks(items, rest.as_ref()))
            }
            Kind::Union(union) => {
                let checks = union.variants.iter().map(|(name, variant)| {
                    let name = ident(name);
                    unless_empty(self.shape_checks(&variant.shape), |checks| {
                        quote!(#[allow(irrefutable_let_patterns)] if let Self::#name(value) = self { #checks })
                    })
                });
                (Subject::Other, checks.collect())
            }
            Kind::Alias(shape) => return self.shape_checks(shape),
            Kind::Enum(_) | Kind::Codes(_) => return quote!(),
        };
        let own = unless_empty(
            rule_checks(&def.rules, subject),
            |checks| quote!(let value = self; #checks),
        );
        quote!(#own #parts)
    }

    fn tuple_checks(&self, items: &[Member], rest: Option<&Shape>) -> TokenStream {
        let mut all = TokenStream::new();
        for (index, item) in items.iter().enumerate() {
            let field = Literal::usize_unsuffixed(index);
            all.extend(self.member_checks(&format!("[{index}]"), item, &quote!(self.#field)));
        }
        let field = Literal::usize_unsuffixed(items.len());
        let of_the_rest = rest.map(|shape| self.shape_checks(shape)).unwrap_or_default();
        all.extend(unless_empty(of_the_rest, |checks| {
            quote!(for value in &self.#field { validation::member("[*]", value, |value| { #checks Ok(()) })?; })
        }));
        all
    }

    fn member_checks(&self, wire: &str, member: &Member, field: &TokenStream) -> TokenStream {
        unless_empty(self.shape_checks(&member.shape), |checks| {
            let check = quote!(|value| { #checks Ok(()) });
            if member.required || member.gathers.is_some() {
                quote!(validation::member(#wire, &#field, #check)?;)
            } else {
                quote!(if let Some(value) = &#field { validation::member(#wire, value, #check)?; })
            }
        })
    }

    pub(super) fn shape_checks(&self, shape: &Shape) -> TokenStream {
        let (subject, inner) = match &shape.form {
            Form::Any | Form::Null => return quote!(),
            Form::Boolean => (Subject::Other, quote!()),
            Form::Integer => (Subject::Integer, quote!()),
            Form::Number => (Subject::Number, quote!()),
            Form::String => (Subject::Text, quote!()),
            Form::Array(items) => {
                let inner = unless_empty(
                    self.shape_checks(items),
                    |checks| quote!(validation::items(value, |value| { #checks Ok(()) })?;),
                );
                (Subject::List, inner)
            }
            Form::Map(values) => {
                let inner = unless_empty(
                    self.shape_checks(values),
                    |checks| quote!(for value in value.values() { validation::member("*", value, |value| { #checks Ok(()) })?; }),
                );
                (Subject::Object, inner)
            }
            Form::Named(name) => match self.contract.kind(shape) {
                Some(Kind::Alias(target)) => (Subject::Other, self.shape_checks(target)),
                _ if self.bounded.contains(name.as_str()) => {
                    (Subject::Other, quote!(value.validate()?;))
                }
                _ => (Subject::Other, quote!()),
            },
        };
        let own = rule_checks(&shape.rules, subject);
        unless_empty(quote!(#own #inner), |checks| {
            if shape.nullable { quote!(if let Some(value) = value { #checks }) } else { checks }
        })
    }
}

fn unless_empty(checks: TokenStream, wrap: impl FnOnce(TokenStream) -> TokenStream) -> TokenStream {
    if checks.is_empty() { checks } else { wrap(checks) }
}

/// A keyword that several merged schemas have is there once for each, with primes after it.
fn keywords(rules: &Rules) -> impl Iterator<Item = (&str, &Value)> {
    rules.iter().map(|(keyword, bound)| (keyword.trim_end_matches('\''), bound))
}

fn rule_checks(rules: &Rules, subject: Subject) -> TokenStream {
    let conditions =
        keywords(rules).filter_map(|(keyword, bound)| condition(keyword, bound, subject));
    conditions
        .map(|Condition { holds, rule }| quote!(validation::require(#holds, #rule)?;))
        .collect()
}

struct Condition {
    holds: TokenStream,
    /// For the error.
    rule: String,
}

fn condition(keyword: &str, bound: &Value, subject: Subject) -> Option<Condition> {
    let length = quote!(value.chars().count());
    let members = quote!(validation::member_count(value));
    let is_numeric = matches!(subject, Subject::Integer | Subject::Number);
    match (keyword, subject) {
        ("minLength", Subject::Text) => at_least(&length, bound, "character"),
        ("maxLength", Subject::Text) => at_most(&length, bound, "character"),
        ("minItems", Subject::List) => at_least(&quote!(value.len()), bound, "item"),
        ("maxItems", Subject::List) => at_most(&quote!(value.len()), bound, "item"),
        ("minProperties", Subject::Object) => at_least(&members, bound, "member"),
        ("maxProperties", Subject::Object) => at_most(&members, bound, "member"),
        ("uniqueItems", Subject::List) => Some(Condition {
            holds: quote!(validation::are_unique(value)),
            rule: "must have no item twice".to_owned(),
        }),
        ("pattern", Subject::Text) => {
            let expression = bound.as_str()?;
            matching(expression, format!("must match {expression}"))
        }
        ("format", Subject::Text) if bound == "date-time" => {
            matching(patterns::TIMESTAMP, "must be an RFC 3339 timestamp".to_owned())
        }
        ("const", _) => Some(among(&Value::Array(vec![bound.clone()]), format!("must be {bound}"))),
        ("enum", _) => Some(among(bound, format!("must be one of {bound}"))),
        _ if is_numeric => numeric(keyword, bound, subject),
        _ => None,
    }
}

fn counted(bound: u64, noun: &str) -> String {
    if bound == 1 { format!("1 {noun}") } else { format!("{bound} {noun}s") }
}

fn at_least(count: &TokenStream, bound: &Value, noun: &str) -> Option<Condition> {
    let bound = bound.as_u64()?;
    let rule = format!("must have at least {}", counted(bound, noun));
    let bound = Literal::u64_unsuffixed(bound);
    Some(Condition { holds: quote!(#count as u64 >= #bound), rule })
}

fn at_most(count: &TokenStream, bound: &Value, noun: &str) -> Option<Condition> {
    let bound = bound.as_u64()?;
    let rule = format!("must have at most {}", counted(bound, noun));
    let bound = Literal::u64_unsuffixed(bound);
    Some(Condition { holds: quote!((#count as u64) <= #bound), rule })
}

fn matching(expression: &str, rule: String) -> Option<Condition> {
    let pattern = patterns::pattern(expression)?;
    Some(Condition { holds: quote!(#pattern.is_found_in(value)), rule })
}

fn among(list: &Value, rule: String) -> Condition {
    let list = list.to_string();
    Condition { holds: quote!(validation::is_among(value, #list)), rule }
}

fn numeric(keyword: &str, bound: &Value, subject: Subject) -> Option<Condition> {
    let whole_bound = bound.as_i64().filter(|_| subject == Subject::Integer);
    let (value, limit) = match whole_bound {
        Some(whole) => (quote!(*value), Literal::i64_unsuffixed(whole)),
        None => (quote!((*value as f64)), Literal::f64_unsuffixed(bound.as_f64()?)),
    };
    let (holds, words) = match keyword {
        "minimum" => (quote!(#value >= #limit), "at least"),
        "maximum" => (quote!(#value <= #limit), "at most"),
        "exclusiveMinimum" => (quote!(#value > #limit), "above"),
        "exclusiveMaximum" => (quote!(#value < #limit), "below"),
        "multipleOf" if bound.as_f64()? <= 0.0 => return None,
        "multipleOf" if whole_bound.is_some() => (quote!(#value % #limit == 0), "a multiple of"),
        "multipleOf" => (quote!(validation::is_multiple(#value, #limit)), "a multiple of"),
        _ => return None,
    };
    Some(Condition { holds, rule: format!("must be {words} {bound}") })
}

/// A note for each type with a pattern that its `validate` leaves out.
pub(super) fn notes(contract: &Contract) -> BTreeMap<&Place, &'static str> {
    let is_left_out = |(keyword, bound): (&str, &Value)| {
        keyword == "pattern" && bound.as_str().and_then(patterns::pattern).is_none()
    };
    let has_one = |def: &&TypeDef| {
        let mut layers = def.shapes().into_iter().flat_map(Shape::layers);
        layers.any(|layer| keywords(&layer.rules).any(is_left_out))
    };
    let note = "`validate` leaves out a pattern with look-around, a back reference or `\\b`";
    contract.types.values().filter(has_one).map(|def| (&def.place, note)).collect()
}
