//! The command's parent process.
//!
//! The reaper is a child subreaper, so every process that the command starts stays its descendant
//! through any `setsid` or double fork, also after the supervisor has died. It reports the
//! command's state changes over a socket, and kills all its descendants if that socket closes.

mod process;
mod protocol;

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{Errno, dup};
use rustix::net::{RecvFlags, recv};
use rustix::process::Pid;

pub use self::process::run_reaper;
pub use self::protocol::{ReaperEvent, SpawnRequest};
use super::helper::HelperProcess;

pub const SUBCOMMAND: &str = "__reaper";

/// The supervisor's handle. Dropping it kills the reaper and leaves its descendants running.
pub struct Reaper {
    /// First, so that the reaper is killed before it can see the socket close.
    process: HelperProcess,
    socket: UnixStream,
}

impl Reaper {
    /// The reaper keeps `keepalive_fd` open until its last descendant has exited.
    pub fn start(keepalive_fd: Option<&OwnedFd>) -> io::Result<Self> {
        let (socket, peer) = UnixStream::pair()?;
        // `dup` clears close-on-exec. The standard streams and other inherited descriptors keep
        // their numbers, as they are the command's.
        let inherited = [Some(dup(&peer)?), keepalive_fd.map(dup).transpose()?];
        let numbers = inherited.iter().flatten().map(AsRawFd::as_raw_fd);
        let process = HelperProcess::spawn(SUBCOMMAND, |command| {
            command.args(numbers.map(|number| number.to_string()));
        })?;
        Ok(Self { process, socket })
    }

    pub fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// Starts the command and returns its pid. The inner error is the command's own, such as
    /// "not found".
    pub fn spawn_command(&mut self, request: &SpawnRequest) -> io::Result<io::Result<Pid>> {
        self.socket.write_all(&request.encode())?;
        match self.receive_event(RecvFlags::WAITALL)? {
            Some(ReaperEvent::Started(pid)) => Ok(Ok(pid)),
            Some(ReaperEvent::SpawnFailed(errno)) => Ok(Err(io::Error::from_raw_os_error(errno))),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// The next event, without blocking. An error means that the reaper has exited. The reaper
    /// sends SIGCHLD after each event.
    pub fn poll_event(&self) -> io::Result<Option<ReaperEvent>> {
        self.receive_event(RecvFlags::DONTWAIT)
    }

    fn receive_event(&self, flags: RecvFlags) -> io::Result<Option<ReaperEvent>> {
        let mut bytes = [0; ReaperEvent::SIZE];
        match rustix::io::retry_on_intr(|| recv(&self.socket, &mut bytes, flags)) {
            Ok((ReaperEvent::SIZE, _)) => Ok(ReaperEvent::decode(bytes)),
            Ok(_) => Err(io::Error::other("the reaper process has exited")),
            Err(Errno::AGAIN) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
