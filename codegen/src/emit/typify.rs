//! Asks typify for struct declarations and Rust types.
//!
//! It sees a schema made from the model, with numbered names. Its own names, enums and unions lose
//! wire facts or shift between revisions, so those are emitted elsewhere.

use std::collections::BTreeMap;

use proc_macro2::TokenStream;
use schemars::schema::Schema;
use serde_json::{Map, Value, json};
use typify::{TypeSpace, TypeSpaceSettings};

use crate::error::{Error, Result};
use crate::model::{Form, Shape};

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(
        "bma-codegen",
        format!("typify failed: {error}"),
        "please report this, with the contract",
    )
}

/// A struct with a public field for each of `shapes`, in order. Named types are written after
/// `prefix`.
pub(super) fn declare(shapes: &[&Shape], prefix: &str) -> Result<syn::ItemStruct> {
    let mut named = BTreeMap::new();
    let mut properties = Map::new();
    for (at, shape) in shapes.iter().enumerate() {
        properties.insert(format!("field{at:08}"), schema(shape, &mut named));
    }
    let required: Vec<_> = properties.keys().collect();
    let declaration = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});

    let mut settings = TypeSpaceSettings::default();
    settings.with_map_type("::std::collections::BTreeMap");
    let mut definitions =
        vec![("Declaration".to_owned(), serde_json::from_value(declaration).map_err(failed)?)];
    for (name, stand_in) in named {
        settings.with_replacement(&stand_in, format!("{prefix}{name}"), std::iter::empty());
        definitions.push((stand_in, Schema::Bool(true)));
    }
    let mut space = TypeSpace::new(&settings);
    space.add_ref_types(definitions).map_err(failed)?;
    // The stream also has an error module, which is not worth parsing.
    let items = syn::parse2::<syn::File>(space.to_stream()).map_err(failed)?.items;
    let found = items.into_iter().find_map(|item| match item {
        syn::Item::Struct(item) => Some(item),
        _ => None,
    });
    found.ok_or_else(|| failed("it declared no struct"))
}

/// The Rust type of each of `shapes`.
pub(super) fn rust_types(shapes: &[&Shape], prefix: &str) -> Result<Vec<TokenStream>> {
    let fields = declare(shapes, prefix)?.fields;
    Ok(fields.into_iter().map(|field| quote::ToTokens::into_token_stream(field.ty)).collect())
}

fn schema<'c>(shape: &'c Shape, named: &mut BTreeMap<&'c str, String>) -> Value {
    let plain = match &shape.form {
        Form::Any => return json!(true),
        Form::Null => return json!({"type": "null"}),
        Form::Boolean => json!({"type": "boolean"}),
        Form::Integer => json!({"type": "integer"}),
        Form::Number => json!({"type": "number"}),
        Form::String => json!({"type": "string"}),
        Form::Array(items) => json!({"type": "array", "items": schema(items, named)}),
        Form::Map(values) => {
            json!({"type": "object", "additionalProperties": schema(values, named)})
        }
        Form::Named(name) => {
            let next = format!("Named{}", named.len());
            json!({"$ref": format!("#/definitions/{}", named.entry(name).or_insert(next))})
        }
    };
    if shape.nullable { json!({"oneOf": [plain, {"type": "null"}]}) } else { plain }
}
