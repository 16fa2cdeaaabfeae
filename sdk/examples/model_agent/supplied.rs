//! The tools that the platform supplies.

use bma_executor_sdk::Result;
use bma_executor_sdk::executor::{SuppliedResult, SuppliedTools, ToolCall, Turn};
use bma_executor_sdk::protocol::types::CustomToolDefinition;
use serde_json::{Map, Value};

pub(crate) struct Supplied {
    tools: SuppliedTools,
    images: Vec<String>,
}

impl Supplied {
    pub(crate) async fn to(turn: &Turn) -> Result<Self> {
        Ok(Self { tools: turn.supplied_tools().await?, images: Vec::new() })
    }

    pub(crate) fn definitions(&self) -> impl Iterator<Item = CustomToolDefinition> {
        let tools = self.tools.list().iter();
        tools.map(|tool| {
            CustomToolDefinition::new(&tool.description, tool.input_schema.clone(), &tool.name)
        })
    }

    pub(crate) fn take_images(&mut self) -> Vec<String> {
        std::mem::take(&mut self.images)
    }

    /// Gives `None` if no tool of this name is supplied.
    pub(crate) async fn call(
        &mut self,
        name: &str,
        input: &Map<String, Value>,
    ) -> Result<Option<SuppliedResult>> {
        if self.tools.get(name).is_none() {
            return Ok(None);
        }
        let result = self.tools.call(name, input.clone()).await?;
        self.images.extend(result.images.iter().filter_map(|image| {
            Some(format!("data:{};base64,{}", image.mime_type.as_ref()?, image.data.as_ref()?))
        }));
        Ok(Some(result))
    }

    /// Gives the call back if its tool is not supplied.
    pub(crate) async fn settle(&self, call: ToolCall) -> Result<Option<ToolCall>> {
        if !self.tools.has_tool_of(&call) {
            return Ok(Some(call));
        }
        self.tools.run(call).await.map(|_| None)
    }
}
