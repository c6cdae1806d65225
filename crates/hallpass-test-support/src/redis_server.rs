use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use redis::{Connection, FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::{Certificates, Process, ReservedPort, TEST_TIMEOUT, wait_until};

const PROGRAM_VARIABLE: &str = "HALLPASS_REDIS_SERVER";
const SENTINEL_FILE: &str = "sentinel.conf";

/// Defines a separate administrative user, so that a test can restrict the default user.
const BASE_ARGS: &str = "--bind 127.0.0.1 --unixsocket redis.sock --user lab on >lab ~* &* +@all";

/// The settings of a [`RedisServer`].
#[derive(Debug, Default)]
#[must_use]
pub struct RedisServerBuilder {
    args: Vec<OsString>,
    tls: bool,
    sentinel: Option<String>,
}

impl RedisServerBuilder {
    /// Adds command-line arguments, such as `["--appendonly", "yes"]`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Disables the default user, and adds the manual's ACL user. Both settings persist across a
    /// restart.
    pub fn minimal_user(self) -> Self {
        self.args(["--user", "default", "off", "--user"])
            .args(crate::minimal_acl())
    }

    /// Serves only TLS on the port. Add `--tls-auth-clients yes` to ask for client certificates.
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Runs a Sentinel with this configuration file. It cannot be restarted.
    pub fn sentinel(mut self, configuration: impl Into<String>) -> Self {
        self.sentinel = Some(configuration.into());
        self
    }

    /// Starts the server and waits until it responds.
    pub fn start(self) -> RedisServer {
        self.start_on(ReservedPort::any())
    }

    pub(crate) fn start_on(self, port: ReservedPort) -> RedisServer {
        let dir = TempDir::with_prefix("hallpass-redis-").expect("create a directory");
        if let Some(configuration) = &self.sentinel {
            fs::write(dir.path().join(SENTINEL_FILE), configuration).expect("write the file");
        }
        let mut server = RedisServer {
            process: None,
            port,
            is_sentinel: self.sentinel.is_some(),
            certificates: self.tls.then(|| Certificates::generate(dir.path())),
            args: self.args,
            dir,
        };
        server.restart();
        server
    }
}

/// A real Redis or Valkey server on a loopback port and a Unix socket, with no persistence unless
/// asked for. It is killed on drop and when the test process dies.
///
/// The program is `$HALLPASS_REDIS_SERVER`, or else `redis-server`.
#[derive(Debug)]
pub struct RedisServer {
    process: Option<Process>,
    port: ReservedPort,
    is_sentinel: bool,
    certificates: Option<Certificates>,
    args: Vec<OsString>,
    dir: TempDir,
}

impl RedisServer {
    /// Starts a server with the default settings and waits until it responds.
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Returns a builder with the default settings.
    pub fn builder() -> RedisServerBuilder {
        RedisServerBuilder::default()
    }

    /// The port, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// `redis://127.0.0.1:PORT`, or `rediss://` with TLS.
    pub fn url(&self) -> String {
        let scheme = match self.certificates {
            Some(_) => "rediss",
            None => "redis",
        };
        format!("{scheme}://127.0.0.1:{}", self.port())
    }

    /// The URL of the user that [`RedisServerBuilder::minimal_user`] adds.
    pub fn minimal_user_url(&self) -> String {
        let login = crate::minimal_acl::LOGIN;
        self.url().replace("://", &format!("://{login}@"))
    }

    /// `redis+unix://PATH`.
    pub fn unix_url(&self) -> String {
        format!("redis+unix://{}", self.dir().join("redis.sock").display())
    }

    /// The directory that holds the server's data files.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The files of a server that was started with TLS.
    pub fn certificates(&self) -> &Certificates {
        self.certificates.as_ref().expect("the server has no TLS")
    }

    /// Opens a connection with all permissions.
    pub fn admin(&self) -> Connection {
        self.try_admin().expect("connect to the server")
    }

    /// Runs one command with all permissions, and panics if it fails.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, arguments: &[&str]) -> T {
        match self.try_query(arguments) {
            Ok(value) => value,
            Err(error) => panic!("{arguments:?} failed: {error}"),
        }
    }

    /// Runs one command with all permissions.
    pub fn try_query<T: FromRedisValue>(&self, arguments: &[&str]) -> RedisResult<T> {
        redis::Cmd::new()
            .arg(arguments)
            .query(&mut self.try_admin()?)
    }

    /// Runs one command, and discards its response.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) {
        self.query::<()>(arguments);
    }

    /// One field of `INFO`.
    #[track_caller]
    pub fn info<T: FromRedisValue>(&self, field: &str) -> T {
        let info: redis::InfoDict = self.query(&["INFO"]);
        info.get(field).expect("INFO has the field")
    }

    /// Deletes all data.
    pub fn flush(&self) {
        self.run(&["FLUSHALL"]);
    }

    /// Sends SIGKILL and waits until the server has exited. Its port then refuses connections.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the server if it runs, and starts it on the same port and data files.
    pub fn restart(&mut self) {
        self.kill();
        let mut command = self.build_command();
        let mut process = Process::spawn(&mut command).unwrap_or_else(|error| {
            panic!(
                "cannot run {:?}: {error}. Install Redis 7+ or Valkey (scripts/test does), or set \
                 {PROGRAM_VARIABLE} to the server's path",
                command.get_program()
            )
        });
        wait_until("the server responds", || {
            if let Some(status) = process.child().try_wait().expect("poll the server") {
                let log = fs::read_to_string(self.log_file()).expect("read the server's log");
                panic!("the server ended with {status}:\n{log}");
            }
            self.try_admin()
                .and_then(|mut admin| redis::cmd("PING").exec(&mut admin))
                .is_ok()
        });
        self.process = Some(process);
    }

    /// Stops the server with SIGSTOP. The kernel still accepts connections, but no request gets a
    /// response.
    pub fn freeze(&self) {
        self.running().freeze();
    }

    /// Resumes a frozen server with SIGCONT.
    pub fn thaw(&self) {
        self.running().thaw();
    }

    fn running(&self) -> &Process {
        self.process.as_ref().expect("the server was killed")
    }

    fn log_file(&self) -> PathBuf {
        self.dir().join("log")
    }

    fn try_admin(&self) -> RedisResult<Connection> {
        let url = format!("{}?user=lab&pass=lab", self.unix_url());
        let admin = redis::Client::open(url)?.get_connection_with_timeout(TEST_TIMEOUT)?;
        admin.set_read_timeout(Some(TEST_TIMEOUT))?;
        Ok(admin)
    }

    fn build_command(&self) -> Command {
        let program = std::env::var_os(PROGRAM_VARIABLE).unwrap_or_else(|| "redis-server".into());
        let log = File::create(self.log_file()).expect("create the server's log");
        let port = self.port().to_string();
        let mut command = Command::new(program);
        if self.is_sentinel {
            command.args([SENTINEL_FILE, "--sentinel"]);
        }
        command
            .current_dir(self.dir())
            .stdin(Stdio::null())
            .stderr(log.try_clone().expect("share the server's log"))
            .stdout(log)
            .args(BASE_ARGS.split(' '))
            .args(["--save", ""]);
        match &self.certificates {
            None => command.args(["--port", &port]),
            Some(files) => command
                .args(["--port", "0", "--tls-port", &port])
                .args(["--tls-auth-clients", "no", "--tls-ca-cert-file"])
                .arg(&files.ca_file)
                .arg("--tls-cert-file")
                .arg(&files.cert_file)
                .arg("--tls-key-file")
                .arg(&files.key_file),
        };
        command.args(&self.args);
        command
    }
}
