//! The methods and errors of the OpenRPC catalog.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::Lowering;
use super::node::{Node, RUST_NAME};
use super::objects::{Declarations, Declared};
use super::refs::Naming;
use super::rules::canonical;
use crate::error::{Error, Result};
use crate::model::{
    Choice, Contract, Direction, ErrorDef, Kind, Method, Protocol, Rules, Shape, Union, Variant,
};
use crate::names::{self, Scope};

const DISCRIMINATOR: &str = "x-bma-params-discriminator";
const PARAMS_TYPE: &str = "x-bma-params-type";
const KNOWN_KEYS: [&str; 8] = [
    "x-bma-capability",
    "x-bma-channel",
    "x-bma-direction",
    "x-bma-idempotent-by",
    "x-bma-kind",
    "x-bma-since",
    DISCRIMINATOR,
    PARAMS_TYPE,
];
/// What the `methods` module defines beside the markers.
const RESERVED: [&str; 9] = [
    "Direction",
    "ErrorInfo",
    "ExecutorServes",
    "HarnessServes",
    "Kind",
    "Method",
    "MethodInfo",
    "Notification",
    "Request",
];

/// The wire facts of each params type, to compare the methods that share one.
type SharedParams = BTreeMap<String, Value>;

fn naming(rust: String, label: String) -> Naming {
    Naming { rust, label, module: "params".to_owned(), inline: true }
}

impl<'a> Lowering<'a> {
    /// The contract without its types, which are still being collected.
    pub(super) fn catalog(&mut self, path: &str) -> Result<Contract> {
        let root =
            self.index.root(path).ok_or_else(|| Error::new(path, "it is missing", "add it"))?;
        let version = root.need("info")?.need("version")?.text()?.to_owned();
        let mut contract = Contract { version, ..Contract::default() };
        for (name, error) in
            root.get("components").map_or(Ok(Vec::new()), |all| all.entries("errors"))?
        {
            contract.errors.insert(name.to_owned(), self.error(name, &error)?);
        }

        root.need("methods")?;
        let mut entries = BTreeMap::new();
        for entry in root.items("methods")? {
            let entry = self.index.entry(entry)?;
            let name = entry.need("name")?.text()?;
            if let Some(first) = entries.insert(name, entry.clone()) {
                let problem = format!("the method `{name}` is also at {}", first.place.pointer);
                return Err(entry.place.error(problem, "keep one of them"));
            }
        }
        let (mut scope, mut shared) = (Scope::default(), SharedParams::new());
        for name in RESERVED {
            scope.claim(name, "an item of the bindings", &root.place, RUST_NAME)?;
        }
        for (name, entry) in entries {
            let method = self.method(name, &entry, &mut shared, &mut contract.errors)?;
            scope.claim(&method.rust, name, &entry.place, RUST_NAME)?;
            scope.claim(&names::snake(&method.rust), name, &entry.place, RUST_NAME)?;
            contract.methods.insert(name.to_owned(), method);
        }
        Ok(contract)
    }

    fn error(&mut self, name: &str, node: &Node<'a>) -> Result<ErrorDef> {
        let code = node.need("code")?;
        let data = naming(format!("{}Data", names::pascal(name)), format!("{name}.data"));
        // OpenRPC allows any value as `data`; this format puts a schema there.
        let schema = node.get("data").filter(Node::gives_a_form);
        Ok(ErrorDef {
            place: node.place.clone(),
            code: code.value.as_i64().ok_or_else(|| code.unexpected("an integer"))?,
            message: node.need("message")?.text()?.to_owned(),
            data: schema.map(|schema| self.shape(&schema, &data)).transpose()?,
        })
    }

    fn method(
        &mut self,
        name: &str,
        node: &Node<'a>,
        shared: &mut SharedParams,
        errors: &mut BTreeMap<String, ErrorDef>,
    ) -> Result<Method> {
        let rust = names::pascal(node.naming(name)?);
        let direction = node.need("x-bma-direction")?;
        let since = node.need("x-bma-since")?;
        let (params, exact) = self.params(name, &rust, node, shared)?;
        let owned = |key| node.text_at(key).map(|text| text.map(str::to_owned));
        let mut method = Method {
            docs: node.docs(),
            place: node.place.clone(),
            direction: (Direction::ALL.into_iter().find(|known| direction.value == known.as_str()))
                .ok_or_else(|| {
                    direction.unexpected(&Direction::ALL.map(Direction::as_str).join(" or "))
                })?,
            channel: owned("x-bma-channel")?,
            since: Protocol::parse(since.text()?)
                .ok_or_else(|| since.unexpected("a protocol name that ends like `v1` or `v1.1`"))?,
            capability: owned("x-bma-capability")?,
            idempotent_by: owned("x-bma-idempotent-by")?,
            result: self.result(name, &rust, node)?,
            errors: Default::default(),
            rules: (node.value.as_object().into_iter().flatten())
                .filter(|(key, _)| key.starts_with("x-bma-") && !KNOWN_KEYS.contains(&key.as_str()))
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            rust,
            params,
            exact,
        };
        for listed in node.items("errors")? {
            let error = self.index.entry(listed)?;
            let shared_name = error.place.pointer.strip_prefix("/components/errors/");
            let name = match shared_name {
                Some(name) => name.replace("~1", "/").replace("~0", "~"),
                None => format!("{name}.{}", error.need("code")?.value),
            };
            if !errors.contains_key(&name) {
                errors.insert(name.clone(), self.error(&name, &error)?);
            }
            method.errors.insert(name);
        }
        Ok(method)
    }

    fn result(&mut self, name: &str, rust: &str, node: &Node<'a>) -> Result<Option<Shape>> {
        let kind = node.need("x-bma-kind")?;
        match kind.text()? {
            "notification" => Ok(None),
            "request" => {
                let schema = self.index.entry(node.need("result")?)?.need("schema")?;
                let naming =
                    naming(format!("{}Result", names::stem(rust)), format!("{name}.result"));
                self.shape(&schema, &naming).map(Some)
            }
            _ => Err(kind.unexpected("request or notification")),
        }
    }

    /// Defines the params type and the discriminator's union, and gives their names.
    fn params(
        &mut self,
        method: &str,
        rust: &str,
        node: &Node<'a>,
        shared: &mut SharedParams,
    ) -> Result<(String, Option<String>)> {
        if let Some(structure) = node.get("paramStructure").filter(|it| it.value == "by-position") {
            return Err(structure.unexpected("by-name"));
        }
        let owner = match node.text_at(PARAMS_TYPE)? {
            Some(chosen) => naming(names::pascal(chosen), chosen.to_owned()),
            None => naming(format!("{}Params", names::stem(rust)), format!("{method}.params")),
        };
        let (mut declarations, mut facts) = (Declarations::new(), Map::new());
        for entry in node.items("params")? {
            let entry = self.index.entry(entry)?;
            let (name, schema) = (entry.need("name")?.text()?, entry.need("schema")?);
            let required = match entry.get("required") {
                Some(flag) => {
                    flag.value.as_bool().ok_or_else(|| flag.unexpected("true or false"))?
                }
                None => false,
            };
            let fact = Value::Array(vec![required.into(), canonical(self.index, &schema)?]);
            if facts.insert(name.to_owned(), fact).is_some() {
                let problem = format!("`{method}` has the param `{name}` twice");
                return Err(entry.place.error(problem, "keep one of them"));
            }
            declarations.insert(
                name,
                Declared { schema: Some(schema), entry, owner: owner.clone(), required },
            );
        }
        let discriminator = node.get(DISCRIMINATOR);
        let facts = Value::Array(vec![
            facts.into(),
            discriminator.as_ref().map(|it| it.value.clone()).into(),
        ]);
        let exact = discriminator.as_ref().map(|it| exact_naming(it, &owner)).transpose()?;
        let names = (owner.rust.clone(), exact.as_ref().map(|exact| exact.rust.clone()));
        match shared.insert(owner.rust.clone(), facts.clone()) {
            Some(earlier) if earlier == facts => return Ok(names),
            Some(_) => {
                return Err(node.place.error(
                    format!(
                        "`{method}` shares `{}` with a method that has other params",
                        owner.rust
                    ),
                    format!("make the params alike, or choose another `{PARAMS_TYPE}`"),
                ));
            }
            None => {}
        }
        if let Some((discriminator, exact)) = discriminator.zip(exact) {
            self.exact(&discriminator, exact, &owner, &declarations)?;
        }
        self.claim(&owner.rust, &node.place)?;
        let kind = self.members(declarations)?;
        let home = Node { value: &Value::Null, ..node.clone() };
        self.define(owner, &home, kind, Rules::new());
        Ok(names)
    }

    fn exact(
        &mut self,
        node: &Node<'a>,
        naming: Naming,
        owner: &Naming,
        params: &Declarations<'a>,
    ) -> Result<()> {
        let param = |key| {
            let name = node.need(key)?;
            let known = Some(name.text()?).filter(|name| params.contains_key(name));
            known.map(str::to_owned).ok_or_else(|| name.unexpected("the name of a param"))
        };
        let choice = Choice::Sibling {
            owner: owner.rust.clone(),
            by: param("propertyName")?,
            of: param("param")?,
        };
        let (mut scope, mut variants) = (Scope::default(), BTreeMap::new());
        for (tag, reference) in node.entries("mapping")? {
            let rust = names::pascal(tag);
            scope.claim(&rust, tag, &reference.place, "a different value")?;
            let shape = self.definition(self.index.definition(&reference)?)?;
            variants.insert(rust, Variant { tag: tag.into(), shape, boxed: false });
        }
        self.claim(&naming.rust, &node.place)?;
        self.define(naming, node, Kind::Union(Union { choice, variants }), Rules::new());
        Ok(())
    }
}

fn exact_naming(discriminator: &Node<'_>, owner: &Naming) -> Result<Naming> {
    let param = discriminator.need("param")?.text()?;
    Ok(owner.inner(&format!("Exact{}", names::pascal(param)), &format!(".{param} (exact)")))
}
