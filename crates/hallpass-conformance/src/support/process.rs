use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

/// A shell script that kills its process group when its stdin closes, which happens however the
/// test ends. It ignores SIGHUP, which the kernel sends to an orphaned group with a stopped member.
const WATCHDOG_SCRIPT: &str = "trap '' HUP; read -r _; kill -KILL 0";

/// A child that is killed, with its own children, on drop and when the test process dies.
#[derive(Debug)]
pub struct Process {
    child: Child,
    watchdog: Child,
}

impl Process {
    /// Starts `command` in a process group of its own.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut watchdog = Command::new("sh")
            .args(["-c", WATCHDOG_SCRIPT])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        match command.process_group(watchdog.id().cast_signed()).spawn() {
            Ok(child) => Ok(Self { child, watchdog }),
            Err(error) => {
                watchdog.wait()?;
                Err(error)
            }
        }
    }

    /// The child, for its pipes and its exit status.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// Sends SIGKILL and waits until the process is gone.
    pub fn kill(&mut self) {
        self.child.kill().expect("kill the process");
        self.child.wait().expect("reap the process");
    }

    /// Sends SIGSTOP and waits until the process has stopped.
    pub fn freeze(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).expect("stop the process");
        let halted = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(pid), halted).expect("wait for the process to stop");
    }

    /// Sends SIGCONT.
    pub fn thaw(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).expect("continue the process");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` closes the watchdog's stdin. Errors are ignored, so that they cannot hide the
        // test's own panic.
        let _ = self.child.kill();
        let _ = self.watchdog.wait();
        let _ = self.child.wait();
    }
}
