//! Killing a command's processes, as the supervisor, the watchdog and the reaper all do.

use rustix::process::{Pid, Signal, kill_process_group};

use super::KillScope;
use super::descendants::ProcessId;

/// Kills `group`, and the descendants of `root` in `scope` that one scan finds. Returns how many
/// it found. The caller repeats the call until none is left.
pub fn kill_descendants(root: Option<ProcessId>, group: Option<Pid>, scope: KillScope) -> usize {
    let signal_group = |signal| group.map(|group| kill_process_group(group, signal));
    // Parents are stopped first, so that none forks or reacts to the death of a child.
    signal_group(Signal::STOP);
    let mut descendants = Vec::new();
    if let Some(root) = root {
        root.visit_descendants(scope, |process| {
            process.send_signal(Signal::STOP);
            descendants.push(process);
        });
    }
    // Children are killed first, because a nested run's locks are freed when its processes exit.
    for process in descendants.iter().rev() {
        process.send_signal(Signal::KILL);
    }
    signal_group(Signal::KILL);
    descendants.len()
}
