//! Logs in at the first of a URL's hosts that answers.
//!
//! tokio-postgres takes several hosts too, but times only their TCP connects, and has one password
//! and one TLS mode for all. So it gets one address at a time.

use std::path::PathBuf;
use std::time::Duration;

use bma_executor_rpc::Result;
use tokio::net::lookup_host;
use tokio::time::timeout;
use tokio_postgres::config::{LoadBalanceHosts, SslMode, SslNegotiation};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, Connection, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::failure::Failure;
use super::passwords::{find_password, read_private};
use super::tls::TlsSettings;
use super::url::{self, invalid};

type Login = (Client, Connection<Socket, <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream>);

/// Stands for a `connect_timeout` of 0, since no call waits for ever.
const LOGIN_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Server {
    hosts: Vec<Host>,
    tls: MakeRustlsConnect,
    is_balanced: bool,
}

struct Host {
    config: Config,
    /// Its name and port, if its addresses have to be looked up.
    name: Option<(String, u16)>,
    /// In the order in which they are tried.
    modes: &'static [SslMode],
    /// For the whole login at one address.
    patience: Duration,
}

impl Server {
    pub(super) fn from_url(url: &str) -> Result<Self> {
        let mut settings = url::settings_of(url)?;
        let tls = TlsSettings::take_from(|name| settings.remove(name)).map_err(invalid)?;
        let passfile = settings.remove("passfile").map(PathBuf::from);
        let passfile = passfile.or_else(|| Some(std::env::home_dir()?.join(".pgpass")));
        let passfile = passfile.filter(|_| !settings.contains_key("password"));
        let passwords = passfile.map(|file| read_private(&file)).unwrap_or_default();

        let mut hosts = Vec::new();
        for settings in url::for_each_host(&settings)? {
            let mut config = url::to_config(&settings)?;
            if config.get_ssl_negotiation() == SslNegotiation::Direct
                && tls.modes() != [SslMode::Require]
            {
                return Err(invalid("`sslnegotiation=direct` needs `sslmode=require` or stricter"));
            }
            if let Some(password) = find_password(&passwords, &settings) {
                config.password(password);
            }
            let name = settings.get("host").filter(|_| config.get_hostaddrs().is_empty());
            let is_a_socket = name.is_some_and(|name| name.starts_with('/'));
            hosts.push(Host {
                name: name
                    .filter(|_| !is_a_socket)
                    .cloned()
                    .zip(config.get_ports().first().copied()),
                modes: if is_a_socket { &[SslMode::Disable] } else { tls.modes() },
                patience: config.get_connect_timeout().copied().unwrap_or(LOGIN_PATIENCE),
                config,
            });
        }
        let is_balanced =
            hosts.iter().any(|it| it.config.get_load_balance_hosts() == LoadBalanceHosts::Random);
        Ok(Self { hosts, tls: tls.connector().map_err(invalid)?, is_balanced })
    }

    /// A failure tells what each try came to.
    pub(super) async fn connect(&self) -> Result<Login, Failure> {
        let mut failures = Vec::new();
        for host in self.in_order(self.hosts.iter().collect()) {
            let addresses = host.addresses().await.unwrap_or_else(|failure| {
                failures.push(failure.to_string());
                Vec::new()
            });
            for config in self.in_order(addresses) {
                match timeout(host.patience, self.log_in(config, host.modes, &mut failures)).await {
                    Ok(Some(login)) => return Ok(login),
                    Ok(None) => {}
                    Err(elapsed) => failures.push(Failure::from(elapsed).to_string()),
                }
            }
        }
        failures.dedup();
        Err(Failure::new(failures.join("; ")))
    }

    async fn log_in(
        &self,
        mut config: Config,
        modes: &[SslMode],
        failures: &mut Vec<String>,
    ) -> Option<Login> {
        for mode in modes {
            match config.ssl_mode(*mode).connect(self.tls.clone()).await {
                Ok(login) => return Some(login),
                Err(error) => failures.push(Failure::from(error).to_string()),
            }
        }
        None
    }

    fn in_order<T>(&self, mut items: Vec<T>) -> Vec<T> {
        if self.is_balanced {
            fastrand::shuffle(&mut items);
        }
        items
    }
}

impl Host {
    /// Its settings, once for each of its addresses.
    async fn addresses(&self) -> Result<Vec<Config>, Failure> {
        let Some(name) = self.name.clone() else { return Ok(vec![self.config.clone()]) };
        let found = timeout(self.patience, lookup_host(name)).await?;
        let found = found.map_err(|error| Failure::new(error.to_string()))?;
        Ok(found.map(|address| self.config.clone().hostaddr(address.ip()).clone()).collect())
    }
}
