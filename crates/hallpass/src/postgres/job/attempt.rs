//! One attempt at a period, from its start until its result is recorded.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use sqlx::{PgConnection, PgPool, Postgres};

use super::heartbeat::Heartbeat;
use super::{Error, Job, Period, Status, table};
use crate::telemetry::events::JobRun;
use crate::{Guard, Held, Outcome};

const MAX_ERROR_CHARS: usize = 2000;

/// The context that the work receives: the period, the attempt number and the hold.
#[derive(Clone, Debug)]
pub struct Attempt {
    job: Job,
    period: Period,
    number: u32,
    token: u64,
    held: Held,
}

/// The result of a finished attempt, as it was recorded in the job's history.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum AttemptOutcome<T> {
    /// The period is done. The output is missing only if the work failed after
    /// [`Attempt::succeed_in`] was committed.
    Succeeded(Option<T>),
    /// The work returned this error, panicked, or was stopped because the lock was lost.
    Failed(String),
}

impl Attempt {
    pub(super) fn new(job: &Job, period: Period, number: u32, held: &Held) -> Self {
        Self {
            job: job.clone(),
            period,
            number,
            token: held.token(),
            held: held.clone(),
        }
    }

    /// The period to do the work for. Its start makes a good idempotency key.
    pub fn period(&self) -> Period {
        self.period
    }

    /// The attempt's number within the period, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The hold on the job's lock.
    pub fn held(&self) -> &Held {
        &self.held
    }

    /// Records the result, if the row is still this attempt's and its status is `expected_status`.
    /// An abandoned row is updated only while no later period has been started.
    pub(super) async fn update_result(
        &self,
        db: &mut PgConnection,
        expected_status: Status,
        error: Option<&str>,
    ) -> Result<bool, Error> {
        let sql = "UPDATE hallpass_job_runs run
            SET status = $7, error = $8, finished_at = clock_timestamp(),
                store_epoch = CASE WHEN $9 THEN store_epoch END
            WHERE job = $1 AND namespace = $2 AND period = $3::timestamptz
                AND attempts = $4 AND token = $5 AND status = $6
                AND NOT EXISTS (
                    SELECT FROM hallpass_job_runs
                    WHERE job = $1 AND namespace = $2 AND period > run.period)";
        let status = error.map_or(Status::Succeeded, |_| Status::Failed);
        let query = self.query_own_row(sql).bind(expected_status.as_str());
        let query = query.bind(status.as_str()).bind(error);
        let updated = query.bind(self.held.is_held()).execute(db).await?;
        Ok(updated.rows_affected() == 1)
    }

    /// Records the result, and returns the stored status. It is idempotent, so it can be retried
    /// after a commit whose outcome is unknown.
    async fn record(&self, pool: &PgPool, error: Option<&str>) -> Result<Status, Error> {
        let mut connection = table::acquire_writable(pool).await?;
        let mut tx = table::begin(&mut connection).await?;
        if !self.update_result(&mut tx, Status::Running, error).await? {
            self.update_result(&mut tx, Status::Abandoned, error)
                .await?;
        }
        let sql = "SELECT status FROM hallpass_job_runs
            WHERE job = $1 AND namespace = $2 AND period = $3::timestamptz
                AND attempts = $4 AND token = $5 AND status IN ('succeeded', 'failed')";
        let row = self.query_own_row(sql).fetch_optional(&mut *tx).await?;
        tx.commit().await?;
        Status::from_row(&row.ok_or(Error::TakenOver)?)
    }

    fn query_own_row(
        &self,
        sql: &'static str,
    ) -> sqlx::query::Query<'_, Postgres, sqlx::postgres::PgArguments> {
        table::query(sql)
            .bind(&self.job.name)
            .bind(&self.held.client.settings().namespace)
            .bind(self.period.start.to_string())
            .bind(self.number as i32)
            .bind(self.token as i64)
    }
}

/// A started attempt with the job's lock. Dropping it is like a crash: the attempt is abandoned.
#[derive(Debug)]
#[must_use = "dropping the claim abandons the attempt"]
pub struct Claim {
    attempt: Attempt,
    guard: Guard,
    pool: PgPool,
    metrics: JobRun,
    _heartbeat: Heartbeat,
}

impl Claim {
    pub(super) fn new(attempt: Attempt, guard: Guard, pool: &PgPool) -> Self {
        Self {
            metrics: JobRun::begin(&attempt.job.name),
            _heartbeat: Heartbeat::start(&attempt.job, guard.held(), pool),
            attempt,
            guard,
            pool: pool.clone(),
        }
    }

    /// The attempt that was started.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Runs `work` as [`Request::with`](crate::Request::with) does, and then finishes.
    pub async fn run<T, E: Display, F: Future<Output = Result<T, E>>>(
        self,
        work: impl FnOnce(Attempt) -> F,
    ) -> Result<AttemptOutcome<T>, Error> {
        let attempt = self.attempt.clone();
        let work = async { work(attempt).await.map_err(|error| format!("{error:#}")) };
        // Re-entering costs no store call, and nests the requests that the work makes.
        let scope = self.guard.lock(self.attempt.job.format_lock_name());
        let outcome = scope.with_outcome(|_| AssertUnwindSafe(work).catch_unwind());
        let result = match outcome.await {
            // Finished work is recorded even after a loss, unless another runner has taken over.
            Ok(
                Outcome::Done(output)
                | Outcome::Lost {
                    output: Some(output),
                    ..
                },
            ) => output.unwrap_or_else(|_| Err("the work panicked".into())),
            Ok(Outcome::Lost { loss, .. }) => Err(crate::Error::Lost(loss).to_string()),
            Err(error) => Err(error.to_string()),
        };
        self.finish(result).await
    }

    /// Records `result`, and then releases the lock.
    pub async fn finish<T>(self, result: Result<T, String>) -> Result<AttemptOutcome<T>, Error> {
        let job = self.attempt.job.clone();
        let warn = |error: &Error| job.log_warning(error);
        self.finish_with_warnings(result, warn).await
    }

    /// As [`finish`](Self::finish), and passes `warn` the database errors that it retries for 60 s.
    pub async fn finish_with_warnings<T>(
        mut self,
        result: Result<T, String>,
        warn: impl FnMut(&Error),
    ) -> Result<AttemptOutcome<T>, Error> {
        let (output, error) = match result {
            Ok(output) => (Some(output), None),
            Err(error) => (None, Some(sanitize_error(&error))),
        };
        self.metrics.result = "unrecorded";
        let mut retry = table::WriteRetry::new(warn);
        let status = loop {
            let recording = self.attempt.record(&self.pool, error.as_deref());
            match table::with_timeout(&self.pool, recording).await {
                Ok(status) => break status,
                Err(error) => retry.wait_after(error).await?,
            }
        };
        // The row is authoritative, and the lock expires if its release fails.
        drop(self.guard);
        let Attempt {
            job,
            period,
            number,
            ..
        } = self.attempt;
        Ok(match error.filter(|_| status != Status::Succeeded) {
            None => {
                self.metrics.result = "succeeded";
                tracing::info!(job = ?job.name, period = %period.start, number, "job succeeded");
                AttemptOutcome::Succeeded(output)
            }
            Some(error) => {
                self.metrics.result = "failed";
                tracing::warn!(job = ?job.name, period = %period.start, number, ?error, "job failed");
                AttemptOutcome::Failed(error)
            }
        })
    }
}

/// Truncates `error` to `MAX_ERROR_CHARS`, and replaces NUL, which PostgreSQL's `text` cannot
/// store.
fn sanitize_error(error: &str) -> String {
    let kept: String = error.chars().take(MAX_ERROR_CHARS).collect();
    kept.replace('\0', "\u{fffd}")
}
