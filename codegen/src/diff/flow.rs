//! Works out which methods carry a value, and which end reads it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

use super::change::Subject;
use crate::model::{Choice, Contract, Direction, Kind, Shape, TypeDef, Union, Variant};

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum End {
    /// The end that runs the agent.
    Executor,
    /// The end that sends turns.
    Harness,
}

impl End {
    pub(super) fn peer(self) -> Self {
        if self == Self::Executor { Self::Harness } else { Self::Executor }
    }
}

#[derive(Clone, Default)]
pub(super) struct Reach {
    pub(super) methods: BTreeSet<String>,
    pub(super) readers: BTreeSet<End>,
}

impl Reach {
    pub(super) fn add(&mut self, other: &Self) {
        self.methods.extend(other.methods.iter().cloned());
        self.readers.extend(&other.readers);
    }
}

/// The labels of the definitions that the rules of `def` refer to, where no Rust type does.
fn referred_to_by_rules(def: &TypeDef) -> Vec<&str> {
    let layers = def.shapes().into_iter().flat_map(Shape::layers);
    let rules = layers.flat_map(|layer| &layer.rules).chain(&def.rules);
    let mut pending: Vec<(&str, &Value)> = rules.map(|(key, value)| (&**key, value)).collect();
    let mut labels = Vec::new();
    while let Some((key, value)) = pending.pop() {
        labels.extend(value.as_str().filter(|_| key == "$ref"));
        pending.extend(value.as_array().into_iter().flatten().map(|item| ("", item)));
        pending.extend(value.as_object().into_iter().flatten().map(|(key, it)| (&**key, it)));
    }
    labels
}

/// The variants of the union `exact` that `loose` is a looser form of: it is an object whose member
/// of the tag's name lists most of the tags.
fn loosened<'c>(
    contract: &Contract,
    loose: &TypeDef,
    exact: &'c Union,
) -> Option<Vec<&'c Variant>> {
    let (Kind::Object(members), Choice::Tag(by)) = (&loose.kind, &exact.choice) else {
        return None;
    };
    let Kind::Enum(values) = contract.kind(&members.get(by)?.shape)? else { return None };
    let is_listed = |it: &&Variant| it.tag.as_str().is_some_and(|tag| values.contains_key(tag));
    let listed: Vec<_> = exact.variants.values().filter(is_listed).collect();
    (2 * listed.len() > exact.variants.len()).then_some(listed)
}

/// Who refers to whom, in the old contract or the new.
#[derive(Default)]
pub(super) struct Flow {
    numbers: BTreeMap<Subject, usize>,
    nodes: Vec<Node>,
    known: BTreeMap<usize, Reach>,
}

#[derive(Default)]
struct Node {
    holders: Vec<usize>,
    /// What this node adds by itself, as a method's call or answer.
    own: Reach,
}

impl Flow {
    pub(super) fn new(contracts: [&Contract; 2]) -> Self {
        let mut flow = Self::default();
        for contract in contracts {
            let by_label: BTreeMap<_, _> =
                contract.types.iter().map(|(name, it)| (&*it.label, &**name)).collect();
            for (name, def) in &contract.types {
                let by_rules =
                    referred_to_by_rules(def).into_iter().filter_map(|it| by_label.get(it));
                let held =
                    def.shapes().into_iter().flat_map(Shape::mentions).chain(by_rules.copied());
                flow.holds_types(Subject::Type(name.clone()), held);
            }
            for (name, error) in &contract.errors {
                flow.holds_types(
                    Subject::Error(name.clone()),
                    error.data.iter().flat_map(Shape::mentions),
                );
            }
            for (name, method) in &contract.methods {
                let params = method.exact.iter().chain([&method.params]).map(String::as_str);
                let call = flow.holds_types(Subject::Call(name.clone()), params);
                let answer = flow.holds_types(
                    Subject::Answer(name.clone()),
                    method.result.iter().flat_map(Shape::mentions),
                );
                for error in &method.errors {
                    let error = flow.number(Subject::Error(error.clone()));
                    flow.nodes[error].holders.push(answer);
                }
                for (way, server) in
                    [(Direction::ToExecutor, End::Executor), (Direction::ToHarness, End::Harness)]
                {
                    for (node, reader) in [(call, server), (answer, server.peer())] {
                        flow.nodes[node].own.methods.insert(name.clone());
                        flow.nodes[node]
                            .own
                            .readers
                            .extend(method.direction.includes(way).then_some(reader));
                    }
                }
            }
        }
        for contract in contracts {
            flow.add_loose_forms(contract);
        }
        flow
    }

    /// A union that no method refers to travels in its closest looser form, and some of its
    /// variants in any other.
    fn add_loose_forms(&mut self, contract: &Contract) {
        for (name, def) in &contract.types {
            let Kind::Union(exact) = &def.kind else { continue };
            if !self.reach(&Subject::Type(name.clone())).methods.is_empty() {
                continue;
            }
            let forms = contract.types.iter();
            let forms: Vec<_> = forms
                .filter_map(|(form, it)| Some((form, loosened(contract, it, exact)?)))
                .collect();
            let most = forms.iter().map(|(_, listed)| listed.len()).max();
            for (form, listed) in &forms {
                let whole = (Some(listed.len()) == most).then_some(name.as_str());
                let parts = listed.iter().flat_map(|variant| variant.shape.mentions());
                self.holds_types(Subject::Type((*form).clone()), parts.chain(whole));
            }
        }
        self.known.clear();
    }

    fn number(&mut self, subject: Subject) -> usize {
        *self.numbers.entry(subject).or_insert_with(|| {
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        })
    }

    fn holds_types<'n>(&mut self, holder: Subject, types: impl Iterator<Item = &'n str>) -> usize {
        let holder = self.number(holder);
        for name in types {
            let held = self.number(Subject::Type(name.to_owned()));
            self.nodes[held].holders.push(holder);
        }
        holder
    }

    pub(super) fn reach(&mut self, subject: &Subject) -> Reach {
        let start = self.number(subject.clone());
        let mut reach = Reach::default();
        let mut seen = BTreeSet::from([start]);
        let mut pending = vec![start];
        while let Some(number) = pending.pop() {
            let node = &self.nodes[number];
            let known = self.known.get(&number);
            reach.add(known.unwrap_or(&node.own));
            if known.is_none() {
                pending.extend(node.holders.iter().filter(|holder| seen.insert(**holder)));
            }
        }
        self.known.insert(start, reach.clone());
        reach
    }
}
