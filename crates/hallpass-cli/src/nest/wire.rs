//! The protocol between a nested run and the outermost run.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use hallpass::inspect::HoldIdentity;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::acquire::LockOptions;
use crate::exit::Failure;

/// Part of the socket's name. Increment it with any change to an existing message or to
/// [`LockOptions`]. Add new variants last: an older peer closes the connection on them.
pub const VERSION: u32 = 2;

/// The timeout for a send to a stopped peer whose buffer is full.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// From the nested run.
#[derive(Serialize, Deserialize)]
pub enum NestedRequest {
    /// The first message.
    Acquire {
        parent: u64,
        options: LockOptions,
        label: String,
    },
    Renew,
    /// The command has exited, or will never start.
    Release,
    /// The only message of its connection.
    Identify,
}

/// From the outermost run.
#[derive(Serialize, Deserialize)]
pub enum NestedResponse {
    /// The parent has ended, so there is nothing to nest in.
    Orphaned,
    /// A message about the wait, for the nested run to print.
    Waiting(String),
    Rejected(Failure),
    Granted {
        hold: u64,
        token: u64,
        grace: Duration,
    },
    /// Both times count from when the [`NestedRequest::Renew`] was sent.
    Renewed {
        held_for: Duration,
        stop_within: Duration,
    },
    Lost {
        reason: String,
        stop_within: Duration,
    },
    /// The error is the reason that the store did not confirm the release.
    Released(Result<(), String>),
    /// The outermost run's own hold, or `None` if it has ended.
    Identity(Option<HoldIdentity>),
}

pub struct Channel<Out, In> {
    frames: Framed<UnixStream, LengthDelimitedCodec>,
    messages: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            frames: Framed::new(stream, LengthDelimitedCodec::new()),
            messages: PhantomData,
        }
    }

    /// A descriptor that keeps the connection open.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        self.frames.get_ref().as_fd().try_clone_to_owned()
    }

    /// Ignores errors, because [`receive`](Self::receive) reports a closed connection.
    pub async fn send(&mut self, message: Out) {
        let bytes = postcard::to_vec(&message).expect("plain data always encodes");
        let _ = timeout(
            SEND_TIMEOUT,
            self.frames.send(tokio_util::bytes::Bytes::from(bytes)),
        )
        .await;
    }

    /// `None` once the connection is closed. Cancel-safe.
    pub async fn receive(&mut self) -> Option<In> {
        postcard::from_bytes(&self.frames.next().await?.ok()?).ok()
    }
}
