//! A contract as the generator sees it: wire facts and Rust names, free of spelling and order.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

/// The one type that the generator knows by name: capability paths start there.
pub(crate) const CAPABILITIES: &str = "Capabilities";

/// Keywords that narrow a value without changing its Rust type.
pub(crate) type Rules = BTreeMap<String, Value>;

/// A file and a JSON pointer into it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) file: Arc<str>,
    pub(crate) pointer: String,
}

impl Place {
    pub(crate) fn child(&self, key: &str) -> Self {
        let key = key.replace('~', "~0").replace('/', "~1");
        Self { file: self.file.clone(), pointer: format!("{}/{key}", self.pointer) }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.file, self.pointer)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Contract {
    pub(crate) version: String,
    /// By Rust name.
    pub(crate) types: BTreeMap<String, TypeDef>,
    /// What a ref to each definition stands for, by Rust name.
    pub(crate) definitions: BTreeMap<String, Shape>,
    /// By wire name.
    pub(crate) methods: BTreeMap<String, Method>,
    pub(crate) errors: BTreeMap<String, ErrorDef>,
    /// Where the bindings are less than the schema, and why.
    pub(crate) notes: BTreeMap<Place, String>,
}

impl Contract {
    /// The body of the type that `shape` names.
    pub(crate) fn kind(&self, shape: &Shape) -> Option<&Kind> {
        self.types.get(shape.name()?).map(|def| &def.kind)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Deprecation {
    /// The contract says `deprecated: true`.
    Declared,
    /// It is retired: this revision removed it.
    RemovedIn(String),
}

#[derive(Clone, Debug)]
pub(crate) struct TypeDef {
    /// What the contract's reader calls it: `Ack`, `HostTool.name`, `turn.start.params`.
    pub(crate) label: String,
    pub(crate) module: String,
    pub(crate) docs: String,
    pub(crate) place: Place,
    /// It has no definition of its own, and comes and goes with its owner.
    pub(crate) inline: bool,
    pub(crate) deprecated: Option<Deprecation>,
    pub(crate) rules: Rules,
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Object(BTreeMap<String, Member>),
    Enum(BTreeMap<String, Listed>),
    Codes(BTreeMap<i64, Listed>),
    Union(Union),
    /// A list whose first items have types of their own. With no `rest`, none may follow.
    Tuple {
        items: Vec<Member>,
        rest: Option<Shape>,
    },
    Alias(Shape),
}

impl Kind {
    /// An object's members, or a tuple's items.
    pub(crate) fn members(&self) -> Vec<&Member> {
        match self {
            Self::Object(members) => members.values().collect(),
            Self::Tuple { items, .. } => items.iter().collect(),
            _ => Vec::new(),
        }
    }
}

/// One value of an enum.
#[derive(Clone, Debug)]
pub(crate) struct Listed {
    pub(crate) rust: String,
    pub(crate) docs: String,
    pub(crate) place: Place,
    pub(crate) deprecated: Option<Deprecation>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) rust: String,
    pub(crate) docs: String,
    pub(crate) place: Place,
    pub(crate) required: bool,
    pub(crate) shape: Shape,
    pub(crate) deprecated: Option<Deprecation>,
    /// It is required, and leads back to its owner.
    pub(crate) closes_a_cycle: bool,
    /// It stands for all undeclared members whose names begin with this, and its shape is a map.
    pub(crate) gathers: Option<String>,
    /// What a retired member that was required reads as, from a peer that no longer sends it.
    pub(crate) placeholder: Option<Value>,
}

impl Member {
    pub(crate) fn new(rust: String, place: Place, required: bool, shape: Shape) -> Self {
        Self {
            rust,
            docs: String::new(),
            place,
            required,
            shape,
            deprecated: None,
            closes_a_cycle: false,
            gathers: None,
            placeholder: None,
        }
    }

    /// An object that may be absent is boxed. That keeps its owner small, and lets a later revision
    /// close a cycle through it without changing any field's type.
    pub(crate) fn is_boxed(&self, contract: &Contract) -> bool {
        let is_large = matches!(
            contract.kind(&self.shape),
            Some(Kind::Object(_) | Kind::Union(_) | Kind::Tuple { .. })
        );
        is_large && (!self.required || self.shape.nullable || self.closes_a_cycle)
    }

    /// The value of a required constant, which the bindings write and check by themselves.
    pub(crate) fn fixed(&self) -> Option<&Value> {
        let scalar = matches!(self.shape.form, Form::String | Form::Integer | Form::Boolean);
        let value = self.shape.rules.get("const").filter(|value| can_be_a_tag(value));
        value.filter(|_| self.required && scalar && !self.shape.nullable)
    }
}

pub(crate) fn can_be_a_tag(value: &Value) -> bool {
    value.is_string() || value.is_i64() || value.is_boolean()
}

#[derive(Clone, Debug)]
pub(crate) struct Union {
    pub(crate) choice: Choice,
    /// By Rust name.
    pub(crate) variants: BTreeMap<String, Variant>,
}

impl Union {
    pub(crate) fn has_text_tags(&self) -> bool {
        self.variants.values().all(|variant| variant.tag.is_string())
    }
}

/// What tells a union's variants apart.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Choice {
    /// A constant member of each variant.
    Tag(String),
    /// The kind of JSON value.
    JsonKind,
    /// Nothing but which of them reads the value best.
    BestFit,
    /// The param `by` chooses a closer type for the param `of`, in the params type `owner`.
    Sibling { owner: String, by: String, of: String },
}

#[derive(Clone, Debug)]
pub(crate) struct Variant {
    /// The tag's value; null where no tag chooses.
    pub(crate) tag: Value,
    pub(crate) shape: Shape,
    pub(crate) boxed: bool,
    pub(crate) place: Place,
    pub(crate) deprecated: Option<Deprecation>,
}

impl Variant {
    /// What chooses the variant named `rust`, as the contract spells it.
    pub(crate) fn wire(&self, rust: &str) -> String {
        match &self.tag {
            Value::Null => rust.to_lowercase(),
            Value::String(tag) => tag.clone(),
            other => other.to_string(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) form: Form,
    pub(crate) nullable: bool,
    pub(crate) rules: Rules,
    /// The definition that this shape repeats, so that a change to it is reported there alone.
    pub(crate) origin: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Form {
    Any,
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array(Box<Shape>),
    Map(Box<Shape>),
    Named(String),
}

impl Shape {
    pub(crate) fn plain(form: Form) -> Self {
        Self { form, nullable: false, rules: Rules::new(), origin: None }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        match &self.form {
            Form::Named(name) => Some(name),
            _ => None,
        }
    }

    /// This shape, then its items or values, and so on inwards.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |shape| match &shape.form {
            Form::Array(inner) | Form::Map(inner) => Some(inner),
            _ => None,
        })
    }

    /// The definitions that this shape mentions.
    pub(crate) fn mentions(&self) -> impl Iterator<Item = &str> {
        self.layers().flat_map(|shape| shape.name().into_iter().chain(shape.origin.as_deref()))
    }
}

impl TypeDef {
    pub(crate) fn shapes(&self) -> Vec<&Shape> {
        match &self.kind {
            Kind::Object(members) => members.values().map(|member| &member.shape).collect(),
            Kind::Tuple { items, rest } => items.iter().map(|it| &it.shape).chain(rest).collect(),
            Kind::Union(union) => union.variants.values().map(|variant| &variant.shape).collect(),
            Kind::Alias(shape) => vec![shape],
            Kind::Enum(_) | Kind::Codes(_) => Vec::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Method {
    pub(crate) rust: String,
    pub(crate) docs: String,
    pub(crate) place: Place,
    pub(crate) deprecated: Option<Deprecation>,
    pub(crate) direction: Direction,
    pub(crate) channel: Option<String>,
    pub(crate) since: Protocol,
    pub(crate) capability: Option<String>,
    pub(crate) idempotent_by: Option<String>,
    /// The Rust name of the params type.
    pub(crate) params: String,
    /// The Rust name of the union that a discriminator makes of one param.
    pub(crate) exact: Option<String>,
    /// A notification has none.
    pub(crate) result: Option<Shape>,
    pub(crate) errors: BTreeSet<String>,
    /// `x-bma-*` keys that the generator has no use for, kept for the diff.
    pub(crate) rules: Rules,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToExecutor,
    ToHarness,
    Both,
}

impl Direction {
    pub(crate) const ALL: [Self; 3] = [Self::ToExecutor, Self::ToHarness, Self::Both];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::ToExecutor => "harness-to-executor",
            Self::ToHarness => "executor-to-harness",
            Self::Both => "bidirectional",
        }
    }

    pub(crate) fn includes(self, way: Self) -> bool {
        self == way || self == Self::Both
    }
}

/// A protocol version. The numbers come first, so that versions sort by age.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Protocol {
    pub(crate) numbers: Vec<u32>,
    pub(crate) name: String,
}

impl Protocol {
    /// Reads `v1`, `v1.0` or `some.name.v1.1`.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let (_, digits) = name.rsplit_once('v')?;
        let mut numbers =
            digits.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u32>>>()?;
        while numbers.len() > 1 && numbers.last() == Some(&0) {
            numbers.pop();
        }
        Some(Self { numbers, name: name.to_owned() })
    }

    pub(crate) fn family(&self) -> &str {
        self.name.rsplit_once('v').map_or("", |(family, _)| family)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ErrorDef {
    pub(crate) place: Place,
    pub(crate) code: i64,
    pub(crate) deprecated: Option<Deprecation>,
    pub(crate) message: String,
    pub(crate) data: Option<Shape>,
}
