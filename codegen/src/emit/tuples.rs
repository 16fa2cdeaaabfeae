//! Lists whose first items have types of their own.

use proc_macro2::{Literal, TokenStream};
use quote::quote;

use super::docs::Docs;
use super::ident;
use super::shapes::{holds_integers, plain_type, rust_type};
use crate::model::{Contract, Member, Shape};

pub(super) fn tuple(
    contract: &Contract,
    name: &str,
    docs: &Docs,
    items: &[Member],
    rest: Option<&Shape>,
) -> TokenStream {
    let [mut fields, mut written, mut read] = [(); 3].map(|()| Vec::new());
    for (at, item) in items.iter().enumerate() {
        let docs = Docs::of(&item.docs, &format!("Item {at}.")).with_shape(&item.shape);
        let at = Literal::usize_unsuffixed(at);
        let whole = holds_integers(&item.shape);
        let mut stored = plain_type(&item.shape.form, &quote!(types));
        if item.is_boxed(contract) {
            stored = quote!(::std::boxed::Box<#stored>);
        }
        for _ in [item.shape.nullable, !item.required].into_iter().filter(|wraps| *wraps) {
            stored = quote!(::std::option::Option<#stored>);
        }
        fields.push(quote!(#docs pub #stored));
        written.push(if item.required {
            quote!(Some(&self.#at))
        } else {
            quote!(self.#at.as_ref())
        });
        read.push(if item.required { quote!(required(#whole)) } else { quote!(optional(#whole)) });
    }
    let write_rest = rest.map(|shape| {
        let docs = Docs::of("", "The items after those.");
        let stored = rust_type(shape, &quote!(types));
        let docs = docs.with_shape(shape);
        let whole = holds_integers(shape);
        fields.push(quote!(#docs pub ::std::vec::Vec<#stored>));
        read.push(quote!(rest(#whole)));
        let at = Literal::usize_unsuffixed(items.len());
        quote!(self.#at.iter().try_for_each(|item| items.push(Some(item)))?;)
    });
    let this = ident(name);
    quote! {
        #docs
        #[derive(Clone, PartialEq)]
        pub struct #this(#(#fields),*);

        impl ::serde::Serialize for #this {
            fn serialize<S_: ::serde::Serializer>(&self, output: S_) -> ::std::result::Result<S_::Ok, S_::Error> {
                let mut items = support::Items::<S_::Error>::new();
                #(items.push(#written)?;)*
                #write_rest
                items.write(output)
            }
        }

        impl<'de> ::serde::Deserialize<'de> for #this {
            fn deserialize<D_: ::serde::Deserializer<'de>>(input: D_) -> ::std::result::Result<Self, D_::Error> {
                let mut items = support::Items::read(input)?;
                let tuple = Self(#(items.#read?),*);
                items.end(tuple)
            }
        }

        impl ::std::fmt::Debug for #this {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.debug_tuple(#name).field(&support::Masked("", self)).finish()
            }
        }
    }
}
