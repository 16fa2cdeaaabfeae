//! What a program can rely on in the bindings, as facts that can be compared.

use std::collections::BTreeMap;

use crate::capabilities;
use crate::error::printable;
use crate::model::{Choice, Contract, Direction, Form, Kind, Member, Place, Shape, TypeDef};

/// Each fact by its Rust path, with where it is written and what the diff calls it.
type Surface<'c> = BTreeMap<String, (String, Option<&'c Place>, String)>;

/// Each fact of `before` that `after` does not keep.
pub(super) fn breaks(before: &Contract, after: &Contract) -> Vec<String> {
    let after = surface(after);
    let broken = surface(before).into_iter().filter_map(|(path, (was, old_place, location))| {
        let (now, place) = match after.get(&path) {
            Some((now, ..)) if *now == was => return None,
            Some((now, place, _)) => (format!("would be `{now}`"), *place),
            None => ("cannot be kept beside what replaces it".to_owned(), old_place),
        };
        let place = place.map(|place| format!(" ({place})")).unwrap_or_default();
        Some(printable(&format!("{location} is `{was}`, and {now}{place}")))
    });
    broken.collect()
}

fn spelled(shape: &Shape) -> String {
    let plain = match &shape.form {
        Form::Any => return "Value".to_owned(),
        Form::Null => return "()".to_owned(),
        Form::Boolean => "bool".to_owned(),
        Form::Integer => "i64".to_owned(),
        Form::Number => "f64".to_owned(),
        Form::String => "String".to_owned(),
        Form::Array(items) => format!("Vec<{}>", spelled(items)),
        Form::Map(values) => format!("Map<String, {}>", spelled(values)),
        Form::Named(name) => name.clone(),
    };
    wrapped("Option", shape.nullable, plain)
}

fn wrapped(wrapper: &str, wraps: bool, inner: String) -> String {
    if wraps { format!("{wrapper}<{inner}>") } else { inner }
}

fn field(contract: &Contract, member: &Member) -> String {
    let stored = wrapped("Box", member.is_boxed(contract), spelled(&member.shape));
    format!("{}: {}", member.rust, wrapped("Option", !member.required, stored))
}

/// What the type is, and then each of its parts by wire name.
fn type_facts<'c>(
    contract: &Contract,
    def: &'c TypeDef,
) -> (String, Vec<(String, String, &'c Place)>) {
    match &def.kind {
        Kind::Object(members) => {
            let fields = members.iter().filter(|(_, member)| member.fixed().is_none());
            let required = fields.clone().filter(|(_, it)| it.required).map(|(wire, _)| &**wire);
            let parts = fields.map(|(wire, it)| (wire.clone(), field(contract, it), &it.place));
            (format!("new({})", required.collect::<Vec<_>>().join(", ")), parts.collect())
        }
        Kind::Enum(values) => {
            let parts = values.iter().map(|(wire, it)| (wire.clone(), it.rust.clone(), &it.place));
            ("enum".to_owned(), parts.collect())
        }
        Kind::Codes(values) => {
            let parts = values.values().map(|it| (it.rust.clone(), "const".to_owned(), &it.place));
            ("codes".to_owned(), parts.collect())
        }
        Kind::Union(union) => {
            let parts = union.variants.iter().map(|(rust, it)| {
                let payload = wrapped("Box", it.boxed, spelled(&it.shape));
                (it.wire(rust), format!("{rust}({payload})"), &it.place)
            });
            let form = match &union.choice {
                Choice::Tag(_) if union.has_text_tags() => "union with text tags".to_owned(),
                Choice::Tag(_) => "union with tags".to_owned(),
                Choice::Sibling { owner, of, .. } => format!("{owner}::exact_{of}()"),
                Choice::JsonKind | Choice::BestFit => "union".to_owned(),
            };
            (form, parts.collect())
        }
        Kind::Tuple { items, rest } => {
            let rest = rest.iter().map(|rest| format!("Vec<{}>", spelled(rest)));
            let fields: Vec<_> = items.iter().map(|it| field(contract, it)).chain(rest).collect();
            (format!("({})", fields.join(", ")), Vec::new())
        }
        Kind::Alias(shape) => (spelled(shape), Vec::new()),
    }
}

fn surface(contract: &Contract) -> Surface<'_> {
    let mut facts = Surface::new();
    for (rust, def) in &contract.types {
        let (form, parts) = type_facts(contract, def);
        for (wire, fact, place) in parts {
            facts.insert(
                format!("types::{rust}::{wire}"),
                (fact, Some(place), format!("{}.{wire}", def.label)),
            );
        }
        facts.insert(format!("types::{rust}"), (form, Some(&def.place), def.label.clone()));
    }
    for (name, method) in &contract.methods {
        let result = method.result.as_ref().map(|it| format!(" -> {}", spelled(it)));
        let signature = format!("{}({}){}", method.rust, method.params, result.unwrap_or_default());
        facts.insert(format!("methods::{name}"), (signature, Some(&method.place), name.clone()));
        for way in [Direction::ToExecutor, Direction::ToHarness] {
            if method.direction.includes(way) {
                let variant = format!("{way:?}::{}", method.rust);
                facts.insert(
                    format!("{way:?}::{name}"),
                    (variant, Some(&method.place), name.clone()),
                );
            }
        }
    }
    for (path, constant) in capabilities::constants(contract) {
        facts.insert(
            format!("capability::{path}"),
            (constant.rust, None, format!("the capability {path}")),
        );
    }
    facts
}
