//! The Rust type of a shape.

use proc_macro2::TokenStream;
use quote::quote;

use super::ident;
use crate::model::{Form, Shape};

/// Named types are written after `module`. Others have full paths, since a contract can name a type
/// `String`.
pub(super) fn rust_type(shape: &Shape, module: &TokenStream) -> TokenStream {
    let plain = plain_type(&shape.form, module);
    match shape.form {
        Form::Any | Form::Null => plain,
        _ if shape.nullable => quote!(::std::option::Option<#plain>),
        _ => plain,
    }
}

/// As [`rust_type`], without null.
pub(super) fn plain_type(form: &Form, module: &TokenStream) -> TokenStream {
    let string = quote!(::std::string::String);
    match form {
        Form::Any => quote!(::serde_json::Value),
        Form::Null => quote!(()),
        Form::Boolean => quote!(bool),
        Form::Integer => quote!(i64),
        Form::Number => quote!(f64),
        Form::String => string,
        Form::Array(items) => {
            let items = rust_type(items, module);
            quote!(::std::vec::Vec<#items>)
        }
        Form::Map(values) if matches!(values.form, Form::Any) => {
            quote!(::serde_json::Map<#string, ::serde_json::Value>)
        }
        Form::Map(values) => {
            let values = rust_type(values, module);
            quote!(::std::collections::BTreeMap<#string, #values>)
        }
        Form::Named(name) => {
            let name = ident(name);
            quote!(#module::#name)
        }
    }
}

/// Whether a value can have members whose names the contract does not fix.
pub(super) fn holds_free_json(shape: &Shape) -> bool {
    shape.layers().any(|layer| matches!(layer.form, Form::Any | Form::Map(_)))
}

pub(super) fn holds_integers(shape: &Shape) -> bool {
    shape.layers().any(|layer| matches!(layer.form, Form::Integer))
}
