/// How often each part of a value may be read, over all the variants that are tried.
const MAX_READINGS: usize = 4096;

thread_local! {
    /// What is left of that, while a union is being read.
    static READINGS_LEFT: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

/// A variant of a union that has no tag.
pub struct Candidate<T> {
    /// Each member's name, whether it is required, and the values that the contract lists for it.
    pub members: &'static [(&'static str, bool, &'static [Constant])],
    pub read: fn(&Value) -> serde_json::Result<T>,
}

impl<T> Candidate<T> {
    /// Lower is better: what contradicts it, how few of the members it knows, and its own size.
    fn rank(&self, value: &Value) -> (usize, std::cmp::Reverse<usize>, usize) {
        let contradicts = |(name, required, listed): &&(&str, bool, &[Constant])| match value.get(name) {
            Some(found) => !listed.is_empty() && listed.iter().all(|it| serde_json::json!(it) != *found),
            None => *required,
        };
        let known = self.members.iter().filter(|(name, ..)| value.get(name).is_some()).count();
        (self.members.iter().filter(contradicts).count(), std::cmp::Reverse(known), self.members.len())
    }
}

fn count(value: &Value, counts: fn(&Value) -> bool) -> usize {
    let items = value.as_array().into_iter().flatten();
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    usize::from(counts(value)) + items.chain(members).map(|inner| count(inner, counts)).sum::<usize>()
}

/// Reads the variant that fits best. If none does, the error is that of the likeliest.
pub fn best_fit<'de, T: Serialize, D: Deserializer<'de>>(
    input: D,
    candidates: &[Candidate<T>],
) -> Result<T, D::Error> {
    let value = Value::deserialize(input)?;
    let size = count(&value, |_| true);
let nulls = count(&value, Value::is_null);
    // Reading takes `null` for absent where the contract gives it no meaning.
    let keeps_nulls = |read: &T| nulls == 0 || serde_json::to_value(read).is_ok_and(|it| count(&it, Value::is_null) == nulls);
    let mut ranked: Vec<_> = candidates.iter().collect();
    ranked.sort_by_cached_key(|candidate| candidate.rank(&value));

    let is_outermost = READINGS_LEFT.get().is_none();
    let mut left = READINGS_LEFT.get().unwrap_or(size.saturating_mul(MAX_READINGS));
    let mut best = None;
    for candidate in ranked {
        if left < size {
            best = best.filter(Result::is_ok).or(Some(Err(de::Error::custom("too many variants may fit"))));
            break;
        }
        READINGS_LEFT.set(Some(left - size));
        let read = (candidate.read)(&value);
        left = READINGS_LEFT.get().unwrap_or(0);
        if read.as_ref().is_ok_and(keeps_nulls) {
            best = Some(read);
            break;
        } else if best.as_ref().is_none_or(|best| best.is_err() && read.is_ok()) {
            best = Some(read);
        }
    }
    READINGS_LEFT.set(Some(left).filter(|_| !is_outermost));
    best.unwrap_or_else(|| Err(de::Error::custom("no variant fits"))).map_err(de::Error::custom)
}
