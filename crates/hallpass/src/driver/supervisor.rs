//! Ends a client's tasks together: when it closes, when one of them panics, and after a fork.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, BoxFuture, abortable};
use parking_lot::Mutex;

use super::Driver;
use crate::error::Error;
use crate::fork::ForkDepth;

#[derive(Default)]
pub(super) struct Supervisor {
    tasks: Mutex<Tasks>,
}

#[derive(Default)]
struct Tasks {
    handles: Vec<AbortHandle>,
    is_aborted: bool,
}

impl Supervisor {
    /// Aborts every task, and any that is added later.
    pub fn abort_all(&self) {
        let mut tasks = self.tasks.lock();
        tasks.is_aborted = true;
        let handles = std::mem::take(&mut tasks.handles);
        drop(tasks);
        handles.iter().for_each(AbortHandle::abort);
    }

    fn add(&self, handle: AbortHandle) {
        let mut tasks = self.tasks.lock();
        match tasks.is_aborted {
            true => handle.abort(),
            false => tasks.handles.push(handle),
        }
    }
}

/// Makes `task` end when the client has closed. If it panics, the client closes: renewal must not
/// go on while nothing sends releases.
pub(super) fn supervise(
    driver: &Arc<Driver>,
    task: BoxFuture<'static, ()>,
) -> impl Future<Output = ()> + use<> {
    let (task, handle) = abortable(AssertUnwindSafe(task).catch_unwind());
    driver.supervisor.add(handle);
    let (fork_depth, driver) = (driver.fork_depth, driver.clone());
    let task = async move {
        if let Ok(Err(panic)) = task.await {
            driver.finish_closing(Err(Error::Closed));
            driver
                .report(|| tracing::error!("a background task panicked, so the client is closed"));
            resume_unwind(panic);
        }
    };
    ProcessBoundTask {
        task: Some(task.boxed()),
        fork_depth,
    }
}

/// Runs user code, such as a waker or a metrics recorder. The panic hook has reported any panic.
#[inline]
pub(super) fn catch_panic(call: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(call));
}

/// A task that a forked child neither polls nor drops, because the parent uses its sockets.
struct ProcessBoundTask {
    task: Option<BoxFuture<'static, ()>>,
    fork_depth: ForkDepth,
}

impl Future for ProcessBoundTask {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let is_inherited = self.fork_depth.is_inherited();
        match &mut self.task {
            Some(task) if !is_inherited => task.poll_unpin(cx),
            _ => Poll::Pending,
        }
    }
}

impl Drop for ProcessBoundTask {
    fn drop(&mut self) {
        if self.fork_depth.is_inherited() {
            std::mem::forget(self.task.take());
        }
    }
}
