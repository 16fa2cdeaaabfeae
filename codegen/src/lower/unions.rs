//! A union's variants, and their names.

use std::collections::BTreeMap;

use serde_json::Value;

use super::lowering::{Group, Lowering};
use super::merged::{Declarations, Merged};
use super::node::{Node, RUST_NAME};
use super::refs::{Index, Naming};
use crate::model::{Choice, Kind, Rules, Union, Variant};
use crate::names;

impl<'a> Lowering<'a> {
    pub(super) fn union(
        &mut self,
        node: &Node<'a>,
        choice: Choice,
        groups: &[Group<'a>],
        naming: &Naming,
    ) -> Kind {
        // The schema that a variant has to itself, if any.
        let own = |group: &Group<'a>| match &group.branches[..] {
            [only] if only.head().place != node.place => Some(only.head().clone()),
            _ => None,
        };
        let owns: Vec<_> = groups.iter().map(own).collect();
        let wanted = groups.iter().zip(&owns).map(|(group, own)| {
            let named = own.as_ref().filter(|_| choice != Choice::JsonKind);
            let chosen = named.map_or(&*group.name, |own| own.naming(&group.name));
            (names::pascal(chosen), chosen, &own.as_ref().unwrap_or(node).place)
        });
        let names = self.names(&wanted.collect::<Vec<_>>(), RUST_NAME);
        let mut variants = BTreeMap::new();
        let mut shapes = BTreeMap::new();
        for ((group, own), rust) in groups.iter().zip(&owns).zip(names) {
            let inner = naming.inner(&rust, &format!(".{}", group.name));
            let mut read = || self.of_one_kind(node, &group.branches, Rules::new(), &inner);
            // A branch that allows several tags has one type under all of them.
            let shape = match (own, &choice) {
                (Some(own), Choice::Tag(_))
                    if group.branches.iter().all(|it| it.alone().is_some()) =>
                {
                    shapes.entry(own.place.clone()).or_insert_with(read).clone()
                }
                _ => read(),
            };
            let variant = Variant {
                tag: group.tag.clone(),
                shape,
                boxed: false,
                place: own.as_ref().unwrap_or(node).place.clone(),
                deprecated: own.as_ref().and_then(Node::deprecation),
            };
            variants.insert(rust, variant);
        }
        Kind::Union(Union { choice, variants })
    }
}

/// The definition that `node` refers to, through any `allOf`.
fn referred_to<'a>(index: &Index<'a>, node: &Node<'a>) -> Option<String> {
    let reference =
        [vec![node.clone()], node.list("allOf")].concat().iter().find_map(|it| it.get("$ref"));
    index.definition(&reference?).map(|target| target.naming.rust)
}

/// A variant for each branch, named after the definition that it is, or else after what sets it
/// apart: a constant, or the members that not all of them have.
pub(super) fn name_by_content<'a>(index: &Index<'a>, branches: Vec<Merged<'a>>) -> Vec<Group<'a>> {
    let declarations: Vec<_> = branches.iter().map(|branch| branch.declarations(index)).collect();
    let constant = |schemas: &[Node<'a>]| schemas.first().and_then(|it| it.value["const"].as_str());
    let mut sharing = BTreeMap::<_, usize>::new();
    for (name, member) in declarations.iter().flatten() {
        *sharing.entry((*name, member.required, constant(&member.schemas))).or_default() += 1;
    }
    let count = branches.len();
    let mut targets = BTreeMap::<_, usize>::new();
    for target in branches.iter().filter_map(|branch| referred_to(index, branch.head())) {
        *targets.entry(target).or_default() += 1;
    }
    let group = |(branch, members): (Merged<'a>, &Declarations<'a>)| {
        let own = || {
            let facts =
                members.iter().map(|(name, it)| (*name, it.required, constant(&it.schemas)));
            facts.filter(|facts| sharing.get(facts) != Some(&count))
        };
        let joined = |required: bool| {
            let names = own().filter(|it| it.1 == required).take(3).map(|it| names::pascal(it.0));
            Some(names.collect::<Vec<_>>().join("And")).filter(|name| !name.is_empty())
        };
        let head = branch.head();
        let items = || head.get("items").filter(|items| items.value.is_object());
        let target = referred_to(index, head).filter(|it| targets.get(it) == Some(&1));
        let name = (target.clone().filter(|_| !head.has("properties")))
            .or_else(|| own().find_map(|it| it.2.map(str::to_owned)))
            .or(target)
            .or_else(|| joined(true).or_else(|| joined(false)))
            .or_else(|| Some(referred_to(index, &items()?)? + "List"))
            .or_else(|| Some(items()?.value["type"].as_str()?.to_owned() + "_list"))
            .unwrap_or_else(|| "other".to_owned());
        Group { name, tag: Value::Null, branches: vec![branch] }
    };
    branches.into_iter().zip(&declarations).map(group).collect()
}
