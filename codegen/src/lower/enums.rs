//! Lists of strings, and of named numbers.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Lowering;
use super::node::Node;
use super::rules::rules;
use crate::error::Result;
use crate::model::{Kind, Rules};
use crate::names::{self, Scope};

pub(super) const ENUM_NAMES: &str = "x-bma-enum-names";

impl<'a> Lowering<'a> {
    /// The enum at `node`, whose values stand in `branches`.
    pub(super) fn enumeration(
        &self,
        node: &Node<'a>,
        branches: &[Node<'a>],
    ) -> Result<(Kind, Rules)> {
        let chosen: BTreeMap<_, _> = node.entries(ENUM_NAMES)?.into_iter().collect();
        let chosen = |wire: &str| chosen.get(wire).map(Node::text).transpose();
        let mut rules = rules(self.index, node, &["anyOf", "enum", "oneOf", "type"])?;
        let (mut texts, mut codes) = (BTreeMap::new(), BTreeMap::new());
        let mut scope = Scope::default();
        for branch in branches {
            if !branch.has("const") && !branch.has("enum") {
                rules.insert("anyOf".to_owned(), super::rules::canonical(self.index, branch)?);
            }
            for value in branch.allowed()? {
                match (value.value, value.value.as_i64()) {
                    (Value::String(wire), _) if !texts.contains_key(wire) => {
                        let rust = names::pascal(chosen(wire)?.unwrap_or(wire));
                        scope.claim(&rust, wire, &value.place, ENUM_NAMES)?;
                        texts.insert(wire.clone(), rust);
                    }
                    (_, Some(code)) if !codes.contains_key(&code) => {
                        let wire = code.to_string();
                        let rust = names::shouted(chosen(&wire)?.unwrap_or(&wire));
                        scope.claim(&rust, &wire, &value.place, ENUM_NAMES)?;
                        codes.insert(code, rust);
                    }
                    _ => {}
                }
            }
        }
        match (texts.is_empty(), codes.is_empty()) {
            (false, true) => Ok((Kind::Enum(texts), rules)),
            (true, false) => Ok((Kind::Codes(codes), rules)),
            _ => Err(node.unexpected("an enum of one or more strings, or of integers")),
        }
    }
}
