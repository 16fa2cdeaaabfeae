//! From the environment's variables, or their equals in code, to a way of getting tokens.

use std::fmt;

use bma_executor_rpc::ids::trimmed;
use bma_executor_rpc::{Error, ErrorKind, Result, debug_as};
use hyper::Uri;

use super::dial::{self, path_segment};
use super::token::{Token, Tokens};

const DEFAULT_BASE_URL: &str = "https://executor.beeos.ai";
const MACHINES: &str = "v1/machines/";
const RETIRED_HOSTS: [(&str, &str); 2] = [
    ("api.bma.beeos.ai", "executor.beeos.ai"),
    ("api.staging.bma.beeos.ai", "executor.staging.beeos.ai"),
];

/// What the platform knows an executor by. `Debug` leaves the secret out.
#[derive(Clone)]
#[must_use]
pub struct Credentials {
    base_url: String,
    route: String,
    environment_id: String,
    secret: String,
}

impl Credentials {
    /// An environment's id and key.
    pub fn environment(id: &str, key: impl Into<String>) -> Self {
        Self::new(format!("v1/environments/{}", path_segment(trimmed(id))), id, key.into())
    }

    /// A machine's id and token.
    pub fn machine(id: &str, token: impl Into<String>) -> Self {
        Self::new(format!("{MACHINES}{}", path_segment(trimmed(id))), "", token.into())
    }

    /// A machine's token without its id.
    pub fn machine_token(token: impl Into<String>) -> Self {
        Self::new("api/v1/executors".to_owned(), "", token.into())
    }

    /// Replaces the hosted platform's URL.
    pub fn with_base_url(mut self, base_url: impl Into<String>) -> Self {
        self.base_url = trimmed(&base_url.into()).to_owned();
        self
    }

    fn new(route: String, environment_id: &str, secret: String) -> Self {
        let base_url = DEFAULT_BASE_URL.to_owned();
        let environment_id = trimmed(environment_id).into();
        Self { base_url, route, environment_id, secret: trimmed(&secret).to_owned() }
    }

    pub(crate) fn into_tokens(self) -> Result<Tokens> {
        let malformed = || invalid("the base URL (BMA_BASE_URL) must be http(s)://host[/path]");
        let base: Uri = self.base_url.parse().map_err(|_| malformed())?;
        let (Some(scheme @ ("http" | "https")), Some(authority), None) =
            (base.scheme_str(), base.authority(), base.query())
        else {
            return Err(malformed());
        };
        let host = authority.host();
        let renamed = RETIRED_HOSTS.iter().find(|(old, _)| old.eq_ignore_ascii_case(host));
        let host = renamed.map_or(host, |(_, new)| new);
        let port = authority.port().map(|port| format!(":{port}")).unwrap_or_default();
        let path = base.path().trim_end_matches('/');
        let path = path.strip_suffix("/api/v1").unwrap_or(path);
        let url = format!("{scheme}://{host}{port}{path}/{}/token", self.route);
        dial::bearer(&self.secret)?;
        let url = url.parse().map_err(|_| malformed())?;
        let has_machine_id = self.route.starts_with(MACHINES);
        let environment_id = self.environment_id;
        Ok(Tokens::Exchange { url, credential: self.secret, environment_id, has_machine_id })
    }
}

debug_as!(Credentials, |it| route: it.route);

fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub(crate) fn read_variables(read: impl Fn(&str) -> Option<String>) -> Result<Tokens> {
    let get = |name| read(name).map(|value| trimmed(&value).to_owned()).filter(|v| !v.is_empty());
    let need = |name, by| get(name).ok_or_else(|| invalid(format!("{by} is set, but not {name}")));
    let exclude = |name, others: &[&'static str]| match others.iter().find(|o| get(o).is_some()) {
        Some(other) => Err(invalid(format!("{name} and {other} are both set; unset one"))),
        None => Ok(()),
    };
    const WS_URL: &str = "BMA_WS_URL";
    const WS_TOKEN: &str = "BMA_WS_TOKEN";
    const BASE_URL: &str = "BMA_BASE_URL";
    const ENVIRONMENT_ID: &str = "BMA_ENVIRONMENT_ID";
    const ENVIRONMENT_KEY: &str = "BMA_ENVIRONMENT_KEY";
    const MACHINE_ID: &str = "BMA_MACHINE_ID";
    const MACHINE_TOKEN: &str = "BMA_MACHINE_TOKEN";

    if let Some(url) = get(WS_URL) {
        exclude(WS_URL, &[BASE_URL, ENVIRONMENT_ID, ENVIRONMENT_KEY, MACHINE_ID, MACHINE_TOKEN])?;
        return Ok(Tokens::from_source(Token::new(url, need(WS_TOKEN, WS_URL)?)));
    }
    if get(WS_TOKEN).is_some() {
        need(WS_URL, WS_TOKEN)?;
    }
    let credentials = if let Some(id) = get(ENVIRONMENT_ID) {
        exclude(ENVIRONMENT_ID, &[MACHINE_ID, MACHINE_TOKEN])?;
        Credentials::environment(&id, need(ENVIRONMENT_KEY, ENVIRONMENT_ID)?)
    } else if get(ENVIRONMENT_KEY).is_some() {
        return Err(invalid(format!("{ENVIRONMENT_KEY} is set, but not {ENVIRONMENT_ID}")));
    } else if let Some(id) = get(MACHINE_ID) {
        Credentials::machine(&id, need(MACHINE_TOKEN, MACHINE_ID)?)
    } else {
        Credentials::machine_token(get(MACHINE_TOKEN).ok_or_else(|| {
            invalid(format!(
                "set {WS_URL} and {WS_TOKEN} to dial a harness, or for the platform set \
                 {ENVIRONMENT_ID} and {ENVIRONMENT_KEY}, or {MACHINE_ID} and {MACHINE_TOKEN}"
            ))
        })?)
    };
    let base_url = get(BASE_URL).unwrap_or_else(|| DEFAULT_BASE_URL.to_owned());
    credentials.with_base_url(base_url).into_tokens()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn url_for(variables: &str) -> Result<String> {
        let read = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| format!("BMA_{key}") == name).map(|(_, value)| value.to_owned())
        };
        match read_variables(read)? {
            Tokens::Source(source) => Ok(source().now_or_never().unwrap()?.url().to_owned()),
            Tokens::Exchange { url, .. } => Ok(url.to_string()),
        }
    }

    #[test]
    fn each_set_of_variables_has_its_route() {
        for (variables, url) in [
            ("WS_URL=ws://h\r WS_TOKEN=t", "ws://h"),
            ("MACHINE_TOKEN=t MACHINE_ID=", "https://executor.beeos.ai/api/v1/executors/token"),
            (
                "MACHINE_TOKEN=t MACHINE_ID=m_1 BASE_URL=https://api.staging.bma.beeos.ai/api/v1/",
                "https://executor.staging.beeos.ai/v1/machines/m_1/token",
            ),
            (
                "ENVIRONMENT_ID=../a?b ENVIRONMENT_KEY=k BASE_URL=http://h:1/x",
                "http://h:1/x/v1/environments/%2E%2E%2Fa%3Fb/token",
            ),
        ] {
            assert_eq!(url_for(variables).unwrap(), url);
        }
    }

    #[test]
    fn a_missing_or_contradictory_variable_is_named() {
        for (variables, named) in [
            ("", "BMA_ENVIRONMENT_KEY"),
            ("WS_URL=ws://h", "but not BMA_WS_TOKEN"),
            ("WS_TOKEN=t", "but not BMA_WS_URL"),
            ("WS_URL=ws://h WS_TOKEN=t MACHINE_ID=m", "BMA_WS_URL and BMA_MACHINE_ID"),
            ("ENVIRONMENT_ID=e MACHINE_ID=m", "BMA_ENVIRONMENT_ID and BMA_MACHINE_ID"),
            ("ENVIRONMENT_ID=e", "but not BMA_ENVIRONMENT_KEY"),
            ("ENVIRONMENT_KEY=k", "but not BMA_ENVIRONMENT_ID"),
            ("MACHINE_ID=m", "but not BMA_MACHINE_TOKEN"),
            ("MACHINE_TOKEN=t BASE_URL=h.example", "BMA_BASE_URL"),
        ] {
            let error = url_for(variables).unwrap_err();
            assert!(error.to_string().contains(named), "{variables}: {error}");
        }
    }
}
