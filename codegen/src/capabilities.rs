//! The paths through `Capabilities` that can grant something.

use std::collections::BTreeMap;

use crate::error::Faults;
use crate::model::{CAPABILITIES, Contract, Deprecation, Form, Kind, Member, Shape};
use crate::names;

/// Paths this short get a constant whether or not a method uses them, so that lifting a gate
/// removes nothing from the bindings.
const NAMED_DEPTH: usize = 2;

/// The members that a value of `shape` can have, in any variant.
fn members<'c>(contract: &'c Contract, shape: &'c Shape) -> BTreeMap<&'c str, &'c Member> {
    let kind = |shape: &Shape| contract.kind(shape);
    let kinds = match kind(shape) {
        Some(Kind::Union(union)) => {
            union.variants.values().map(|variant| kind(&variant.shape)).collect()
        }
        other => vec![other],
    };
    let objects = kinds.into_iter().filter_map(|kind| match kind {
        Some(Kind::Object(members)) => Some(members),
        _ => None,
    });
    let declared = objects.flatten().filter(|(_, member)| member.gathers.is_none());
    declared.map(|(name, member)| (name.as_str(), member)).collect()
}

fn can_grant(contract: &Contract, shape: &Shape) -> bool {
    match &shape.form {
        Form::Boolean | Form::Any | Form::Map(_) => true,
        Form::Named(name) => (contract.types.get(name))
            .is_some_and(|def| matches!(def.kind, Kind::Object(_) | Kind::Union(_))),
        _ => false,
    }
}

pub(crate) struct Constant {
    pub(crate) rust: String,
    pub(crate) deprecated: Option<Deprecation>,
}

/// The constant of each path.
pub(crate) fn constants(contract: &Contract) -> BTreeMap<String, Constant> {
    let root = Shape::plain(Form::Named(CAPABILITIES.to_owned()));
    let mut constants = BTreeMap::new();
    let mut level = vec![(String::new(), String::new(), None, &root)];
    for _ in 0..NAMED_DEPTH {
        for (path, name, deprecated, shape) in std::mem::take(&mut level) {
            for (wire, member) in members(contract, shape) {
                if can_grant(contract, &member.shape) {
                    let path = format!("{path}{wire}");
                    let rust = name.clone() + &names::shouted(names::stem(&member.rust));
                    let deprecated = member.deprecated.clone().or(deprecated.clone());
                    level.push((
                        format!("{path}."),
                        format!("{rust}_"),
                        deprecated.clone(),
                        &member.shape,
                    ));
                    constants.insert(path, Constant { rust, deprecated });
                }
            }
        }
    }
    let wanted: Vec<_> = constants.values().map(|it| (it.rust.clone(), "")).collect();
    for (it, rust) in constants.values_mut().zip(names::distinct(&wanted)) {
        it.rust = rust;
    }
    constants
}

/// Refuses a gate that no `Capabilities` value could open.
pub(crate) fn check(contract: &Contract, faults: &mut Faults) {
    if !contract.types.contains_key(CAPABILITIES) {
        return;
    }
    let root = Shape::plain(Form::Named(CAPABILITIES.to_owned()));
    for (name, method) in &contract.methods {
        let Some(path) = &method.capability else { continue };
        let end = path.split('.').try_fold(&root, |shape, step| match &shape.form {
            Form::Map(values) => Some(&**values),
            Form::Any => Some(shape),
            _ => members(contract, shape).get(step).map(|member| &member.shape),
        });
        if !end.is_some_and(|shape| can_grant(contract, shape)) {
            faults.add(method.place.child("x-bma-capability").error(
                format!(
                    "`{name}` needs `{path}`, which is no boolean or object in `{CAPABILITIES}`"
                ),
                "correct the path, or add the member",
            ));
        }
    }
}
