//! Objects.

use std::collections::BTreeMap;

use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};
use serde_json::Value;

use super::docs::Docs;
use super::ident;
use super::shapes::plain_type;
use crate::model::{Contract, Form, Kind, Member, Shape};
use crate::names;

/// A member that is not constant, with the type of a value that is there.
struct Field<'c> {
    wire: &'c str,
    member: &'c Member,
    name: syn::Ident,
    /// The value's type, without null and without a box.
    plain: TokenStream,
    boxed: bool,
}

impl Field<'_> {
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

    /// `owner` is the struct's name.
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

    fn initializer(&self) -> TokenStream {
        let (name, value) = (&self.name, self.argument().1);
        match self.member.required {
            true if *name == value.to_string() => quote!(#name),
            true => quote!(#name: #value),
            false if self.is_always_there() => quote!(#name: ::std::default::Default::default()),
            false => quote!(#name: None),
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

    fn setter(&self) -> TokenStream {
        let (name, (taken, value)) = (&self.name, self.argument());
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

    fn shown(&self) -> TokenStream {
        let (wire, name) = (self.wire, &self.name);
        let how = if holds_free_json(&self.member.shape) { quote!(json) } else { quote!(typed) };
        let value = if self.is_always_there() {
            quote!(Some(&self.#name))
        } else {
            quote!(self.#name.as_ref())
        };
        quote!(.#how(#wire, #value))
    }
}

/// Whether a value can have members whose names the contract does not fix.
pub(super) fn holds_free_json(shape: &Shape) -> bool {
    shape.layers().any(|layer| matches!(layer.form, Form::Any | Form::Map(_)))
}

pub(super) fn holds_integers(shape: &Shape) -> bool {
    shape.layers().any(|layer| matches!(layer.form, Form::Integer))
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

pub(super) fn object<'c>(
    contract: &Contract,
    name: &str,
    docs: &Docs,
    members: &'c BTreeMap<String, Member>,
) -> TokenStream {
    let (fixed, free): (Vec<_>, Vec<_>) =
        members.iter().partition(|(_, member)| member.fixed().is_some());
    let this = ident(name);
    let field = |(wire, member): (&'c String, &'c Member)| {
        let (name, plain) = (ident(&member.rust), plain_type(&member.shape.form, &quote!(types)));
        Field { wire, member, name, plain, boxed: member.is_boxed(contract) }
    };
    let fields: Vec<_> = free.into_iter().map(field).collect();
    let prefix = members.values().find_map(|member| member.gathers.as_ref());

    // Constants come first, so that a reader meets a union's tag before the rest.
    let fixed_wires = fixed.iter().map(|(wire, _)| wire);
    let fixed_names: Vec<_> = fixed.iter().map(|(_, member)| ident(&member.rust)).collect();
    let numbers: Vec<_> = (0..fixed.len()).map(Literal::usize_unsuffixed).collect();
    let constants = fixed.iter().filter_map(|(_, member)| member.fixed()).map(constant);

    let required: Vec<_> = fields.iter().filter(|field| field.member.required).collect();
    let arguments = required.iter().map(|field| {
        let (name, taken) = (&field.name, field.argument().0);
        quote!(#name: #taken)
    });
    let initializers = fields.iter().map(Field::initializer);
    let setters = fields.iter().filter(|field| !field.member.required).map(Field::setter);
    let shown = fields.iter().map(Field::shown);
    let has_a_default = |member: &Member| {
        member.placeholder.is_some() && (member.shape.nullable || member.shape.name().is_none())
    };
    let default =
        required.iter().all(|field| has_a_default(field.member)).then(|| quote!(, Default));
    let by_name = by_wire_name();
    let ungathered = prefix.map(|_| format!("support::ungathered::<{name}, _>")).into_iter();
    let prefix = prefix.into_iter();

    // Each field as its docs, its serde attribute, and itself.
    let fixed_fields =
        (fixed_wires.zip(&fixed_names).zip(&numbers)).map(|((wire, name), number)| {
            (
                quote!(),
                quote!(#[serde(rename = #wire)]),
                quote!(#name: support::Fixed<#this, #number>),
            )
        });
    let free_fields = fields.iter().map(|field| {
        let (docs, field_name, stored) = (field.docs(), &field.name, field.stored());
        (quote!(#docs), field.serde(contract, name), quote!(pub #field_name: #stored))
    });
    let unknown = quote!(#[serde(flatten #(, deserialize_with = #ungathered)*)]);
    let unknown = (quote!(), unknown, quote!(__unknown: support::Members));
    let declared: Vec<_> = fixed_fields.chain(free_fields).chain([unknown]).collect();
    let has_placeholders = members.values().any(|member| member.placeholder.is_some());
    let (definition, absent) = if has_placeholders {
        let fields = declared.iter().map(|(docs, _, field)| quote!(#docs #field));
        let wire_fields = declared.iter().map(|(_, serde, field)| quote!(#serde #field));
        let wire_form = wire_form(name, members, &quote!(#(#wire_fields,)*));
        let definition = quote! {
            #[derive(Clone, PartialEq #default)]
            #[non_exhaustive]
            pub struct #this {
                #(#fields,)*
                __absent: support::Members,
            }

            #wire_form
        };
        (definition, quote!(__absent: support::Members::new(),))
    } else {
        let fields = declared.iter().map(|(docs, serde, field)| quote!(#docs #serde #field));
        let definition = quote! {
            #[derive(Clone, PartialEq, ::serde::Serialize, ::serde::Deserialize #default)]
            #[non_exhaustive]
            pub struct #this {
                #(#fields,)*
            }
        };
        (definition, quote!())
    };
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

/// Reading and writing, for a struct that needs members which a newer peer leaves out. They are
/// filled in, and left out again unless they have changed.
fn wire_form(name: &str, members: &BTreeMap<String, Member>, fields: &TokenStream) -> TokenStream {
    let this = ident(name);
    let placeholders = members.iter().filter_map(|(wire, member)| {
        member.placeholder.as_ref().map(ToString::to_string).map(|json| quote!((#wire, #json)))
    });
    quote! {
        const _: () = {
            #[derive(::serde::Serialize, ::serde::Deserialize)]
            #[serde(remote = #name)]
            struct __Wire {
                #fields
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
