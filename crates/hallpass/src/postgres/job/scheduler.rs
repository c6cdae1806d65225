//! The loop that starts an attempt in each period of a schedule.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::Timestamp;
use sqlx::PgPool;
use tokio::time::sleep;

use super::decision::StartDecision;
use super::schedule::duration_between;
use super::{Claim, Error, Job, Run, Skip};
use crate::{Locks, postgres};

/// The database's clock is read at least this often, because it may be set or the host suspended.
const MAX_SLEEP: Duration = Duration::from_secs(60);
/// The minimum wait for the lock, which is long enough to distinguish contention from an outage.
const MIN_LOCK_WAIT: Duration = Duration::from_millis(100);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(MIN_RETRY_DELAY)
    .with_max_delay(MAX_RETRY_DELAY)
    .without_max_times();

/// Yields the attempts that this replica starts.
///
/// Only the current period is started, however late. Missed periods are skipped. A cron job that is
/// new, or whose expression has changed, waits for its next scheduled time.
#[derive(Debug)]
pub struct Scheduler {
    job: Job,
    locks: Locks,
    pool: PgPool,
    /// The database's time at the first query.
    started_at: Option<Timestamp>,
}

impl Job {
    /// The loop of [`run_forever`](Self::run_forever), for a caller that stops between attempts or
    /// supervises the work itself.
    pub fn scheduler(&self, locks: &Locks, pool: &PgPool) -> Scheduler {
        Scheduler {
            job: self.clone(),
            locks: locks.clone(),
            pool: pool.clone(),
            started_at: None,
        }
    }
}

impl Scheduler {
    /// Waits until this replica starts an attempt. Transient errors are passed to `warn` and
    /// retried with exponential backoff. Fails on invalid settings, a closed client or pool, or
    /// tables or privileges that are missing at the first query.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future just as an attempt starts abandons that attempt.
    pub async fn next(&mut self, mut warn: impl FnMut(&Error)) -> Result<Claim, Error> {
        let mut delays = BACKOFF.build();
        loop {
            match self.try_claim(&mut warn).await {
                Ok(Some(claim)) => return Ok(claim),
                Ok(None) | Err(Error::Lock(crate::Error::Timeout(_))) => delays = BACKOFF.build(),
                Err(error) if self.is_transient(&error) => {
                    warn(&error);
                    sleep(delays.next().unwrap_or(MAX_RETRY_DELAY)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn is_transient(&self, error: &Error) -> bool {
        match error {
            Error::Lock(crate::Error::Unavailable(_) | crate::Error::Lost(_)) => true,
            Error::TakenOver | Error::OtherStore { .. } => true,
            Error::Database(_) if self.pool.is_closed() => false,
            Error::Database(error) => self.started_at.is_some() || !is_schema_error(error),
            _ => false,
        }
    }

    async fn try_claim(&mut self, warn: impl FnMut(&Error)) -> Result<Option<Claim>, Error> {
        let job = &self.job;
        let (now, newest) = job.read_state(&self.locks, &self.pool).await?;
        let started_at = *self.started_at.get_or_insert(now);
        let period = job.schedule.period_at(now)?;
        let time_left = duration_between(now, period.end).min(MAX_SLEEP);
        // A time before this scheduler began was missed only if the schedule was in use then.
        let is_in_use = |run: &Run| run.period == period.start || job.has_same_schedule(run);
        let is_new_schedule = job.schedule.is_cron() && !newest.as_ref().is_some_and(is_in_use);
        match job.decide(period, now, newest.as_ref()) {
            StartDecision::Start { .. } if !is_new_schedule || period.start >= started_at => {
                let wait = time_left.max(MIN_LOCK_WAIT);
                match job
                    .lock_and_start(&self.locks, &self.pool, period, wait, warn)
                    .await?
                {
                    Ok(claim) => return Ok(Some(claim)),
                    // `decide` cannot see this case, so it would return `Start` again at once.
                    Err(StartDecision::Skip(Skip::OtherStore)) => {
                        sleep(time_left.min(MAX_RETRY_DELAY)).await
                    }
                    Err(_) => {}
                }
            }
            StartDecision::RetryIn(delay) => sleep(delay.min(time_left)).await,
            _ => sleep(time_left).await,
        }
        Ok(None)
    }
}

/// Whether a table, a column or a privilege is missing (SQLSTATE class 42).
fn is_schema_error(error: &postgres::Error) -> bool {
    match error {
        postgres::Error::NotMigrated(_) => true,
        postgres::Error::Database(sqlx::Error::Database(error)) => {
            error.code().is_some_and(|code| code.starts_with("42"))
        }
        _ => false,
    }
}
