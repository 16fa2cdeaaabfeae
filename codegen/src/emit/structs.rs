//! Objects.

use std::collections::BTreeMap;

use proc_macro2::{Literal, TokenStream};
use quote::quote;
use serde_json::Value;

use super::docs::Docs;
use super::fields::{Declaration, Field};
use super::ident;
use crate::model::{Contract, Member};

pub(super) fn object(
    contract: &Contract,
    name: &str,
    docs: &Docs,
    members: &BTreeMap<String, Member>,
) -> TokenStream {
    let (fixed, free): (Vec<_>, Vec<_>) =
        members.iter().partition(|(_, member)| member.fixed().is_some());
    let fields: Vec<_> = free.iter().map(|(wire, it)| Field::new(contract, wire, it)).collect();
    let this = ident(name);
    let prefix = members.values().find_map(|member| member.gathers.as_ref());
    let fixed_names: Vec<_> = fixed.iter().map(|(_, member)| ident(&member.rust)).collect();
    let numbers: Vec<_> = (0..fixed.len()).map(Literal::usize_unsuffixed).collect();
    let constants = fixed.iter().filter_map(|(_, member)| member.fixed()).map(constant);

    // Constants come first, so that a reader meets a union's tag before the rest.
    let private = |serde, field| Declaration { docs: quote!(), serde, field };
    let mut declared = Vec::new();
    for (((wire, _), name), number) in fixed.iter().zip(&fixed_names).zip(&numbers) {
        let field = quote!(#name: support::Fixed<#this, #number>);
        declared.push(private(quote!(#[serde(rename = #wire)]), field));
    }
    declared.extend(fields.iter().map(|field| field.declaration(contract, name)));
    let reader = prefix.map(|_| format!("support::ungathered::<{name}, _>")).into_iter();
    let flatten = quote!(#[serde(flatten #(, deserialize_with = #reader)*)]);
    declared.push(private(flatten, quote!(__unknown: support::Members)));

    let default = fields.iter().all(Field::has_a_default).then(|| quote!(, Default));
    let (definition, absent) = if members.values().any(|member| member.placeholder.is_some()) {
        let definition = with_placeholders(name, members, &declared, default.as_ref());
        (definition, quote!(__absent: support::Members::new(),))
    } else {
        let fields =
            declared.iter().map(|Declaration { docs, serde, field }| quote!(#docs #serde #field));
        let definition = quote! {
            #[derive(Clone, PartialEq, ::serde::Serialize, ::serde::Deserialize #default)]
            #[non_exhaustive]
            pub struct #this {
                #(#fields,)*
            }
        };
        (definition, quote!())
    };
    let arguments = fields.iter().filter_map(Field::parameter);
    let prefix = prefix.into_iter();
    let [initializers, setters, shown] =
        [Field::initializer, Field::setter, Field::shown].map(|part| fields.iter().map(part));
    let by_name = by_wire_name();
    quote! {
        #docs
        #definition

        #(impl support::Gathers for #this {
            const PREFIX: &'static str = #prefix;
        })*

        impl #this {
            /// Takes the required members, in the order of their wire names.
            #[must_use]
            pub fn new(#(#arguments),*) -> Self {
                Self {
                    #(#fixed_names: support::Fixed::default(),)*
                    #(#initializers,)*
                    __unknown: support::Members::new(),
                    #absent
                }
            }

            #(#setters)*
            #by_name
        }

        #(impl support::HasConstant<#numbers> for #this {
            const VALUE: support::Constant = #constants;
        })*

        impl ::std::fmt::Debug for #this {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                support::Shown(f.debug_struct(#name)) #(#shown)* .finish(&self.__unknown)
            }
        }
    }
}

/// A struct that needs members which a newer peer leaves out. They are
/// filled in, and left out again unless they have changed.
fn with_placeholders(
    name: &str,
    members: &BTreeMap<String, Member>,
    declared: &[Declaration],
    default: Option<&TokenStream>,
) -> TokenStream {
    let this = ident(name);
    let fields = declared.iter().map(|Declaration { docs, field, .. }| quote!(#docs #field));
    let on_the_wire = declared.iter().map(|Declaration { serde, field, .. }| quote!(#serde #field));
    let placeholders = members.iter().filter_map(|(wire, member)| {
        member.placeholder.as_ref().map(ToString::to_string).map(|json| quote!((#wire, #json)))
    });
    quote! {
        #[derive(Clone, PartialEq #default)]
        #[non_exhaustive]
        pub struct #this {
            #(#fields,)*
            __absent: support::Members,
        }

        const _: () = {
            #[derive(::serde::Serialize, ::serde::Deserialize)]
            #[serde(remote = #name)]
            struct __Wire {
                #(#on_the_wire,)*
                #[serde(skip)]
                __absent: support::Members,
            }

            impl ::serde::Serialize for #this {
                fn serialize<S_: ::serde::Serializer>(&self, output: S_) -> ::std::result::Result<S_::Ok, S_::Error> {
                    support::leave_out(__Wire::serialize(self, ::serde_json::value::Serializer), &self.__absent, output)
                }
            }

            impl<'de> ::serde::Deserialize<'de> for #this {
                fn deserialize<D_: ::serde::Deserializer<'de>>(input: D_) -> ::std::result::Result<Self, D_::Error> {
                    let (whole, __absent) = support::fill_in(input, &[#(#placeholders),*])?;
                    __Wire::deserialize(whole).map(|read| Self { __absent, ..read }).map_err(::serde::de::Error::custom)
                }
            }
        };
    }
}

/// The accessors that keep working once a later revision knows the member.
pub(super) fn by_wire_name() -> TokenStream {
    quote! {
        /// A copy of the member with this wire name, whether or not the contract knows it.
        #[must_use]
        pub fn member(&self, name: &str) -> ::std::option::Option<::serde_json::Value> {
            support::member(self, name)
        }

        /// Sets the member with this wire name, whether or not the contract knows it.
        ///
        /// # Errors
        /// If the member is known and `value` is not of its type. Nothing changes then.
        pub fn set_member(&mut self, name: &str, value: ::serde_json::Value) -> ::serde_json::Result<()> {
            support::set_member(self, name, value)
        }
    }
}

pub(super) fn constant(value: &Value) -> TokenStream {
    let literal = super::literal(value);
    match value {
        Value::String(_) => quote!(support::Constant::Text(#literal)),
        Value::Bool(_) => quote!(support::Constant::Flag(#literal)),
        _ => quote!(support::Constant::Integer(#literal)),
    }
}
