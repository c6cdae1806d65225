//! Systems other than Linux have no `/proc` to scan, so only the process group is supervised.

use rustix::process::{Pid, Signal, kill_process};

use super::KillScope;

#[derive(Clone, Copy)]
pub struct ProcessId {
    pub pid: Pid,
}

impl ProcessId {
    pub fn find(pid: Pid) -> Option<Self> {
        Some(Self { pid })
    }

    pub fn send_signal(self, signal: Signal) {
        let _ = kill_process(self.pid, signal);
    }

    pub fn visit_descendants(self, _: KillScope, _: impl FnMut(Self)) {}
}

pub fn is_running(_: Pid) -> bool {
    false
}

pub fn set_subreaper(_: bool) -> std::io::Result<()> {
    Ok(())
}
