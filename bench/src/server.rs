//! A temporary Redis server in its own session, as in a deployment. Linux's autogroup scheduler
//! divides the CPU by session, so in this session Redis would compete with every contender thread.

use std::process::{Child, Command, Stdio};

use anyhow::Context;
use hallpass_test_support::{ReservedPort, wait_until};

/// Ends the server when stdin closes, which happens however the benchmark ends.
const SUPERVISOR_SCRIPT: &str = r#""$@" & read -r _; kill $!; wait"#;

pub struct Server {
    pub url: String,
    /// Such as `Redis 7.0.15`.
    pub version: String,
    supervisor: Child,
    _port: ReservedPort,
}

impl Server {
    pub fn start() -> anyhow::Result<Self> {
        let program = std::env::var("HALLPASS_REDIS_SERVER").unwrap_or("redis-server".into());
        let banner = Command::new(&program).arg("--version").output();
        let banner = String::from_utf8(
            banner
                .with_context(|| format!("cannot run {program}"))?
                .stdout,
        )?;
        let version = banner
            .split(" sha=")
            .next()
            .unwrap_or_default()
            .replace("server v=", "");
        let port = ReservedPort::any();
        let supervisor = Command::new("setsid")
            .args(["sh", "-c", SUPERVISOR_SCRIPT, "sh", &program])
            .args(["--bind", "127.0.0.1", "--port", &port.number().to_string()])
            // It saves nothing, and must not load a dump.rdb from the working directory.
            .args(["--save", "", "--dbfilename", "hallpass-bench-none.rdb"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .context("cannot run setsid")?;
        let url = format!("redis://127.0.0.1:{}", port.number());
        let mut client = redis::Client::open(url.as_str())?;
        wait_until("Redis responds", || {
            redis::cmd("PING").exec(&mut client).is_ok()
        });
        Ok(Self {
            url,
            version,
            supervisor,
            _port: port,
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes the supervisor's stdin.
        let _ = self.supervisor.wait();
    }
}
