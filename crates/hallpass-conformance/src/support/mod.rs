//! Constants, assertions and workloads for writing scenarios. Every function panics on failure.

/// Asserts that a value matches a pattern, and shows the value if not.
#[macro_export]
macro_rules! assert_matches {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match $value {
            $pattern $(if $guard)? => {}
            ref other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}

mod bank;
mod churn;
mod composing;
mod cpu;
mod handover;
mod process;
mod queue;
mod worker;

use std::fmt::Debug;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

pub use bank::{Bank, JournalEntry};
pub use churn::{churn, churned_names};
pub use composing::{
    assert_free_now, expect_immediate_grant, expect_one_deadlock, force_queue_reservation,
};
pub(crate) use cpu::reserve_idle_cpu;
pub use cpu::{reserve_cpu, reserve_cpu_blocking};
use hallpass::{Error, Guard, Locks};
pub use handover::HoldMonitor;
pub use process::Process;
pub(crate) use queue::count_requests;
pub use queue::{enqueue, spawn_pending, wait_for_waiters};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
pub use worker::Worker;
pub(crate) use worker::{WORKER_SOURCE_FILE, WorkerRole};

/// The timeout for an event that must happen.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(20);

/// The lease length in tests that wait for a lease or a quarantine to end. A holder survives a
/// stall of half this length.
pub const LEASE: Duration = Duration::from_secs(2);

/// A delay in which an incorrect grant would become visible. No event is required to happen within
/// it.
pub const SHORT_DELAY: Duration = Duration::from_millis(100);

/// Awaits `future`, and panics after [`TEST_TIMEOUT`].
#[track_caller]
pub fn with_timeout<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    let caller = std::panic::Location::caller();
    async move {
        let output = timeout(TEST_TIMEOUT, future).await;
        output.unwrap_or_else(|_| panic!("timed out after {TEST_TIMEOUT:?} at {caller}"))
    }
}

/// Polls `condition` until it is true, and panics after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    with_timeout(async move {
        while !condition().await {
            sleep(Duration::from_millis(5)).await;
        }
    })
}

/// Polls a future once.
pub async fn poll_once<F: Future + ?Sized>(mut future: Pin<&mut F>) -> Poll<F::Output> {
    std::future::poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await
}

/// Awaits a spawned request, and returns its guard.
#[track_caller]
pub fn expect_grant(waiter: JoinHandle<Result<Guard, Error>>) -> impl Future<Output = Guard> {
    let waiter = with_timeout(waiter);
    async { waiter.await.unwrap().unwrap() }
}

/// Asserts that `name` is held.
pub async fn assert_busy(locks: &Locks, name: &str) {
    assert_matches!(locks.lock(name).try_acquire().await, Ok(None));
}

/// Asserts that `name` is or becomes free. A client renews all its tickets with its lease, so a
/// leaked ticket would block the name for as long as that client runs.
pub async fn assert_freed(locks: &Locks, name: &str) {
    let guard = locks.lock(name).wait(TEST_TIMEOUT).await.unwrap();
    guard.release().await.unwrap();
}

/// Asserts that `result` is an [`Error::Config`] that contains each of `expected_texts`, ignoring
/// case.
#[track_caller]
pub fn assert_config_error<T: Debug>(result: Result<T, Error>, expected_texts: &[&str]) {
    let error = result.expect_err("expected a configuration error");
    assert_matches!(error, Error::Config(_));
    assert_mentions(&error, expected_texts);
}

/// Asserts that the message of `error` contains each of `expected_texts`, ignoring case.
#[track_caller]
pub fn assert_mentions(error: &Error, expected_texts: &[&str]) {
    let message = error.to_string().to_lowercase();
    for expected_text in expected_texts {
        let found = message.contains(&expected_text.to_lowercase());
        assert!(found, "{expected_text:?} is not in: {error}");
    }
}
