//! Ends a transaction and then releases its lock, in that order, even if the caller is cancelled.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::postgres::PgSeverity;
use sqlx::{AssertSqlSafe, Executor, PgPool, PgTransaction};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::error::{IDLE_TIMEOUT_CODE, as_server_error};
use super::pool::Checkout;
use super::{Error, Fence};
use crate::Guard;

/// Marks the transaction, and is sent with `BEGIN`. The setting ends with that transaction, even if
/// the work begins another.
pub(super) const SET_MARKER: &str = "SET LOCAL hallpass.began = 'on';";
/// Fails in a transaction that is aborted or unmarked, where `COMMIT` would give no error. A cast
/// needs neither hallpass's tables nor a `DO` block, which is compiled each time.
pub(super) const CHECK_MARKER: &str = "SELECT coalesce(\
    nullif(current_setting('hallpass.began', true), ''), 'hallpass_unmarked')::boolean;";
/// The SQLSTATE classes of connection, PgBouncer and server failures, which can occur after the
/// commit record is written.
const UNCERTAIN_CLASSES: [&str; 5] = ["08", "53", "57", "58", "XX"];

/// Commits a transaction that ran [`SET_MARKER`], in one round trip. Returns
/// [`Error::CommitUnknown`] unless the outcome is certain.
pub(super) async fn commit(mut tx: PgTransaction<'static>, wait: Duration) -> Result<(), Error> {
    // sqlx does not see this commit and will send a `ROLLBACK` along with the pool's next ping, so
    // `AND CHAIN` leaves it an empty transaction.
    let statements = AssertSqlSafe(format!("{CHECK_MARKER} COMMIT AND CHAIN"));
    let error = match timeout(wait, tx.execute(statements)).await {
        Ok(Ok(_)) => return Ok(()),
        Ok(Err(error)) => error,
        Err(_) => io::Error::from(io::ErrorKind::TimedOut).into(),
    };
    Err(
        match as_server_error(&error).map(|it| (it.code(), it.severity())) {
            Some((IDLE_TIMEOUT_CODE, _)) => error.into(),
            Some((code, PgSeverity::Error))
                if !UNCERTAIN_CLASSES.iter().any(|it| code.starts_with(it)) =>
            {
                error.into()
            }
            _ => Error::CommitUnknown(error),
        },
    )
}

/// An open transaction, and the guard that must outlive it.
pub(super) struct OpenTransaction {
    pub tx: PgTransaction<'static>,
    pub checkout: Checkout,
    pub guard: Guard,
    pub pool: PgPool,
    pub fence: Option<Arc<Fence>>,
    pub idle_limit: Duration,
    pub wait: Duration,
}

impl OpenTransaction {
    pub fn commit(self) -> CompleteOnDrop<Result<(), Error>> {
        CompleteOnDrop::new(async move {
            let pending_guard = PendingCommitGuard {
                guard: Some(self.guard),
                linger: self.idle_limit,
            };
            let outcome = commit(self.tx, self.wait).await;
            drop(self.checkout);
            match outcome {
                Err(Error::CommitUnknown(_)) => {
                    tokio::spawn(pending_guard.release_when_ended(self.pool, self.fence));
                }
                _ => pending_guard.release().await,
            }
            outcome
        })
    }

    pub fn roll_back(self) -> CompleteOnDrop<()> {
        CompleteOnDrop::new(async move {
            // The lock can be released even without a response, because no commit will follow.
            if !matches!(timeout(self.wait, self.tx.rollback()).await, Ok(Ok(()))) {
                tracing::debug!("the rollback is not confirmed");
            }
            drop(self.checkout);
            release(self.guard).await;
        })
    }
}

/// Releases `guard`. A failure is only logged, because it does not change the transaction's
/// outcome.
pub(super) async fn release(guard: Guard) {
    if let Err(error) = guard.release().await {
        tracing::warn!(%error, "the transaction has ended, but releasing its lock failed");
    }
}

/// The guard of a commit that has no response yet. If dropped, it keeps the lock for `linger`.
struct PendingCommitGuard {
    guard: Option<Guard>,
    linger: Duration,
}

impl PendingCommitGuard {
    async fn release(mut self) {
        if let Some(guard) = self.guard.take() {
            release(guard).await;
        }
    }

    /// Releases the lock once another connection confirms that the transaction has ended.
    async fn release_when_ended(self, pool: PgPool, fence: Option<Arc<Fence>>) {
        let (Some(fence), Some(guard)) = (fence, &self.guard) else {
            return;
        };
        let has_ended = tokio::select! {
            probed = pool.execute(AssertSqlSafe(fence.format_wait_statement())) => probed.is_ok(),
            _ = guard.lost() => false,
        };
        if has_ended {
            self.release().await;
        }
    }
}

impl Drop for PendingCommitGuard {
    fn drop(&mut self) {
        let Some(guard) = self.guard.take().filter(Guard::is_held) else {
            return;
        };
        let linger = self.linger;
        // The caller's runtime may be shutting down.
        match crate::driver::TIMER_THREAD.get_or_start() {
            Ok(runtime) => drop(runtime.spawn(async move {
                let _ = timeout(linger, guard.lost()).await;
            })),
            Err(error) => {
                tracing::warn!(%error, "cannot keep the lock of a commit with no response")
            }
        }
    }
}

/// A future that runs in the task that awaits it, and is spawned as a task if dropped unfinished.
pub(super) struct CompleteOnDrop<T: Send + 'static>(Option<BoxFuture<'static, T>>);

impl<T: Send + 'static> CompleteOnDrop<T> {
    fn new(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Some(Box::pin(work)))
    }

    pub async fn finish(mut self) -> T {
        let output = self.0.as_mut().expect("`finish` consumes `self`").await;
        self.0 = None;
        output
    }
}

impl<T: Send + 'static> Drop for CompleteOnDrop<T> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(work);
        }
    }
}
