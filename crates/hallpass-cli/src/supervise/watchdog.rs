//! A helper process that kills the command and its descendants when the supervisor cannot.
//!
//! The supervisor periodically writes a [`KillSchedule`] to a pipe. If the supervisor dies the pipe
//! closes, and if it is stopped the deadline passes.
//!
//! Until those processes have exited, the watchdog keeps `keepalive_fd` open: the socket that keeps
//! a nested run's locks held.

use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::process::{Pid, test_kill_process_group};

use super::descendants::ProcessId;
use super::helper::HelperProcess;
use super::kill::kill_descendants;
use super::{KILL_TIMEOUT, KillScope, get_poll_interval};
use crate::clock::{MAX_SLEEP, now};
use crate::exit::Exit;

pub const SUBCOMMAND: &str = "__watchdog";

#[derive(Clone, Copy)]
struct KillSchedule {
    /// The reaper, whose descendants are to be killed.
    root: Option<Pid>,
    /// The command's process group, once it has started.
    group: Option<Pid>,
    /// When to kill them, by [`now`].
    deadline: Duration,
}

impl KillSchedule {
    const NONE: Self = Self {
        root: None,
        group: None,
        deadline: Duration::MAX,
    };

    /// One write below `PIPE_BUF`, which is atomic.
    fn send(self, mut pipe: &PipeWriter) -> io::Result<()> {
        let nanos = u64::try_from(self.deadline.as_nanos()).unwrap_or(u64::MAX);
        let [root, group] = [self.root, self.group].map(|pid| Pid::as_raw(pid) as u128);
        pipe.write_all(&(root << 96 | group << 64 | u128::from(nanos)).to_ne_bytes())
    }

    /// Reads without a buffer, because `poll` does not see buffered data.
    fn receive(pipe: impl AsFd) -> io::Result<Self> {
        let mut bytes = [0; 16];
        if rustix::io::read(pipe, &mut bytes)? < bytes.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let packed = u128::from_ne_bytes(bytes);
        Ok(Self {
            root: Pid::from_raw(((packed >> 96) as i32).max(0)),
            group: Pid::from_raw(((packed >> 64) as i32).max(0)),
            deadline: Duration::from_nanos(packed as u64),
        })
    }
}

/// The supervisor's handle. Dropping it kills the watchdog and leaves the command running.
pub struct Watchdog {
    /// First, so that the watchdog is killed before it can see the pipe close.
    _process: HelperProcess,
    pipe: PipeWriter,
    schedule: KillSchedule,
    keepalive_fd: Option<OwnedFd>,
}

impl Watchdog {
    /// `root` is the reaper's pid.
    pub fn start(root: Option<Pid>, keepalive_fd: Option<OwnedFd>) -> io::Result<Self> {
        let stdout = keepalive_fd.as_ref().map(OwnedFd::try_clone).transpose()?;
        let (reader, pipe) = io::pipe()?;
        ioctl_fionbio(&pipe, true)?;
        let process = HelperProcess::spawn(SUBCOMMAND, |command| {
            command
                .stdin(reader)
                .stdout(stdout.map_or_else(Stdio::null, Stdio::from))
                .stderr(Stdio::null());
        })?;
        Ok(Self {
            _process: process,
            pipe,
            schedule: KillSchedule {
                root,
                ..KillSchedule::NONE
            },
            keepalive_fd,
        })
    }

    /// Moves the deadline to `time_left()` from now. Returns false if the old one passed first,
    /// in which case the watchdog may have acted on it.
    pub fn extend(&mut self, time_left: impl FnOnce() -> Duration) -> io::Result<bool> {
        let previous = self.schedule.deadline;
        // The clock is read first, so a pause in between can only bring the deadline forward.
        let deadline = now().saturating_add(time_left());
        let schedule = KillSchedule {
            deadline,
            ..self.schedule
        };
        if schedule.send(&self.pipe).is_err() {
            // The watchdog was killed or stopped.
            let replacement = Self::start(self.schedule.root, self.keepalive_fd.take())?;
            schedule.send(&replacement.pipe)?;
            *self = replacement;
        }
        self.schedule = schedule;
        Ok(now() < previous)
    }

    /// When the watchdog kills, by [`now`], unless the deadline is extended.
    pub fn deadline(&self) -> Duration {
        self.schedule.deadline
    }

    /// Adds the command's process group to all later schedules.
    pub fn set_group(&mut self, group: Pid) {
        self.schedule.group = Some(group);
    }
}

/// The watchdog process itself.
pub fn run_watchdog() -> Exit {
    let (mut schedule, mut root) = (KillSchedule::NONE, None);
    while let Ok(Some(next)) = receive_next_schedule(schedule) {
        schedule = next;
        root = root.or_else(|| ProcessId::find(schedule.root?));
    }
    let start = Instant::now();
    // A second scan finds a process that was forked or reparented during the first.
    let mut empty_scan_count = 0;
    while empty_scan_count < 2 {
        // The id of a group that was seen empty may be reused.
        let group = schedule.group.filter(|_| start.elapsed() < KILL_TIMEOUT);
        schedule.group = group.filter(|&group| test_kill_process_group(group).is_ok());
        if kill_descendants(root, schedule.group, KillScope::All) == 0 && schedule.group.is_none() {
            empty_scan_count += 1;
        } else {
            empty_scan_count = 0;
            sleep(get_poll_interval(start.elapsed()));
        }
    }
    Exit::Code(0)
}

/// Waits for a new schedule. Returns `None` once the deadline of `current` has passed.
fn receive_next_schedule(current: KillSchedule) -> io::Result<Option<KillSchedule>> {
    let stdin = io::stdin();
    loop {
        // There is no deadline before the first schedule.
        let left = current.root.map(|_| current.deadline.saturating_sub(now()));
        let sleep = left.and_then(|left| left.min(MAX_SLEEP).try_into().ok());
        match poll(&mut [PollFd::new(&stdin, PollFlags::IN)], sleep.as_ref()) {
            Ok(0) if left == Some(Duration::ZERO) => return Ok(None),
            Ok(0) | Err(Errno::INTR) => {}
            Ok(_) => return KillSchedule::receive(&stdin).map(Some),
            Err(error) => return Err(error.into()),
        }
    }
}
