//! The transaction that starts an attempt, under the job's lock.

use sqlx::postgres::PgDatabaseError;
use sqlx::{PgConnection, PgPool};

use super::decision::StartDecision;
use super::{Error, Job, Period, Run, Skip, Status, heartbeat, history, table};
use crate::Held;

/// Raised by the trigger `hallpass_register_job`.
const REGISTERED_IN_OTHER_SCHEMA: &str = "HP101";

pub struct AttemptStarter<'a> {
    job: &'a Job,
    held: &'a Held,
    namespace: &'a str,
    store_epoch: i64,
    /// Whether this starter has sent the `COMMIT` of a new attempt.
    commit_sent: bool,
}

impl<'a> AttemptStarter<'a> {
    pub fn new(job: &'a Job, held: &'a Held) -> Self {
        Self {
            job,
            held,
            namespace: &held.client.settings().namespace,
            store_epoch: held.lease().epoch().0 as i64,
            commit_sent: false,
        }
    }

    /// Records a new attempt if `period` needs one. A `COMMIT` with no response is resolved here,
    /// since it could otherwise use up the period's only attempt before the work has run.
    pub async fn start(
        mut self,
        pool: &PgPool,
        period: Period,
        warn: impl FnMut(&Error),
    ) -> Result<StartDecision, Error> {
        let mut retry = table::WriteRetry::new(warn);
        loop {
            match table::with_timeout(pool, self.run_transaction(pool, period)).await {
                Err(error) if self.commit_sent => retry.wait_after(error).await?,
                result => return result,
            }
        }
    }

    async fn run_transaction(
        &mut self,
        pool: &PgPool,
        period: Period,
    ) -> Result<StartDecision, Error> {
        let mut connection = table::acquire_writable(pool).await?;
        let mut tx = table::begin(&mut connection).await?;
        // Starts are serialized. So a runner that still holds the job's lock after this has no
        // successor yet, and a running row from its store is a predecessor's.
        let sql = "SELECT pg_advisory_xact_lock(hashtextextended($1, 0))";
        let query = table::query(sql).bind(self.job.format_lock_name());
        query.execute(&mut *tx).await?;
        if let Some(loss) = self.held.get_loss() {
            return Err(crate::Error::Lost(loss).into());
        }

        let mut newest = history::lock_newest(&mut tx, self.namespace, &self.job.name).await?;
        if let Some(run) = newest.as_mut().filter(|run| run.status == Status::Running) {
            if self.commit_sent && self.is_same_store(run) && run.token == self.held.token() {
                let (start, end) = (run.period, run.period_end.unwrap_or(period.end));
                let (period, attempt) = (Period { start, end }, run.attempts);
                tx.commit().await?;
                return Ok(StartDecision::Start { period, attempt });
            }
            if run.period >= period.end {
                return Ok(StartDecision::Skip(Skip::Superseded));
            }
            self.abandon_run(&mut tx, run).await?;
        }

        let now = table::read_clock(&mut tx).await?;
        let mut decision = self.job.decide(period, now, newest.as_ref());
        if let StartDecision::Start { period, attempt } = decision {
            let previous = newest.filter(|run| run.period == period.start);
            if previous.as_ref().is_none_or(|run| self.may_retry(run)) {
                self.insert_attempt(&mut tx, period, attempt, previous.as_ref())
                    .await?;
                self.commit_sent = true;
            } else {
                decision = StartDecision::Skip(Skip::OtherStore);
            }
        }
        tx.commit().await?;
        Ok(decision)
    }

    fn is_same_store(&self, run: &Run) -> bool {
        run.store_epoch == Some(self.store_epoch)
    }

    /// A runner that recorded a failure after losing its lock has stopped, and its store may have
    /// a new epoch. In all other cases only the lock shows that the previous attempt has stopped.
    fn may_retry(&self, run: &Run) -> bool {
        self.is_same_store(run) || (run.store_epoch.is_none() && run.status == Status::Failed)
    }

    async fn abandon_run(&self, db: &mut PgConnection, run: &mut Run) -> Result<(), Error> {
        if self.is_same_store(run) {
            // Rejects a stale runner whose monotonic clock was paused.
            if run.token > self.held.token() {
                return Err(Error::TakenOver);
            }
        } else if heartbeat::is_alive(db, self.namespace, &self.job.name).await? {
            let runner = run.runner.clone();
            return Err(Error::OtherStore { runner });
        }
        let sql = "UPDATE hallpass_job_runs
            SET status = 'abandoned', finished_at = clock_timestamp(),
                error = 'the runner crashed or lost its lock'
            WHERE job = $1 AND namespace = $2 AND period = $3::timestamptz";
        table::query(sql)
            .bind(&self.job.name)
            .bind(run.namespace.as_deref().unwrap_or_default())
            .bind(run.period.to_string())
            .execute(db)
            .await?;
        run.status = Status::Abandoned;
        Ok(())
    }

    /// Moves `previous` to `hallpass_job_attempts`, and records the new attempt and its heartbeat.
    async fn insert_attempt(
        &self,
        db: &mut PgConnection,
        period: Period,
        attempt: u32,
        previous: Option<&Run>,
    ) -> Result<(), Error> {
        // All parts of the statement read the snapshot from before it.
        let sql = "WITH archived AS (
                INSERT INTO hallpass_job_attempts (job, namespace, period, attempt, status, runner,
                    token, started_at, finished_at, error)
                SELECT job, $2, period, attempts, status, runner,
                    token, started_at, finished_at, error
                FROM hallpass_job_runs
                WHERE job = $1 AND namespace = $10 AND period = $3::timestamptz
            ), started AS (
                INSERT INTO hallpass_job_runs (job, namespace, period, period_end, status, attempts,
                    runner, token, store_epoch, started_at)
                VALUES ($1, $2, $3::timestamptz, $4::timestamptz, 'running', $5,
                    $6, $7, $8, clock_timestamp())
                ON CONFLICT (job, namespace, period) DO UPDATE
                SET status = 'running', attempts = $5, runner = $6, token = $7, store_epoch = $8,
                    started_at = excluded.started_at, finished_at = NULL, error = NULL
            )
            INSERT INTO hallpass_jobs (job, namespace, period, token, heartbeat_expires_at)
            VALUES ($1, $2, $3::timestamptz, $7, clock_timestamp() + make_interval(secs => $9))
            ON CONFLICT (job, namespace) DO UPDATE
            SET period = excluded.period, token = $7,
                heartbeat_expires_at = excluded.heartbeat_expires_at";
        let host = gethostname::gethostname();
        let query = table::query(sql)
            .bind(&self.job.name)
            .bind(self.namespace)
            .bind(period.start.to_string())
            .bind(period.end.to_string())
            .bind(attempt as i32)
            .bind(format!("{}:{}", host.display(), std::process::id()))
            .bind(self.held.token() as i64)
            .bind(self.store_epoch)
            .bind(heartbeat::get_lifetime(self.held).as_secs_f64())
            .bind(previous.map(|run| run.namespace.as_deref().unwrap_or_default()));
        query.execute(db).await.map(drop).map_err(convert_error)
    }
}

fn convert_error(error: sqlx::Error) -> Error {
    let schema = (error.as_database_error())
        .and_then(|error| error.try_downcast_ref::<PgDatabaseError>())
        .filter(|error| error.code() == REGISTERED_IN_OTHER_SCHEMA)
        .and_then(|error| error.schema().map(String::from));
    schema.map_or_else(|| error.into(), |schema| Error::OtherSchema { schema })
}
