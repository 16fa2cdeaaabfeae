//! One member of an object, as a field and in the methods around it.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};

use super::docs::Docs;
use super::ident;
use super::shapes::{holds_free_json, holds_integers, plain_type};
use crate::model::{Contract, Form, Kind, Member, Shape};
use crate::names;

/// A field as it stands in its struct.
pub(super) struct Declaration {
    pub(super) docs: TokenStream,
    pub(super) serde: TokenStream,
    pub(super) field: TokenStream,
}

/// A member that is not constant, with the type of a value that is there.
pub(super) struct Field<'c> {
    wire: &'c str,
    member: &'c Member,
    name: syn::Ident,
    /// The value's type, without null and without a box.
    plain: TokenStream,
    boxed: bool,
}

impl<'c> Field<'c> {
    pub(super) fn new(contract: &Contract, wire: &'c str, member: &'c Member) -> Self {
        let name = ident(&member.rust);
        let plain = plain_type(&member.shape.form, &quote!(types));
        Self { wire, member, name, plain, boxed: member.is_boxed(contract) }
    }

    /// As a parameter of `new`, if it is one.
    pub(super) fn parameter(&self) -> Option<TokenStream> {
        let name = &self.name;
        let (taken, _) = self.argument();
        self.member.required.then(|| quote!(#name: #taken))
    }

    pub(super) fn has_a_default(&self) -> bool {
        let Member { required, placeholder, shape, .. } = self.member;
        !required || placeholder.is_some() && (shape.nullable || shape.name().is_none())
    }

    /// `owner` is the struct's name.
    pub(super) fn declaration(&self, contract: &Contract, owner: &str) -> Declaration {
        let docs = self.docs();
        let name = &self.name;
        let stored = self.stored();
        Declaration {
            docs: quote!(#docs),
            serde: self.serde(contract, owner),
            field: quote!(pub #name: #stored),
        }
    }

    /// Whether the field holds a value, rather than an `Option` of one.
    fn is_always_there(&self) -> bool {
        self.member.required || self.member.gathers.is_some()
    }

    fn stored(&self) -> TokenStream {
        let mut stored = self.plain.clone();
        if self.boxed {
            stored = quote!(::std::boxed::Box<#stored>);
        }
        for wraps in [self.member.shape.nullable, !self.is_always_there()] {
            if wraps {
                stored = quote!(::std::option::Option<#stored>);
            }
        }
        stored
    }

    fn serde(&self, contract: &Contract, owner: &str) -> TokenStream {
        let Member { required, shape, .. } = self.member;
        if self.member.gathers.is_some() {
            let path = format!("support::gathered::<{owner}, {}, _, _>", holds_integers(shape));
            return quote!(#[serde(flatten, deserialize_with = #path)]);
        }
        let mut options = Vec::new();
        if self.name != self.wire {
            let wire = self.wire;
            options.push(quote!(rename = #wire));
        }
        if !required {
            options.push(quote!(default, skip_serializing_if = "::std::option::Option::is_none"));
        }
        let whole = holds_integers(shape);
        let sparse = matches!(&shape.form, Form::Map(values) if !takes_null(values));
        let reader = match (required, takes_null(shape)) {
            (false, true) => Some("present"),
            (true, false) if has_empty_value(contract, shape) => Some("or_empty"),
            // With a reader named, serde no longer takes an absent `Option` for `None`.
            _ => (whole || sparse || (*required && shape.nullable)).then_some("read"),
        };
        options.extend(reader.map(|reader| {
            let path = format!("support::{reader}::<{whole}, {sparse}, _, _>");
            quote!(deserialize_with = #path)
        }));
        if options.is_empty() { quote!() } else { quote!(#[serde(#(#options),*)]) }
    }

    /// The type of an argument for this member, and the stored value made from it.
    fn argument(&self) -> (TokenStream, TokenStream) {
        let Self { name, plain, .. } = self;
        let (taken, value) = match (&self.member.shape.form, self.member.shape.nullable, self.boxed)
        {
            (_, true, true) => {
                (quote!(::std::option::Option<#plain>), quote!(#name.map(::std::boxed::Box::new)))
            }
            (_, true, false) => (quote!(::std::option::Option<#plain>), quote!(#name)),
            (_, false, true) => (plain.clone(), quote!(::std::boxed::Box::new(#name))),
            (Form::String, ..) => (quote!(impl ::std::convert::Into<#plain>), quote!(#name.into())),
            _ => (plain.clone(), quote!(#name)),
        };
        (taken, if self.is_always_there() { value } else { quote!(Some(#value)) })
    }

    pub(super) fn initializer(&self) -> TokenStream {
        let name = &self.name;
        let (_, value) = self.argument();
        if self.member.required && *name == value.to_string() {
            quote!(#name)
        } else if self.member.required {
            quote!(#name: #value)
        } else if self.is_always_there() {
            quote!(#name: ::std::default::Default::default())
        } else {
            quote!(#name: None)
        }
    }

    fn docs(&self) -> Docs {
        let Member { docs, shape, gathers, placeholder, deprecated, .. } = self.member;
        let mut docs = match gathers {
            Some(_) => {
                Docs::of(docs, "").and_text(&format!("The members `{}`, by name.", self.wire))
            }
            None => Docs::of(docs, &format!("The member `{}`.", self.wire)),
        };
        if let Some(value) = placeholder {
            docs =
                docs.and_text(&format!("From a peer that leaves it out, it reads as `{value}`."));
        }
        docs.with_shape(shape).deprecated(deprecated)
    }

    pub(super) fn setter(&self) -> TokenStream {
        if self.member.required {
            return quote!();
        }
        let name = &self.name;
        let (taken, value) = self.argument();
        let setter = format_ident!("with_{}", names::stem(&self.member.rust));
        let docs = Docs::of("", &format!("Sets `{name}`.")).deprecated(&self.member.deprecated);
        quote! {
            #docs
            #[must_use]
            pub fn #setter(mut self, #name: #taken) -> Self {
                self.#name = #value;
                self
            }
        }
    }

    pub(super) fn shown(&self) -> TokenStream {
        let wire = self.wire;
        let name = &self.name;
        let how = if holds_free_json(&self.member.shape) { quote!(json) } else { quote!(typed) };
        let value = if self.is_always_there() {
            quote!(Some(&self.#name))
        } else {
            quote!(self.#name.as_ref())
        };
        quote!(.#how(#wire, #value))
    }
}

fn takes_null(shape: &Shape) -> bool {
    shape.nullable || matches!(shape.form, Form::Any | Form::Null)
}

/// Whether `[]` or `{}` is a value of it.
fn has_empty_value(contract: &Contract, shape: &Shape) -> bool {
    match contract.kind(shape) {
        Some(Kind::Object(members)) => members.values().all(|member| !member.required),
        _ => matches!(shape.form, Form::Array(_) | Form::Map(_)),
    }
}
