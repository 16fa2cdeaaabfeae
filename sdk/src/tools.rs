//! Tools as Rust types.
//!
//! A [`TypedTool`] is one that a model calls: an agent's own, or an application's custom tool. The
//! other types here are the contract's tools, each a marker for `Client::serve_tool` and
//! `ToolSession::call`. For one more of those, implement [`Case<ToolCallParams>`] on a type of yours.

pub use schemars;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use crate::protocol::cases::Case;
pub use crate::protocol::cases::tool_call_params::*;
use crate::protocol::types::CustomToolDefinition;
#[cfg(doc)]
use crate::protocol::types::ToolCallParams;
use crate::{Error, ErrorKind, Result};

/// The input of a tool that a model calls. The type's doc comment describes the tool to the model,
/// and its fields' comments describe the arguments.
///
/// ```
/// use bma_executor_sdk::tools::TypedTool;
///
/// /// Tells tomorrow's weather.
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Forecast {
///     city: String,
/// }
///
/// impl TypedTool for Forecast {
///     const NAME: &str = "forecast";
/// }
///
/// assert_eq!(Forecast::definition().description, "Tells tomorrow's weather.");
/// let input = serde_json::from_str(r#"{"city": "Oslo"}"#).unwrap();
/// assert_eq!(Forecast::parse(&input).unwrap().city, "Oslo");
/// ```
pub trait TypedTool: DeserializeOwned + JsonSchema {
    /// What the model calls it.
    const NAME: &'static str;

    /// Its name, description and schema: for a model's list of tools, or for a turn's `custom_tools`.
    #[must_use]
    fn definition() -> CustomToolDefinition {
        // Many providers follow no `$ref`, so only a type that holds itself gets one.
        let mut settings = SchemaSettings::draft2020_12();
        settings.inline_subschemas = true;
        settings.meta_schema = None;
        let mut root = settings.into_generator().into_root_schema_for::<Self>();
        let mut schema = std::mem::take(root.ensure_object());
        schema.remove("title");
        let description = schema.remove("description");
        let description = description.as_ref().and_then(Value::as_str).unwrap_or_default();
        CustomToolDefinition::new(description, schema, Self::NAME)
    }

    /// Reads the input of a call.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`], with words that can go back to the model.
    fn parse(input: &Map<String, Value>) -> Result<Self> {
        Self::deserialize(input).map_err(|error| {
            Error::new(
                ErrorKind::Invalid,
                format!("the input of {} does not fit: {error}", Self::NAME),
            )
        })
    }
}
