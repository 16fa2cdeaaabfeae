//! A throwaway PostgreSQL server on loopback.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

/// The server refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    programs: PathBuf,
    folder: tempfile::TempDir,
    port: u16,
    user: Option<u32>,
}

impl Postgres {
    /// Without PostgreSQL on the machine it says that `test` is left out, or in CI fails.
    pub fn start(test: &str) -> Option<Self> {
        let debian = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut places =
            debian.map(|version| version.path().join("bin")).chain(std::env::split_paths(&path));
        let Some(programs) = places.find(|place| place.join("initdb").exists()) else {
            assert!(
                std::env::var_os("CI").is_none(),
                "{test} needs PostgreSQL, and initdb is missing"
            );
            // Past the test runner's capture, so that it is seen.
            let _ = writeln!(std::io::stderr(), "left out, as PostgreSQL is not installed: {test}");
            return None;
        };
        let folder = tempfile::tempdir().unwrap();
        let user = (folder.path().metadata().unwrap().uid() == 0).then_some(NOBODY);
        std::os::unix::fs::chown(folder.path(), user, None).unwrap();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self { programs, folder, port, user };
        assert!(
            server.run("initdb", &["--auth=trust", "--username=test", "--no-sync", "--locale=C"])
        );
        server.resume();
        Some(server)
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn socket_folder(&self) -> &std::path::Path {
        self.folder.path()
    }

    /// Writes a file of the server's data folder, and gives its path.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.path().join("data").join(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        std::os::unix::fs::chown(&path, self.user, None).unwrap();
        path
    }

    /// Stops it as a crash would.
    pub fn crash(&self) {
        assert!(self.run("pg_ctl", &["stop", "--mode=immediate"]));
    }

    pub fn resume(&self) {
        let options =
            format!("-p {} -h 127.0.0.1 -k '{}'", self.port, self.socket_folder().display());
        assert!(self.run("pg_ctl", &["start", "--wait", "--log=server.log", "-o", &options]));
    }

    fn run(&self, program: &str, arguments: &[&str]) -> bool {
        let mut command = Command::new(self.programs.join(program));
        command
            .args(arguments)
            .current_dir(&self.folder)
            .env("PGDATA", self.folder.path().join("data"));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        let output = command.output().unwrap();
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        output.status.success()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.run("pg_ctl", &["stop", "--mode=immediate"]);
    }
}
