//! A Redis deployment with a JVM and a hallpass client on it.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;

use hallpass::Locks;
use hallpass_test_support::{Process, RedisServer, ReplicatedRedis, TEST_TIMEOUT};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};

pub const LEASE: Duration = Duration::from_secs(3);
/// A JVM that starts beside others on a small machine is slow.
const JVM_TIMEOUT: Duration = Duration::from_secs(90);

pub struct TestContext {
    pub test_name: String,
    pub url: String,
    pub locks: Locks,
    pub jvm: Jvm,
    deployment: Deployment,
}

enum Deployment {
    Standalone(Box<RedisServer>),
    Cluster(Box<ReplicatedRedis>),
}

impl TestContext {
    pub async fn standalone(major: u8) -> Self {
        let server = RedisServer::start();
        let (jvm, url) = (Jvm::start(major, "single", &server.url()), server.url());
        Self::new(jvm, url, Deployment::Standalone(server.into())).await
    }

    pub async fn cluster(major: u8) -> Self {
        let cluster = ReplicatedRedis::cluster();
        let (jvm, url) = (
            Jvm::start(major, "cluster", &cluster.server(0).url()),
            cluster.url(),
        );
        Self::new(jvm, url, Deployment::Cluster(cluster.into())).await
    }

    async fn new(jvm: Jvm, url: String, deployment: Deployment) -> Self {
        assert_eq!(jvm.call("force plain started").await, "false");
        let url = format!("{url}?redisson=true");
        Self {
            test_name: std::thread::current().name().unwrap().into(),
            locks: Locks::builder(&url)
                .max_lease(LEASE)
                .connect()
                .await
                .unwrap(),
            url,
            jvm,
            deployment,
        }
    }

    /// Waits until the release channel of `name` has a subscriber, or has none if `is_subscribed`
    /// is false.
    pub async fn wait_for_subscription(&self, name: &str, is_subscribed: bool) {
        let servers: Vec<_> = match &self.deployment {
            Deployment::Standalone(server) => vec![&**server],
            Deployment::Cluster(cluster) => cluster.servers().collect(),
        };
        let pattern = format!("redisson_*{name}*");
        let channels = || {
            let of_kind = |kind| servers.iter().map(move |server| (server, kind));
            let queries = of_kind("CHANNELS").chain(of_kind("SHARDCHANNELS"));
            let found = queries.flat_map(|(server, kind)| {
                server.query::<Vec<String>>(&["PUBSUB", kind, &pattern])
            });
            found.collect::<Vec<_>>()
        };
        let seen = async {
            while channels().is_empty() == is_subscribed {
                sleep(Duration::from_millis(2)).await;
            }
        };
        assert!(
            timeout(TEST_TIMEOUT, seen).await.is_ok(),
            "{name}: {:?}",
            channels()
        );
    }
}

pub fn read_classpath(major: u8) -> String {
    let version = std::env::var(format!("HALLPASS_REDISSON_{major}"));
    let version = version.expect("run these tests through scripts/test-redisson");
    let built = format!("{}/redisson/target/{version}", env!("CARGO_MANIFEST_DIR"));
    let jars = std::fs::read_to_string(format!("{built}/classpath")).unwrap();
    format!("{built}/classes:{jars}")
}

pub struct Jvm {
    input: Mutex<ChildStdin>,
    lines: Mutex<mpsc::UnboundedReceiver<String>>,
    _process: Process,
}

impl Jvm {
    fn start(major: u8, mode: &str, url: &str) -> Self {
        let mut java = Command::new("java");
        java.args(["-XX:TieredStopAtLevel=1", "-cp", &read_classpath(major)]);
        java.args(["hallpass.testing.Peer", mode, url]);
        let mut process =
            Process::spawn(java.stdin(Stdio::piped()).stdout(Stdio::piped())).unwrap();
        let output = BufReader::new(process.child().stdout.take().unwrap());
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|it| sender.send(it))
        });
        Self {
            input: Mutex::new(process.child().stdin.take().unwrap()),
            lines: Mutex::new(lines),
            _process: process,
        }
    }

    pub async fn send(&self, command: &str) {
        writeln!(self.input.lock().await, "{command}").unwrap();
    }

    pub async fn read_response(&self) -> String {
        let line = timeout(JVM_TIMEOUT, self.lines.lock().await.recv()).await;
        line.expect("no response from the JVM within JVM_TIMEOUT")
            .expect("the JVM exited")
    }

    pub async fn call(&self, command: &str) -> String {
        self.send(command).await;
        self.read_response().await
    }

    /// Returns the token, if the lock has one.
    pub async fn lock(&self, kind: &str, name: &str) -> u64 {
        let response = self.call(&format!("lock {kind} {name}")).await;
        response.parse().expect(&response)
    }

    pub async fn unlock(&self, kind: &str, name: &str) {
        assert_eq!(self.call(&format!("unlock {kind} {name}")).await, "true");
    }

    /// Returns whether the JVM can acquire the lock without waiting, and releases it if so.
    pub async fn can_lock(&self, kind: &str, name: &str) -> bool {
        let response = self.call(&format!("try {kind} {name}")).await;
        let is_acquired = response.parse().expect(&response);
        if is_acquired {
            self.unlock(kind, name).await;
        }
        is_acquired
    }
}
