//! The controlling terminal, which only one process group can use at a time.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, getpgrp, getpid, getsid, kill_process_group, test_kill_process_group,
};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

use crate::signals::disposition;

#[derive(Clone)]
pub struct Terminal(Arc<File>);

impl Terminal {
    /// `None` under cron, a service manager and the like.
    pub fn open() -> Option<Self> {
        File::open("/dev/tty").ok().map(Arc::new).map(Self)
    }

    pub fn has_foreground_group(&self, group: Pid) -> bool {
        tcgetpgrp(&self.0) == Ok(group)
    }

    /// Whether this process group is in the foreground.
    pub fn is_foreground(&self) -> bool {
        self.has_foreground_group(getpgrp())
    }

    /// Whether this process is in the foreground and is not the session leader.
    pub fn is_foreground_under_shell(&self) -> bool {
        self.is_foreground() && getsid(None) != Ok(getpid())
    }

    /// Whether this process is a whole foreground job, with no script or pipeline that needs the
    /// terminal.
    pub fn is_sole_foreground_process(&self) -> bool {
        let piped_stderr = fstat(io::stderr())
            .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo);
        self.has_foreground_group(getpid())
            && io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && !piped_stderr
    }

    /// Makes `group` the foreground group. Async-signal-safe. Ignores errors, which mean a hangup.
    pub fn set_foreground_group(&self, group: Pid) {
        let _ = disposition::with_blocked(&[Signal::TTOU], || tcsetpgrp(&self.0, group));
    }

    /// Makes `group` the foreground group and continues it. If the shell has just reclaimed the
    /// terminal, the kernel stops this job until `fg`, and the shell keeps the terminal.
    pub fn continue_in_foreground(&self, group: Pid) {
        let terminal = self.0.as_fd();
        // Nothing goes between the two calls: SIGCONT discards a Ctrl-Z that comes there.
        disposition::with_default(Signal::TTOU, || {
            let _ = tcsetpgrp(terminal, group);
            let _ = kill_process_group(group, Signal::CONT);
        });
    }

    /// Takes the terminal from a foreground group that has no processes left.
    pub fn reclaim_if_group_is_empty(&self) {
        if tcgetpgrp(&self.0).and_then(test_kill_process_group) == Err(Errno::SRCH) {
            self.set_foreground_group(getpgrp());
        }
    }

    pub fn modes(&self) -> Option<Termios> {
        tcgetattr(&self.0).ok()
    }

    pub fn set_modes(&self, modes: &Termios) {
        let set = || tcsetattr(&self.0, OptionalActions::Now, modes);
        let _ = disposition::with_blocked(&[Signal::TTOU], set);
    }
}
