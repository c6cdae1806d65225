//! The last release and this build share locks. `scripts/check-compatibility` runs these tests.

use std::fs;
use std::process::{Command, Output};
use std::thread;

use hallpass_test_support::{EtcdCluster, Process, RedisServer, wait_until};
use serde_json::Value;
use tempfile::TempDir;

const CURRENT_BINARY: &str = env!("CARGO_BIN_EXE_hallpass");
/// Writes its token to the file `token`, and exits when the file `finish` appears.
const HOLD: &str = "echo $HALLPASS_TOKEN > token; until [ -e finish ]; do sleep 0.02; done";
/// Loses updates unless it runs under a lock.
const INCREMENT: &str = "count=$(cat count); sleep 0.01; echo $((count + 1)) > count";

fn get_release_binary() -> String {
    std::env::var("HALLPASS_RELEASE_BINARY").expect("run scripts/check-compatibility")
}

/// A store, and a working directory for the commands that use it.
struct TestContext {
    url: String,
    directory: TempDir,
}

impl TestContext {
    fn new(url: &str) -> Self {
        let (url, directory) = (url.to_owned(), TempDir::new().unwrap());
        Self { url, directory }
    }

    /// `script` is the last argument, unless it is empty.
    fn build_command(&self, binary: &str, arguments: &str, script: &str) -> Command {
        let mut command = Command::new(binary);
        command.args(arguments.split(' '));
        command.args(Some(script).filter(|it| !it.is_empty()));
        command.env("HALLPASS_STORE", &self.url);
        command.current_dir(&self.directory);
        command
    }

    fn run(&self, binary: &str, arguments: &str, script: &str) -> Output {
        let mut command = self.build_command(binary, arguments, script);
        command.output().unwrap()
    }

    fn read_number(&self, file: &str) -> Option<u64> {
        let text = fs::read_to_string(self.directory.path().join(file)).ok()?;
        text.trim().parse().ok()
    }

    fn start_holder(&self, binary: &str) -> Process {
        let mut command = self.build_command(binary, "run --label first job -- sh -c", HOLD);
        let holder = Process::spawn(&mut command).unwrap();
        wait_until("the holder runs", || self.read_number("token").is_some());
        holder
    }

    fn get_status(&self, binary: &str) -> Value {
        let output = self.run(binary, "status --json job", "");
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["names"][0].take()
    }

    fn finish_holder(&self, mut holder: Process) {
        fs::write(self.directory.path().join("finish"), "").unwrap();
        assert!(holder.child().wait().unwrap().success());
    }
}

fn check_hand_over(url: &str, holder_binary: &str, waiter_binary: &str) {
    let context = TestContext::new(url);
    let holder = context.start_holder(holder_binary);
    let attempt = context.run(waiter_binary, "run -n -E 9 job -- true", "");
    assert_eq!(attempt.status.code(), Some(9), "{attempt:?}");
    let script = "test -e finish && echo $HALLPASS_TOKEN > next_token";
    let mut waiter = context.build_command(waiter_binary, "run job -- sh -c", script);
    let mut waiter = Process::spawn(&mut waiter).unwrap();
    for binary in [holder_binary, waiter_binary] {
        wait_until("the waiter is listed", || {
            context.get_status(binary)["waiters"][0].is_object()
        });
        assert_eq!(context.get_status(binary)["holders"][0]["label"], "first");
    }
    context.finish_holder(holder);
    assert!(waiter.child().wait().unwrap().success());
    assert!(context.read_number("next_token") > context.read_number("token"));
}

fn check_exclusion(url: &str, binaries: [&str; 2]) {
    let context = &TestContext::new(url);
    fs::write(context.directory.path().join("count"), "0").unwrap();
    thread::scope(|scope| {
        for binary in binaries.repeat(2) {
            scope.spawn(move || {
                for _ in 0..10 {
                    let output = context.run(binary, "run counter -- sh -c", INCREMENT);
                    assert!(output.status.success(), "{output:?}");
                }
            });
        }
    });
    assert_eq!(context.read_number("count"), Some(40));
}

fn check_store(url: &str) {
    let release_binary = get_release_binary();
    check_hand_over(url, &release_binary, CURRENT_BINARY);
    check_hand_over(url, CURRENT_BINARY, &release_binary);
    check_exclusion(url, [&release_binary, CURRENT_BINARY]);
}

#[test]
fn both_versions_share_a_redis() {
    let server = RedisServer::start();
    check_store(&server.url());
}

#[test]
fn both_versions_share_an_etcd() {
    let cluster = EtcdCluster::start();
    check_store(&cluster.url());
}

#[test]
fn both_versions_share_a_local_store() {
    let directory = TempDir::new().unwrap();
    check_store(&format!("local:{}/store", directory.path().display()));
}
