//! A session's model, mode and thinking level: what the agent offers, and how to set them. It has no I/O.

use agent_client_protocol::v1::schema::{
    AGENT_METHOD_NAMES as METHODS, SessionConfigId, SessionConfigKind, SessionConfigOption,
    SessionConfigOptionCategory as Category, SessionConfigSelectOptions, SessionId,
    SetSessionConfigOptionRequest, SetSessionModeRequest,
};
use bma_executor_sdk::executor::AgentError;
use bma_executor_sdk::protocol::types::{AgentTurnConfig, JsonRpcErrorCode};
use serde_json::{Value, json};

use crate::wire::Maybe;
use crate::wire::answers::Offer;
use crate::wire::news::Update;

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

/// The request that changes a setting.
#[derive(Clone)]
enum Setter {
    Option(SessionConfigId),
    Mode,
    Model,
}

#[derive(Clone)]
pub(crate) struct Choice {
    setter: Setter,
    pub(crate) current: String,
    pub(crate) values: Vec<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Settings([Option<Choice>; 3]);

impl Settings {
    pub(crate) fn new(mut offer: Offer) -> Self {
        let options = offer.take_options().unwrap_or_default();
        let models = offer.models.and_then(Maybe::known).map(|models| Choice {
            setter: Setter::Model,
            current: models.current_model_id,
            values: models.available_models.into_iter().map(|model| model.model_id).collect(),
        });
        let modes = offer.modes.and_then(Maybe::known).map(|modes| Choice {
            setter: Setter::Mode,
            current: modes.current_mode_id.to_string(),
            values: modes.available_modes.iter().map(|mode| mode.id.to_string()).collect(),
        });
        let mut settings = Self([models, modes, None]);
        settings.take_options(options);
        settings
    }

    pub(crate) fn take_update(&mut self, update: &Update) {
        match update {
            Update::Options(update) => self.take_options(update.config_options.clone()),
            Update::Mode(update) => {
                self.take_value(Setting::Mode, update.current_mode_id.to_string())
            }
            _ => {}
        }
    }

    /// The agent has accepted the request from [`Self::request_for`].
    pub(crate) fn take_answer(&mut self, setting: Setting, wish: String, answer: Option<Offer>) {
        self.take_value(setting, wish);
        if let Some(options) = answer.and_then(|mut answer| answer.take_options()) {
            self.take_options(options);
        }
    }

    /// The list is whole, and the first of each category counts.
    fn take_options(&mut self, options: Vec<SessionConfigOption>) {
        for choice in &mut self.0 {
            choice.take_if(|choice| matches!(choice.setter, Setter::Option(_)));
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
            self.0[setting as usize] =
                Some(Choice { setter: Setter::Option(option.id), current, values });
        }
    }

    fn take_value(&mut self, setting: Setting, value: String) {
        if let Some(choice) = &mut self.0[setting as usize] {
            choice.current = value;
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

    /// Its method and params. There is none if the setting is as wished.
    pub(crate) fn request_for(
        &self,
        id: &SessionId,
        setting: Setting,
        wish: &str,
    ) -> Option<(&'static str, Value)> {
        Some(match &self.get(setting).filter(|choice| choice.current != wish)?.setter {
            Setter::Option(option) => (
                METHODS.session_set_config_option,
                json!(SetSessionConfigOptionRequest::new(id.clone(), option.clone(), wish)),
            ),
            Setter::Mode => (
                METHODS.session_set_mode,
                json!(SetSessionModeRequest::new(id.clone(), wish.to_owned())),
            ),
            Setter::Model => ("session/set_model", json!({"sessionId": id, "modelId": wish})),
        })
    }

    pub(crate) fn effective(&self) -> AgentTurnConfig {
        let mut config = AgentTurnConfig::new();
        for setting in Setting::ALL {
            *setting.within(&mut config) = self.get(setting).map(|choice| choice.current.clone());
        }
        config
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_model_is_chosen_without_options_too() {
        let models =
            json!({"currentModelId": "a", "availableModels": [{"modelId": "a"}, {"modelId": "b"}]});
        let mut settings = Settings::new(from_value(json!({"models": models})).unwrap());
        let request = settings.request_for(&SessionId::new("s"), Setting::Model, "b");
        assert_eq!(request, Some(("session/set_model", json!({"sessionId": "s", "modelId": "b"}))));
        settings.take_answer(Setting::Model, "b".to_owned(), None);
        assert_eq!(settings.effective().model.as_deref(), Some("b"));
    }
}
