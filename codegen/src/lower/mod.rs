//! Turns documents into the model, and refuses what the bindings could not carry faithfully.

mod catalog;
mod cycles;
mod enums;
mod node;
mod objects;
mod refs;
mod rules;
mod shapes;
mod unions;

use std::collections::{BTreeMap, VecDeque};

use self::node::{Node, RUST_NAME};
use self::refs::{Index, Naming};
use crate::error::Result;
use crate::load::Sources;
use crate::model::{Contract, Form, Kind, Place, Rules, Shape, TypeDef};

pub(crate) fn lower(sources: &Sources) -> Result<Contract> {
    let index = Index::new(sources)?;
    let mut lowering = Lowering {
        index: &index,
        types: BTreeMap::new(),
        claimed: BTreeMap::new(),
        resolved: BTreeMap::new(),
        resolving: Vec::new(),
        queue: VecDeque::new(),
    };
    for definition in index.definitions.values() {
        lowering.definition(definition)?;
    }
    let mut contract = lowering.catalog(&sources.catalog)?;
    // A queue, not recursion: types may refer to each other in chains of any length.
    while let Some((naming, node, job)) = lowering.queue.pop_front() {
        let (kind, rules) = match job {
            Job::Object => lowering.object(&node, &naming)?,
            Job::Enum(branches) => lowering.enumeration(&node, &branches)?,
            Job::Union(branches) => lowering.union(&node, &branches, &naming)?,
        };
        lowering.define(naming, &node, kind, rules);
    }
    contract.types = lowering.types;
    contract.definitions = lowering.resolved;
    unions::check_json_kinds(&contract)?;
    cycles::break_cycles(&mut contract)?;
    crate::capabilities::check(&contract)?;
    Ok(contract)
}

/// A type whose name is known, and whose body is still to be read.
enum Job<'a> {
    Object,
    Enum(Vec<Node<'a>>),
    Union(Vec<Node<'a>>),
}

struct Lowering<'a> {
    index: &'a Index<'a>,
    types: BTreeMap<String, TypeDef>,
    /// Where each Rust type name comes from.
    claimed: BTreeMap<String, Place>,
    /// What a ref to each definition stands for.
    resolved: BTreeMap<String, Shape>,
    resolving: Vec<String>,
    queue: VecDeque<(Naming, Node<'a>, Job<'a>)>,
}

impl<'a> Lowering<'a> {
    /// Takes a type name for `place`, and says whether it is new.
    fn claim(&mut self, rust: &str, place: &Place) -> Result<bool> {
        match self.claimed.insert(rust.to_owned(), place.clone()) {
            None => Ok(true),
            Some(other) if other == *place => Ok(false),
            Some(other) => Err(place.error(
                format!("this type and the one at {other} would both be named `{rust}` in Rust"),
                format!("give the newer one another name with `{RUST_NAME}`"),
            )),
        }
    }

    fn enqueue(&mut self, naming: &Naming, node: &Node<'a>, job: Job<'a>) -> Result<Shape> {
        let shape = Shape::plain(Form::Named(naming.rust.clone()));
        if self.claim(&naming.rust, &node.place)? {
            self.queue.push_back((naming.clone(), node.clone(), job));
        }
        Ok(shape)
    }

    fn define(&mut self, naming: Naming, node: &Node<'a>, kind: Kind, rules: Rules) {
        let Naming { rust, label, module, inline } = naming;
        let (docs, place) = (node.docs(), node.place.clone());
        self.types.insert(rust, TypeDef { label, module, docs, place, inline, rules, kind });
    }
}
