//! The runtime that blocking clients send from, and how a caller waits for it.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::runtime::Handle;
use tokio::task::coop::unconstrained;

use crate::Error;
use crate::driver::{RENEWAL_THREAD, REPORT_THREAD, RuntimeThread, TIMER_THREAD};

/// For the driver, this is the caller's runtime.
static SENDER_THREAD: RuntimeThread = RuntimeThread::new("hallpass-send");

/// Fails on hallpass's own threads, which would wait for themselves.
fn check_may_block() -> Result<(), Error> {
    let Ok(current) = Handle::try_current() else {
        return Ok(());
    };
    let own = [
        &SENDER_THREAD,
        &TIMER_THREAD,
        &RENEWAL_THREAD,
        &REPORT_THREAD,
    ];
    match own.iter().any(|it| it.owns(&current)) {
        true => Err(Error::Config(
            "a blocking call cannot be made on hallpass's own threads, as in an on_quarantine \
             callback; make it on another thread"
                .into(),
        )),
        false => Ok(()),
    }
}

/// Polls `call` on this thread, so that it sees this thread's `with`, and so that a re-entry
/// involves no other thread. It may use timers.
pub(super) fn block_on<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    check_may_block()?;
    if Handle::try_current().is_err_and(|it| it.is_thread_local_destroyed()) {
        return Err(Error::Config(
            "a thread-local's destructor can release a lock, but cannot wait for one".into(),
        ));
    }
    let _timers = SENDER_THREAD.get_or_start()?.enter();
    park_on(call)
}

/// As [`block_on`], for a call with no timers. It also works in a thread-local's destructor,
/// where no runtime can be entered.
pub(super) fn wait_for<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    check_may_block()?;
    park_on(call)
}

/// Runs `call` on the sender thread. A call to a store may yield to its scheduler, and
/// the caller's, if there is one, is blocked.
pub(super) fn hand_over<T: Send + 'static>(
    call: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    check_may_block()?;
    // The task is never cancelled, so it can only have panicked.
    park_on(SENDER_THREAD.get_or_start()?.spawn(call))
        .unwrap_or_else(|it| std::panic::resume_unwind(it.into_panic()))
}

struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// tokio's own `block_on` panics inside a runtime.
pub(super) fn park_on<F: Future>(future: F) -> F::Output {
    let waker = Waker::from(Arc::new(ThreadWaker(thread::current())));
    // Inside a task whose budget is spent, tokio would leave the wake-up to this very thread.
    let mut future = pin!(unconstrained(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
