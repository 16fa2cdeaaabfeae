//! Views of the params types, for code that passes their larger members through.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::TokenStream;
use quote::quote;

use super::docs::Docs;
use super::ident;
use super::shapes::plain_type;
use crate::model::{Contract, Form, Kind, Member};

pub(super) fn module(contract: &Contract) -> TokenStream {
    let names: BTreeSet<_> = contract.methods.values().map(|method| &method.params).collect();
    let views = names.into_iter().filter_map(|name| match &contract.types.get(name)?.kind {
        Kind::Object(members) => view(contract, name, members),
        _ => None,
    });
    quote! {
        //! A view of each params type that has a list or an object among its members.
        //!
        //! Those members have the type `Json`, which the user chooses. With `&RawValue` they are
        //! read and written as they are. A view borrows the strings that it writes, requires no
        //! member, and skips those that it does not know.

        use super::{support, types};

        #(#views)*
    }
}

fn is_nested(contract: &Contract, member: &Member) -> bool {
    match member.shape.form {
        Form::Null | Form::Boolean | Form::Integer | Form::Number | Form::String => false,
        Form::Any | Form::Array(_) | Form::Map(_) => true,
        Form::Named(_) => {
            !matches!(contract.kind(&member.shape), Some(Kind::Enum(_) | Kind::Codes(_)))
        }
    }
}

fn view(
    contract: &Contract,
    name: &str,
    members: &BTreeMap<String, Member>,
) -> Option<TokenStream> {
    let members: Vec<_> = members.iter().filter(|(_, member)| member.gathers.is_none()).collect();
    if !members.iter().any(|(_, member)| is_nested(contract, member)) {
        return None;
    }
    let this = ident(name);
    let docs = Docs::of("", &format!("A view of `{name}`."));
    let fields = members.iter().map(|(wire, member)| field(contract, wire, member));
    let field_names = members.iter().map(|(_, member)| ident(&member.rust));
    Some(quote! {
        #docs
        #[derive(::serde::Serialize, ::serde::Deserialize)]
        #[non_exhaustive]
        pub struct #this<'a, Json_> {
            #(#fields,)*
            #[serde(skip)]
            __text: ::std::marker::PhantomData<&'a str>,
        }

        impl<Json_> ::std::default::Default for #this<'_, Json_> {
            fn default() -> Self {
                Self { #(#field_names: None,)* __text: ::std::marker::PhantomData }
            }
        }

        impl<Json_> ::std::fmt::Debug for #this<'_, Json_> {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.debug_struct(#name).finish_non_exhaustive()
            }
        }
    })
}

fn field(contract: &Contract, wire: &str, member: &Member) -> TokenStream {
    let name = ident(&member.rust);
    let docs = Docs::of("", &format!("The member `{wire}`.")).deprecated(&member.deprecated);
    let stored = match &member.shape.form {
        _ if is_nested(contract, member) => quote!(Json_),
        Form::String => quote!(::std::borrow::Cow<'a, str>),
        form => plain_type(form, &quote!(types)),
    };
    let reader = matches!(member.shape.form, Form::Integer)
        .then(|| quote!(, default, deserialize_with = "support::read::<true, false, _, _>"));
    quote! {
        #docs
        #[serde(rename = #wire, skip_serializing_if = "::std::option::Option::is_none" #reader)]
        pub #name: ::std::option::Option<#stored>
    }
}
