//! Running a command so that none of its processes outlives the lock.

#[cfg_attr(not(target_os = "linux"), path = "descendants_unsupported.rs")]
mod descendants;
mod helper;
mod job_control;
mod kill;
pub mod reaper;
mod terminal;
mod tree;
pub mod watchdog;

use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use hallpass::Held;
use tokio::time::{Instant, sleep};

use self::job_control::JobControl;
use self::reaper::Reaper;
pub use self::terminal::Terminal;
use self::tree::ProcessTree;
pub use self::tree::to_spawn_failure;
use self::watchdog::Watchdog;
use crate::exit::{self, Exit, Failure};
use crate::signals::Signals;
use crate::stderr::log_line;

/// How long the command's remaining processes may take to exit without a signal, as the `tee` of `>
/// >(tee log)` does.
const EXIT_LINGER: Duration = Duration::from_millis(500);
/// How long killed processes may take to disappear.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
/// How often to check for remaining processes, whose exits are not reported.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The bounds of the interval between two updates of the watchdog's deadline.
const MIN_TICK: Duration = Duration::from_millis(2);
const MAX_TICK: Duration = Duration::from_secs(1);

/// A held lock, which can be lost: a `Held` or a nested run's grant.
pub trait Hold {
    /// Once false, it stays false.
    fn is_held(&self) -> bool;
    /// Resolves to the reason when [`is_held`](Self::is_held) turns false.
    async fn lost(&self) -> impl Display;
    /// The time until the work must have stopped, unless the hold is renewed.
    fn grace_left(&self) -> Duration;
}

impl Hold for Held {
    fn is_held(&self) -> bool {
        self.is_held()
    }

    async fn lost(&self) -> impl Display {
        self.lost().await
    }

    fn grace_left(&self) -> Duration {
        self.grace_left()
    }
}

/// Which of a command's descendants are terminated with it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KillScope {
    /// After a normal exit: those in the command's session, and their descendants. The others are
    /// daemons.
    Session,
    All,
}

/// The time until the next scan for processes that have survived KILL for `elapsed`.
fn get_poll_interval(elapsed: Duration) -> Duration {
    (elapsed / 4).clamp(EXIT_POLL_INTERVAL, MAX_TICK)
}

/// Runs one command. It reaps every child of this process, so only one may run at a time.
pub struct Supervisor {
    /// The names that the command runs under, quoted.
    quoted_names: String,
    reaper: Reaper,
    watchdog: Watchdog,
    accepts_late_success: bool,
}

impl Supervisor {
    /// If this process dies, `keepalive_fd` stays open until the command's processes have exited.
    pub fn start(names: &[impl AsRef<str>], keepalive_fd: Option<OwnedFd>) -> io::Result<Self> {
        let quoted = Vec::from_iter(names.iter().map(|it| format!("{:?}", it.as_ref())));
        let reaper = Reaper::start(keepalive_fd.as_ref())?;
        Ok(Self {
            quoted_names: quoted.join(", "),
            watchdog: Watchdog::start(Some(reaper.pid()), keepalive_fd)?,
            reaper,
            accepts_late_success: false,
        })
    }

    /// Makes an exit status of 0 before SIGTERM a success even if the hold was lost. For a caller
    /// that can detect a successor itself.
    pub fn accepting_late_success(mut self) -> Self {
        self.accepts_late_success = true;
        self
    }

    /// Runs `command` until it and its descendants have exited, and forwards `signals` to it.
    /// Processes that remain after its exit have `grace` between SIGTERM and SIGKILL.
    ///
    /// Dropping the future kills them.
    pub async fn run(
        mut self,
        command: Command,
        hold: &impl Hold,
        grace: Duration,
        signals: &mut Signals,
    ) -> Result<Exit, Failure> {
        let mut job_control = JobControl::new()?;
        let job_signals = Signals::for_job_control()?;
        self.watchdog.extend(|| hold.grace_left())?;
        let spawned = hold.is_held().then(|| {
            let is_foreground = job_control.prepare_default_handover().is_some();
            ProcessTree::spawn(
                &command,
                self.reaper,
                is_foreground,
                self.watchdog.deadline(),
            )
        });
        let tree = match spawned {
            Some(Ok(tree)) => tree,
            Some(Err(failure)) if hold.is_held() => return Err(failure),
            _ => {
                let message = format!("the command was not started: {}", hold.lost().await);
                return Err(Failure::new(exit::LOST, message));
            }
        };
        self.watchdog.set_group(tree.group_id());
        let running = SupervisedCommand {
            tree,
            job_control,
            watchdog: self.watchdog,
            is_deadline_missed: false,
            accepts_late_success: self.accepts_late_success,
            hold,
            signals,
            job_signals,
        };
        running.supervise(&self.quoted_names, grace).await
    }
}

struct SupervisedCommand<'a, H> {
    /// First, so that it is killed before the watchdog is dropped.
    tree: ProcessTree,
    job_control: JobControl,
    watchdog: Watchdog,
    /// The watchdog's deadline passed before it was extended, so the command was killed even if the
    /// lock is still held.
    is_deadline_missed: bool,
    accepts_late_success: bool,
    hold: &'a H,
    signals: &'a mut Signals,
    job_signals: Signals,
}

impl<H: Hold> SupervisedCommand<'_, H> {
    async fn supervise(mut self, quoted_names: &str, grace: Duration) -> Result<Exit, Failure> {
        let hold = self.hold;
        tokio::select! {
            biased;
            _ = hold.lost() => {}
            outcome = self.wait_for_completion(grace) => outcome?,
        }
        // Checked before SIGTERM, on which a command may exit 0 without completing its work.
        let succeeded = self.accepts_late_success && self.has_exited_zero();
        if !hold.is_held() {
            self.tree.include_daemons();
            self.terminate(hold.grace_left());
            if !succeeded {
                log_line!(
                    "lock lost on {quoted_names}, so the command is stopped: {}",
                    hold.lost().await
                );
            }
            self.kill_after(hold.grace_left()).await?;
            self.tree.finish();
            self.job_control.finish(&self.tree);
            return match succeeded {
                true => Ok(Exit::Code(0)),
                false => Err(Failure::silent(exit::LOST)),
            };
        }

        self.tree.finish();
        let is_terminal_interrupt = self.job_control.finish(&self.tree);
        match self
            .tree
            .status()
            .filter(|_| succeeded || !self.is_deadline_missed)
        {
            None if !self.is_deadline_missed => Err(Failure::new(
                exit::SYSTEM,
                "the command was killed, because its parent `hallpass __reaper` was killed",
            )),
            None => Err(Failure::new(
                exit::LOST,
                "the command was killed: hallpass was paused past the watchdog's deadline",
            )),
            Some(_) if is_terminal_interrupt => Ok(Exit::TerminalInterrupt),
            Some(status) => Ok(match status.signal() {
                Some(signal) => Exit::Signal(signal),
                None => Exit::Code(status.code().unwrap_or_default() as u8),
            }),
        }
    }

    fn has_exited_zero(&mut self) -> bool {
        self.tree.update();
        self.tree.status().is_some_and(|status| status.success())
    }

    async fn wait_for_completion(&mut self, grace: Duration) -> io::Result<()> {
        while self.update_state()?.status().is_none() && !self.must_kill() {
            self.next_event(MAX_TICK).await;
        }
        if self.must_kill() {
            self.kill_after(Duration::ZERO).await?;
        } else if !self.wait_until_empty(EXIT_LINGER).await? {
            self.terminate(grace);
            log_line!("stopping the processes that are still running after the command's exit");
            self.kill_after(grace).await?;
        }
        Ok(())
    }

    /// Whether the watchdog can no longer be relied on, so that the command gets no grace period.
    fn must_kill(&self) -> bool {
        self.is_deadline_missed || self.tree.is_reaper_killed()
    }

    fn terminate(&mut self, grace: Duration) {
        // A pause may have left events unread, such as the end of the process group.
        self.tree.update();
        if grace.is_zero() {
            self.tree.kill();
        } else {
            self.tree.terminate();
        }
    }

    /// Returns only when every process has exited, so that the lock is not released before.
    async fn kill_after(&mut self, grace: Duration) -> io::Result<()> {
        if self.wait_until_empty(grace).await? {
            return Ok(());
        }
        let (start, mut has_warned) = (Instant::now(), false);
        while !self.update_state()?.is_empty() {
            self.tree.kill();
            if !has_warned && start.elapsed() > KILL_TIMEOUT {
                has_warned = true;
                let survivors = self.tree.list_processes();
                let pids = Vec::from_iter(survivors.iter().map(|it| it.pid.as_raw_pid()));
                log_line!(
                    "warning: processes {pids:?} survived SIGKILL, as those of another user do; \
                     waiting for them to exit before the release"
                );
            }
            self.next_event(get_poll_interval(start.elapsed())).await;
        }
        Ok(())
    }

    async fn wait_until_empty(&mut self, limit: Duration) -> io::Result<bool> {
        let start = Instant::now();
        while !self.update_state()?.is_empty() {
            let Some(left) = limit.checked_sub(start.elapsed()) else {
                return Ok(false);
            };
            self.next_event(left.min(EXIT_POLL_INTERVAL)).await;
        }
        Ok(true)
    }

    /// Applies the children's state changes, and extends the watchdog's deadline.
    fn update_state(&mut self) -> io::Result<&ProcessTree> {
        self.tree.update();
        if !self.must_kill() && !self.watchdog.extend(|| self.hold.grace_left())? {
            self.is_deadline_missed = true;
            self.tree.include_daemons();
        }
        if self.must_kill() {
            self.tree.kill();
        }
        if let Some(signal) = self.tree.take_stop_signal() {
            self.job_control.on_stop(signal, &self.tree, self.hold);
        }
        self.job_control
            .complete_deferred_stop(&self.tree, self.hold);
        self.job_control
            .hang_up_if_orphaned(&mut self.tree, self.hold);
        Ok(&self.tree)
    }

    /// Handles one signal, or returns after `limit` or when the watchdog's deadline needs
    /// extending.
    async fn next_event(&mut self, limit: Duration) {
        let tick = match self.hold.grace_left() {
            Duration::ZERO => limit,
            grace_left => (grace_left / 16).max(MIN_TICK),
        };
        let tick = tick.min(self.job_control.get_poll_interval());
        let signal = tokio::select! {
            biased;
            signal = self.signals.next() => signal,
            signal = self.job_signals.next() => signal,
            () = sleep(tick.min(limit)) => return,
        };
        self.tree.update();
        self.job_control
            .on_signal(signal, &mut self.tree, self.hold);
    }
}
