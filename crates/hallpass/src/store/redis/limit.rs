//! Bounds the memory that a server can make the response parser use.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The limit during the handshake, which takes under 1 KiB.
const MAX_HANDSHAKE_BYTES: usize = 64 << 10;
/// The limit between two completed commands.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("a response above the size limit")]
pub(super) struct ResponseTooLarge;

/// The number of bytes that may still be read.
#[derive(Clone)]
pub(super) struct ReadBudget(Arc<AtomicUsize>);

impl ReadBudget {
    /// Call it whenever a response is complete.
    pub fn reset(&self) {
        self.0.store(MAX_RESPONSE_BYTES, Relaxed);
    }
}

/// A stream whose reads fail with [`ResponseTooLarge`] once its [`ReadBudget`] is spent.
pub(super) struct LimitedStream<S> {
    stream: S,
    budget: ReadBudget,
}

impl<S> LimitedStream<S> {
    pub fn new(stream: S) -> (Self, ReadBudget) {
        let budget = ReadBudget(Arc::new(MAX_HANDSHAKE_BYTES.into()));
        let shared = budget.clone();
        (Self { stream, budget }, shared)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for LimitedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.budget.0.load(Relaxed) == 0 {
            return Poll::Ready(Err(io::Error::other(ResponseTooLarge)));
        }
        let filled_before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let byte_count = buffer.filled().len() - filled_before;
        (self.budget.0).update(Relaxed, Relaxed, |left| left.saturating_sub(byte_count));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for LimitedStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
