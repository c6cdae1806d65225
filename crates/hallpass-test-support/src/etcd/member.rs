use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{Process, ReservedPort, TEST_TIMEOUT, wait_until};

/// Where a member keeps its data, under its own directory.
pub const DATA: &str = "data";

/// One etcd process, with ports and a directory that outlast it.
#[derive(Debug)]
pub struct Member {
    process: Option<Process>,
    frozen: bool,
    name: String,
    client_port: ReservedPort,
    peer_port: ReservedPort,
    /// Always plain HTTP, even if clients must use TLS.
    metrics_port: ReservedPort,
    tls: bool,
    peer_url: String,
    peers: String,
    args: Vec<OsString>,
    dir: PathBuf,
}

/// A command that does not inherit the test's `ETCD_*` and proxy environment variables.
pub fn build_command(program: &str) -> Command {
    let mut command = Command::new(program);
    let path = std::env::var_os("PATH").unwrap_or_default();
    command.env_clear().env("PATH", path).stdin(Stdio::null());
    command
}

fn format_http_url(port: &ReservedPort) -> String {
    format!("http://127.0.0.1:{}", port.number())
}

impl Member {
    pub fn new(number: usize, parent: &Path, tls: bool) -> Self {
        let name = format!("member{number}");
        let dir = parent.join(&name);
        fs::create_dir(&dir).expect("create a directory");
        let peer_port = ReservedPort::any();
        Self {
            process: None,
            frozen: false,
            name,
            client_port: ReservedPort::any(),
            peer_url: format_http_url(&peer_port),
            peer_port,
            metrics_port: ReservedPort::any(),
            tls,
            peers: String::new(),
            args: Vec::new(),
            dir,
        }
    }

    pub fn port(&self) -> u16 {
        self.client_port.number()
    }

    pub fn peer_port(&self) -> u16 {
        self.peer_port.number()
    }

    pub fn client_url(&self) -> String {
        let scheme = if self.tls { "https" } else { "http" };
        format!("{scheme}://127.0.0.1:{}", self.port())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn advertise(&mut self, peer_url: String) {
        self.peer_url = peer_url;
    }

    /// Its entry in the list of peers.
    pub fn as_peer(&self) -> String {
        format!("{}={}", self.name, self.peer_url)
    }

    pub fn join(&mut self, peers: &str, args: &[OsString]) {
        self.peers = peers.into();
        self.args = args.into();
    }

    /// The arguments that both `etcd` and a snapshot restore need.
    pub fn build_identity_args(&self) -> [String; 4] {
        [
            format!("--name={}", self.name),
            format!("--data-dir={}", self.dir.join(DATA).display()),
            format!("--initial-advertise-peer-urls={}", self.peer_url),
            format!("--initial-cluster={}", self.peers),
        ]
    }

    pub fn start(&mut self) {
        self.kill();
        let log = File::create(self.dir.join("log")).expect("create the member's log");
        let process = Process::spawn(
            build_command("etcd")
                .current_dir(&self.dir)
                .stdout(Stdio::null())
                .stderr(log)
                .args(self.build_identity_args())
                .args(["--listen-client-urls", &self.client_url()])
                .args(["--advertise-client-urls", &self.client_url()])
                .args(["--listen-peer-urls", &format_http_url(&self.peer_port)])
                .args([
                    "--listen-metrics-urls",
                    &format_http_url(&self.metrics_port),
                ])
                .args(&self.args),
        );
        self.process = Some(process.expect("run etcd, which scripts/test installs"));
    }

    pub fn kill(&mut self) {
        self.process = None;
        self.frozen = false;
    }

    pub fn freeze(&mut self) {
        self.process().freeze();
        self.frozen = true;
    }

    pub fn thaw(&mut self) {
        self.process().thaw();
        self.frozen = false;
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some() && !self.frozen
    }

    /// The check makes a linearizable read.
    pub fn wait_until_healthy(&mut self) {
        wait_until("the etcd member is healthy", || {
            if let Some(status) = self.process().child().try_wait().expect("poll the member") {
                let log = fs::read_to_string(self.dir.join("log")).expect("read the member's log");
                panic!("etcd ended with {status}:\n{log}");
            }
            let page = self.get("/health");
            page.is_ok_and(|page| page.contains(r#""health":"true""#))
        });
    }

    pub fn get_metric(&self, name: &str) -> Option<f64> {
        let page = self.get("/metrics").ok()?;
        let mut samples = page.lines().filter_map(|line| line.rsplit_once(' '));
        samples.find(|(it, _)| *it == name)?.1.parse().ok()
    }

    fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the member was killed")
    }

    fn get(&self, path: &str) -> io::Result<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.metrics_port.number()))?;
        stream.set_read_timeout(Some(TEST_TIMEOUT))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        io::read_to_string(stream)
    }
}
