//! The table of rules.

use std::fmt;

use serde::Serialize;

/// How bad a change is. Worse levels compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Level {
    /// Old peers and old code go on working.
    Compatible,
    /// An old reader must tolerate it, or no rule can judge it.
    Warning,
    /// An old and a new peer can fail, or code for the old bindings stops compiling.
    Breaking,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Compatible => "compatible",
            Self::Warning => "warning",
            Self::Breaking => "breaking",
        })
    }
}

/// A kind of change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Rule {
    /// The name that findings and allow files use. It never changes.
    pub id: &'static str,
    /// The level of its findings.
    pub level: Level,
    /// What happened.
    pub sentence: &'static str,
}

macro_rules! table {
    ($($name:ident $id:literal $level:ident $sentence:literal)*) => {
        $(pub(super) const $name: Rule = Rule { id: $id, level: Level::$level, sentence: $sentence };)*

        /// Every rule, the worst first.
        pub const RULES: &[Rule] = &[$($name),*];
    };
}

table! {
    METHOD_REMOVED "method-removed" Breaking "A method was removed or renamed."
    DIRECTION_CHANGED "direction-changed" Breaking "A method changed direction."
    KIND_CHANGED "kind-changed" Breaking "A request became a notification, or the reverse."
    CHANNEL_CHANGED "channel-changed" Breaking "A method moved to another channel."
    SINCE_RAISED "since-raised" Breaking "A method left a protocol version."
    GATE_ADDED "gate-added" Breaking "A method now needs a capability."
    GATE_CHANGED "gate-changed" Breaking "A method needs another capability."
    DISCRIMINATOR_REMOVED "discriminator-removed" Breaking "A param lost its exact types."
    ERROR_REMOVED "error-removed" Breaking "An error was removed or renamed."
    ERROR_CODE_CHANGED "error-code-changed" Breaking "An error has another code."
    TYPE_REMOVED "type-removed" Breaking "A type was removed."
    TYPE_RENAMED "type-renamed" Breaking "A type has another name."
    TYPE_CHANGED "type-changed" Breaking "A value has another type."
    TAG_CHANGED "tag-changed" Breaking "A tag or another constant changed."
    RUST_CHANGED "rust-changed" Breaking "The wire is the same, but the bindings spell it differently."
    MEMBER_REMOVED "member-removed" Breaking "A member was removed or renamed."
    REQUIRED_MEMBER_ADDED "required-member-added" Breaking "A required member was added."
    MADE_REQUIRED "member-made-required" Breaking "An optional member became required."
    MADE_OPTIONAL "member-made-optional" Breaking "A required member became optional."
    NULL_ALLOWED "null-allowed" Breaking "A value can now be null."
    NULL_FORBIDDEN "null-forbidden" Breaking "A value can no longer be null."
    ENUM_VALUE_REMOVED "enum-value-removed" Breaking "An enum lost a value."
    VARIANT_REMOVED "variant-removed" Breaking "A union lost a variant."
    ENUM_IMPOSED "enum-imposed" Breaking "A free value must now be one of a list."
    PATTERN_IMPOSED "pattern-imposed" Breaking "A free string must now match a pattern."
    BOUND_TIGHTENED "bound-tightened" Breaking "A bound was added or tightened."
    ENUM_VALUE_ADDED "enum-value-added" Warning "An enum gained a value."
    VARIANT_ADDED "variant-added" Warning "A union gained a variant."
    BOUND_LOOSENED "bound-loosened" Warning "A bound was loosened or removed."
    CLOSED_MEMBER_ADDED "member-added-to-closed" Warning "An object that allowed no other members gained one."
    DISCRIMINATOR_ADDED "discriminator-added" Warning "A param gained exact types."
    GATE_REMOVED "gate-removed" Warning "A method no longer needs a capability."
    SINCE_LOWERED "since-lowered" Warning "A method joined an older protocol version."
    METHOD_ERROR_REMOVED "method-error-removed" Warning "A method no longer lists an error."
    UNJUDGED "unjudged" Warning "Something changed that no rule can judge."
    ALLOW_UNUSED "allow-unused" Warning "An entry of the allow file matches no finding."
    METHOD_ADDED "method-added" Compatible "A method was added."
    TYPE_ADDED "type-added" Compatible "A type was added."
    ERROR_ADDED "error-added" Compatible "An error was added."
    MEMBER_ADDED "member-added" Compatible "An optional member was added."
    METHOD_ERROR_ADDED "method-error-added" Compatible "A method lists another error."
    DEPRECATED "deprecated" Compatible "It is now marked as deprecated."
    UNDEPRECATED "deprecation-lifted" Compatible "It is no longer marked as deprecated."
}
