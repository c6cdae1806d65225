//! The record of a job's runs.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, PgConnection, PgPool, Row};

use super::{Error, check_name, table};

/// The status of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The attempt is running, or its runner crashed and no other runner has detected that yet.
    Running,
    /// The period is done.
    Succeeded,
    /// The work failed.
    Failed,
    /// Its runner lost the lock without recording a result.
    Abandoned,
}

impl Status {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Abandoned => "abandoned",
        }
    }

    pub(super) fn from_row(row: &PgRow) -> Result<Self, Error> {
        let text: &str = row.try_get("status")?;
        let all = [
            Self::Running,
            Self::Succeeded,
            Self::Failed,
            Self::Abandoned,
        ];
        let status = all.into_iter().find(|status| status.as_str() == text);
        Ok(status.ok_or_else(|| sqlx::Error::Decode(format!("job status {text:?}").into()))?)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One period of a job, with its latest attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// The job's namespace. A run from schema version 2 has none, and counts for all namespaces.
    pub namespace: Option<String>,
    /// When the period began.
    pub period: Timestamp,
    /// The status of the latest attempt.
    pub status: Status,
    /// How many attempts were started.
    pub attempts: u32,
    /// The runner, as `HOST:PID`.
    pub runner: String,
    /// The runner's fencing token.
    pub token: u64,
    /// When the attempt started.
    pub started_at: Timestamp,
    /// When it ended, or was found abandoned.
    pub finished_at: Option<Timestamp>,
    /// Why it failed.
    pub error: Option<String>,
    /// Every attempt, the oldest first. Schema version 2 kept only the latest.
    pub history: Vec<AttemptRecord>,
    pub(super) period_end: Option<Timestamp>,
    pub(super) store_epoch: Option<i64>,
}

/// One attempt at a period.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AttemptRecord {
    /// Its number within the period, from 1.
    pub number: u32,
    /// Its status.
    pub status: Status,
    /// The runner, as `HOST:PID`.
    pub runner: String,
    /// The runner's fencing token.
    pub token: u64,
    /// When it started.
    pub started_at: Timestamp,
    /// When it ended, or was found abandoned.
    pub finished_at: Option<Timestamp>,
    /// Why it failed.
    pub error: Option<String>,
}

/// The columns that `decode_run` reads.
const COLUMNS: &str = "namespace, status, attempts, runner, token, error, store_epoch,
    extract(epoch FROM period)::float8 AS period_start_seconds,
    extract(epoch FROM period_end)::float8 AS period_end_seconds,
    extract(epoch FROM started_at)::float8 AS started_seconds,
    extract(epoch FROM finished_at)::float8 AS finished_seconds";

/// The latest `limit` runs of the jobs named `job` in all namespaces, the newest first.
pub async fn runs(pool: &PgPool, job: &str, limit: u32) -> Result<Vec<Run>, Error> {
    list_runs(pool, None, job, limit).await
}

/// As [`runs`], but only those that count for `namespace`.
pub async fn list_runs_in_namespace(
    pool: &PgPool,
    namespace: &str,
    job: &str,
    limit: u32,
) -> Result<Vec<Run>, Error> {
    list_runs(pool, Some(namespace), job, limit).await
}

async fn list_runs(
    pool: &PgPool,
    namespace: Option<&str>,
    job: &str,
    limit: u32,
) -> Result<Vec<Run>, Error> {
    check_name(job)?;
    // A retry copies a run with no namespace into its own history, so the original is left out.
    let sql = format!(
        "WITH selected AS (
            SELECT * FROM hallpass_job_runs run
            WHERE job = $1 AND ($2 IS NULL OR namespace IN ($2, ''))
                AND (namespace <> '' OR NOT EXISTS (
                    SELECT FROM hallpass_job_runs
                    WHERE job = $1 AND period = run.period AND namespace <> ''
                        AND ($2 IS NULL OR namespace = $2)))
            ORDER BY period DESC, namespace LIMIT $3
        )
        SELECT {COLUMNS} FROM (
            SELECT namespace, period, period_end, store_epoch, attempts,
                status, runner, token, started_at, finished_at, error
            FROM selected
            UNION ALL
            SELECT namespace, period, NULL, NULL, attempt,
                status, runner, token, started_at, finished_at, error
            FROM hallpass_job_attempts
            WHERE (job, namespace, period) IN (SELECT job, namespace, period FROM selected)
        ) attempt ORDER BY period DESC, namespace, attempts"
    );
    let rows = table::with_timeout(pool, async {
        let mut connection = pool.acquire().await?;
        let mut tx = table::begin(&mut connection).await?;
        let query = table::query(AssertSqlSafe(sql)).bind(job).bind(namespace);
        let rows = query.bind(i64::from(limit)).fetch_all(&mut *tx).await?;
        tx.commit().await?;
        Ok(rows)
    });
    let mut runs = Vec::<Run>::new();
    for row in rows.await? {
        let mut run = decode_run(&row)?;
        let is_same_run = |it: &mut Run| it.period == run.period && it.namespace == run.namespace;
        if let Some(earlier) = runs.pop_if(is_same_run) {
            run.history.splice(..0, earlier.history);
        }
        runs.push(run);
    }
    Ok(runs)
}

/// Returns the newest run that counts for `namespace`. Its `history` has only the latest attempt.
pub(super) async fn read_newest(
    db: &mut PgConnection,
    namespace: &str,
    job: &str,
) -> Result<Option<Run>, Error> {
    select_newest(db, namespace, job, "").await
}

/// As [`read_newest`], and locks the row until the transaction ends.
pub(super) async fn lock_newest(
    db: &mut PgConnection,
    namespace: &str,
    job: &str,
) -> Result<Option<Run>, Error> {
    select_newest(db, namespace, job, "FOR NO KEY UPDATE").await
}

async fn select_newest(
    db: &mut PgConnection,
    namespace: &str,
    job: &str,
    locking_clause: &'static str,
) -> Result<Option<Run>, Error> {
    let sql = format!(
        "SELECT {COLUMNS} FROM unnest(ARRAY[$2, '']) candidate, LATERAL (
            SELECT * FROM hallpass_job_runs WHERE job = $1 AND namespace = candidate
            ORDER BY period DESC LIMIT 1 {locking_clause}
        ) run ORDER BY period DESC, namespace DESC LIMIT 1"
    );
    let query = table::query(AssertSqlSafe(sql)).bind(job).bind(namespace);
    let row = query.fetch_optional(db).await?;
    row.as_ref().map(decode_run).transpose()
}

fn decode_run(row: &PgRow) -> Result<Run, Error> {
    let attempt = AttemptRecord {
        number: row.try_get::<i32, _>("attempts")? as u32,
        status: Status::from_row(row)?,
        runner: row.try_get("runner")?,
        token: row.try_get::<i64, _>("token")? as u64,
        started_at: table::to_timestamp(row.try_get("started_seconds")?)?,
        finished_at: table::get_optional_timestamp(row, "finished_seconds")?,
        error: row.try_get("error")?,
    };
    let namespace: String = row.try_get("namespace")?;
    Ok(Run {
        namespace: (!namespace.is_empty()).then_some(namespace),
        period: table::to_timestamp(row.try_get("period_start_seconds")?)?,
        period_end: table::get_optional_timestamp(row, "period_end_seconds")?,
        store_epoch: row.try_get("store_epoch")?,
        status: attempt.status,
        attempts: attempt.number,
        runner: attempt.runner.clone(),
        token: attempt.token,
        started_at: attempt.started_at,
        finished_at: attempt.finished_at,
        error: attempt.error.clone(),
        history: vec![attempt],
    })
}

/// Deletes the runs of all jobs that ended more than `age` ago. Returns the number of deleted runs.
///
/// Any `age` is safe: each job keeps its newest row in each namespace, which prevents earlier
/// periods from starting.
pub async fn prune(pool: &PgPool, age: Duration) -> Result<u64, Error> {
    let sql = "DELETE FROM hallpass_job_runs run
        WHERE extract(epoch FROM now() - finished_at) > $1
        AND period < (
            SELECT max(period) FROM hallpass_job_runs
            WHERE job = run.job AND namespace = run.namespace)";
    let mut connection = table::acquire_writable(pool).await?;
    let mut tx = table::begin(&mut connection).await?;
    let query = table::query(sql).bind(age.as_secs_f64());
    let deleted = query.execute(&mut *tx).await?.rows_affected();
    tx.commit().await?;
    Ok(deleted)
}
