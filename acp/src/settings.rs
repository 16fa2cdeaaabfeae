//! A session's model, mode and thinking level: what the agent offers, and setting them.

use agent_client_protocol::v1::schema::{
    SessionConfigId, SessionConfigKind, SessionConfigOption,
    SessionConfigOptionCategory as Category, SessionConfigSelectOptions, SessionId,
    SessionModeState, SetSessionConfigOptionRequest, SetSessionModeRequest,
};
use bma_executor_sdk::executor::AgentError;
use bma_executor_sdk::protocol::types::{AgentTurnConfig, JsonRpcErrorCode};

use crate::agent::Agent;

#[derive(Clone, Copy)]
pub(crate) enum Setting {
    Model,
    Mode,
    ThinkingLevel,
}

impl Setting {
    /// The model comes first, since the thinking levels depend on it.
    pub(crate) const ALL: [Self; 3] = [Self::Model, Self::Mode, Self::ThinkingLevel];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Mode => "mode",
            Self::ThinkingLevel => "thinking level",
        }
    }

    pub(crate) fn within(self, config: &mut AgentTurnConfig) -> &mut Option<String> {
        match self {
            Self::Model => &mut config.model,
            Self::Mode => &mut config.permission_mode,
            Self::ThinkingLevel => &mut config.thinking_level,
        }
    }
}

pub(crate) struct Choice {
    /// `None` for the modes of an agent that has no options.
    option_id: Option<SessionConfigId>,
    pub(crate) current: String,
    pub(crate) values: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Settings([Option<Choice>; 3]);

impl Settings {
    pub(crate) fn new(
        options: Option<Vec<SessionConfigOption>>,
        modes: Option<SessionModeState>,
    ) -> Self {
        let modes = modes.map(|modes| Choice {
            option_id: None,
            current: modes.current_mode_id.to_string(),
            values: modes.available_modes.iter().map(|mode| mode.id.to_string()).collect(),
        });
        let mut settings = Self([None, modes, None]);
        settings.take_options(options.unwrap_or_default());
        settings
    }

    /// The list is whole, and the first of each category counts.
    pub(crate) fn take_options(&mut self, options: Vec<SessionConfigOption>) {
        for choice in &mut self.0 {
            choice.take_if(|choice| choice.option_id.is_some());
        }
        for option in options.into_iter().rev() {
            let setting = match option.category {
                Some(Category::Model) => Setting::Model,
                Some(Category::Mode) => Setting::Mode,
                Some(Category::ThoughtLevel) => Setting::ThinkingLevel,
                _ => continue,
            };
            let SessionConfigKind::Select(select) = option.kind else { continue };
            let values = match select.options {
                SessionConfigSelectOptions::Ungrouped(values) => values,
                SessionConfigSelectOptions::Grouped(groups) => {
                    groups.into_iter().flat_map(|it| it.options).collect()
                }
                _ => continue,
            };
            let values = values.iter().map(|it| it.value.to_string()).collect();
            let current = select.current_value.to_string();
            self.0[setting as usize] = Some(Choice { option_id: Some(option.id), current, values });
        }
    }

    pub(crate) fn take_mode(&mut self, mode: &str) {
        if let Some(choice) = &mut self.0[Setting::Mode as usize] {
            mode.clone_into(&mut choice.current);
        }
    }

    pub(crate) fn get(&self, setting: Setting) -> Option<&Choice> {
        self.0[setting as usize].as_ref()
    }

    /// Gives the refusal, if the agent does not offer it.
    pub(crate) fn objection(&self, setting: Setting, wish: &str) -> Option<AgentError> {
        let values = self.get(setting).map(|choice| &choice.values[..]).unwrap_or_default();
        let why = || {
            format!(
                "the agent has no {} {wish:.100}. It has: [{:.2000}]",
                setting.name(),
                values.join(", ")
            )
        };
        (!values.iter().any(|value| value == wish))
            .then(|| AgentError::protocol(JsonRpcErrorCode::INVALID_PARAMS, why()))
    }

    pub(crate) async fn set(
        &mut self,
        agent: &Agent,
        id: &SessionId,
        setting: Setting,
        wish: &str,
    ) -> Result<(), AgentError> {
        match self
            .get(setting)
            .filter(|choice| choice.current != wish)
            .map(|choice| choice.option_id.clone())
        {
            Some(Some(option_id)) => {
                let request = SetSessionConfigOptionRequest::new(id.clone(), option_id, wish);
                self.take_options(agent.request(request).await?.config_options);
            }
            Some(None) => {
                agent.request(SetSessionModeRequest::new(id.clone(), wish.to_owned())).await?;
                self.take_mode(wish);
            }
            None => {}
        }
        Ok(())
    }

    pub(crate) fn effective(&self) -> AgentTurnConfig {
        let mut config = AgentTurnConfig::new();
        for setting in Setting::ALL {
            *setting.within(&mut config) = self.get(setting).map(|choice| choice.current.clone());
        }
        config
    }
}
