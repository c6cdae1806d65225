use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Process, ReservedPort, account};

/// A real PostgreSQL server on a loopback port, which trusts the user `postgres`. It is stopped on
/// drop and when the test process dies.
#[derive(Debug)]
pub struct PostgresServer {
    process: Process,
    port: ReservedPort,
    dir: TempDir,
}

impl PostgresServer {
    /// Starts a server with `fsync` off, and waits until it accepts connections.
    pub fn start() -> Self {
        Self::start_with(&["fsync=off", "shared_buffers=16MB", "max_connections=200"])
    }

    /// Starts a server with PostgreSQL's defaults, overridden by these `name=value` settings.
    pub fn start_with(settings: &[&str]) -> Self {
        let dir = account::create_directory("hallpass-postgres-");
        let created = account::build_command(find_program("initdb"), dir.path())
            .args(["--pgdata=data", "--username=postgres", "--auth=trust"])
            .args(["--encoding=UTF8", "--locale=C", "--no-sync"])
            .status();
        let created = created.expect("run initdb").success();
        assert!(created, "initdb failed:\n{}", account::read_log(dir.path()));

        let port = ReservedPort::any();
        let mut command = account::build_command(find_program("postgres"), dir.path());
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p"]);
        command.arg(port.number().to_string());
        command.args(settings.iter().flat_map(|setting| ["-c", setting]));
        let process = account::serve(&mut command, dir.path(), "ready to accept connections");
        Self { process, port, dir }
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// `postgres://postgres@127.0.0.1:PORT/postgres`.
    pub fn url(&self) -> String {
        url(self.port())
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        account::read_log(self.dir.path())
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        // Unlike SIGKILL, this ends the backends and frees the shared memory.
        let child = self.process.child();
        let _ = kill_process(Pid::from_child(child), Signal::QUIT);
        let _ = child.wait();
    }
}

pub(crate) fn url(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres")
}

/// Debian keeps the server's programs off the `PATH`, in a directory for each version.
fn find_program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let mut dirs: Vec<_> = versions.flatten().map(|it| it.path().join("bin")).collect();
    dirs.sort();
    account::find(name, dirs.into_iter().rev())
}
