//! The messages between the supervisor and the reaper, which are the same binary.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::process::Command;
use std::time::Duration;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

/// The supervisor's only message.
#[derive(Serialize, Deserialize)]
pub struct SpawnRequest {
    program: OsString,
    args: Vec<OsString>,
    /// Changes to the inherited environment. `None` removes a variable.
    environment: Vec<(OsString, Option<OsString>)>,
    /// Whether the command starts as the terminal's foreground process group.
    pub is_foreground: bool,
    /// The watchdog's deadline, by [`now`](crate::clock::now). The command does not start after it.
    pub deadline: Duration,
}

impl SpawnRequest {
    /// Takes the program, arguments and environment of `command`.
    pub fn new(command: &Command, is_foreground: bool, deadline: Duration) -> Self {
        let variables = command.get_envs();
        let variables = variables.map(|(name, value)| (name.into(), value.map(OsStr::to_owned)));
        Self {
            program: command.get_program().into(),
            args: command.get_args().map(OsStr::to_owned).collect(),
            environment: variables.collect(),
            is_foreground,
            deadline,
        }
    }

    pub fn build_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.args);
        for (name, value) in &self.environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    pub fn encode(&self) -> Vec<u8> {
        let body = postcard::to_vec(self).expect("plain data always encodes");
        [&body.len().to_ne_bytes()[..], &body].concat()
    }

    pub fn read_from(mut reader: impl Read) -> io::Result<Self> {
        let mut length = [0; size_of::<usize>()];
        reader.read_exact(&mut length)?;
        let mut body = vec![0; usize::from_ne_bytes(length)];
        reader.read_exact(&mut body)?;
        postcard::from_bytes(&body).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}

/// From the reaper. Each is one small write of a fixed size, which a socket delivers whole.
#[derive(Clone, Copy)]
pub enum ReaperEvent {
    Started(Pid),
    /// With the `errno`.
    SpawnFailed(i32),
    /// The command stopped or exited, with this raw wait status.
    StatusChanged(i32),
    /// No descendant is left. The reaper exits.
    Drained,
}

impl ReaperEvent {
    pub const SIZE: usize = 5;

    pub fn encode(self) -> [u8; Self::SIZE] {
        let (tag, value) = match self {
            Self::Started(pid) => (0, pid.as_raw_pid()),
            Self::SpawnFailed(errno) => (1, errno),
            Self::StatusChanged(status) => (2, status),
            Self::Drained => (3, 0),
        };
        let mut bytes = [tag; Self::SIZE];
        bytes[1..].copy_from_slice(&value.to_ne_bytes());
        bytes
    }

    pub fn decode([tag, value @ ..]: [u8; Self::SIZE]) -> Option<Self> {
        let value = i32::from_ne_bytes(value);
        match tag {
            0 => Pid::from_raw(value).map(Self::Started),
            1 => Some(Self::SpawnFailed(value)),
            2 => Some(Self::StatusChanged(value)),
            3 => Some(Self::Drained),
            _ => None,
        }
    }
}
