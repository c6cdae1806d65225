//! The reaper process itself.

use std::io::{self, Write};
use std::os::fd::{BorrowedFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::thread::{self, sleep};
use std::time::Instant;

use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, wait};

use super::{ReaperEvent, SpawnRequest};
use crate::clock::now;
use crate::exit::{Exit, Failure};
use crate::signals::disposition;
use crate::supervise::descendants::{ProcessId, set_subreaper};
use crate::supervise::kill::kill_descendants;
use crate::supervise::{KillScope, Terminal, get_poll_interval, helper};

/// `socket_fd` and `keepalive_raw_fd` are the descriptors that
/// [`Reaper::start`](super::Reaper::start) passed.
pub fn run_reaper(socket_fd: RawFd, keepalive_raw_fd: Option<RawFd>) -> Result<Exit, Failure> {
    // SAFETY: the supervisor opened both descriptors for this process, and nothing else in it
    // uses or closes them.
    #[allow(unsafe_code)]
    let (socket, keepalive_fd) = unsafe {
        let keepalive_fd = keepalive_raw_fd.map(|fd| BorrowedFd::borrow_raw(fd));
        (UnixStream::from_raw_fd(socket_fd), keepalive_fd)
    };
    fcntl_setfd(&socket, FdFlags::CLOEXEC).map_err(io::Error::from)?;
    if let Some(keepalive_fd) = keepalive_fd {
        fcntl_setfd(keepalive_fd, FdFlags::CLOEXEC).map_err(io::Error::from)?;
    }
    set_subreaper(true)?;
    // An ignored SIGCHLD would discard exit statuses. The command inherits both defaults.
    disposition::set_default(Signal::CHILD);
    disposition::set_default(Signal::CONT);

    let supervisor = getppid();
    let Ok(request) = SpawnRequest::read_from(&socket) else {
        // The supervisor died before it had the lock.
        return Ok(Exit::Code(0));
    };
    let send_event = |event: ReaperEvent| {
        let _ = (&socket).write_all(&event.encode());
    };
    let wake_supervisor = || {
        if let Some(supervisor) = supervisor.filter(|&pid| getppid() == Some(pid)) {
            let _ = kill_process(supervisor, Signal::CHILD);
        }
    };

    let monitored_socket = socket.try_clone()?;
    thread::Builder::new().spawn(move || kill_all_on_close(monitored_socket))?;
    let command_pid = match spawn_command(&request) {
        Ok(pid) => pid,
        Err(error) => {
            let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
            send_event(ReaperEvent::SpawnFailed(errno));
            return Ok(Exit::Code(0));
        }
    };
    send_event(ReaperEvent::Started(command_pid));

    // After the command's exit, its pid may be reused by another descendant.
    let mut command_pid = Some(command_pid);
    while let Ok(Some((pid, status))) = retry_on_intr(|| wait(WaitOptions::UNTRACED)) {
        if Some(pid) == command_pid {
            command_pid = command_pid.filter(|_| status.stopped());
            send_event(ReaperEvent::StatusChanged(status.as_raw()));
            wake_supervisor();
        }
    }
    send_event(ReaperEvent::Drained);
    wake_supervisor();
    Ok(Exit::Code(0))
}

/// Starts the command as the leader of a new process group.
fn spawn_command(request: &SpawnRequest) -> io::Result<Pid> {
    let terminal = request.is_foreground.then(Terminal::open).flatten();
    let (deadline, blocked_signals) = (request.deadline, helper::list_blocked_signals());
    let prepare = move || {
        // A process forked before the deadline is found by the watchdog's scan.
        if now() >= deadline {
            return Err(Errno::TIMEDOUT.into());
        }
        // The last resort, if the supervisor, the watchdog and the reaper are all killed.
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if let Some(terminal) = &terminal {
            terminal.set_foreground_group(getpid());
        }
        disposition::unblock(&blocked_signals);
        Ok(())
    };
    let mut command = request.build_command();
    // SAFETY: `prepare` makes only async-signal-safe system calls, and neither allocates nor
    // locks. These steps cannot wait until the command is already running.
    #[allow(unsafe_code)]
    unsafe {
        command.process_group(0).pre_exec(prepare)
    };
    command.spawn().map(|child| Pid::from_child(&child))
}

/// Once the supervisor has exited, kills descendants until the main thread finds none and exits.
fn kill_all_on_close(mut socket: UnixStream) {
    let _ = io::copy(&mut socket, &mut io::sink());
    let start = Instant::now();
    loop {
        kill_descendants(ProcessId::find(getpid()), None, KillScope::All);
        sleep(get_poll_interval(start.elapsed()));
    }
}
