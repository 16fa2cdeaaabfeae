//! A connection URL, read as libpq reads it. A setting is honoured, or refused by name.

use std::collections::BTreeMap;
use std::env::VarError;
use std::path::PathBuf;

use bma_executor_rpc::ids::trimmed;
use bma_executor_rpc::{Error, ErrorKind, Result};
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;

pub(super) type Settings = BTreeMap<String, String>;

/// The settings that a variable stands in for. Of libpq's others, `PGTZ`, `PGDATESTYLE`, `PGGEQO` and
/// `PGLOCALEDIR` bear on none of our statements, and the rest only on a service or on GSSAPI.
const VARIABLES: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcrl", "PGSSLCRL"),
    ("gssencmode", "PGGSSENCMODE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("service", "PGSERVICE"),
    ("requiressl", "PGREQUIRESSL"),
    ("requirepeer", "PGREQUIREPEER"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcompression", "PGSSLCOMPRESSION"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION"),
    ("client_encoding", "PGCLIENTENCODING"),
];
const DEFAULTS: [(&str, &str); 4] = [
    ("connect_timeout", "10"),
    ("keepalives_idle", "30"),
    ("keepalives_interval", "10"),
    ("keepalives_retries", "3"),
];
const SOCKET_FOLDERS: [&str; 3] = ["/var/run/postgresql", "/private/tmp", "/tmp"];

/// What the URL, the variables and the defaults say together.
pub(super) fn settings_of(url: &str) -> Result<Settings> {
    let mut settings = read_url(trimmed(url)).ok_or_else(|| invalid("it is malformed"))?;
    add_variables(&mut settings, std::env::var)?;
    for (name, value) in DEFAULTS {
        settings.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
    Ok(settings)
}

/// The settings once for each host, with its own address and port.
pub(super) fn for_each_host(settings: &Settings) -> Result<Vec<Settings>> {
    let list = |name| settings.get(name).map_or(Vec::new(), |all| all.split(',').collect());
    let hosts = list("host");
    let addresses = list("hostaddr");
    let ports = list("port");
    let count = hosts.len().max(addresses.len()).max(1);
    if [hosts.len(), addresses.len()].iter().any(|it| ![0, count].contains(it))
        || ![0, 1, count].contains(&ports.len())
    {
        return Err(invalid("its lists of hosts, addresses and ports differ in length"));
    }
    let one = |at: usize| {
        let given = |value: &&str| !value.is_empty();
        let port = ports.get(at).or(ports.first()).copied().filter(given).unwrap_or("5432");
        let address = addresses.get(at).copied().filter(given);
        let host =
            hosts.get(at).copied().filter(given).or(address).unwrap_or_else(|| local_host(port));
        let mut own = settings.clone();
        own.remove("hostaddr");
        if let Some(address) = address {
            own.insert("hostaddr".to_owned(), address.to_owned());
        }
        own.insert("host".to_owned(), host.to_owned());
        own.insert("port".to_owned(), port.to_owned());
        own
    };
    Ok((0..count).map(one).collect())
}

fn local_host(port: &str) -> &'static str {
    let has_socket = |folder: &&str| PathBuf::from(format!("{folder}/.s.PGSQL.{port}")).exists();
    SOCKET_FOLDERS.into_iter().find(has_socket).unwrap_or("localhost")
}

/// The URL goes first.
fn add_variables(
    settings: &mut Settings,
    read: impl Fn(&'static str) -> Result<String, VarError>,
) -> Result<()> {
    for &(name, variable) in VARIABLES {
        match read(variable) {
            _ if settings.contains_key(name) => {}
            Ok(value) if !value.is_empty() => {
                settings.insert(name.to_owned(), value);
            }
            Err(VarError::NotUnicode(_)) => {
                return Err(invalid(format_args!("{variable} is not UTF-8")));
            }
            _ => {}
        }
    }
    Ok(())
}

fn unsupported(name: &str) -> Error {
    let variable = VARIABLES.iter().find(|(setting, _)| *setting == name);
    let variable =
        variable.map(|(_, variable)| format!(" (its variable is {variable})")).unwrap_or_default();
    invalid(format_args!("`{name}` is not supported, or not with that value{variable}"))
}

/// No value is quoted: any part of a URL can be the password, if that was not escaped.
pub(super) fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, format!("cannot use the PostgreSQL URL: {cause}"))
}

/// tokio-postgres reads URLs too, but takes none that names a CA or asks to verify one.
fn read_url(url: &str) -> Option<Settings> {
    let rest = url.split_once("://")?.1;
    // A `?` in the login begins no query.
    let login_end = rest.split('/').next()?.find('@').unwrap_or(0);
    let query_start = rest[login_end..].find('?').map_or(rest.len(), |at| login_end + at);
    let (rest, query) = rest.split_at(query_start);
    let query = query.trim_start_matches('?');
    let (authority, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (login, addresses) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let split = addresses.split(',').map(|address| {
        let with_port = address.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
        let (host, port) = with_port.unwrap_or((address, ""));
        (host.trim_matches(['[', ']']), port)
    });
    let (hosts, ports): (Vec<_>, Vec<_>) = split.unzip();
    let hosts = hosts.join(",");
    let ports = ports.join(",");
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", dbname),
    ];
    let pairs = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    let mut settings = Settings::new();
    for pair in parts.map(Some).into_iter().chain(pairs) {
        let (name, value) = pair?;
        let name = percent_decode_str(name).decode_utf8().ok()?;
        let value = percent_decode_str(value).decode_utf8().ok()?;
        // tokio-postgres has a name of its own for this one.
        let name = if name == "keepalives_count" { "keepalives_retries" } else { &name };
        if !value.is_empty() {
            settings.insert(name.to_owned(), value.into_owned());
        }
    }
    Some(settings)
}

pub(super) fn to_config(settings: &Settings) -> Result<Config> {
    let mut text = String::new();
    for (name, value) in settings {
        let value = match (name.as_str(), value.as_str()) {
            // These ask for nothing but what is done anyway.
            ("gssencmode", "disable" | "prefer")
            | ("client_encoding", "UTF8" | "utf8" | "UTF-8" | "utf-8")
            | ("requiressl" | "sslcompression", "0")
            | ("sslsni", "1")
            | ("sslcertmode", "allow")
            | ("ssl_min_protocol_version", "TLSv1" | "TLSv1.1" | "TLSv1.2")
            | ("ssl_max_protocol_version", "TLSv1.3")
            | ("min_protocol_version", "3.0") => continue,
            ("target_session_attrs", "primary") => "read-write",
            (_, value) => value,
        };
        let setting = format!("{name}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'"));
        if !name.bytes().all(|letter| letter.is_ascii_alphabetic() || b"_-".contains(&letter)) {
            return Err(invalid("it is malformed"));
        } else if setting.parse::<Config>().is_err() {
            return Err(unsupported(name));
        }
        text += &setting;
    }
    text.parse().map_err(|_| invalid("it is malformed"))
}

#[cfg(test)]
mod tests {
    use tokio_postgres::config::Host;

    use super::*;

    #[test]
    fn a_url_is_read_as_libpq_reads_it() {
        let url = "postgresql://me:p%27w@d@[::1]:1,b/d%20b?options=-c%20a%3D1+2&user=you";
        let config = to_config(&read_url(url).unwrap()).unwrap();
        assert_eq!(config.get_hosts(), [Host::Tcp("::1".into()), Host::Tcp("b".into())]);
        assert_eq!((config.get_ports(), config.get_dbname()), (&[1, 5432][..], Some("d b")));
        assert_eq!((config.get_user(), config.get_password()), (Some("you"), Some(&b"p'w@d"[..])));
        assert_eq!(config.get_options(), Some("-c a=1+2"));
    }

    #[test]
    fn a_variable_that_cannot_be_honoured_is_refused_by_name() {
        for (variable, value) in [
            ("PGSERVICE", "prod"),
            ("PGREQUIRESSL", "1"),
            ("PGSSLMINPROTOCOLVERSION", "TLSv1.3"),
            ("PGREQUIREPEER", "postgres"),
            ("PGSSLCRLDIR", "/crl"),
        ] {
            let mut settings = Settings::new();
            add_variables(&mut settings, |name| {
                if name == variable { Ok(value.to_owned()) } else { Err(VarError::NotPresent) }
            })
            .unwrap();
            assert!(to_config(&settings).unwrap_err().to_string().contains(variable), "{variable}");
        }
    }

    #[test]
    fn a_question_mark_in_the_login_begins_no_query() {
        let settings = read_url("postgres://me:a?b=c@h?application_name=x@y").unwrap();
        assert_eq!(
            ["password", "host", "application_name"].map(|name| &*settings[name]),
            ["a?b=c", "h", "x@y"]
        );
    }
}
