/// A tuple's items on their way in or out. `E` is the error of the format.
pub struct Items<E> {
    items: std::collections::VecDeque<Value>,
    has_a_gap: bool,
    error: PhantomData<E>,
}

impl<E: serde::ser::Error> Items<E> {
    pub fn new() -> Self {
        Self { items: Default::default(), has_a_gap: false, error: PhantomData }
    }

    pub fn push<T: Serialize>(&mut self, item: Option<&T>) -> Result<(), E> {
        match item {
            Some(_) if self.has_a_gap => return Err(E::custom("an item follows one that is absent")),
            Some(item) => self.items.push_back(serde_json::to_value(item).map_err(E::custom)?),
            None => self.has_a_gap = true,
        }
        Ok(())
    }

    pub fn write<S: Serializer>(self, output: S) -> Result<S::Ok, S::Error> {
        self.items.serialize(output)
    }
}

impl<E: de::Error> Items<E> {
    pub fn read<'de, D: Deserializer<'de, Error = E>>(input: D) -> Result<Self, E> {
        Ok(Self { items: Deserialize::deserialize(input)?, has_a_gap: false, error: PhantomData })
    }

    pub fn optional<T: DeserializeOwned>(&mut self, integers: bool) -> Result<Option<T>, E> {
        self.items.pop_front().map(|item| convert(if integers { whole(item) } else { item })).transpose()
    }

    pub fn required<T: DeserializeOwned>(&mut self, integers: bool) -> Result<T, E> {
        self.optional(integers)?.ok_or_else(|| E::custom("the list has too few items"))
    }

    pub fn rest<T: DeserializeOwned>(&mut self, integers: bool) -> Result<Vec<T>, E> {
        std::iter::from_fn(|| self.optional(integers).transpose()).collect()
    }

    pub fn end<T>(self, tuple: T) -> Result<T, E> {
        if self.items.is_empty() { Ok(tuple) } else { Err(E::custom("the list has too many items")) }
    }
}
