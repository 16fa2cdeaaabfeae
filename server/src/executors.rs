//! Who an executor is. Its id is `AGENT/NAME`, and its token is that id with a signature.

use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bma_executor_sdk::harness::{Authenticator, Executor, Identity};
use bma_executor_sdk::{Error, ErrorKind};
use ring::hmac;

use crate::secrets::{SERVER_SECRET, Secret};

/// Whoever has one token can try guesses at the secret, at any rate.
const MIN_SECRET_BYTES: usize = 16;

/// The executors that serve one `agent`.
#[derive(Clone)]
pub(crate) struct Group(String);

impl FromStr for Group {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        check_name("an agent", name).map(|()| Self(name.to_owned()))
    }
}

impl Group {
    pub(crate) fn name(&self) -> &str {
        &self.0
    }

    pub(crate) fn into_filter(self) -> impl Fn(&Executor) -> bool + Send + Sync + 'static {
        move |executor| executor.id().split_once('/').is_some_and(|(agent, _)| agent == self.0)
    }
}

/// A token goes into a header and a shell as it is.
fn check_name(whose: &str, name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let rule =
        || format!("the name of {whose} has 1 to 128 ASCII letters, digits, `_`, `-` and `.`");
    (is_plain && (1..=128).contains(&name.len())).then_some(()).ok_or_else(rule)
}

pub(crate) struct Tokens(hmac::Key);

impl Tokens {
    pub(crate) fn new(secret: &Secret) -> Result<Self, String> {
        if secret.reveal().len() < MIN_SECRET_BYTES {
            return Err(format!("{SERVER_SECRET} has at least {MIN_SECRET_BYTES} characters"));
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, secret.reveal().as_bytes())))
    }

    pub(crate) fn issue(&self, agent: &Group, name: &str) -> Result<String, String> {
        check_name("an executor", name)?;
        let id = format!("{}/{name}", agent.name());
        let signature = BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&self.0, id.as_bytes()));
        Ok(format!("{id}.{signature}"))
    }

    fn id_in<'a>(&self, token: &'a str) -> Option<&'a str> {
        let (id, signature) = token.rsplit_once('.')?;
        let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?;
        hmac::verify(&self.0, id.as_bytes(), &signature).ok().map(|()| id)
    }
}

impl Authenticator for Tokens {
    async fn authenticate(&self, token: &str) -> Result<Identity, Error> {
        let unknown = || Error::new(ErrorKind::Unauthorized, "unknown token");
        self.id_in(token).map(Identity::new).ok_or_else(unknown)
    }
}
