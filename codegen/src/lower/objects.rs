//! Objects, and the parts that `allOf` and `$ref` merge into them.

use std::collections::{BTreeMap, BTreeSet};

use super::Lowering;
use super::node::{Node, RUST_NAME};
use super::refs::Naming;
use super::rules::{canonical, combine, rules};
use crate::error::Result;
use crate::model::{Form, Kind, Member, Rules, Shape};
use crate::names::{self, Scope};

/// A member before its schema is read.
pub(super) struct Declared<'a> {
    /// A member that is only listed as required has no schema.
    pub(super) schema: Option<Node<'a>>,
    /// Where its description and Rust name stand.
    pub(super) entry: Node<'a>,
    /// The type after which an inline type is named.
    pub(super) owner: Naming,
    pub(super) required: bool,
}

pub(super) type Declarations<'a> = BTreeMap<&'a str, Declared<'a>>;

impl<'a> Lowering<'a> {
    /// `node` and every schema that it merges in, each with the type it belongs to.
    pub(super) fn parts(
        &self,
        node: &Node<'a>,
        naming: &Naming,
    ) -> Result<Vec<(Node<'a>, Naming)>> {
        let mut parts = Vec::new();
        let mut pending = vec![(node.clone(), naming.clone())];
        let mut seen = BTreeSet::new();
        while let Some((part, owner)) = pending.pop() {
            if let Some(reference) = part.get("$ref") {
                let target = self.index.definition(&reference)?;
                if seen.insert(&target.naming.rust) {
                    pending.push((target.node.clone(), target.naming.clone()));
                }
            }
            pending.extend(part.items("allOf")?.into_iter().map(|inner| (inner, owner.clone())));
            parts.push((part, owner));
        }
        Ok(parts)
    }

    pub(super) fn declarations(&self, parts: &[(Node<'a>, Naming)]) -> Result<Declarations<'a>> {
        let mut members = Declarations::new();
        for (part, owner) in parts {
            for (name, schema) in part.entries("properties")? {
                if let Some(earlier) = members.get(name).map(|earlier| &earlier.entry) {
                    // A base may declare the tag that each of its heirs fixes.
                    let narrows = schema.has("const") && !earlier.has("const");
                    let widens = earlier.has("const") && !schema.has("const");
                    if widens || canonical(self.index, earlier)? == canonical(self.index, &schema)?
                    {
                        continue;
                    } else if !narrows {
                        let problem = format!("`{name}` has another schema at {}", earlier.place);
                        return Err(schema.place.error(problem, "declare it once"));
                    }
                }
                let (entry, owner) = (schema.clone(), owner.clone());
                members
                    .insert(name, Declared { schema: Some(schema), entry, owner, required: false });
            }
        }
        for (part, owner) in parts {
            for entry in part.items("required")? {
                let name = entry.text()?;
                let unlisted =
                    || Declared { schema: None, entry, owner: owner.clone(), required: true };
                members.entry(name).or_insert_with(unlisted).required = true;
            }
        }
        Ok(members)
    }

    pub(super) fn object(&mut self, node: &Node<'a>, naming: &Naming) -> Result<(Kind, Rules)> {
        let parts = self.parts(node, naming)?;
        let mut all_rules = Rules::new();
        for (part, _) in &parts {
            let types = part.json_types()?;
            if part.union_key()?.is_some() || !(types.is_empty() || types.contains(&"object")) {
                return Err(part.place.error(
                    format!("only plain objects can be merged into `{}`", naming.label),
                    "write the merged schema out",
                ));
            }
            let used = ["$ref", "allOf", "properties", "required", "type"];
            combine(&mut all_rules, rules(self.index, part, &used)?);
        }
        Ok((self.members(self.declarations(&parts)?)?, all_rules))
    }

    pub(super) fn members(&mut self, declarations: Declarations<'a>) -> Result<Kind> {
        let mut scope = Scope::default();
        let mut members = BTreeMap::new();
        for (wire, Declared { schema, entry, owner, required }) in declarations {
            let chosen = entry.naming(wire)?;
            let rust = names::snake(chosen);
            scope.claim(&rust, wire, &entry.place, RUST_NAME)?;
            let mut docs = entry.docs();
            let mut shape = Shape::plain(Form::Any);
            if let Some(schema) = schema {
                shape =
                    self.shape(&schema, &owner.inner(&names::pascal(chosen), &format!(".{wire}")))?;
                if docs.is_empty() {
                    docs = schema.docs();
                }
            }
            members.insert(
                wire.to_owned(),
                Member { rust, docs, place: entry.place, required, shape },
            );
        }
        Ok(Kind::Object(members))
    }
}
