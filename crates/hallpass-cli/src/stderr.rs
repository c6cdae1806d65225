//! Diagnostic messages. Standard output is reserved for the command.

use std::fmt;
use std::io::{self, Write};

use rustix::process::Signal;

use crate::redact::redact_text;
use crate::signals::disposition;

/// Prints one line on standard error.
macro_rules! log_line {
    ($($text:tt)*) => { $crate::stderr::write_line(format_args!($($text)*)) };
}
pub(crate) use log_line;

/// Never panics or stops the process, even if the pipe is closed or this process is in the
/// background. A single write keeps the lines of several processes from interleaving.
pub fn write_line(text: fmt::Arguments<'_>) {
    let line = redact_text(&format!("hallpass: {text}\n"));
    let _ = disposition::with_blocked(&[Signal::TTOU], || io::stderr().write_all(line.as_bytes()));
}
