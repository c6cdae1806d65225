//! A connection whose callers write their own commands.
//!
//! A separate task reads the responses. If that task also wrote, a single caller's round trip would
//! need more task switches than tokio's LIFO slot allows, and would wake a second thread.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use redis::ToRedisArgs;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, RedisConnectionInfo, RedisResult};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;

use super::limit::{LimitedStream, ReadBudget};
use super::script::Script;

pub(super) struct ServerConnection {
    commands: MultiplexedConnection,
    socket: Arc<Socket>,
    reader: AbortHandle,
    read_budget: ReadBudget,
}

struct Socket {
    /// Writes commands and reads responses when it is polled.
    io_driver: Mutex<Fuse<BoxFuture<'static, ()>>>,
    reader_waker: Arc<ReaderWaker>,
    /// A waker made from `reader_waker`.
    waker: Waker,
}

/// Wakes the reader task, unless a caller is about to poll the I/O driver.
#[derive(Default)]
struct ReaderWaker {
    reader: AtomicWaker,
    wake_suppressed: AtomicBool,
}

impl Wake for ReaderWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.wake_suppressed.load(SeqCst) {
            self.reader.wake();
        }
    }
}

impl ServerConnection {
    pub async fn from_stream(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        settings: &RedisConnectionInfo,
        config: AsyncConnectionConfig,
    ) -> RedisResult<Self> {
        let (stream, read_budget) = LimitedStream::new(stream);
        let (commands, io_driver) =
            MultiplexedConnection::new_with_config(settings, stream, config).await?;
        read_budget.reset();
        let reader_waker = Arc::<ReaderWaker>::default();
        let socket = Arc::new(Socket {
            io_driver: Mutex::new(io_driver.boxed().fuse()),
            waker: reader_waker.clone().into(),
            reader_waker,
        });
        let read = socket.clone();
        let reader = tokio::spawn(std::future::poll_fn(move |cx| {
            read.reader_waker.reader.register(cx.waker());
            _ = (read.io_driver.lock()).poll_unpin(&mut Context::from_waker(&read.waker));
            Poll::<()>::Pending
        }));
        Ok(Self {
            commands,
            socket,
            reader: reader.abort_handle(),
            read_budget,
        })
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let reply = self.run(|mut it| async move { command.query_async(&mut it).await });
        reply.await
    }

    /// See [`Script::call`].
    pub async fn invoke<T: FromRedisValue>(
        &self,
        script: &Script,
        arguments: impl ToRedisArgs,
    ) -> RedisResult<T> {
        self.run(|connection| script.call(connection, arguments))
            .await
    }

    /// Runs `call`, and writes its first command at once.
    pub async fn run<F: Future>(&self, call: impl FnOnce(MultiplexedConnection) -> F) -> F::Output {
        let mut call = pin!(call(self.commands.clone()));
        let first = std::future::poll_fn(|cx| {
            Poll::Ready(self.socket.write_after(|| call.as_mut().poll(cx)))
        });
        let output = match first.await {
            Poll::Ready(output) => output,
            Poll::Pending => call.await,
        };
        self.read_budget.reset();
        output
    }
}

impl Socket {
    fn write_after<T>(&self, enqueue: impl FnOnce() -> T) -> T {
        // Only the holder of the `io_driver` mutex suppresses wake-ups.
        let Some(mut io_driver) = self.io_driver.try_lock() else {
            return enqueue();
        };
        self.reader_waker.wake_suppressed.store(true, SeqCst);
        let output = enqueue();
        self.reader_waker.wake_suppressed.store(false, SeqCst);
        // This poll handles every wake-up that was suppressed.
        _ = io_driver.poll_unpin(&mut Context::from_waker(&self.waker));
        output
    }
}

impl Drop for ServerConnection {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
