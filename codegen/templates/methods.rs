//! A marker type per method, and the table of their facts.

use super::capability::Capability;
use super::validation;

mod sealed {
    pub trait Sealed {}
}

/// Ties a method's params to its result. Only the markers of this module implement it.
pub trait Method: sealed::Sealed + Send + Sync + 'static {
    /// What the caller sends.
    type Params: serde::Serialize + serde::de::DeserializeOwned + Clone + std::fmt::Debug + Send + Sync + 'static;
    /// What the caller gets back; `()` for a notification.
    type Result: serde::Serialize + serde::de::DeserializeOwned + Clone + std::fmt::Debug + Send + Sync + 'static;
    /// The name on the wire.
    const NAME: &'static str = Self::INFO.name;
    /// The method's row in [`TABLE`].
    const INFO: &'static MethodInfo;

    /// Checks the contract's bounds on the params.
    ///
    /// # Errors
    /// The first member that breaks one, and the bound.
    fn validate_params(params: &Self::Params) -> Result<(), validation::Violation>;

    /// Checks the contract's bounds on the result.
    ///
    /// # Errors
    /// The first member that breaks one, and the bound.
    fn validate_result(result: &Self::Result) -> Result<(), validation::Violation>;
}

/// A method that is answered.
pub trait Request: Method {}

/// A method that is never answered.
pub trait Notification: Method<Result = ()> {}

/// A method that a harness sends and an executor serves.
pub trait ExecutorServes: Method {}

/// A method that an executor sends and a harness serves.
pub trait HarnessServes: Method {}

/// Which end sends a method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Direction {
    /// The harness.
    ToExecutor,
    /// The executor.
    ToHarness,
    /// Either end.
    Both,
}

/// Whether a method is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// It carries an id, and gets a result or an error.
    Request,
    /// It gets no answer.
    Notification,
}

/// What the contract says of a method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MethodInfo {
    /// The name on the wire.
    pub name: &'static str,
    /// Which end sends it.
    pub direction: Direction,
    /// Whether it is answered.
    pub kind: Kind,
    /// The WebSocket channel that carries it.
    pub channel: Option<&'static str>,
    /// The first protocol version that has it.
    pub since: &'static str,
    /// What the executor must have declared.
    pub capability: Option<Capability>,
    /// What makes two calls the same call.
    pub idempotent_by: Option<&'static str>,
    /// The codes of the errors that the contract lists for it.
    pub errors: &'static [i64],
    /// The revision that removed it, if it is retired. Only an older peer has it then.
    pub removed_in: Option<&'static str>,
}

impl MethodInfo {
    /// Whether a connection that speaks `protocol`, one of [`PROTOCOLS`], has this method.
    #[must_use]
    pub fn exists_in(&self, protocol: &str) -> bool {
        PROTOCOLS.iter().skip_while(|name| **name != self.since).any(|name| *name == protocol)
    }
}

/// An error that the contract names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorInfo {
    /// Its name in the contract.
    pub name: &'static str,
    /// Its JSON-RPC code.
    pub code: i64,
    /// Its usual message.
    pub message: &'static str,
    /// The revision that removed it, if it is retired.
    pub removed_in: Option<&'static str>,
}

/// The facts of the method with this wire name.
#[must_use]
pub fn find(name: &str) -> Option<&'static MethodInfo> {
    TABLE.binary_search_by_key(&name, |info| info.name).ok().map(|at| TABLE[at])
}
