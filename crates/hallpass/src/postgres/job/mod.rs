//! Jobs that run once in each period, however many replicas run them.
//!
//! A *runner* is a process that runs the job. A lock selects one runner and keeps attempts from
//! overlapping. One row for each period, in `hallpass_job_runs`, records whether the period still
//! needs an attempt. Only the database's clock is read.
//!
//! ```no_run
//! # async fn send_report() -> std::io::Result<()> { Ok(()) }
//! # async fn example(locks: hallpass::Locks, pool: sqlx::PgPool)
//! # -> Result<(), hallpass::postgres::job::Error> {
//! use hallpass::postgres::job::{Job, Schedule};
//!
//! let schedule = Schedule::cron("30 2 * * mon-fri")?.in_zone("Europe/Berlin")?;
//! let job = Job::new("report", schedule)?;
//! match job.run_forever(&locks, &pool, |_attempt| send_report()).await? {}
//! # }
//! ```

mod attempt;
mod claim;
mod decision;
mod expression;
mod heartbeat;
mod history;
mod schedule;
mod scheduler;
mod start;
mod table;
mod transaction;
mod weekdays;

use std::fmt::Display;
use std::time::Duration;

pub use jiff::Timestamp;
use sqlx::PgPool;

pub use self::attempt::{Attempt, AttemptOutcome, Claim};
pub use self::claim::{ClaimOutcome, Skip};
pub use self::history::{AttemptRecord, Run, Status, list_runs_in_namespace, prune, runs};
pub use self::schedule::{Period, Schedule};
pub use self::scheduler::Scheduler;
pub use self::transaction::Transaction;
use crate::Locks;

const LOCK_PREFIX: &str = "hallpass:job:";
const MAX_NAME_BYTES: usize = 256;

/// Why a job was not run, or its result was not recorded. Work that fails is
/// [`AttemptOutcome::Failed`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name, schedule or time zone is invalid.
    #[error("{0}")]
    Invalid(String),
    /// The job's lock was not acquired, or was lost.
    #[error(transparent)]
    Lock(#[from] crate::Error),
    /// The database failed.
    #[error(transparent)]
    Database(#[from] super::Error),
    /// This runner lost its lock, and another runner has taken over.
    #[error("another runner has taken the job over, so this attempt does not count")]
    TakenOver,
    /// The job is running under a lock from another store, so this runner started nothing.
    #[error(
        "the job is running on {runner:?} under another lock store; \
         give all its runners the same store, or give unrelated jobs different namespaces"
    )]
    OtherStore {
        /// That runner, as `HOST:PID`.
        runner: String,
    },
    /// Another schema of the database records this job's runs, so this runner started nothing.
    #[error(
        "the job's runs are recorded in the schema {schema:?}; put that schema first in the \
         search_path of all its runners, or give unrelated jobs different namespaces"
    )]
    OtherSchema {
        /// That schema.
        schema: String,
    },
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error.into())
    }
}

/// A name, a schedule and a retry policy. All replicas should use the same values.
#[derive(Clone, Debug)]
pub struct Job {
    name: String,
    schedule: Schedule,
    max_attempts: u32,
    retry_delay: Duration,
    wait: Duration,
}

impl Job {
    /// The default of [`max_attempts`](Self::max_attempts).
    pub const MAX_ATTEMPTS: u32 = 1;
    /// The default of [`retry_delay`](Self::retry_delay).
    pub const RETRY_DELAY: Duration = Duration::from_secs(10);

    /// A job whose lock is `hallpass:job:NAME`. The name has 1 to 256 bytes. Jobs with one name
    /// in different namespaces are independent.
    pub fn new(name: impl Into<String>, schedule: Schedule) -> Result<Self, Error> {
        let name = name.into();
        check_name(&name)?;
        Ok(Self {
            name,
            schedule,
            max_attempts: Self::MAX_ATTEMPTS,
            retry_delay: Self::RETRY_DELAY,
            wait: Duration::MAX,
        })
    }

    /// The maximum number of attempts for each period, including crashed ones. The first attempt is
    /// always made. Raise it only for work that is safe to repeat after a partial run.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// How long after a failure [`run_forever`](Self::run_forever) tries the period again, if
    /// [`max_attempts`](Self::max_attempts) allows it.
    pub fn retry_delay(mut self, delay: Duration) -> Self {
        self.retry_delay = delay;
        self
    }

    /// How long [`run_due`](Self::run_due) waits for another runner: by default, and at most,
    /// until the period ends. Then it fails with [`Timeout`](crate::Error::Timeout).
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// Makes one attempt at the period that is due, unless it has succeeded or used its attempts.
    /// This is for an external trigger, such as cron; see [`Schedule::period_for_trigger`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is like a crash: the attempt is abandoned.
    pub async fn run_due<T, E: Display, F: Future<Output = Result<T, E>>>(
        &self,
        locks: &Locks,
        pool: &PgPool,
        work: impl FnOnce(Attempt) -> F,
    ) -> Result<ClaimOutcome<AttemptOutcome<T>>, Error> {
        Ok(match self.claim_due(locks, pool).await? {
            ClaimOutcome::Started(claim) => ClaimOutcome::Started(claim.run(work).await?),
            ClaimOutcome::Skipped(period, reason) => ClaimOutcome::Skipped(period, reason),
        })
    }

    /// Runs every period, and logs and retries failures and outages. Returns only on an error that
    /// is not transient. See [`Scheduler`] for missed periods.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future during an attempt is like a crash: the attempt is abandoned.
    pub async fn run_forever<T, E: Display, F: Future<Output = Result<T, E>>>(
        &self,
        locks: &Locks,
        pool: &PgPool,
        mut work: impl FnMut(Attempt) -> F,
    ) -> Result<!, Error> {
        let mut scheduler = self.scheduler(locks, pool);
        let warn = |error: &Error| self.log_warning(error);
        loop {
            let claim = scheduler.next(warn).await?;
            if let Err(error) = claim.run(&mut work).await {
                warn(&error);
            }
        }
    }

    fn log_warning(&self, error: &Error) {
        tracing::warn!(job = ?self.name, %error, "the job is delayed");
    }

    fn format_lock_name(&self) -> String {
        format!("{LOCK_PREFIX}{}", self.name)
    }
}

fn check_name(name: &str) -> Result<(), Error> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains('\0') {
        return Ok(());
    }
    let message = format!("a job's name must have 1 to {MAX_NAME_BYTES} bytes, and no NUL");
    Err(Error::Invalid(message))
}
