//! Unions, chosen by a tag, by the JSON type, by the best fit, or by another param.

use std::collections::BTreeMap;

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use serde_json::Value;

use super::docs::Docs;
use super::shapes::{holds_free_json, holds_integers, rust_type};
use super::structs::{by_wire_name, constant};
use super::{ident, literal};
use crate::model::{Choice, Contract, Kind, Member, Union, can_be_a_tag};
use crate::names;

struct Parts<'c> {
    this: syn::Ident,
    union: &'c Union,
    variants: Vec<syn::Ident>,
    tags: Vec<TokenStream>,
}

pub(super) fn union(contract: &Contract, name: &str, docs: &Docs, union: &Union) -> TokenStream {
    let this = ident(name);
    let variants: Vec<_> = union.variants.keys().map(|name| ident(name)).collect();

    let mut sharing = BTreeMap::from([(quote!(types::#this).to_string(), 1)]);
    for variant in union.variants.values() {
        *sharing.entry(rust_type(&variant.shape, &quote!(types)).to_string()).or_insert(0) += 1;
    }

    let mut declared = Vec::new();
    let mut shown = Vec::new();
    let mut conversions = Vec::new();
    for (label, variant) in &union.variants {
        let name = ident(label);
        let plain = rust_type(&variant.shape, &quote!(types));
        let about = match &union.choice {
            Choice::JsonKind => format!("A JSON {}.", label.to_lowercase()),
            Choice::BestFit => format!("What fits `{label}` best."),
            Choice::Tag(by) | Choice::Sibling { by, .. } => {
                format!("Where `{by}` is `{}`.", variant.tag)
            }
        };
        let docs = Docs::of("", &about).with_shape(&variant.shape).deprecated(&variant.deprecated);
        let (stored, value) = if variant.boxed {
            (quote!(::std::boxed::Box<#plain>), quote!(::std::boxed::Box::new(value)))
        } else {
            (plain.clone(), quote!(value))
        };
        declared.push(quote!(#docs #name(#stored)));
        let masked = if holds_free_json(&variant.shape) {
            quote!(&support::Masked("", value))
        } else {
            quote!(value)
        };
        shown.push(quote!(Self::#name(value) => f.debug_tuple(#label).field(#masked).finish()));
        // A discriminator may map two values to one type, so it gets no conversions.
        if !matches!(union.choice, Choice::Sibling { .. })
            && sharing.get(&plain.to_string()) == Some(&1)
        {
            conversions.push(quote! {
                impl ::std::convert::From<#plain> for #this {
                    fn from(value: #plain) -> Self {
                        Self::#name(#value)
                    }
                }
            });
        }
    }
    if matches!(union.choice, Choice::Tag(_) | Choice::Sibling { .. }) {
        declared.push(quote!(
            #[doc(hidden)]
            #[non_exhaustive]
            __Unknown(::serde_json::Value)
        ));
        shown.push(quote!(Self::__Unknown(value) => f.debug_tuple("Unknown").field(&support::Masked("", value)).finish()));
    }

    let tags = union.variants.values().map(|variant| literal(&variant.tag)).collect();
    let parts = Parts { this: this.clone(), union, variants, tags };
    let reading = match &union.choice {
        Choice::Tag(member) => parts.tagged(member),
        Choice::JsonKind => parts.by_json_kind(),
        Choice::BestFit => parts.by_best_fit(contract),
        Choice::Sibling { owner, by, of } => parts.exact(owner, by, of),
    };
    quote! {
        #docs
        #[derive(Clone, PartialEq, ::serde::Serialize)]
        #[serde(untagged)]
        #[non_exhaustive]
        pub enum #this {
            #(#declared,)*
        }

        #reading
        #(#conversions)*

        impl ::std::fmt::Debug for #this {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                match self {
                    #(#shown,)*
                }
            }
        }
    }
}

impl Parts<'_> {
    fn deserialize(&self, body: &TokenStream) -> TokenStream {
        let this = &self.this;
        quote! {
            impl<'de> ::serde::Deserialize<'de> for #this {
                fn deserialize<D_: ::serde::Deserializer<'de>>(input: D_) -> ::std::result::Result<Self, D_::Error> {
                    #body
                }
            }
        }
    }

    fn tagged(&self, member: &str) -> TokenStream {
        let Self { this, variants, tags, .. } = self;
        let tag_docs = Docs::of(
            "",
            &format!("The value of `{member}`, whether or not the contract knows it."),
        );
        let read = quote!(::serde::Deserialize::deserialize(body));
        let (accessors, choose) = if self.union.has_text_tags() {
            let accessors = quote! {
                /// The tags that the contract lists.
                #[must_use]
                pub fn known_tags() -> &'static [&'static str] {
                    &[#(#tags),*]
                }

                #tag_docs
                #[must_use]
                pub fn tag(&self) -> &str {
                    match self {
                        #(Self::#variants(_) => #tags,)*
                        Self::__Unknown(whole) => whole[#member].as_str().unwrap_or_default(),
                    }
                }
            };
            let choose = quote! {
                match tag.as_str() {
                    #(Some(#tags) => #read.map(Self::#variants),)*
                    Some(_) => #read.map(Self::__Unknown),
                    None => Err(::serde::de::Error::custom("the tag is not a string")),
                }
            };
            (accessors, choose)
        } else {
            let accessors = quote! {
                #tag_docs
                #[must_use]
                pub fn tag(&self) -> ::serde_json::Value {
                    self.member(#member).unwrap_or_default()
                }
            };
            let typed = self.union.variants.values().map(|variant| match variant.tag.as_i64() {
                Some(number) => quote!(#number),
                None => literal(&variant.tag),
            });
            (
                accessors,
                quote!(#(if tag.eq(&#typed) { #read.map(Self::#variants) } else)* { #read.map(Self::__Unknown) }),
            )
        };
        let by_name = by_wire_name();
        let deserialize = self.deserialize(&quote!(support::tagged(input)));
        quote! {
            impl #this {
                #accessors
                #by_name
            }

            impl support::Tagged for #this {
                const TAG: &'static str = #member;

                fn variant<'de, D_: ::serde::Deserializer<'de>>(
                    tag: &::serde_json::Value,
                    body: D_,
                ) -> ::std::result::Result<Self, D_::Error> {
                    #choose
                }
            }

            #deserialize
        }
    }

    fn by_json_kind(&self) -> TokenStream {
        let variants = &self.variants;
        let kinds: Vec<_> = self.union.variants.keys().map(|kind| kind.to_lowercase()).collect();
        // Alone, the integer variant also takes `1.0`.
        let integer = if kinds.iter().any(|kind| kind == "number") { "i64" } else { "number" };
        let tests =
            kinds.iter().map(|kind| format_ident!("is_{}", kind.replace("integer", integer)));
        let values = self.union.variants.values().map(|variant| {
            if holds_integers(&variant.shape) {
                quote!(support::whole(value))
            } else {
                quote!(value)
            }
        });
        let expected = format!("expected {}", kinds.join(" or "));
        self.deserialize(&quote! {
            let value = <::serde_json::Value as ::serde::Deserialize>::deserialize(input)?;
            #(if value.#tests() { support::convert(#values).map(Self::#variants) } else)*
            { Err(::serde::de::Error::custom(#expected)) }
        })
    }

    fn by_best_fit(&self, contract: &Contract) -> TokenStream {
        let candidates = self.union.variants.values().zip(&self.variants).map(|(variant, name)| {
            let members = match contract.kind(&variant.shape) {
                Some(Kind::Object(members)) => Some(members),
                _ => None,
            };
            let members = members.into_iter().flatten().map(|(wire, member)| {
                let required = member.required && member.placeholder.is_none();
                let listed = listed_values(contract, member);
                let listed = listed.iter().filter(|value| can_be_a_tag(value)).map(constant);
                quote!((#wire, #required, &[#(#listed),*]))
            });
            let read = if holds_integers(&variant.shape) { quote!(support::convert(support::whole(value.clone()))) } else { quote!(::serde::Deserialize::deserialize(value)) };
            quote!(support::Candidate { members: &[#(#members),*], read: |value| #read.map(Self::#name) })
        });
        self.deserialize(&quote!(support::best_fit(input, &[#(#candidates),*])))
    }

    fn exact(&self, owner: &str, by: &str, of: &str) -> TokenStream {
        let Self { this, variants, tags, .. } = self;
        let owner = ident(owner);
        let accessor = format_ident!("exact_{}", names::stem(&names::snake(of)));
        let docs = Docs::of("", &format!("`{of}` as the type that `{by}` chooses."))
            .and("# Errors\nIf the member does not have that type.");
        quote! {
            impl #owner {
                #docs
                pub fn #accessor(&self) -> ::serde_json::Result<#this> {
                    let value = self.member(#of).unwrap_or_default();
                    match self.member(#by).as_ref().and_then(::serde_json::Value::as_str) {
                        #(Some(#tags) => ::serde_json::from_value(value).map(#this::#variants),)*
                        _ => Ok(#this::__Unknown(value)),
                    }
                }
            }
        }
    }
}

/// The values that the contract lists for `member`. None means any.
fn listed_values(contract: &Contract, member: &Member) -> Vec<Value> {
    let rules = &member.shape.rules;
    match (contract.kind(&member.shape), rules.get("const"), rules.get("enum")) {
        _ if member.shape.nullable => Vec::new(),
        (_, Some(value), _) => vec![value.clone()],
        (_, _, Some(Value::Array(values))) => values.clone(),
        (Some(Kind::Enum(values)), ..) => {
            values.keys().map(|value| value.as_str().into()).collect()
        }
        _ => Vec::new(),
    }
}
