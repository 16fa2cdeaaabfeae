/// Reads an object, and gives each of `placeholders` that it lacks. Also returns those.
pub fn fill_in<'de, D: Deserializer<'de>>(
    input: D,
    placeholders: &[(&str, &str)],
) -> Result<(Value, Members), D::Error> {
    let mut members = Members::deserialize(input)?;
let mut absent = Members::new();
    for (name, json) in placeholders.iter().filter(|(name, _)| !members.contains_key(*name)) {
        absent.insert(name.to_string(), serde_json::from_str(json).map_err(de::Error::custom)?);
    }
    members.extend(absent.clone());
    Ok((members.into_iter().collect(), absent))
}

/// Writes the object `whole` without those of `absent` that it still has unchanged.
pub fn leave_out<S: Serializer>(
    whole: serde_json::Result<Value>,
    absent: &Members,
    output: S,
) -> Result<S::Ok, S::Error> {
    let mut whole = whole.map_err(serde::ser::Error::custom)?;
    if let Some(members) = whole.as_object_mut() {
        members.retain(|name, value| absent.get(name) != Some(value));
    }
    whole.serialize(output)
}
