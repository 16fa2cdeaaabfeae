//! What a lowering has found so far: types, the names that they took, and the work that is left.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Value;

use super::merged::Merged;
use super::node::{Node, RUST_NAME};
use super::refs::{Definition, Index, Naming};
use super::validate;
use crate::error::Faults;
use crate::model::{Choice, Contract, Form, Kind, Place, Rules, Shape, TypeDef};
use crate::names;

/// Merges can multiply types. Past this many copies, further ones stay JSON.
const MAX_COPIED_TYPES: usize = 10_000;

/// A type whose name is known, and whose body is still to be read.
pub(super) enum Job<'a> {
    Object(Merged<'a>),
    Tuple(Merged<'a>),
    Enum(Vec<Merged<'a>>, Rules),
    Union(Choice, Vec<Group<'a>>, Rules),
}

/// The branches that become one variant.
#[derive(Clone)]
pub(super) struct Group<'a> {
    /// What the variant is named after.
    pub(super) name: String,
    pub(super) tag: Value,
    pub(super) branches: Vec<Merged<'a>>,
}

type Pending<'a> = (Naming, Node<'a>, Job<'a>);

pub(super) struct Lowering<'a> {
    index: &'a Index<'a>,
    contract: Contract,
    faults: Faults,
    validated: BTreeSet<Place>,
    /// Where each Rust type name comes from.
    claimed: BTreeMap<String, Place>,
    /// The shape that each member's schemas have got.
    members: BTreeMap<Vec<Place>, Shape>,
    /// The schemas that are being read, outermost first, and whether each is in a list or map.
    entered: Vec<(Vec<Place>, bool)>,
    /// Copies wait for the originals, so that a copy never names a type.
    originals: VecDeque<Pending<'a>>,
    copies: VecDeque<Pending<'a>>,
    copied: usize,
}

/// How a schema was met again while it was being read.
pub(super) enum Cycle {
    Directly,
    ThroughAContainer,
}

impl<'a> Lowering<'a> {
    pub(super) fn new(index: &'a Index<'a>, faults: Faults) -> Self {
        let claims = index.definitions().map(|it| (it.naming.rust.clone(), it.node.place.clone()));
        let mut lowering = Self {
            index,
            contract: Contract::default(),
            faults,
            validated: BTreeSet::new(),
            claimed: claims.collect(),
            members: BTreeMap::new(),
            entered: Vec::new(),
            originals: VecDeque::new(),
            copies: VecDeque::new(),
            copied: 0,
        };
        for (wanted, definition) in index.renamed() {
            lowering.note_clash(wanted, &definition.naming.rust, &definition.node.place, RUST_NAME);
        }
        lowering
    }

    /// The types and notes, and the faults.
    pub(super) fn finish(self) -> (Contract, Faults) {
        (self.contract, self.faults)
    }

    pub(super) fn index(&self) -> &'a Index<'a> {
        self.index
    }

    pub(super) fn faults(&mut self) -> &mut Faults {
        &mut self.faults
    }

    /// What a ref to the definition of this Rust name stands for, once that is known.
    pub(super) fn definition_of(&self, rust: &str) -> Option<&Shape> {
        self.contract.definitions.get(rust)
    }

    /// A definition that has no type of its own becomes an alias.
    pub(super) fn set_definition(&mut self, definition: &Definition<'a>, shape: &Shape) {
        let Definition { naming, node } = definition;
        if shape.name() != Some(&naming.rust) {
            self.define(naming.clone(), node, Kind::Alias(shape.clone()), Rules::new());
        }
        self.contract.definitions.insert(naming.rust.clone(), shape.clone());
    }

    /// Notes the faults of the schema at `node`, and of all that it refers to.
    pub(super) fn validate(&mut self, node: &Node<'a>) {
        validate::schema(self.index, node, &mut self.validated, &mut self.faults);
    }

    pub(super) fn note(&mut self, place: &Place, note: String) {
        self.contract.notes.insert(place.clone(), note);
    }

    fn note_clash(&mut self, wanted: &str, got: &str, place: &Place, key: &str) {
        if wanted != got {
            let note = format!("`{wanted}` is taken, so this is `{got}`; `{key}` sets a name");
            self.note(place, note);
        }
    }

    /// A Rust name of its own for each wanted name, wire name and place. `key` is how a contract's
    /// author chooses another.
    pub(super) fn names(&mut self, wanted: &[(String, &str, &Place)], key: &str) -> Vec<String> {
        let pairs: Vec<_> = wanted.iter().map(|(rust, wire, _)| (rust.clone(), *wire)).collect();
        let names = names::distinct(&pairs);
        for ((rust, _, place), name) in wanted.iter().zip(&names) {
            self.note_clash(rust, name, place, key);
        }
        names
    }

    /// Takes a type name for `place`, and says whether the type is new. A definition has its own.
    pub(super) fn claim(&mut self, naming: &Naming, place: &Place) -> (Naming, bool) {
        if !naming.inline {
            return (naming.clone(), true);
        }
        let is_free = |name: &String| self.claimed.get(name).is_none_or(|other| other == place);
        let rust = names::numbered(&naming.rust).find(is_free).unwrap_or_default();
        let is_new = self.claimed.insert(rust.clone(), place.clone()).is_none();
        self.note_clash(&naming.rust, &rust, place, RUST_NAME);
        (Naming { rust, ..naming.clone() }, is_new)
    }

    pub(super) fn enqueue(&mut self, naming: &Naming, node: &Node<'a>, job: Job<'a>) -> Shape {
        if naming.copied && self.copied >= MAX_COPIED_TYPES {
            let why = format!("the contract's merges give more than {MAX_COPIED_TYPES} types");
            return self.kept_whole(&Merged::of(self.index, node, &[]), &why);
        }
        let (naming, is_new) = self.claim(naming, &node.place);
        let shape = Shape::plain(Form::Named(naming.rust.clone()));
        if is_new {
            self.copied += usize::from(naming.copied);
            let queue = if naming.copied { &mut self.copies } else { &mut self.originals };
            queue.push_back((naming, node.clone(), job));
        }
        shape
    }

    pub(super) fn next_job(&mut self) -> Option<Pending<'a>> {
        self.originals.pop_front().or_else(|| self.copies.pop_front())
    }

    pub(super) fn define(&mut self, naming: Naming, node: &Node<'a>, kind: Kind, rules: Rules) {
        let Naming { rust, label, module, inline, .. } = naming;
        // A definition speaks for its type, even if that stands further inside it.
        let node = self.index.named(&rust).filter(|_| !inline).map_or(node, |it| &it.node);
        let docs = node.docs();
        let place = node.place.clone();
        let deprecated = node.deprecation().filter(|_| !inline);
        let def = TypeDef { label, module, docs, place, inline, deprecated, rules, kind };
        self.contract.types.insert(rust, def);
    }

    /// Any JSON, for a schema that has no faithful Rust form.
    pub(super) fn kept_whole(&mut self, schema: &Merged<'a>, why: &str) -> Shape {
        self.note(&schema.head().place, format!("this stays JSON, since {why}"));
        Shape { rules: schema.all_rules(self.index), ..Shape::plain(Form::Any) }
    }

    /// The shape of a member that all of `first` and `more` describe. A copy takes the shape that
    /// those already have, which also ends the merging of recursive types.
    pub(super) fn member_shape(
        &mut self,
        first: &Node<'a>,
        more: &[Node<'a>],
        naming: &Naming,
    ) -> Shape {
        let places: BTreeSet<_> = more.iter().chain([first]).map(|it| it.place.clone()).collect();
        let places = Vec::from_iter(places);
        let naming = naming.copy_if(!more.is_empty());
        if let Some(shape) = self.members.get(&places).filter(|_| naming.copied) {
            return shape.clone();
        }
        let shape = self.shape_of_all(first, more, &naming);
        self.members.entry(places).or_insert_with(|| shape.clone());
        shape
    }

    /// Runs `read`, unless the schemas at `places` are being read already.
    pub(super) fn enter(
        &mut self,
        places: Vec<Place>,
        in_a_container: bool,
        read: impl FnOnce(&mut Self) -> Shape,
    ) -> Result<Shape, Cycle> {
        let entry = (places, in_a_container);
        if let Some(at) = self.entered.iter().position(|other| *other == entry) {
            let contained = self.entered[at..].iter().any(|(_, contained)| *contained);
            return Err(if contained { Cycle::ThroughAContainer } else { Cycle::Directly });
        }
        self.entered.push(entry);
        let shape = read(self);
        self.entered.pop();
        Ok(shape)
    }

    pub(super) fn depth(&self) -> usize {
        self.entered.len()
    }
}
