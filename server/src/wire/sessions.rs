//! A session, and the requests that make and change one.

use std::collections::BTreeMap;

use bma_executor_sdk::protocol::types::{AgentTurnConfig, CustomToolDefinition};
use jiff::Timestamp;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::user_events::UserEvent;

/// An agent is a name here, so it has no other.
pub(crate) const AGENT_VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewSession {
    pub(crate) agent: IdOr<AgentChoice>,
    pub(crate) environment_id: String,
    pub(crate) title: Option<String>,
    #[serde(default)]
    pub(crate) metadata: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) initial_events: Vec<UserEvent>,
}

/// An untagged enum would lose the name of a member that is refused.
pub(crate) enum IdOr<T> {
    Id(String),
    Object(T),
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for IdOr<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match Value::deserialize(input)? {
            Value::String(id) => Ok(Self::Id(id)),
            object => T::deserialize(object).map(Self::Object).map_err(Error::custom),
        }
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum AgentChoice {
    Agent {
        id: String,
        version: Option<u32>,
    },
    AgentWithOverrides {
        id: String,
        version: Option<u32>,
        model: Option<IdOr<Model>>,
        system: Option<String>,
        tools: Option<Vec<Tool>>,
    },
}

impl IdOr<AgentChoice> {
    /// The agent's id and version, and the config of its turns.
    pub(crate) fn into_parts(self) -> (String, Option<u32>, AgentTurnConfig) {
        let mut config = AgentTurnConfig::new();
        match self {
            Self::Id(id) => (id, None, config),
            Self::Object(AgentChoice::Agent { id, version }) => (id, version, config),
            Self::Object(AgentChoice::AgentWithOverrides { id, version, model, system, tools }) => {
                config.model = model.map(|(IdOr::Id(id) | IdOr::Object(Model { id }))| id);
                config.system = system;
                config.custom_tools =
                    tools.map(|tools| tools.into_iter().map(Into::into).collect());
                (id, version, config)
            }
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Model {
    id: String,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Tool {
    Custom { name: String, description: String, input_schema: Map<String, Value> },
}

impl From<Tool> for CustomToolDefinition {
    fn from(Tool::Custom { name, description, mut input_schema }: Tool) -> Self {
        // The client need not send it, and demands it in the answer.
        input_schema.entry("type").or_insert("object".into());
        Self::new(description, input_schema, name)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SessionPatch {
    /// `Some(None)` removes it.
    #[serde(default, deserialize_with = "present")]
    pub(crate) title: Option<Option<String>>,
    pub(crate) metadata: Option<BTreeMap<String, Option<String>>>,
}

fn present<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(input).map(Some)
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Rescheduling,
    Running,
    Idle,
    Terminated,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "session")]
pub(crate) struct SessionObject {
    pub(crate) id: String,
    pub(crate) agent: Agent,
    pub(crate) environment_id: String,
    pub(crate) title: Option<String>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) status: Status,
    pub(crate) usage: Usage,
    pub(crate) created_at: Timestamp,
    pub(crate) updated_at: Timestamp,
    pub(crate) archived_at: Option<Timestamp>,
    #[serde(flatten)]
    pub(crate) unserved: Unserved,
}

#[derive(Serialize)]
pub(crate) struct Usage {
    pub(crate) input_tokens: u64,
    pub(crate) output_tokens: u64,
    pub(crate) cache_read_input_tokens: u64,
}

/// What the clients demand of a session, and this server has none of.
#[derive(Default, Serialize)]
pub(crate) struct Unserved {
    async_tools: Disabled,
    outcome_evaluations: [(); 0],
    resources: [(); 0],
    stats: BTreeMap<String, ()>,
    vault_ids: [(); 0],
}

#[derive(Default, Serialize)]
#[serde(tag = "type", rename = "disabled")]
struct Disabled {}

#[derive(Serialize)]
#[serde(tag = "type", rename = "service_account")]
struct ServiceAccount {}

#[derive(Serialize)]
#[serde(tag = "type", rename = "agent")]
pub(crate) struct Agent {
    id: String,
    name: String,
    version: u32,
    model: Model,
    system: Option<String>,
    tools: Vec<Tool>,
    execution_identity: ServiceAccount,
    mcp_servers: [(); 0],
    skills: [(); 0],
}

impl Agent {
    pub(crate) fn new(name: &str, config: AgentTurnConfig) -> Self {
        let as_tool = |it: CustomToolDefinition| Tool::Custom {
            name: it.name,
            description: it.description,
            input_schema: it.input_schema,
        };
        Self {
            id: name.to_owned(),
            name: name.to_owned(),
            version: AGENT_VERSION,
            model: Model { id: config.model.unwrap_or_else(|| "default".to_owned()) },
            system: config.system,
            tools: config.custom_tools.into_iter().flatten().map(as_tool).collect(),
            execution_identity: ServiceAccount {},
            mcp_servers: [],
            skills: [],
        }
    }
}

/// What is left of a session or a file.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Deleted {
    SessionDeleted { id: String },
    FileDeleted { id: String },
}
