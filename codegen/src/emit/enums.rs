//! Open lists of strings and of numbers.

use std::collections::BTreeMap;

use proc_macro2::{Literal, TokenStream};
use quote::quote;

use super::docs::Docs;
use super::ident;
use crate::model::Listed;

fn value_docs(value: &Listed, wire: &str) -> Docs {
    Docs::of(&value.docs, "").and_text(&format!("`{wire}`")).deprecated(&value.deprecated)
}

pub(super) fn strings(name: &str, docs: &Docs, values: &BTreeMap<String, Listed>) -> TokenStream {
    let this = ident(name);
    let wires: Vec<_> = values.keys().collect();
    let variants: Vec<_> = values.values().map(|value| ident(&value.rust)).collect();
    let variant_docs = values.iter().map(|(wire, value)| value_docs(value, &format!("{wire:?}")));
    quote! {
        #docs
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum #this {
            #(#variant_docs #variants,)*
            #[doc(hidden)]
            #[non_exhaustive]
            __Unknown(::std::boxed::Box<str>),
        }

        impl #this {
            /// The values that the contract lists.
            #[must_use]
            pub fn known() -> &'static [Self] {
                const KNOWN: &[#this] = &[#(#this::#variants),*];
                KNOWN
            }

            /// The value on the wire, whether or not the contract lists it.
            #[must_use]
            pub fn as_str(&self) -> &str {
                match self {
                    #(Self::#variants => #wires,)*
                    Self::__Unknown(value) => value,
                }
            }
        }

        impl ::std::convert::From<&str> for #this {
            fn from(value: &str) -> Self {
                match value {
                    #(#wires => Self::#variants,)*
                    _ => Self::__Unknown(value.into()),
                }
            }
        }

        impl ::std::fmt::Display for #this {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl ::serde::Serialize for #this {
            fn serialize<S_: ::serde::Serializer>(&self, output: S_) -> ::std::result::Result<S_::Ok, S_::Error> {
                output.serialize_str(self.as_str())
            }
        }

        impl<'de> ::serde::Deserialize<'de> for #this {
            fn deserialize<D_: ::serde::Deserializer<'de>>(input: D_) -> ::std::result::Result<Self, D_::Error> {
                support::Text::deserialize(input).map(|text| Self::from(&*text.0))
            }
        }
    }
}

pub(super) fn codes(name: &str, docs: &Docs, values: &BTreeMap<i64, Listed>) -> TokenStream {
    let this = ident(name);
    let codes: Vec<_> = values.keys().map(|code| Literal::i64_unsuffixed(*code)).collect();
    let constants = values.values().map(|value| ident(&value.rust));
    let constant_docs = values.iter().map(|(code, value)| value_docs(value, &code.to_string()));
    let names = values.values().map(|value| value.rust.to_ascii_lowercase());
    quote! {
        #docs
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ::serde::Serialize, ::serde::Deserialize)]
        #[serde(transparent)]
        pub struct #this {
            #[serde(deserialize_with = "support::read::<true, false, _, _>")]
            code: i64,
        }

        impl #this {
            #(#constant_docs pub const #constants: Self = Self::new(#codes);)*

            /// Any number, whether or not the contract lists it.
            #[must_use]
            pub const fn new(code: i64) -> Self {
                Self { code }
            }

            /// The number on the wire.
            #[must_use]
            pub const fn get(self) -> i64 {
                self.code
            }

            /// The contract's name for the number, in snake case.
            #[must_use]
            pub const fn name(self) -> ::std::option::Option<&'static str> {
                match self.code {
                    #(#codes => Some(#names),)*
                    _ => None,
                }
            }
        }

        impl ::std::fmt::Display for #this {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                ::std::fmt::Display::fmt(&self.code, f)
            }
        }
    }
}
