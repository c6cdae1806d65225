//! The output of commands that run no program.

use std::io::{self, Write};

use crate::exit::{self, Exit, Failure};
use crate::redact::redact_text;

/// Prints `text`. A closed pipe, as with `head`, is not an error.
pub fn print(text: &str) -> Result<Exit, Failure> {
    write(text).map(|_| Exit::Code(0))
}

/// Prints part of the output. Returns false if the pipe is closed.
pub fn write(text: &str) -> Result<bool, Failure> {
    match io::stdout().write_all(redact_text(text).as_bytes()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::new(exit::SYSTEM, format!("cannot print: {error}"))),
    }
}
