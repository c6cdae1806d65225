//! A temporary directory and a store for the binary under test, and assertions on its processes.

use std::env;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use hallpass_test_support::{RedisServer, wait_until};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const BINARY: &str = env!("CARGO_BIN_EXE_hallpass");

/// A script that writes its pid to the file `started`, and exits when the file `go` appears.
pub const WAIT_FOR_GO: &str = "echo $$ > started; until [ -e go ]; do sleep 0.02; done";

/// A script whose child ignores TERM and has its id in the file `started`.
pub const IGNORE_TERM: &str = "trap 'echo > got_sigterm' TERM
    sh -c 'trap \"\" TERM; echo $$ > started; exec sleep 600' &
    wait; wait";

/// A script that fails if the process in the file `started` is running.
pub const ASSERT_STOPPED: &str = "! ps -o stat= -p $(cat started) | grep -v Z";

/// What `ps` prints for `args`.
pub fn run_ps(args: &[&str]) -> String {
    let output = Command::new("ps").args(args).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// The letter of a process's state, such as `T` for stopped.
pub fn get_process_state(pid: Pid) -> Option<char> {
    run_ps(&["-o", "stat=", "-p", &pid.to_string()])
        .chars()
        .next()
}

pub fn is_running(pid: Pid) -> bool {
    !matches!(get_process_state(pid), None | Some('Z'))
}

pub fn on_each_store(test: impl Fn(&TestContext)) {
    test(&TestContext::local());
    let server = RedisServer::start();
    test(&TestContext::redis(&server, "3s"));
}

/// A `PATH` on which scripts find the binary under test.
fn build_search_path() -> String {
    let directory = Path::new(BINARY).parent().unwrap();
    format!("{}:{}", directory.display(), env::var("PATH").unwrap())
}

pub struct TestContext {
    pub dir: TempDir,
    pub url: String,
}

impl TestContext {
    pub fn local() -> Self {
        Self::local_with_lease("10s")
    }

    pub fn local_with_lease(lease: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let url = format!("local:{}/store?max_lease={lease}", dir.path().display());
        Self { dir, url }
    }

    pub fn redis(server: &RedisServer, lease: &str) -> Self {
        let url = format!("{}?max_lease={lease}", server.url());
        let dir = TempDir::new().unwrap();
        Self { dir, url }
    }

    /// `hallpass` with `arguments`, and with every signal at its default however the tests were
    /// started.
    pub fn build_hallpass(&self, arguments: &str) -> Command {
        self.build_command(&[BINARY], arguments)
    }

    pub fn build_command(&self, program: &[&str], arguments: &str) -> Command {
        let mut command = Command::new("env");
        command
            .arg("--default-signal")
            .args(program)
            .args(arguments.split_whitespace())
            .env("HALLPASS_STORE", &self.url)
            .env_remove("HALLPASS_PARENTS")
            .env("PATH", build_search_path())
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .process_group(0);
        command
    }

    /// Starts `hallpass run OPTIONS -- sh -c SCRIPT`.
    pub fn start(&self, options: &str, script: &str) -> Process {
        Process::start(
            self.build_hallpass(&format!("run {options} -- sh -c"))
                .arg(script),
        )
    }

    /// Like `start`, and waits until the script has written a pid to the file `started`.
    pub fn start_holder(&self, options: &str, script: &str) -> (Process, Pid) {
        let wrapper = self.start(options, script);
        (wrapper, self.wait_for_pid("started"))
    }

    /// Like `start`, and waits until `hallpass status` lists the process as a waiter for the lock
    /// that is last in `options`.
    #[track_caller]
    pub fn start_waiter(&self, options: &str, script: &str) -> Process {
        let waiter = self.start(options, script);
        let name = options.split_whitespace().last().unwrap();
        wait_until(&format!("the process waits for {name:?}"), || {
            self.list_waiter_pids(name).contains(&waiter.pid())
        });
        waiter
    }

    /// The pids in the wait queue of the lock `name`, from `hallpass status`.
    pub fn list_waiter_pids(&self, name: &str) -> Vec<Pid> {
        let mut command = self.build_hallpass(&format!("status --json {name}"));
        let stdout = Process::start(&mut command).expect_exit_code(0).stdout();
        let listing: Value = serde_json::from_str(&stdout).unwrap();
        let waiters = listing["names"][0]["waiters"].as_array().unwrap();
        let parse_pid = |waiter: &Value| Pid::from_raw(waiter["pid"].as_i64().unwrap() as i32);
        waiters.iter().map(|it| parse_pid(it).unwrap()).collect()
    }

    /// Starts `hallpass run OUTER`, which ends when the file `finish` appears, and `script` with
    /// that run's environment. The script is no descendant of the run, so only the nesting protocol
    /// can stop the runs that it starts.
    pub fn start_with_detached_child(&self, outer: &str, script: &str) -> (Process, Process) {
        let outer_script =
            "printenv HALLPASS_PARENTS > parents; until [ -e finish ]; do sleep 0.02; done";
        let outer = self.start(outer, outer_script);
        let mut child = self.build_command(&["sh", "-c", script], "");
        child.env("HALLPASS_PARENTS", self.wait_for_line("parents"));
        (outer, Process::start(&mut child))
    }

    pub fn wait_for_pid(&self, file: &str) -> Pid {
        Pid::from_raw(self.wait_for_line(file).parse().unwrap()).unwrap()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.path(file), text).unwrap();
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_line(&self, file: &str) -> String {
        wait_until(&format!("{file:?} has a complete line"), || {
            self.read(file).ends_with('\n')
        });
        self.read(file).trim().to_owned()
    }

    /// Fails if the lock `name` is held or waited for.
    #[track_caller]
    pub fn assert_free(&self, name: &str) {
        self.start(&format!("-n {name}"), "true")
            .expect_exit_code(0);
    }
}

/// A started process, killed on drop.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [out, err]: [File; 2] = [&stdout, &stderr].map(|file| file.reopen().unwrap());
        Self {
            child: command.stdout(out).stderr(err).spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(self.pid(), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the process exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn expect_exit_code(mut self, code: i32) -> Self {
        let status = self.wait();
        assert_eq!(status.code(), Some(code), "{status}: {}", self.stderr());
        self
    }

    /// Waits for `text` on standard error, or fails if the process has ended without it.
    #[track_caller]
    pub fn expect_stderr(mut self, text: &str) -> Self {
        wait_until(&format!("stderr contains {text:?}"), || {
            self.child.try_wait().unwrap().is_some() || self.stderr().contains(text)
        });
        assert!(self.stderr().contains(text), "{text:?}: {}", self.stderr());
        self
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
