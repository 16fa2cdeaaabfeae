//! libpq's password file.

use super::url::Settings;

/// Empty if the file is missing, or others can read it.
pub(super) fn read_private(file: &std::path::Path) -> String {
    #[cfg(unix)]
    if file.metadata().is_ok_and(|about| std::os::unix::fs::MetadataExt::mode(&about) & 0o77 != 0) {
        tracing::warn!(?file, "the password file is not used, since others can read it");
        return String::new();
    }
    std::fs::read_to_string(file).unwrap_or_default()
}

/// The password of the first line of a `.pgpass` that fits. `settings` are those of one host.
pub(super) fn find_password(lines: &str, settings: &Settings) -> Option<String> {
    let user = settings.get("user").cloned().or_else(|| std::env::var("USER").ok())?;
    let setting = |name| settings.get(name).map(String::as_str);
    let host = setting("host").filter(|host| !host.starts_with('/')).unwrap_or("localhost");
    let dbname = settings.get("dbname").unwrap_or(&user);
    let wanted = [host, setting("port").unwrap_or("5432"), dbname, &user];
    lines.trim_start_matches('\u{feff}').lines().find_map(|line| {
        let mut fields = vec![String::new()];
        let mut letters = line.chars();
        while let Some(letter) = letters.next() {
            match letter {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(letters.next()),
                _ => fields.last_mut()?.push(letter),
            }
        }
        let fits = fields.iter().zip(wanted).all(|(field, value)| field == "*" || field == value);
        fields.get(4).filter(|_| fits).cloned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_comes_from_the_first_line_that_fits() {
        let settings = [("user", "me"), ("host", "h"), ("dbname", "db")];
        let settings = settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let lines = "# a note\r\nh:1:*:*:other\r\n*:5432:db:me:a\\:b\r\n*:*:*:*:last";
        assert_eq!(find_password(lines, &settings).as_deref(), Some("a:b"));
        assert_eq!(find_password("h:5432:db:you:x", &settings), None);
    }
}
