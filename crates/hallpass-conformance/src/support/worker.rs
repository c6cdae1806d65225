//! A client in another process, which runs this test binary and reads commands from stdin.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::str::FromStr;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_util::future::join_all;
use hallpass::{Builder, Guard, Locks, blocking};

use super::{Bank, LEASE, Process, SHORT_DELAY, with_timeout};
use crate::LeaseLength;

const ADDRESS_VARIABLE: &str = "HALLPASS_CONFORMANCE_WORKER_ADDRESS";
const ROLE_VARIABLE: &str = "HALLPASS_CONFORMANCE_WORKER_ROLE";

/// The path of this file, as it appears in the call sites of a worker's requests.
pub(crate) const WORKER_SOURCE_FILE: &str = file!();

/// Distinguishes responses from the output of the test harness.
const RESPONSE_PREFIX: &str = "response: ";

/// A handle to a client in a child process, which is killed on drop.
pub struct Worker {
    /// The child process, for sending signals.
    pub process: Process,
    responses: BufReader<ChildStdout>,
}

impl Worker {
    /// Runs `test` in a child process. The environment makes it perform `role` instead of the
    /// scenario.
    pub(crate) fn start(test: &str, address: &str, role: WorkerRole) -> Self {
        let (_binary, test) = test.split_once("::").unwrap();
        let mut process = Process::spawn(
            Command::new(std::env::current_exe().unwrap())
                .args([test, "--exact", "--nocapture"])
                .env(ADDRESS_VARIABLE, address)
                .env(ROLE_VARIABLE, format!("{role:?}"))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        )
        .unwrap();
        let responses = BufReader::new(process.child().stdout.take().unwrap());
        Self { process, responses }
    }

    /// Sends a command, such as `lock NAME`, `read NAME`, `is_held` or `release`. The function
    /// `serve` in this file has the full list.
    pub fn send_command(&mut self, command: &str) {
        writeln!(self.process.child().stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    /// Blocks until the next response arrives, and parses it.
    pub fn read_response<T: FromStr<Err: std::fmt::Debug>>(&mut self) -> T {
        (&mut self.responses)
            .lines()
            .find_map(|line| {
                Some(
                    line.unwrap()
                        .split_once(RESPONSE_PREFIX)?
                        .1
                        .parse()
                        .unwrap(),
                )
            })
            .expect("the worker exited without a response")
    }

    /// Sends `command` and returns its response.
    pub fn run_command<T: FromStr<Err: std::fmt::Debug>>(&mut self, command: &str) -> T {
        self.send_command(command);
        self.read_response()
    }
}

/// What a worker process does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WorkerRole {
    /// Executes commands until stdin closes.
    Server(LeaseLength),
    /// Acquires and drops the lock `a` with a blocking client, and exits immediately.
    ShortProgram,
}

impl WorkerRole {
    pub const SHORT_PROGRAM_EXIT_CODE: i32 = 42;

    /// Returns the role and the store address if this process is a worker.
    pub fn from_environment() -> Option<(Self, String)> {
        let name = std::env::var(ROLE_VARIABLE).ok()?;
        let roles = [
            Self::Server(LeaseLength::Default),
            Self::Server(LeaseLength::Short),
            Self::ShortProgram,
        ];
        let role = roles.into_iter().find(|role| format!("{role:?}") == name);
        role.zip(std::env::var(ADDRESS_VARIABLE).ok())
    }

    pub async fn run(self, builder: Builder) {
        match self {
            Self::Server(lease_length) => serve(lease_length.configure(builder)).await,
            Self::ShortProgram => std::thread::spawn(|| run_short_program(builder))
                .join()
                .unwrap(),
        }
    }
}

fn run_short_program(builder: Builder) {
    let locks = blocking::Builder::from(builder).connect().unwrap();
    let guard = locks.lock("a").acquire().unwrap();
    drop(locks);
    assert!(guard.is_held());
    drop(guard);
    std::process::exit(WorkerRole::SHORT_PROGRAM_EXIT_CODE);
}

async fn serve(builder: Builder) {
    let locks = with_timeout(builder.connect()).await.unwrap();
    let mut guards: Vec<Guard> = Vec::new();
    for command in std::io::stdin().lines() {
        let command = command.unwrap();
        let response = match command.split_once(' ').unwrap_or((&command, "")) {
            ("lock", name) => store_guard(&mut guards, locks.lock(name).await.unwrap()),
            ("read", name) => store_guard(&mut guards, locks.read(name).await.unwrap()),
            ("one_of_two", name) => store_guard(&mut guards, locks.permit(name, 2).await.unwrap()),
            ("finish_with", name) => finish_with(guards.pop().unwrap(), name).await,
            ("queue", name) => {
                super::enqueue(&locks, locks.lock(name).wait_forever()).await;
                true.to_string()
            }
            ("stall_timers", name) => {
                stall_timers(&locks, name).await;
                true.to_string()
            }
            ("is_held", _) => guards.iter().any(Guard::is_held).to_string(),
            ("release", _) => guards.pop().unwrap().release().await.is_ok().to_string(),
            ("append", path) => append_token(&locks, path).await.to_string(),
            ("churn", name) => {
                tokio::spawn(churn(locks.clone(), name.to_owned()));
                true.to_string()
            }
            ("use_names", count) => {
                use_names(&locks, count.parse().unwrap()).await;
                read_resident_kilobytes()
            }
            ("re_enter", count) => {
                for _ in 0..count.parse().unwrap() {
                    drop(guards[0].lock("a").await.unwrap());
                }
                read_resident_kilobytes()
            }
            ("transfer", path) => {
                for _ in 0..2 {
                    tokio::spawn(Bank(path.into()).work(locks.clone()));
                }
                true.to_string()
            }
            ("transfer_with_no_locks", path) => {
                tokio::spawn(Bank(path.into()).work_with_no_locks());
                true.to_string()
            }
            ("begin_slow_transfer", path) => {
                Bank(path.into()).begin_slow_transfer(locks.clone()).await;
                true.to_string()
            }
            _ => panic!("unknown command {command:?}"),
        };
        println!("{RESPONSE_PREFIX}{response}");
    }
}

fn store_guard(guards: &mut Vec<Guard>, guard: Guard) -> String {
    let token = guard.token();
    guards.push(guard);
    token.to_string()
}

/// Requests `name` nested in `parent`, and releases both. Returns `granted`, or the error message
/// with tabs for newlines.
async fn finish_with(parent: Guard, name: &str) -> String {
    let outcome = parent.lock(name).await.map(drop);
    parent.release().await.unwrap();
    match outcome {
        Ok(()) => "granted".into(),
        Err(error) => error.to_string().replace('\n', "\t"),
    }
}

/// Appends the token with a read-modify-write, so that overlapping holds lose a line.
async fn append_token(locks: &Locks, path: &str) -> u64 {
    let append = locks.lock("file").with(async |held| {
        let before = fs::read_to_string(path).unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        fs::write(path, format!("{before}{}\n", held.token())).unwrap();
        held.token()
    });
    append.await.unwrap()
}

/// Blocks the timer thread for longer than a lease. `name` must be held.
async fn stall_timers(locks: &Locks, name: &str) {
    struct Sleeper;
    impl Wake for Sleeper {
        fn wake(self: Arc<Self>) {
            std::thread::sleep(LEASE);
        }
    }
    let mut request = locks.lock(name).wait(SHORT_DELAY).into_future();
    let waker = Waker::from(Arc::new(Sleeper));
    let polled = request.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(polled.is_pending());
    tokio::time::sleep(LEASE + 2 * SHORT_DELAY).await;
}

async fn churn(locks: Locks, name: String) {
    loop {
        let guard = locks.read(&name).wait_forever().await.unwrap();
        guard.release().await.unwrap();
    }
}

/// Acquires and releases `count` new names, which are long enough that a leak is measurable.
async fn use_names(locks: &Locks, count: usize) {
    const TASKS: usize = 100;
    join_all((0..TASKS).map(async |task| {
        for round in 0..count / TASKS {
            let name = format!("{count}:{task}:{round:0>480}");
            let guard = locks.lock(name).await.unwrap();
            guard.release().await.unwrap();
        }
    }))
    .await;
}

fn read_resident_kilobytes() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once("VmRSS:").unwrap();
    rest.split_whitespace().next().unwrap().to_owned()
}
