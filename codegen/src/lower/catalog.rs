//! The methods and errors of the OpenRPC catalog.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::lowering::Lowering;
use super::merged::{Declarations, Declared};
use super::node::{Node, RUST_NAME};
use super::refs::Naming;
use super::rules::canonical;
use crate::error::Result;
use crate::model::{
    Choice, Contract, Direction, ErrorDef, Kind, Method, Protocol, Rules, Shape, Union, Variant,
};
use crate::names;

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

/// The Rust names of a params type and of its discriminator's union.
type ParamsNames = (String, Option<String>);
/// The wire facts of each params type, to compare the methods that share one.
type SharedParams = BTreeMap<String, (Value, ParamsNames)>;

fn direction(method: &Node<'_>) -> Result<Direction> {
    let stated = method.need("x-bma-direction")?;
    let known = Direction::ALL.into_iter().find(|known| stated.value == known.as_str());
    known.ok_or_else(|| stated.unexpected(&Direction::ALL.map(Direction::as_str).join(" or ")))
}

fn since(method: &Node<'_>) -> Result<Protocol> {
    let stated = method.need("x-bma-since")?;
    Protocol::parse(stated.text()?)
        .ok_or_else(|| stated.unexpected("a protocol name that ends like `v1` or `v1.1`"))
}

/// Its types go to the lowering, as do its faults.
pub(super) struct Catalog<'l, 'a> {
    types: &'l mut Lowering<'a>,
    /// Only its version, methods and errors are filled in.
    contract: Contract,
    shared: SharedParams,
}

impl<'l, 'a> Catalog<'l, 'a> {
    /// A contract with the version, the methods and the errors at `root`, and no types yet.
    pub(super) fn read(types: &'l mut Lowering<'a>, root: &Node<'a>) -> Contract {
        let mut catalog =
            Self { types, contract: Contract::default(), shared: SharedParams::new() };
        catalog.all(root);
        catalog.contract
    }

    fn checked<T>(&mut self, result: Result<T>) -> Option<T> {
        self.types.faults().note(result)
    }

    fn all(&mut self, root: &Node<'a>) {
        let version = root.need("info").and_then(|info| info.need("version")?.text());
        self.contract.version = self.checked(version).unwrap_or_default().to_owned();
        let errors = root.get("components").map(|all| all.entries("errors"));
        for (name, error) in errors.and_then(|it| self.checked(it)).unwrap_or_default() {
            self.error(name, &error);
        }

        let mut entries = BTreeMap::new();
        let listed = root.need("methods").and_then(|_| root.items("methods"));
        for entry in self.checked(listed).unwrap_or_default() {
            let named =
                self.types.index().entry(entry).and_then(|it| Ok((it.need("name")?.text()?, it)));
            let Some((name, entry)) = self.checked(named) else { continue };
            if let Some(first) = entries.insert(name, entry.clone()) {
                let problem = format!("the method `{name}` is also at {}", first.place.pointer);
                self.types.faults().add(entry.place.error(problem, "keep one of them"));
            }
        }
        let mut taken =
            BTreeMap::from(RESERVED.map(|it| (it.to_owned(), "an item of the bindings")));
        for (name, entry) in entries {
            let Some(method) = self.method(name, &entry) else { continue };
            let spellings = [method.rust.clone(), names::snake(&method.rust)];
            if let Some(other) = spellings.into_iter().find_map(|rust| taken.insert(rust, name)) {
                self.types.faults().add(entry.place.error(
                    format!("`{name}` and `{other}` would both be named `{}` in Rust", method.rust),
                    format!("give the newer one another name with `{RUST_NAME}`"),
                ));
            }
            self.contract.methods.insert(name.to_owned(), method);
        }
    }

    fn checked_shape(&mut self, schema: &Node<'a>, naming: &Naming) -> Shape {
        self.types.validate(schema);
        self.types.shape(schema, naming)
    }

    fn error(&mut self, name: &str, node: &Node<'a>) -> Option<()> {
        let code = node.need("code");
        let code = code.and_then(|it| it.value.as_i64().ok_or_else(|| it.unexpected("an integer")));
        let code = self.checked(code);
        let message = self.checked(node.need("message").and_then(|message| message.text()));
        let naming =
            Naming::in_catalog(format!("{}Data", names::pascal(name)), format!("{name}.data"));
        // OpenRPC allows any value as `data`; this format puts a schema there.
        let data = node.get("data").filter(Node::gives_a_form);
        let error = ErrorDef {
            place: node.place.clone(),
            deprecated: node.deprecation(),
            data: data.map(|schema| self.checked_shape(&schema, &naming)),
            code: code?,
            message: message?.to_owned(),
        };
        self.contract.errors.insert(name.to_owned(), error);
        Some(())
    }

    /// Nothing if the method has faults, all of which are noted first.
    fn method(&mut self, name: &str, node: &Node<'a>) -> Option<Method> {
        let [_, channel, capability, idempotent_by] =
            [RUST_NAME, "x-bma-channel", "x-bma-capability", "x-bma-idempotent-by"]
                .map(|key| self.checked(node.text_at(key)).flatten().map(str::to_owned));
        let rust = names::pascal(node.naming(name));
        let direction = self.checked(direction(node));
        let since = self.checked(since(node));
        let params = self.params(name, &rust, node);
        let result = self.result(name, &rust, node);
        let params = self.checked(params);
        let result = self.checked(result);
        let listed = self.checked(node.items("errors")).unwrap_or_default();
        let errors = listed.into_iter().filter_map(|it| self.listed_error(name, it)).collect();
        let (params, exact) = params?;
        Some(Method {
            docs: node.docs(),
            place: node.place.clone(),
            deprecated: node.deprecation(),
            direction: direction?,
            since: since?,
            result: result?,
            rules: (node.value.as_object().into_iter().flatten())
                .filter(|(key, _)| key.starts_with("x-bma-") && !KNOWN_KEYS.contains(&key.as_str()))
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            rust,
            channel,
            capability,
            idempotent_by,
            params,
            exact,
            errors,
        })
    }

    /// The name of an error that `method` lists.
    fn listed_error(&mut self, method: &str, listed: Node<'a>) -> Option<String> {
        let error = self.checked(self.types.index().entry(listed))?;
        let name = match error.place.pointer.strip_prefix("/components/errors/") {
            Some(name) => name.replace("~1", "/").replace("~0", "~"),
            None => format!("{method}.{}", error.value["code"]),
        };
        if !self.contract.errors.contains_key(&name) {
            self.error(&name, &error)?;
        }
        Some(name)
    }

    fn result(&mut self, name: &str, rust: &str, node: &Node<'a>) -> Result<Option<Shape>> {
        let kind = node.need("x-bma-kind")?;
        match kind.text()? {
            "notification" => Ok(None),
            "request" => {
                let schema = self.types.index().entry(node.need("result")?)?.need("schema")?;
                let rust = format!("{}Result", names::stem(rust));
                let naming = Naming::in_catalog(rust, format!("{name}.result"));
                Ok(Some(self.checked_shape(&schema, &naming)))
            }
            _ => Err(kind.unexpected("request or notification")),
        }
    }

    fn param(&mut self, listed: Node<'a>) -> Result<(&'a str, Declared<'a>)> {
        let entry = self.types.index().entry(listed)?;
        let schema = entry.need("schema")?;
        self.types.validate(&schema);
        self.checked(entry.text_at(RUST_NAME));
        let required = match entry.get("required") {
            Some(flag) => flag.value.as_bool().ok_or_else(|| flag.unexpected("true or false"))?,
            None => false,
        };
        let name = entry.need("name")?.text()?;
        Ok((name, Declared { schemas: vec![schema], entry, owner: None, required }))
    }

    /// Defines the params type and the discriminator's union.
    fn params(&mut self, method: &str, rust: &str, node: &Node<'a>) -> Result<ParamsNames> {
        if let Some(structure) = node.get("paramStructure").filter(|it| it.value == "by-position") {
            self.types.faults().add(structure.unexpected("by-name"));
        }
        let mut declarations = Declarations::new();
        let mut facts = Map::new();
        for listed in node.items("params")? {
            let param = self.param(listed);
            let Some((name, param)) = self.checked(param) else { continue };
            let schemas = param.schemas.iter().map(|schema| canonical(self.types.index(), schema));
            if facts
                .insert(name.to_owned(), schemas.chain([param.required.into()]).collect())
                .is_some()
            {
                let problem = format!("`{method}` has the param `{name}` twice");
                self.types.faults().add(param.entry.place.error(problem, "keep one of them"));
            }
            declarations.insert(name, param);
        }
        let (wanted, label) = match node.text_at(PARAMS_TYPE)? {
            Some(chosen) => (names::pascal(chosen), chosen.to_owned()),
            None => (format!("{}Params", names::stem(rust)), format!("{method}.params")),
        };
        let facts = Value::Array(vec![facts.into(), node.value[DISCRIMINATOR].clone()]);
        match self.shared.get(&wanted) {
            Some((earlier, names)) if *earlier == facts => return Ok(names.clone()),
            Some(_) => {
                return Err(node.place.error(
                    format!("`{method}` shares `{wanted}` with a method that has other params"),
                    format!("make the params alike, or choose another `{PARAMS_TYPE}`"),
                ));
            }
            None => {}
        }
        let (owner, _) = self.types.claim(&Naming::in_catalog(wanted.clone(), label), &node.place);
        let exact = node.get(DISCRIMINATOR).map(|it| self.exact(&it, &owner, &declarations));
        let names = (owner.rust.clone(), exact.and_then(|exact| self.checked(exact)));
        self.shared.insert(wanted, (facts, names.clone()));
        let kind = Kind::Object(self.types.members(declarations, &owner));
        self.types.define(owner, &Node { value: &Value::Null, ..node.clone() }, kind, Rules::new());
        Ok(names)
    }

    /// Defines the union of the discriminator at `node`, and gives its name.
    fn exact(
        &mut self,
        node: &Node<'a>,
        owner: &Naming,
        params: &Declarations<'a>,
    ) -> Result<String> {
        let mut variants = BTreeMap::new();
        let mapping = node.entries("mapping")?;
        let wanted = mapping.iter().map(|(tag, it)| (names::pascal(tag), *tag, &it.place));
        let names = self.types.names(&wanted.collect::<Vec<_>>(), "a different value");
        for ((tag, reference), rust) in mapping.into_iter().zip(names) {
            let target = self.checked(self.types.index().target(&reference));
            let Some(target) = target.and(self.types.index().definition(&reference)) else {
                continue;
            };
            self.types.validate(&target.node);
            let shape = self.types.definition(&target);
            let place = reference.place;
            variants.insert(
                rust,
                Variant { tag: tag.into(), shape, boxed: false, place, deprecated: None },
            );
        }
        let param = |key| {
            let name = node.need(key)?;
            let known = Some(name.text()?).filter(|name| params.contains_key(name));
            known.map(str::to_owned).ok_or_else(|| name.unexpected("the name of a param"))
        };
        let by = param("propertyName")?;
        let of = param("param")?;
        let naming =
            owner.inner(&format!("Exact{}", names::pascal(&of)), &format!(".{of} (exact)"));
        let (naming, _) = self.types.claim(&naming, &node.place);
        let rust = naming.rust.clone();
        let choice = Choice::Sibling { owner: owner.rust.clone(), by, of };
        self.types.define(naming, node, Kind::Union(Union { choice, variants }), Rules::new());
        Ok(rust)
    }
}
