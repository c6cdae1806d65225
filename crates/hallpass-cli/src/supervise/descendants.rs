//! Finding and signalling the descendants of a process, through `/proc`.

use std::collections::HashMap;

use procfs::process::{Process, Stat, all_processes};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use super::KillScope;

/// Identifies one process. The start time distinguishes it from a later process with the same pid.
#[derive(Clone, Copy)]
pub struct ProcessId {
    pub pid: Pid,
    start_time: u64,
}

impl ProcessId {
    /// `None` if `/proc` does not show the process.
    pub fn find(pid: Pid) -> Option<Self> {
        Self::from_stat(&read_stat(pid)?)
    }

    fn from_stat(stat: &Stat) -> Option<Self> {
        Some(Self {
            pid: Pid::from_raw(stat.pid)?,
            start_time: stat.starttime,
        })
    }

    /// Does nothing if the process has exited or may not be signalled.
    pub fn send_signal(self, signal: Signal) {
        // The pidfd pins a process before its start time is compared.
        if let Ok(pidfd) = pidfd_open(self.pid, PidfdFlags::empty())
            && read_stat(self.pid).is_some_and(|stat| stat.starttime == self.start_time)
        {
            let _ = pidfd_send_signal(pidfd, signal);
        }
    }

    /// Calls `visit` on the live descendants in `scope`, each before its children, as soon as the
    /// scan reaches them. That is early enough to stop one that keeps forking and exiting.
    ///
    /// The scan is not atomic: it can miss a process that is forked or reparented meanwhile.
    pub fn visit_descendants(self, scope: KillScope, mut visit: impl FnMut(Self)) {
        // A `/proc` from another pid namespace lists pids that mean other processes here.
        if !Process::myself().is_ok_and(|own| own.pid == getpid().as_raw_pid()) {
            return;
        }
        let Some(root) = read_stat(self.pid).filter(|stat| stat.starttime == self.start_time)
        else {
            return;
        };
        // The root and the descendants found so far, and whether their children are in scope.
        let mut ancestors = HashMap::from([(root.pid, (self, scope == KillScope::All))]);
        // Pids wrap around, so a child can come before its parent.
        let mut unlinked_by_parent = HashMap::<_, Vec<Stat>>::new();
        let processes = all_processes().into_iter().flatten().flatten();
        for stat in processes.filter_map(|process| process.stat().ok()) {
            let mut pending = vec![stat];
            while let Some(stat) = pending.pop() {
                let parent = ancestors.get(&stat.ppid).filter(|(it, _)| !it.is_reused());
                let (Some(&(_, is_parent_in_scope)), Some(process)) =
                    (parent, Self::from_stat(&stat))
                else {
                    unlinked_by_parent.entry(stat.ppid).or_default().push(stat);
                    continue;
                };
                let is_in_scope = is_parent_in_scope || stat.session == root.session;
                // A process whose main thread has exited shows as a zombie while other threads run.
                if is_in_scope && (stat.state != 'Z' || stat.num_threads > 1) {
                    visit(process);
                }
                ancestors.insert(stat.pid, (process, is_in_scope));
                pending.extend(unlinked_by_parent.remove(&stat.pid).unwrap_or_default());
            }
        }
    }

    /// Whether the pid now belongs to another process.
    fn is_reused(self) -> bool {
        read_stat(self.pid).is_some_and(|stat| stat.starttime != self.start_time)
    }
}

/// Whether `/proc` shows `pid` as running or sleeping, and so not stopped.
pub fn is_running(pid: Pid) -> bool {
    read_stat(pid).is_some_and(|stat| matches!(stat.state, 'R' | 'S' | 'D'))
}

/// Whether orphaned descendants are reparented to this process and not to init.
pub fn set_subreaper(is_enabled: bool) -> std::io::Result<()> {
    Ok(rustix::process::set_child_subreaper(
        is_enabled.then(getpid),
    )?)
}

fn read_stat(pid: Pid) -> Option<Stat> {
    Process::new(pid.as_raw_pid()).ok()?.stat().ok()
}
