//! Grant notifications between processes, through one named pipe for each listening connection.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use hallpass_core::protocol::{TicketId, TicketRef};
use parking_lot::Mutex;
use tokio::net::unix::pipe;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::directory::{Directory, build_open_options, io_error, kind};
use super::sys;
use crate::store::{GrantNotification, LeaseId, PushEvent, PushListener, StoreError};

/// An encoded notification: its lease, ticket and token.
type Frame = [[u8; 8]; 3];

/// A pipe write of up to this many frames is atomic, so a reader never gets a partial frame.
const FRAMES_PER_WRITE: usize = libc::PIPE_BUF / size_of::<Frame>();

/// The receiving end of one connection.
pub(super) struct NotificationReceiver {
    address: u64,
    listener: PushListener,
    runtime: Handle,
    pipe: Mutex<Option<Pipe>>,
}

struct Pipe {
    path: PathBuf,
    reader: JoinHandle<()>,
}

impl NotificationReceiver {
    pub fn new(address: u64, listener: PushListener) -> Self {
        Self {
            address,
            listener,
            runtime: Handle::current(),
            pipe: Mutex::default(),
        }
    }

    /// Creates the pipe if it is missing. The caller holds the write lock, so [`remove_abandoned`]
    /// cannot delete a pipe that is not open yet.
    pub fn ensure_open(&self, directory: &Directory) -> Result<(), StoreError> {
        let path = directory.format_numbered_path(self.address, kind::NOTIFICATIONS);
        let mut pipe = self.pipe.lock();
        if pipe.is_some() && path.exists() {
            return Ok(());
        }
        *pipe = None;
        let _runtime = self.runtime.enter();
        let opened = sys::make_pipe(&path).and_then(|()| {
            // Opening it for writing too prevents an end of file when a sender closes it.
            let file = build_open_options().open(&path)?;
            directory.set_shared_permissions(&file)?;
            pipe::Receiver::from_file(file)
        });
        let receiver = opened.map_err(|error| {
            let _ = fs::remove_file(&path);
            io_error(&path, error)
        })?;
        let listener = Arc::clone(&self.listener);
        let reader = tokio::spawn(async move {
            let _ = listen(&receiver, &listener).await;
            listener(PushEvent::Disconnected);
        });
        *pipe = Some(Pipe { path, reader });
        Ok(())
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.reader.abort();
        let _ = fs::remove_file(&self.path);
    }
}

async fn listen(pipe: &pipe::Receiver, listener: &PushListener) -> io::Result<()> {
    let mut frames = vec![Frame::default(); FRAMES_PER_WRITE];
    loop {
        pipe.readable().await?;
        match pipe.try_read(frames.as_flattened_mut().as_flattened_mut()) {
            Ok(bytes) if bytes > 0 && bytes % size_of::<Frame>() == 0 => {
                let frames = &frames[..bytes / size_of::<Frame>()];
                listener(PushEvent::Granted(frames.iter().map(decode).collect()));
            }
            Ok(_) => return Err(ErrorKind::InvalidData.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}

/// Sends without blocking. A waiter whose notification is lost learns of its grant by polling.
pub(super) fn send(
    directory: &Directory,
    own: Option<&NotificationReceiver>,
    mut notifications: Vec<(u64, GrantNotification)>,
) {
    notifications.sort_by_key(|(address, _)| *address);
    for group in notifications.chunk_by(|a, b| a.0 == b.0) {
        let (address, notifications) = (
            group[0].0,
            group.iter().map(|(_, notification)| *notification),
        );
        match own.filter(|receiver| receiver.address == address) {
            Some(receiver) => (receiver.listener)(PushEvent::Granted(notifications.collect())),
            None => {
                let frames: Vec<_> = notifications.map(encode).collect();
                let _ = write(directory, address, &frames);
            }
        }
    }
}

fn write(directory: &Directory, address: u64, frames: &[Frame]) -> io::Result<()> {
    // Opening it for reading too prevents SIGPIPE.
    let mut pipe =
        build_open_options().open(directory.format_numbered_path(address, kind::NOTIFICATIONS))?;
    if pipe.metadata()?.file_type().is_fifo() {
        for frames in frames.chunks(FRAMES_PER_WRITE) {
            pipe.write_all(frames.as_flattened().as_flattened())?;
        }
    }
    Ok(())
}

/// Removes the pipes that nobody reads. The caller holds the write lock.
pub(super) fn remove_abandoned(directory: &Directory) -> io::Result<()> {
    let mut options = File::options();
    options.write(true);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    for path in directory.list_files(kind::NOTIFICATIONS)? {
        let opened = options.open(&path);
        if opened.is_err_and(|error| error.raw_os_error() == Some(libc::ENXIO)) {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

fn encode(notification: GrantNotification) -> Frame {
    [
        notification.ticket.lease.0,
        notification.ticket.id.0,
        notification.token,
    ]
    .map(u64::to_le_bytes)
}

fn decode(frame: &Frame) -> GrantNotification {
    let [lease, id, token] = frame.map(u64::from_le_bytes);
    let (lease, id) = (LeaseId(lease), TicketId(id));
    let ticket = TicketRef { lease, id };
    GrantNotification { ticket, token }
}
