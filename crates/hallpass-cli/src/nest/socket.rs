//! A socket between two processes of one user.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

use super::wire::VERSION;

/// The delay after a failed `accept`, such as when no file descriptor is available.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// Linux has abstract socket names, which need no file and disappear with their process.
const HAS_ABSTRACT_SOCKETS: bool = cfg!(target_os = "linux");

fn get_socket_path(id: u64) -> PathBuf {
    let prefix = if HAS_ABSTRACT_SOCKETS { "\0" } else { "/tmp/" };
    format!("{prefix}hallpass-{VERSION}-{id:016x}").into()
}

fn is_same_user(stream: &UnixStream) -> bool {
    let peer = stream.peer_cred();
    peer.is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

pub struct Listener {
    /// Random, so that a stale `HALLPASS_PARENTS` never matches a later run.
    pub id: u64,
    socket: UnixListener,
}

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let id = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?;
        UnixListener::bind(get_socket_path(id)).map(|socket| Self { id, socket })
    }

    /// Cancel-safe.
    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) if is_same_user(&stream) => return stream,
                Ok(_) => {}
                Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !HAS_ABSTRACT_SOCKETS {
            let _ = std::fs::remove_file(get_socket_path(self.id));
        }
    }
}

/// `None` if the listener is closed, or belongs to another user.
pub async fn connect(id: u64) -> io::Result<Option<UnixStream>> {
    use ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, PermissionDenied};
    match UnixStream::connect(get_socket_path(id)).await {
        Ok(stream) => Ok(Some(stream).filter(is_same_user)),
        Err(error) => match error.kind() {
            ConnectionRefused | ConnectionReset | NotFound | PermissionDenied => Ok(None),
            _ => Err(error),
        },
    }
}
