//! Starting this binary again as a helper process: the reaper or the watchdog.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal};

use crate::signals::{FORWARDED_SIGNALS, STOP_SIGNALS, disposition};

/// The signals that a helper blocks, so that it survives the TERM that a service manager sends
/// to every process.
pub fn list_blocked_signals() -> Vec<Signal> {
    [FORWARDED_SIGNALS.as_slice(), &STOP_SIGNALS].concat()
}

pub struct HelperProcess(Child);

impl HelperProcess {
    /// Starts `hallpass SUBCOMMAND` in its own process group, so that it receives no signals sent
    /// to the supervisor's group or the command's.
    pub fn spawn(subcommand: &str, configure: impl FnOnce(&mut Command)) -> io::Result<Self> {
        let mut command = Command::new(find_own_binary()?);
        configure(command.arg0("hallpass").arg(subcommand).process_group(0));
        // The helper inherits the signal mask.
        disposition::with_blocked(&list_blocked_signals(), || command.spawn()).map(Self)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for HelperProcess {
    fn drop(&mut self) {
        // Once it has been reaped along with other children, its pid may be another process's.
        if let Ok(None) = self.0.try_wait() {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
}

/// On Linux this works even after an upgrade has replaced the file.
fn find_own_binary() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") {
        return Ok("/proc/self/exe".into());
    }
    std::env::current_exe()
}
