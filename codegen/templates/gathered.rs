/// An object with one field for all undeclared members whose names begin alike.
pub trait Gathers {
    const PREFIX: &'static str;
}

pub fn gathered<'de, O: Gathers, const WHOLE: bool, T: DeserializeOwned, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    let members = Members::deserialize(input)?.into_iter();
    let value = members.filter(|(name, _)| name.starts_with(O::PREFIX)).collect();
    convert(if WHOLE { whole(value) } else { value })
}

pub fn ungathered<'de, O: Gathers, D: Deserializer<'de>>(input: D) -> Result<Members, D::Error> {
    let members = Members::deserialize(input)?.into_iter();
    Ok(members.filter(|(name, _)| !name.starts_with(O::PREFIX)).collect())
}
