//! The work's own transaction, which commits together with the success.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, PgTransaction};

use super::{Attempt, Error, Status};
use crate::postgres::{self, Options, completion, transaction};

/// A transaction from [`Attempt::begin`]. Run statements on `&mut *tx`, as with sqlx's own.
#[derive(Debug)]
#[must_use = "it is rolled back unless it is given to `succeed_in`"]
pub struct Transaction {
    tx: PgTransaction<'static>,
    wait: Duration,
}

impl Attempt {
    /// Begins a transaction for [`succeed_in`](Self::succeed_in), fenced by the job's lock.
    ///
    /// PostgreSQL ends it if it sends no statement for a whole lease, so a frozen runner blocks its
    /// successor no longer than that.
    pub async fn begin(&self, pool: &PgPool) -> Result<Transaction, Error> {
        self.begin_with(pool, Options::default()).await
    }

    /// As [`begin`](Self::begin), with options.
    pub async fn begin_with(&self, pool: &PgPool, options: Options) -> Result<Transaction, Error> {
        let begun = async {
            let fence = options.build_fence(self.held())?;
            transaction::begin(pool, options, fence.as_ref()).await
        };
        let tx = begun.await.map_err(|error| match error {
            postgres::Error::Stale { .. } => Error::TakenOver,
            postgres::Error::Lock(error) => error.into(),
            error => error.into(),
        })?;
        let wait = options.wait;
        Ok(Transaction { tx, wait })
    }

    /// Records the success in the work's own transaction and commits it, so that its writes happen
    /// exactly once. If another runner has taken over, it rolls back instead.
    ///
    /// After [`CommitUnknown`](postgres::Error::CommitUnknown), return the error: the job's row
    /// determines whether the attempt succeeded.
    pub async fn succeed_in(&self, mut tx: Transaction) -> Result<(), Error> {
        // Check the marker, or the success could be committed without the work's writes. Limit the
        // idle time, because the job's row is locked next and blocks every other runner.
        let prepare = format!(
            "{} SELECT hallpass_limit_idle(5000)",
            completion::CHECK_MARKER
        );
        tx.execute(AssertSqlSafe(prepare)).await?;
        if !self.update_result(&mut tx, Status::Running, None).await? {
            return Err(Error::TakenOver);
        }
        Ok(completion::commit(tx.tx, tx.wait).await?)
    }
}

impl Deref for Transaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.tx
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.tx
    }
}
