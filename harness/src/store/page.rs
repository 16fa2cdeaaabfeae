//! How much one read of a log gives.

/// A page ends with the entry that takes it to this size.
pub(crate) const PAGE_BYTES: usize = 256 << 10;

/// The first entries that fill a page. No further one is taken from `entries`.
pub(crate) fn first_page<T>(
    entries: impl IntoIterator<Item = T>,
    length: impl Fn(&T) -> usize,
) -> Vec<T> {
    let mut page = Vec::new();
    let mut bytes = 0;
    for entry in entries {
        bytes += length(&entry);
        page.push(entry);
        if bytes >= PAGE_BYTES {
            break;
        }
    }
    page
}
