//! Narrows a contract to one protocol version.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::model::{CAPABILITIES, Contract, Protocol, Shape};

impl Contract {
    /// The protocol versions that the methods name, oldest first.
    pub(crate) fn protocols(&self) -> BTreeSet<&Protocol> {
        self.methods.values().map(|method| &method.since).collect()
    }

    /// The protocol that a user means by `asked`.
    pub(crate) fn protocol(&self, asked: &str) -> Result<Protocol> {
        let known = self.protocols();
        let found = Protocol::parse(asked).and_then(|asked| {
            known.iter().find(|protocol| {
                protocol.numbers == asked.numbers
                    && ["", protocol.family()].contains(&asked.family())
            })
        });
        found.map(|protocol| (*protocol).clone()).ok_or_else(|| {
            let names: Vec<_> = known.iter().map(|protocol| protocol.name.as_str()).collect();
            Error::new(
                "--protocol",
                format!("the contract has no protocol `{asked}`"),
                format!("choose from {}, in full or from the `v` on", names.join(", ")),
            )
        })
    }

    /// Keeps what exists in the protocol that a user has `asked` for, if any.
    pub(crate) fn narrow(&mut self, asked: Option<&str>) -> Result<()> {
        let protocol = asked.map(|asked| self.protocol(asked)).transpose()?;
        if let Some(protocol) = protocol.filter(|protocol| self.goes_beyond(protocol)) {
            self.keep(&protocol);
        }
        Ok(())
    }

    /// Whether some method came after `protocol`.
    pub(crate) fn goes_beyond(&self, protocol: &Protocol) -> bool {
        self.methods.values().any(|method| method.since.numbers > protocol.numbers)
    }

    /// Keeps the methods that exist in `protocol`, and the types that they reach.
    pub(crate) fn keep(&mut self, protocol: &Protocol) {
        self.methods.retain(|_, method| method.since.numbers <= protocol.numbers);
        let mut pending: Vec<&str> = Vec::new();
        for method in self.methods.values() {
            pending.push(&method.params);
            pending.extend(method.exact.as_deref());
            pending.extend(method.result.iter().flat_map(Shape::mentions));
            if method.capability.is_some() {
                pending.push(CAPABILITIES);
            }
        }
        pending
            .extend(self.errors.values().flat_map(|error| &error.data).flat_map(Shape::mentions));
        let mut reached = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if let Some(def) = self.types.get(name).filter(|_| reached.insert(name.to_owned())) {
                pending.extend(def.shapes().into_iter().flat_map(Shape::mentions));
            }
        }
        self.types.retain(|name, _| reached.contains(name));
        self.definitions.retain(|name, _| reached.contains(name));
    }
}
