//! Job control: the supervisor's process group and the command's act as one shell job.
//!
//! The command starts in the foreground if the job has no other process. Otherwise the foreground
//! goes to the group that the kernel last stopped for accessing the terminal.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{io, mem};

use rustix::process::{Signal, getpgrp, kill_current_process_group};
use rustix::termios::Termios;
use tokio::time::Instant;

use super::Hold;
use super::terminal::Terminal;
use super::tree::ProcessTree;
use crate::signals::disposition;
use crate::signals::suspend::ContinueFlag;

/// The longest time between resuming from a stop and handling its SIGCONT.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often to check whether the terminal is back with a stopped command.
const DEFERRED_STOP_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Dropping it reclaims the terminal if the command has exited.
pub struct JobControl {
    terminal: Option<Terminal>,
    /// The terminal's modes from before the command was first in the foreground.
    modes: Option<Termios>,
    /// A SIGTSTP was forwarded. This process stops too if the command stops before the next
    /// SIGCONT.
    is_stop_requested: bool,
    /// A SIGCONT has arrived that [`on_signal`](Self::on_signal) has not handled yet.
    continue_flag: ContinueFlag,
    /// SIGTSTP stopped the command while another process group had the terminal.
    is_stop_deferred: bool,
    /// A SIGINT was forwarded, so the command did not receive it from the terminal.
    interrupted: bool,
    /// When this process tried to stop because the command needs the terminal. SIGCONT clears it.
    /// It stays set in an orphaned process group, where the kernel discards the stop signal.
    terminal_wait_start: Option<Instant>,
}

impl JobControl {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            terminal: Terminal::open(),
            modes: None,
            is_stop_requested: false,
            continue_flag: ContinueFlag::register()?,
            is_stop_deferred: false,
            interrupted: false,
            terminal_wait_start: None,
        })
    }

    /// The terminal, if the command should be in the foreground before it accesses it.
    pub fn prepare_default_handover(&mut self) -> Option<Terminal> {
        self.prepare_handover(Terminal::is_sole_foreground_process)
    }

    fn prepare_handover(&mut self, allowed: fn(&Terminal) -> bool) -> Option<Terminal> {
        let terminal = self.terminal.clone().filter(allowed)?;
        self.modes = self.modes.take().or_else(|| terminal.modes());
        Some(terminal)
    }

    /// Handles a signal that this process received.
    pub fn on_signal(&mut self, signal: Signal, tree: &mut ProcessTree, hold: &impl Hold) {
        match signal {
            Signal::CHILD => {}
            Signal::CONT => {
                self.continue_flag.clear();
                self.resume(tree, hold);
            }
            // These are application-defined, and would kill the command's children.
            Signal::USR1 | Signal::USR2 => tree.signal_leader(signal),
            // Another process of this job, such as a pager, has accessed the terminal.
            Signal::TTIN | Signal::TTOU if self.reclaim_terminal(tree) => {
                let _ = kill_current_process_group(Signal::CONT);
            }
            Signal::TSTP | Signal::TTIN | Signal::TTOU => {
                self.is_stop_requested = true;
                tree.signal_group(Signal::TSTP);
            }
            Signal::WINCH => tree.signal_group(signal),
            _ => {
                tree.include_daemons();
                self.interrupted |= signal == Signal::INT;
                tree.signal_group(signal);
                // A stopped command would not handle the signal, and would keep its lock.
                self.resume(tree, hold);
            }
        }
    }

    /// Handles a stop of the command by `signal`.
    pub fn on_stop(&mut self, signal: Signal, tree: &ProcessTree, hold: &impl Hold) {
        let is_stop_requested = mem::take(&mut self.is_stop_requested);
        let needs_terminal = matches!(signal, Signal::TTIN | Signal::TTOU);
        if is_stop_requested && self.continue_flag.is_set() {
            // The job has been continued since the request.
            self.resume(tree, hold);
        } else if needs_terminal && !is_stop_requested && self.terminal.is_some() {
            self.on_terminal_request(signal, tree, hold);
        } else if self.reclaim_terminal(tree) {
            self.stop_job(tree, hold);
        } else if is_stop_requested {
            self.continue_flag.stop_unless_set();
            self.resume(tree, hold);
        } else {
            // Only the command was stopped, and it keeps its lock. Or Ctrl-Z arrived while a nested
            // run's command was in the foreground, and that run will return the terminal.
            self.is_stop_deferred = signal == Signal::TSTP && self.terminal.is_some();
        }
    }

    /// Handles a stop of the command by `signal` for accessing the terminal.
    fn on_terminal_request(&mut self, signal: Signal, tree: &ProcessTree, hold: &impl Hold) {
        if let Some(terminal) = self.prepare_handover(Terminal::is_foreground) {
            self.resume_with(Some(terminal), tree, hold);
        } else if (self.terminal.as_ref())
            .is_some_and(|tty| tty.has_foreground_group(tree.group_id()))
        {
            // The signal was sent before the command got the terminal.
            self.resume(tree, hold);
        } else {
            let _ = disposition::with_default(signal, || kill_current_process_group(signal));
            self.terminal_wait_start = Some(Instant::now());
        }
    }

    /// Stops this process group, and continues the command afterwards.
    fn stop_job(&mut self, tree: &ProcessTree, hold: &impl Hold) {
        // Unlike SIGSTOP, SIGTSTP is discarded in an orphaned group, which no shell can continue.
        let stop = Signal::TSTP;
        let _ = disposition::with_default(stop, || kill_current_process_group(stop));
        self.resume(tree, hold);
    }

    /// Stops the job once the terminal is back with a command that SIGTSTP stopped.
    pub fn complete_deferred_stop(&mut self, tree: &ProcessTree, hold: &impl Hold) {
        self.is_stop_deferred = self.is_stop_deferred && tree.is_stopped();
        if self.is_stop_deferred && self.reclaim_terminal(tree) {
            self.stop_job(tree, hold);
        }
    }

    /// The longest time until [`complete_deferred_stop`](Self::complete_deferred_stop) is due.
    pub fn get_poll_interval(&self) -> Duration {
        match self.is_stop_deferred {
            true => DEFERRED_STOP_POLL_INTERVAL,
            false => Duration::MAX,
        }
    }

    /// Sends SIGHUP to a command that waits for the terminal in an orphaned job, as the kernel
    /// does. It would otherwise keep its lock forever.
    pub fn hang_up_if_orphaned(&mut self, tree: &mut ProcessTree, hold: &impl Hold) {
        if self
            .terminal_wait_start
            .is_some_and(|since| since.elapsed() > CONTINUE_TIMEOUT)
        {
            self.on_signal(Signal::HUP, tree, hold);
        }
    }

    fn resume(&mut self, tree: &ProcessTree, hold: &impl Hold) {
        // The id of an empty group may be reused.
        let terminal = self
            .prepare_default_handover()
            .filter(|_| !tree.is_group_empty());
        self.resume_with(terminal, tree, hold);
    }

    /// Continues the command, in the foreground of `terminal` if one is given.
    fn resume_with(&mut self, terminal: Option<Terminal>, tree: &ProcessTree, hold: &impl Hold) {
        self.terminal_wait_start = None;
        self.is_stop_requested = false;
        self.is_stop_deferred = false;
        match terminal {
            _ if !hold.is_held() => {}
            Some(terminal) => terminal.continue_in_foreground(tree.group_id()),
            None => tree.signal_group(Signal::CONT),
        }
    }

    /// Reclaims the terminal. Returns whether the command was in the foreground.
    fn reclaim_terminal(&self, tree: &ProcessTree) -> bool {
        let handed_over = self
            .terminal
            .as_ref()
            .filter(|tty| tty.has_foreground_group(tree.group_id()));
        handed_over
            .inspect(|tty| tty.set_foreground_group(getpgrp()))
            .is_some()
    }

    /// Reclaims the terminal after the command's exit. Returns whether the command was killed by a
    /// SIGINT from the terminal that this process did not receive.
    pub fn finish(self, tree: &ProcessTree) -> bool {
        let signal = tree.status().and_then(|status| status.signal());
        let had_terminal = self.reclaim_terminal(tree);
        if let (Some(terminal), Some(modes)) = (&self.terminal, &self.modes) {
            // A killed editor leaves raw mode on, and the shell does not reset it after a normal
            // exit.
            if had_terminal && signal.is_some() {
                terminal.set_modes(modes);
            }
        }
        had_terminal && signal == Some(libc::SIGINT) && !self.interrupted
    }
}

impl Drop for JobControl {
    fn drop(&mut self) {
        if let (Some(terminal), Some(_modes)) = (&self.terminal, &self.modes) {
            terminal.reclaim_if_group_is_empty();
        }
    }
}
