//! For visitors that walk only the lists and maps of a document.

/// Visitor methods that answer every scalar with the default value.
macro_rules! skip_scalars {
    () => {
        skip_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
        skip_scalars!(visit_str(&str), visit_unit());

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("any value")
        }
    };
    ($($visit:ident($($scalar:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $scalar)?) -> std::result::Result<Self::Value, E> {
            Ok(Default::default())
        }
    )*};
}
pub(super) use skip_scalars;
