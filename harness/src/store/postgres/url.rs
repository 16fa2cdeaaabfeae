//! A connection URL, read as libpq reads it. A setting is honoured, or refused by name.

use std::collections::BTreeMap;
use std::env::VarError;
use std::path::PathBuf;
use std::time::Duration;

use bma_executor_rpc::ids::trimmed;
use bma_executor_rpc::{Error, ErrorKind, Result};
use percent_encoding::percent_decode_str;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, Connection, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls::TlsSettings;

type Settings = BTreeMap<String, String>;
type TlsStream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;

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

pub(super) struct Server {
    config: Config,
    tls: MakeRustlsConnect,
}

impl Server {
    pub(super) fn from_url(url: &str) -> Result<Self> {
        let mut settings = read_url(trimmed(url)).ok_or_else(|| invalid("it is malformed"))?;
        add_variables(&mut settings, std::env::var)?;
        for (name, value) in DEFAULTS {
            settings.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        }
        if !settings.contains_key("host") {
            let port = settings.get("port").map_or("5432", String::as_str);
            let has_socket =
                |folder: &&str| PathBuf::from(format!("{folder}/.s.PGSQL.{port}")).exists();
            let local = SOCKET_FOLDERS.into_iter().find(has_socket).unwrap_or("localhost");
            let host = settings.get("hostaddr").map_or(local, String::as_str).to_owned();
            settings.insert("host".to_owned(), host);
        }
        let tls = TlsSettings::take_from(|name| settings.remove(name)).map_err(invalid)?;
        let passfile = settings.remove("passfile").map(PathBuf::from);
        let mut config = to_config(&settings)?;
        config.ssl_mode(tls.mode());
        if config.get_password().is_none()
            && let Some(file) = passfile.or_else(|| Some(std::env::home_dir()?.join(".pgpass")))
            && let Some(password) = find_password(&read_private(&file), &settings)
        {
            config.password(password);
        }
        Ok(Self { config, tls: tls.connector().map_err(invalid)? })
    }

    /// How long it may take to connect to one of the hosts.
    pub(super) fn patience(&self) -> Duration {
        let each = self.config.get_connect_timeout().copied().unwrap_or(Duration::from_secs(10));
        each.saturating_mul(self.config.get_hosts().len() as u32).saturating_add(each / 2)
    }

    pub(super) async fn connect(
        &self,
    ) -> Result<(Client, Connection<Socket, TlsStream>), tokio_postgres::Error> {
        self.config.connect(self.tls.clone()).await
    }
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
fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, format!("cannot use the PostgreSQL URL: {cause}"))
}

/// tokio-postgres reads URLs too, but takes none that names a CA or asks to verify one.
fn read_url(url: &str) -> Option<Settings> {
    let rest = url.split_once("://")?.1;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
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

fn to_config(settings: &Settings) -> Result<Config> {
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

/// Empty if the file is missing, or others can read it.
fn read_private(file: &std::path::Path) -> String {
    #[cfg(unix)]
    if file.metadata().is_ok_and(|about| std::os::unix::fs::MetadataExt::mode(&about) & 0o77 != 0) {
        tracing::warn!(?file, "the password file is not used, since others can read it");
        return String::new();
    }
    std::fs::read_to_string(file).unwrap_or_default()
}

/// The password of the first line of a `.pgpass` that fits the first host.
fn find_password(lines: &str, settings: &Settings) -> Option<String> {
    let user = settings.get("user").cloned().or_else(|| std::env::var("USER").ok())?;
    let first = |name| settings.get(name)?.split(',').next().filter(|value| !value.is_empty());
    let host = first("host").filter(|host| !host.starts_with('/')).unwrap_or("localhost");
    let dbname = settings.get("dbname").unwrap_or(&user);
    let wanted = [host, first("port").unwrap_or("5432"), dbname, &user];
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
    fn a_password_comes_from_the_first_line_that_fits() {
        let settings = read_url("postgres://me@h/db").unwrap();
        let lines = "# a note\r\nh:1:*:*:other\r\n*:5432:db:me:a\\:b\r\n*:*:*:*:last";
        assert_eq!(find_password(lines, &settings).as_deref(), Some("a:b"));
        assert_eq!(find_password("h:5432:db:you:x", &settings), None);
    }
}
