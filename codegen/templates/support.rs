//! What the generated types share. Private to the bindings.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Members that this revision of the contract does not know.
pub type Members = BTreeMap<String, Value>;

/// Reads a value as other languages write it. With `WHOLE`, `1.0` and `1e3` are integers. With
/// `SPARSE`, a map's entry of `null` is no entry.
pub fn read<'de, const WHOLE: bool, const SPARSE: bool, T: DeserializeOwned, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    if !WHOLE && !SPARSE {
        return T::deserialize(input);
    }
    let mut value = Value::deserialize(input)?;
    if let (true, Value::Object(entries)) = (SPARSE, &mut value) {
        entries.retain(|_, entry| !entry.is_null());
    }
    convert(if WHOLE { whole(value) } else { value })
}

/// Reads a member that is present, so that `null` differs from absent.
pub fn present<'de, const WHOLE: bool, const SPARSE: bool, T: DeserializeOwned, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    read::<WHOLE, SPARSE, T, D>(input).map(Some)
}

/// Reads a required list or object. Go writes an empty one as `null`.
pub fn or_empty<'de, const WHOLE: bool, const SPARSE: bool, T: DeserializeOwned + Default, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    read::<WHOLE, SPARSE, Option<T>, D>(input).map(Option::unwrap_or_default)
}

/// `value`, with each number that is whole as an integer.
pub fn whole(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(whole).collect(),
        Value::Object(entries) => entries.into_iter().map(|(name, entry)| (name, whole(entry))).collect(),
        _ => match value.as_f64() {
            Some(number) if value.is_f64() && number.fract() == 0.0 && number.abs() < i64::MAX as f64 => {
                Value::from(number as i64)
            }
            _ => value,
        },
    }
}

pub fn member(owner: &impl Serialize, name: &str) -> Option<Value> {
    serde_json::to_value(owner).ok()?.as_object_mut()?.remove(name)
}

pub fn set_member<T: Serialize + DeserializeOwned>(
    owner: &mut T,
    name: &str,
    value: Value,
) -> serde_json::Result<()> {
    let mut whole = serde_json::to_value(&*owner)?;
    if let Some(members) = whole.as_object_mut() {
        members.insert(name.to_owned(), value);
    }
    *owner = serde_json::from_value(whole)?;
    Ok(())
}

/// A string that is borrowed from the input unless it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum Constant {
    Text(&'static str),
    Integer(i64),
    Flag(bool),
}

/// An object whose constant member number `N` has this value.
pub trait HasConstant<const N: usize> {
    const VALUE: Constant;
}

/// Stands in for a constant member: it takes no room, writes the value and accepts no other.
pub struct Fixed<T, const N: usize>(PhantomData<fn() -> T>);

impl<T, const N: usize> Default for Fixed<T, N> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T, const N: usize> Clone for Fixed<T, N> {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl<T, const N: usize> PartialEq for Fixed<T, N> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T: HasConstant<N>, const N: usize> Serialize for Fixed<T, N> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        T::VALUE.serialize(output)
    }
}

impl<'de, T: HasConstant<N>, const N: usize> Deserialize<'de> for Fixed<T, N> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let matches = match T::VALUE {
            Constant::Text(text) => Text::deserialize(input)?.0 == text,
            Constant::Integer(number) => read::<true, false, i64, D>(input)? == number,
            Constant::Flag(flag) => bool::deserialize(input)? == flag,
        };
        if matches {
            Ok(Self::default())
        } else {
            Err(de::Error::custom(format_args!("expected {}", serde_json::json!(T::VALUE))))
        }
    }
}

/// A union whose variant is chosen by one member.
pub trait Tagged: Sized {
    const TAG: &'static str;

    /// Reads `body`, the whole object, as the variant for `tag`.
    fn variant<'de, D: Deserializer<'de>>(tag: &Value, body: D) -> Result<Self, D::Error>;
}

/// Reads up to the tag and then hands over, so only what precedes the tag is buffered.
pub fn tagged<'de, T: Tagged, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    struct FindTag<T>(PhantomData<T>);

    impl<'de, T: Tagged> Visitor<'de> for FindTag<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "an object with the member `{}`", T::TAG)
        }

        fn visit_map<A: MapAccess<'de>>(self, mut rest: A) -> Result<T, A::Error> {
            let mut before = Vec::new();
            while let Some((Text(name), value)) = rest.next_entry::<Text<'de>, Value>()? {
                if name == T::TAG {
                    let value = whole(value);
                    let tag = Some((T::TAG, &value));
                    let replay = Replay { tag, before: before.into_iter(), value: None, rest };
                    return T::variant(&value, MapAccessDeserializer::new(replay));
                }
                before.push((name, value));
            }
            Err(de::Error::missing_field(T::TAG))
        }
    }

    input.deserialize_map(FindTag(PhantomData))
}

struct Replay<'de, 't, A> {
    tag: Option<(&'static str, &'t Value)>,
    before: std::vec::IntoIter<(Cow<'de, str>, Value)>,
    value: Option<Value>,
    rest: A,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Replay<'de, '_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let tag = self.tag.take().map(|(name, value)| (Cow::Borrowed(name), value.clone()));
        let Some((name, value)) = tag.or_else(|| self.before.next()) else {
            return self.rest.next_key_seed(seed);
        };
        self.value = Some(value);
        seed.deserialize(name.into_deserializer()).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        match self.value.take() {
            Some(value) => seed.deserialize(value).map_err(de::Error::custom),
            None => self.rest.next_value_seed(seed),
        }
    }
}

/// Reads the body of a message, or of a variant that was chosen by its JSON type.
pub fn convert<T: DeserializeOwned, E: de::Error>(value: Value) -> Result<T, E> {
    serde_json::from_value(value).map_err(E::custom)
}

/// A message as JSON. A method with no required params may come without any.
#[derive(Serialize, Deserialize)]
pub struct Message<M, P> {
    pub method: M,
    #[serde(default)]
    pub params: P,
}

fn is_credential(name: &str) -> bool {
    name == "token" || name.ends_with("_token") || name.ends_with("ticket")
}

fn holds_credentials(name: &str) -> bool {
    name == "metadata" || name.ends_with("env")
}

/// Shows the member of this name as JSON, with credentials hidden at any depth.
pub struct Masked<'a, T>(pub &'a str, pub &'a T);

impl<T: Serialize> fmt::Debug for Masked<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn mask(name: &str, value: &mut Value, hide_all: bool) {
            let hide_all = hide_all || holds_credentials(name);
            match value {
                Value::Object(members) => {
                    for (name, value) in members {
                        mask(name, value, hide_all);
                    }
                }
                Value::Array(items) => {
                    for item in items {
                        mask(name, item, hide_all);
                    }
                }
                Value::Null => {}
                _ if hide_all || value.is_string() && is_credential(name) => {
                    *value = Value::from("<hidden>");
                }
                _ => {}
            }
        }

        let mut value = serde_json::to_value(self.1).unwrap_or_default();
        mask(self.0, &mut value, false);
        write!(f, "{value}")
    }
}

/// Writes a struct's `Debug` form, without its absent members.
pub struct Shown<'a, 'b>(pub fmt::DebugStruct<'a, 'b>);

impl Shown<'_, '_> {
    /// A member of a type that hides its own credentials.
    pub fn typed<T: fmt::Debug + Serialize>(mut self, name: &str, value: Option<&T>) -> Self {
        if is_credential(name) || holds_credentials(name) {
            return self.json(name, value);
        }
        if let Some(value) = value {
            self.0.field(name, value);
        }
        self
    }

    /// A member that can hold any JSON.
    pub fn json<T: Serialize>(mut self, name: &str, value: Option<&T>) -> Self {
        if let Some(value) = value {
            self.0.field(name, &Masked(name, value));
        }
        self
    }

    pub fn finish(mut self, unknown: &Members) -> fmt::Result {
        for (name, value) in unknown {
            self.0.field(&name.escape_debug().to_string(), &Masked(name, value));
        }
        self.0.finish()
    }
}

/// Whether `path` ends at `true`, or at an object whose `enabled` is not `false`.
pub fn grants(capabilities: &impl Serialize, path: &str) -> bool {
    let whole = serde_json::to_value(capabilities).unwrap_or_default();
    match path.split('.').try_fold(&whole, |value, step| value.get(step)) {
        Some(Value::Bool(granted)) => *granted,
        Some(Value::Object(members)) => members.get("enabled") != Some(&Value::Bool(false)),
        _ => false,
    }
}
