//! Works out which methods carry a value, and which end reads it.

use std::collections::{BTreeMap, BTreeSet};

use super::End;
use super::change::Subject;
use crate::model::{Contract, Direction, Shape};

#[derive(Clone, Default)]
pub(super) struct Reach {
    pub(super) methods: BTreeSet<String>,
    pub(super) readers: BTreeSet<End>,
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
            for (name, def) in &contract.types {
                flow.holds_types(
                    Subject::Type(name.clone()),
                    def.shapes().into_iter().flat_map(Shape::mentions),
                );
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
        flow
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
            let found = known.unwrap_or(&node.own);
            reach.methods.extend(found.methods.iter().cloned());
            reach.readers.extend(&found.readers);
            if known.is_none() {
                pending.extend(node.holders.iter().filter(|holder| seen.insert(**holder)));
            }
        }
        self.known.insert(start, reach.clone());
        reach
    }
}
