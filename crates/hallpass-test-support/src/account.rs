//! PostgreSQL and PgBouncer do not run as root, so root runs them as `nobody`.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::Process;

const NOBODY: u32 = 65534;

fn unprivileged_id() -> Option<u32> {
    rustix::process::geteuid().is_root().then_some(NOBODY)
}

/// A directory that the server's account owns.
pub fn create_directory(prefix: &str) -> TempDir {
    let dir = TempDir::with_prefix(prefix).expect("create a directory");
    chown(dir.path(), unprivileged_id(), unprivileged_id()).expect("change the directory's owner");
    dir
}

/// A command of the server's account, which runs in `dir` and logs there.
pub fn build_command(program: PathBuf, dir: &Path) -> Command {
    let mut options = File::options();
    let log = options.create(true).append(true).open(dir.join("log"));
    let mut command = Command::new(program);
    command.current_dir(dir).env_clear().stdin(Stdio::null());
    command.stdout(Stdio::null());
    command.stderr(log.expect("open the log"));
    if let Some(id) = unprivileged_id() {
        command.uid(id).gid(id);
    }
    command
}

pub fn read_log(dir: &Path) -> String {
    String::from_utf8_lossy(&fs::read(dir.join("log")).expect("read the log")).into_owned()
}

/// Starts a server and waits until it logs `ready`.
pub fn serve(command: &mut Command, dir: &Path, ready: &str) -> Process {
    let mut process = Process::spawn(command).expect("start the server");
    crate::wait_until("the server is ready", || {
        let exit = process.child().try_wait().expect("poll the server");
        assert!(exit.is_none(), "the server ended:\n{}", read_log(dir));
        read_log(dir).contains(ready)
    });
    process
}

/// Finds `program` on the `PATH`, or else in one of `also`.
pub fn find(program: &str, also: impl IntoIterator<Item = PathBuf>) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(also);
    let found = dirs.map(|dir| dir.join(program)).find(|it| it.is_file());
    found.unwrap_or_else(|| panic!("{program} is not installed; scripts/test installs it"))
}
