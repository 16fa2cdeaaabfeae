//! Turns the model into Rust source files.

mod cases;
mod docs;
mod enums;
mod fields;
mod methods;
mod patterns;
mod shapes;
mod structs;
mod stubs;
mod support;
mod tuples;
mod unions;
mod validation;
mod views;

use std::collections::BTreeMap;
use std::io::Write as _;

use proc_macro2::{Literal, Span, TokenStream};
use quote::{ToTokens, quote};
use serde_json::Value;

use self::docs::Docs;
use self::validation::Validator;
use crate::error::{Error, Result, printable};
use crate::model::{Contract, Direction, Kind, TypeDef};
use crate::output::Files;

const WAYS: [Direction; 2] = [Direction::ToExecutor, Direction::ToHarness];

/// `name` comes from `names`, which makes identifiers only.
fn ident(name: &str) -> syn::Ident {
    syn::Ident::new(name, Span::call_site())
}

fn optional(value: Option<impl ToTokens>) -> TokenStream {
    value.map_or(quote!(None), |value| quote!(Some(#value)))
}

fn literal(value: &Value) -> TokenStream {
    match (value, value.as_i64().map(Literal::i64_unsuffixed)) {
        (Value::String(text), _) => quote!(#text),
        (Value::Bool(flag), _) => quote!(#flag),
        (_, number) => quote!(#number),
    }
}

/// A contract as Rust, and what its user should know of it.
#[derive(Debug)]
pub(crate) struct Bindings {
    pub(crate) files: Files,
    pub(crate) notes: Vec<String>,
}

impl Bindings {
    pub(crate) fn new(contract: &Contract, digest: &str) -> Result<Self> {
        let mut files = emit(contract)?;
        files.add_digest(digest);
        let of_the_model = contract.notes.iter().map(|(place, note)| (place, note.as_str()));
        let notes = of_the_model
            .chain(validation::notes(contract))
            .map(|(place, note)| printable(&format!("{place}: {note}")));
        Ok(Self { files, notes: notes.collect() })
    }

    pub(crate) fn print_notes(&self) {
        let mut stderr = std::io::stderr().lock();
        // A reader that has left is no reason to fail.
        let _ = self.notes.iter().try_for_each(|note| writeln!(stderr, "note: {note}"));
    }
}

fn emit(contract: &Contract) -> Result<Files> {
    let mut files = Files::default();
    let validator = Validator::new(contract);
    let mut modules = BTreeMap::<&str, TokenStream>::new();
    for (name, def) in &contract.types {
        let module = modules.entry(&def.module).or_default();
        module.extend(type_def(contract, name, def));
        module.extend(validator.method(name, def));
    }
    let names: Vec<_> = modules.keys().map(|name| ident(name)).collect();
    let index = quote! {
        //! One type per definition of the contract, and one for each method's params.
        #(mod #names;)*
        #(pub use self::#names::*;)*
    };
    files.add_rust("types/mod.rs", &pretty(index)?);
    for (name, items) in modules {
        let module = quote!(use super::super::{support, types, validation}; #items);
        files.add_rust(&format!("types/{name}.rs"), &pretty(module)?);
    }

    let cases = cases::markers(contract);
    if let Some(cases) = &cases {
        files.add_rust("cases.rs", &pretty(cases.clone())?);
    }

    let results = methods::result_types(contract);
    let messages = WAYS.map(|way| methods::message_enum(contract, way));
    let messages = quote! {
        use std::fmt;
        use serde::{Deserialize, Deserializer, Serialize, Serializer};
        use serde_json::Value;

        use super::stubs::Refusal;
        use super::support::{self, Message};
        #(#messages)*
    };
    let gate = stubs::capability_gate(contract);
    let ends = WAYS.map(|way| stubs::end(contract, &results, way));
    for (path, template, items) in [
        ("mod.rs", "", root(contract, cases.is_some())),
        ("messages.rs", "", messages),
        ("support.rs", &*support::template(contract), quote!()),
        (
            "methods.rs",
            include_str!("../../templates/methods.rs"),
            methods::markers(contract, &results, &validator),
        ),
        (
            "capability.rs",
            include_str!("../../templates/capability.rs"),
            methods::descriptor(contract),
        ),
        ("stubs.rs", include_str!("../../templates/stubs.rs"), quote!(#gate #(#ends)*)),
        ("validation.rs", include_str!("../../templates/validation.rs"), quote!()),
        ("views.rs", "", views::module(contract)),
    ] {
        let template: TokenStream = template.replace('\r', "").parse().map_err(not_rust)?;
        files.add_rust(path, &pretty(quote!(#template #items))?);
    }
    Ok(files)
}

/// No inner attributes here, so that `include!` can take the file.
fn root(contract: &Contract, has_cases: bool) -> TokenStream {
    let version = &contract.version;
    // What a contract leaves unused, and what its names and sizes provoke, is no fault of the user's.
    let lints = quote! {
        #[rustfmt::skip]
        #[allow(dead_code, unused_imports, unused_variables, unreachable_pub, non_camel_case_types, deprecated)]
        #[allow(clippy::style, clippy::complexity, clippy::pedantic, clippy::large_enum_variant)]
    };
    let cases = has_cases.then(|| quote!(#lints pub mod cases;));
    quote! {
        #lints pub mod capability;
        #cases
        #lints mod messages;
        #lints pub mod methods;
        #lints pub mod stubs;
        #lints mod support;
        #lints pub mod types;
        #lints pub mod validation;
        #lints pub mod views;

        #[allow(unused_imports)]
        pub use self::messages::{ToExecutor, ToHarness};

        /// The revision of the contract that these bindings come from.
        #[allow(dead_code)]
        pub const CONTRACT_VERSION: &str = #version;
    }
}

fn type_def(contract: &Contract, name: &str, def: &TypeDef) -> TokenStream {
    let docs = Docs::of(&def.docs, &format!("The contract's `{}`.", def.label))
        .with_rules(&def.rules, "it")
        .deprecated(&def.deprecated);
    match &def.kind {
        Kind::Object(members) => structs::object(contract, name, &docs, members),
        Kind::Enum(values) => enums::strings(name, &docs, values),
        Kind::Codes(values) => enums::codes(name, &docs, values),
        Kind::Union(union) => unions::union(contract, name, &docs, union),
        Kind::Tuple { items, rest } => tuples::tuple(contract, name, &docs, items, rest.as_ref()),
        Kind::Alias(shape) => {
            let name = ident(name);
            let docs = docs.with_shape(shape);
            let target = shapes::rust_type(shape, &quote!(types));
            quote!(#docs pub type #name = #target;)
        }
    }
}

fn not_rust(error: impl std::fmt::Display) -> Error {
    Error::new(
        "bma-codegen",
        format!("the output is not Rust: {error}"),
        "please report this, with the contract",
    )
}

/// Formats `tokens`, with a blank line after each item so that a diff reads well.
fn pretty(tokens: TokenStream) -> Result<String> {
    let source = prettyplease::unparse(&syn::parse2(tokens).map_err(not_rust)?);
    Ok(source
        .replace("\n}\n", "\n}\n\n")
        .replace("\n    }\n    ///", "\n    }\n\n    ///")
        .trim_end()
        .to_owned())
}
