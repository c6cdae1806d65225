//! The command, its process group and its other descendants.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitOptions, getpgid, getpid, kill_process, kill_process_group,
    test_kill_process_group, wait,
};

use super::descendants::{ProcessId, is_running, set_subreaper};
use super::kill::kill_descendants;
use super::reaper::{Reaper, ReaperEvent, SpawnRequest};
use super::{EXIT_POLL_INTERVAL, KILL_TIMEOUT, KillScope};
use crate::exit::{self, Failure};

/// The signals that are sent to end a process.
const TERMINATING_SIGNALS: [Signal; 5] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::KILL,
    Signal::TERM,
];

/// The exit status of `timeout` after it has sent TERM to its command.
const TIMEOUT_STATUS: i32 = 124;

/// Dropping it kills the processes that are left, unless [`finish`](Self::finish) was called.
pub struct ProcessTree {
    reaper: Reaper,
    /// The process whose descendants are the command's: the reaper, or this one if that was killed.
    root: Option<ProcessId>,
    /// The command's pid, which is also the id of its process group.
    group_id: Pid,
    /// How the command itself ended.
    status: Option<ExitStatus>,
    /// The signal of the last stop that the reaper reported.
    stop_signal: Option<Signal>,
    /// The descendants that must exit before the lock is released.
    scope: KillScope,
    /// Once true, `group_id` may be reused and is never signalled again.
    is_group_empty: bool,
    reaper_state: ReaperState,
    is_killed: bool,
    is_finished: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReaperState {
    Running,
    /// It exited because no descendant was left.
    Drained,
    Killed,
}

impl ProcessTree {
    /// Has `reaper` start `command`, unless `deadline` has passed.
    pub fn spawn(
        command: &Command,
        mut reaper: Reaper,
        is_foreground: bool,
        deadline: Duration,
    ) -> Result<Self, Failure> {
        // If the reaper is killed, its children are reparented to this process.
        set_subreaper(true)?;
        let root = ProcessId::find(reaper.pid());
        let spawned = reaper.spawn_command(&SpawnRequest::new(command, is_foreground, deadline))?;
        Ok(Self {
            group_id: spawned.map_err(|error| to_spawn_failure(command, &error))?,
            reaper,
            root,
            status: None,
            stop_signal: None,
            scope: KillScope::Session,
            is_group_empty: false,
            reaper_state: ReaperState::Running,
            is_killed: false,
            is_finished: false,
        })
    }

    pub fn group_id(&self) -> Pid {
        self.group_id
    }

    pub fn status(&self) -> Option<ExitStatus> {
        self.status
    }

    pub fn is_group_empty(&self) -> bool {
        self.is_group_empty
    }

    pub fn is_reaper_killed(&self) -> bool {
        self.reaper_state == ReaperState::Killed
    }

    /// Records that the command does not end normally, so that no daemon outlives it either.
    pub fn include_daemons(&mut self) {
        self.scope = KillScope::All;
    }

    /// Whether every process in the scope has exited.
    pub fn is_empty(&self) -> bool {
        // A second scan finds a process that was forked or reparented during the first.
        let is_scan_empty = || (0..2).all(|_| self.list_processes().is_empty());
        self.is_group_empty
            && match self.reaper_state {
                ReaperState::Drained => true,
                ReaperState::Running => self.scope == KillScope::Session && is_scan_empty(),
                ReaperState::Killed => is_scan_empty(),
            }
    }

    /// The live processes in the scope.
    pub fn list_processes(&self) -> Vec<ProcessId> {
        let mut processes = Vec::new();
        if let Some(root) = self.root {
            root.visit_descendants(self.scope, |process| processes.push(process));
        }
        processes
    }

    pub fn signal_group(&self, signal: Signal) {
        if !self.is_group_empty {
            let _ = kill_process_group(self.group_id, signal);
        }
    }

    pub fn signal_leader(&self, signal: Signal) {
        if self.status.is_none() && !self.is_reaper_killed() {
            let _ = kill_process(self.group_id, signal);
        }
    }

    /// Sends TERM once to each process in the scope, and CONT in case it is stopped.
    pub fn terminate(&self) {
        let mut others = self.list_processes();
        others.retain(|process| getpgid(Some(process.pid)) != Ok(self.group_id));
        for signal in [Signal::TERM, Signal::CONT] {
            self.signal_group(signal);
            for process in &others {
                process.send_signal(signal);
            }
        }
    }

    /// Sends KILL to the processes in the scope. The caller repeats it until none is left.
    pub fn kill(&mut self) {
        self.is_killed = true;
        let group_id = (!self.is_group_empty).then_some(self.group_id);
        kill_descendants(self.root, group_id, self.scope);
    }

    /// Reaps this process's children, and applies the reaper's events.
    pub fn update(&mut self) {
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if child == self.reaper.pid() && status.stopped() {
                let _ = kill_process(child, Signal::CONT);
            }
        }
        while self.reaper_state == ReaperState::Running {
            match self.reaper.poll_event() {
                Ok(Some(ReaperEvent::StatusChanged(raw))) => {
                    self.set_status(ExitStatus::from_raw(raw))
                }
                Ok(Some(ReaperEvent::Drained)) => self.reaper_state = ReaperState::Drained,
                Ok(Some(ReaperEvent::Started(_) | ReaperEvent::SpawnFailed(_))) => {}
                Ok(None) => break,
                Err(_) => {
                    self.reaper_state = ReaperState::Killed;
                    self.root = ProcessId::find(getpid());
                    self.include_daemons();
                }
            }
        }
        if (self.status.is_some() || self.is_reaper_killed())
            && test_kill_process_group(self.group_id) == Err(Errno::SRCH)
        {
            self.is_group_empty = true;
        }
    }

    fn set_status(&mut self, status: ExitStatus) {
        self.stop_signal = status.stopped_signal().and_then(Signal::from_named_raw);
        self.status = status.stopped_signal().is_none().then_some(status);
        // A shell or a nested run reports a signal as the exit status 128 + its number.
        let is_reported_signal = |signal: &Signal| status.code() == Some(128 + signal.as_raw());
        let is_timed_out = status.code() == Some(TIMEOUT_STATUS);
        if status.signal().is_some()
            || is_timed_out
            || TERMINATING_SIGNALS.iter().any(is_reported_signal)
        {
            self.include_daemons();
        }
    }

    /// The signal that stopped the command since the last call, if it is still stopped.
    pub fn take_stop_signal(&mut self) -> Option<Signal> {
        self.stop_signal.take().filter(|_| self.is_stopped())
    }

    /// Whether a stop that the reaper reported still lasts. A stop by [`kill`](Self::kill) does
    /// not count.
    pub fn is_stopped(&self) -> bool {
        !self.is_killed && self.status.is_none() && !is_running(self.group_id)
    }

    /// Ends the supervision of an empty tree. Daemons outside the scope keep running.
    pub fn finish(&mut self) {
        self.is_finished = true;
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        if !self.is_finished {
            self.include_daemons();
            let start = Instant::now();
            while !self.is_empty() && start.elapsed() < KILL_TIMEOUT {
                self.kill();
                sleep(EXIT_POLL_INTERVAL);
                self.update();
            }
        }
        // Daemons are reparented to init when the reaper ends, and are no part of a later command.
        let _ = set_subreaper(false);
    }
}

pub fn to_spawn_failure(command: &Command, error: &io::Error) -> Failure {
    let program = command.get_program();
    if error.kind() != io::ErrorKind::NotFound {
        return Failure::new(
            exit::NOT_EXECUTABLE,
            format!("cannot run {program:?}: {error}"),
        );
    }
    let tip = if program.as_encoded_bytes().contains(&b' ') {
        "; for a line of shell, use `-- sh -c 'LINE'`"
    } else {
        ""
    };
    Failure::new(
        exit::NOT_FOUND,
        format!("cannot run {program:?}: not found{tip}"),
    )
}
