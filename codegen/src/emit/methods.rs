//! The method markers and table, the message enums, and the capability descriptor.

use proc_macro2::{Literal, TokenStream};
use quote::quote;

use super::docs::Docs;
use super::shapes::rust_type;
use super::validation::Validator;
use super::{ident, optional};
use crate::capabilities;
use crate::model::{CAPABILITIES, Contract, Deprecation, Direction, Form, Method, Shape};

pub(super) fn docs(name: &str, method: &Method) -> Docs {
    let gate = method.capability.as_ref().map(|path| format!(", with the capability `{path}`"));
    let facts = format!("`{name}`, since `{}`{}.", method.since.name, gate.unwrap_or_default());
    Docs::of(&method.docs, "").and_text(&facts).deprecated(&method.deprecated)
}

/// The Rust type of each method's result, in the order of the methods.
pub(super) fn result_types(contract: &Contract) -> Vec<TokenStream> {
    let rust_type = |shape| rust_type(shape, &quote!(super::types));
    contract.methods.values().map(|it| it.result.as_ref().map_or(quote!(()), rust_type)).collect()
}

fn removed_in(deprecation: &Option<Deprecation>) -> TokenStream {
    match deprecation {
        Some(Deprecation::RemovedIn(revision)) => quote!(Some(#revision)),
        _ => quote!(None),
    }
}

fn marker(
    contract: &Contract,
    name: &str,
    method: &Method,
    result: &TokenStream,
    validator: &Validator<'_>,
) -> TokenStream {
    let this = ident(&method.rust);
    let params = ident(&method.params);
    let docs = docs(name, method);
    let direction = ident(&format!("{:?}", method.direction));
    let kind = if method.result.is_some() { quote!(Request) } else { quote!(Notification) };
    let since = &method.since.name;
    let channel = optional(method.channel.as_ref().map(|channel| quote!(#channel)));
    let capability = optional(method.capability.as_ref().map(|path| quote!(Capability(#path))));
    let idempotent_by = optional(method.idempotent_by.as_ref().map(|key| quote!(#key)));
    let errors = (method.errors.iter().filter_map(|name| contract.errors.get(name)))
        .map(|error| Literal::i64_unsuffixed(error.code));
    let removed_in = removed_in(&method.deprecated);
    let params_checks = validator.shape_checks(&Shape::plain(Form::Named(method.params.clone())));
    let result_checks = method.result.as_ref().map(|shape| validator.shape_checks(shape));
    let servers = [
        (Direction::ToExecutor, quote!(ExecutorServes)),
        (Direction::ToHarness, quote!(HarnessServes)),
    ]
    .into_iter()
    .filter_map(|(way, server)| method.direction.includes(way).then_some(server));
    quote! {
        #docs
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct #this {}

        impl Method for #this {
            type Params = super::types::#params;
            type Result = #result;
            const INFO: &'static MethodInfo = &MethodInfo {
                name: #name,
                direction: Direction::#direction,
                kind: Kind::#kind,
                channel: #channel,
                since: #since,
                capability: #capability,
                idempotent_by: #idempotent_by,
                errors: &[#(#errors),*],
                removed_in: #removed_in,
            };

            fn validate_params(value: &Self::Params) -> Result<(), validation::Violation> {
                #params_checks
                Ok(())
            }

            fn validate_result(value: &Self::Result) -> Result<(), validation::Violation> {
                #result_checks
                Ok(())
            }
        }

        impl sealed::Sealed for #this {}
        impl #kind for #this {}
        #(impl #servers for #this {})*
    }
}

pub(super) fn markers(
    contract: &Contract,
    results: &[TokenStream],
    validator: &Validator<'_>,
) -> TokenStream {
    let markers = contract
        .methods
        .iter()
        .zip(results)
        .map(|((name, method), result)| marker(contract, name, method, result, validator));
    let names = contract.methods.values().map(|method| ident(&method.rust));
    let protocols = contract.protocols().into_iter().map(|protocol| &protocol.name);
    let errors = contract.errors.iter().map(|(name, error)| {
        let code = Literal::i64_unsuffixed(error.code);
        let message = &error.message;
        let removed_in = removed_in(&error.deprecated);
        quote!(ErrorInfo { name: #name, code: #code, message: #message, removed_in: #removed_in })
    });
    quote! {
        /// The protocol versions, oldest first.
        pub const PROTOCOLS: &[&str] = &[#(#protocols),*];

        /// Every method, sorted by name.
        pub const TABLE: &[&MethodInfo] = &[#(#names::INFO),*];

        /// Every error, sorted by name.
        pub const ERRORS: &[ErrorInfo] = &[#(#errors),*];

        #(#markers)*
    }
}

pub(super) fn message_enum(contract: &Contract, way: Direction) -> TokenStream {
    let this = ident(&format!("{way:?}"));
    let receiver = if way == Direction::ToExecutor { "an executor" } else { "a harness" };
    let about = Docs::of(
        "",
        &format!(
            "A call that {receiver} receives. As JSON it has the members `method` and `params`."
        ),
    );
    let methods: Vec<_> =
        contract.methods.iter().filter(|(_, method)| method.direction.includes(way)).collect();
    let names: Vec<_> = methods.iter().map(|(name, _)| name).collect();
    let variants: Vec<_> = methods.iter().map(|(_, method)| ident(&method.rust)).collect();
    let params = methods.iter().map(|(_, method)| ident(&method.params));
    let docs = methods.iter().map(|(name, method)| docs(name, method));
    quote! {
        #about
        #[derive(Clone, PartialEq)]
        #[non_exhaustive]
        pub enum #this {
            #(#docs #variants(super::types::#params),)*
            #[doc(hidden)]
            #[non_exhaustive]
            __Unknown(String, Value),
        }

        impl #this {
            /// Reads a call from its method's name and its params as JSON text.
            ///
            /// # Errors
            /// If the params do not fit the method. An unknown method is no error.
            pub fn decode(method: &str, params: &str) -> Result<Self, Refusal> {
                let call = match method {
                    #(#names => serde_json::from_str(params).map(Self::#variants),)*
                    _ => serde_json::from_str(params).map(|params| Self::__Unknown(method.to_owned(), params)),
                };
                call.map_err(|error| Refusal::invalid_params(&error))
            }

            /// The method's name, whether or not the contract knows it.
            #[must_use]
            pub fn method(&self) -> &str {
                match self {
                    #(Self::#variants(_) => #names,)*
                    Self::__Unknown(method, _) => method,
                }
            }

            /// A copy of the params as JSON, whether or not the contract knows the method.
            #[must_use]
            pub fn params(&self) -> Value {
                support::member(self, "params").unwrap_or_default()
            }
        }

        impl Serialize for #this {
            fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                let method = self.method();
                match self {
                    #(Self::#variants(params) => Message { method, params }.serialize(output),)*
                    Self::__Unknown(_, params) => Message { method, params }.serialize(output),
                }
            }
        }

        impl<'de> Deserialize<'de> for #this {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let Message::<String, Option<Value>> { method, params } = Message::deserialize(input)?;
                let params = params.unwrap_or_else(|| Value::Object(Default::default()));
                match method.as_str() {
                    #(#names => support::convert(params).map(Self::#variants),)*
                    _ => Ok(Self::__Unknown(method, params)),
                }
            }
        }

        impl fmt::Debug for #this {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut shown = f.debug_tuple(stringify!(#this));
                shown.field(&self.method());
                match self {
                    #(Self::#variants(params) => shown.field(params),)*
                    Self::__Unknown(_, params) => shown.field(&support::Masked("", params)),
                };
                shown.finish()
            }
        }
    }
}

pub(super) fn descriptor(contract: &Contract) -> TokenStream {
    let constants = capabilities::constants(contract);
    let docs = constants
        .iter()
        .map(|(path, it)| Docs::of("", &format!("`{path}`")).deprecated(&it.deprecated));
    let paths = constants.keys();
    let names = constants.values().map(|it| ident(&it.rust));
    let mut all: Vec<_> =
        contract.methods.values().filter_map(|method| method.capability.as_ref()).collect();
    all.extend(constants.keys());
    all.sort();
    all.dedup();
    let granted_by = contract.types.contains_key(CAPABILITIES).then(|| {
        let capabilities = ident(CAPABILITIES);
        quote! {
            /// Whether the path ends at `true`, or at an object whose `enabled` is not `false`.
            #[must_use]
            pub fn is_granted_by(self, capabilities: &super::types::#capabilities) -> bool {
                super::support::grants(capabilities, self.0)
            }
        }
    });
    quote! {
        impl Capability {
            #(#docs pub const #names: Self = Self(#paths);)*
            #granted_by
        }

        /// Every capability, sorted by path.
        pub const ALL: &[Capability] = &[#(Capability(#all)),*];
    }
}
