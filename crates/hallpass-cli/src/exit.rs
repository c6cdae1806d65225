//! Exit statuses and failures. Codes follow `sysexits.h` and the shell.

use std::process::ExitCode;
use std::{env, io};

use hallpass::{Error, Unavailable};
use rustix::process::{Signal, getpid, kill_current_process_group, kill_process};
use serde::{Deserialize, Serialize};

use crate::nest;
use crate::redact::redact_text;
use crate::signals::disposition;
use crate::stderr::log_line;
use crate::supervise::Terminal;

/// A job's period has used its attempts.
pub const EXHAUSTED: u8 = 1;
pub const USAGE: u8 = 64;
pub const UNAVAILABLE: u8 = 69;
pub const DEADLOCK: u8 = 70;
pub const SYSTEM: u8 = 71;
pub const LOST: u8 = 74;
pub const BUSY: u8 = 75;
pub const MISCONFIGURED: u8 = 78;
pub const NOT_EXECUTABLE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

#[derive(Clone, Copy)]
pub enum Exit {
    Code(u8),
    /// A signal ended the command or the wait.
    Signal(i32),
    /// Ctrl-C killed the command while it was the foreground process group, so this process's group
    /// did not receive the SIGINT.
    TerminalInterrupt,
}

impl Exit {
    pub fn finish(self) -> ExitCode {
        let signal = match self {
            Self::Code(code) => return code.into(),
            Self::Signal(signal) => signal,
            Self::TerminalInterrupt => libc::SIGINT,
        };
        // A shell abandons a loop or script on Ctrl-C only if its child dies of the signal.
        // Inside another run, Ctrl-C may have come through that run and not from the terminal.
        let is_under_shell = || {
            env::var_os(nest::ENV_VAR).is_some()
                || Terminal::open().is_some_and(|tty| tty.is_foreground_under_shell())
        };
        if signal == libc::SIGINT && is_under_shell() {
            let _ = disposition::with_default(Signal::INT, || match self {
                Self::TerminalInterrupt => kill_current_process_group(Signal::INT),
                _ => kill_process(getpid(), Signal::INT),
            });
        }
        (128 + signal as u8).into()
    }
}

/// An error of hallpass itself, with its exit status and message.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    code: u8,
    message: String,
    /// Whether the store is known to be down.
    is_outage: bool,
    /// The library's error, unless this failure came from another process.
    #[serde(skip)]
    unavailable: Option<Box<Unavailable>>,
}

impl Failure {
    pub fn new(code: u8, message: impl Into<String>) -> Self {
        // A job stores the message in its history.
        let message = redact_text(&message.into());
        Self {
            code,
            message,
            is_outage: false,
            unavailable: None,
        }
    }

    pub fn is_store_unavailable(&self) -> bool {
        self.code == UNAVAILABLE
    }

    /// Whether `--fail-open` applies to a request for `names`.
    pub async fn allows_fail_open(&self, names: &[String]) -> bool {
        match &self.unavailable {
            Some(unavailable) => unavailable.allows_fail_open(names).await,
            None => self.is_outage,
        }
    }

    /// A failure with no message: it is suppressed or was already printed.
    pub fn silent(code: u8) -> Self {
        Self::new(code, "")
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn report(self) -> Exit {
        if !self.message.is_empty() {
            log_line!("{}", self.message);
        }
        Exit::Code(self.code)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Config(_) | Error::Invalid(_) => USAGE,
            Error::Deadlock(_) => DEADLOCK,
            Error::Lost(_) => LOST,
            Error::Timeout(_) => BUSY,
            _ => UNAVAILABLE,
        };
        let failure = Self::new(code, error.to_string());
        match error {
            Error::Unavailable(unavailable) => Self {
                is_outage: unavailable.is_outage(),
                unavailable: Some(Box::new(unavailable)),
                ..failure
            },
            _ => failure,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(SYSTEM, format!("cannot supervise a command: {error}"))
    }
}
