//! Selects the runner of a period.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::PgPool;

use super::decision::StartDecision;
use super::schedule::duration_between;
use super::start::AttemptStarter;
use super::{Attempt, Claim, Error, Job, Period, Run, history, table};
use crate::Locks;

/// The result of [`Job::run_due`] and [`Job::claim_due`]: whether this runner started an attempt at
/// the period.
#[derive(Debug)]
#[must_use]
pub enum ClaimOutcome<T> {
    /// This runner started an attempt.
    Started(T),
    /// The period needed no attempt from this runner.
    Skipped(Period, Skip),
}

/// Why a period was not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Skip {
    /// It has succeeded.
    Done,
    /// It has used all its attempts.
    Exhausted,
    /// A later period has been started.
    Superseded,
    /// It has attempts left, but only for runners that share the lock store of the last attempt.
    OtherStore,
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Done => "it is already done",
            Self::Exhausted => "it has failed and has no attempts left",
            Self::Superseded => "a later period has been started",
            Self::OtherStore => {
                "its last attempt used another lock store, or the store has lost its data since"
            }
        })
    }
}

impl Job {
    /// Starts an attempt as [`run_due`](Self::run_due) does, for a caller that supervises the work
    /// itself.
    pub async fn claim_due(
        &self,
        locks: &Locks,
        pool: &PgPool,
    ) -> Result<ClaimOutcome<Claim>, Error> {
        let job = self.clone().retry_delay(Duration::ZERO);
        let (now, newest) = job.read_state(locks, pool).await?;
        let period = job.schedule.period_for_trigger(now)?;
        let wait = duration_between(now, period.end).min(job.wait);
        let warn = |error: &Error| self.log_warning(error);
        let mut outcome = Err(job.decide(period, now, newest.as_ref()));
        loop {
            outcome = match outcome {
                Ok(claim) => return Ok(ClaimOutcome::Started(claim)),
                Err(StartDecision::Skip(reason)) => {
                    return Ok(ClaimOutcome::Skipped(period, reason));
                }
                Err(_) => job.lock_and_start(locks, pool, period, wait, warn).await?,
            };
        }
    }

    /// Returns the database's time, and the job's newest run in the namespace of `locks`.
    pub(super) async fn read_state(
        &self,
        locks: &Locks,
        pool: &PgPool,
    ) -> Result<(Timestamp, Option<Run>), Error> {
        table::with_timeout(pool, async {
            let mut connection = table::acquire_writable(pool).await?;
            let mut tx = table::begin(&mut connection).await?;
            let namespace = &locks.client.settings().namespace;
            let newest = history::read_newest(&mut tx, namespace, &self.name).await?;
            let now = table::read_clock(&mut tx).await?;
            tx.commit().await?;
            Ok((now, newest))
        })
        .await
    }

    /// Acquires the lock, and starts an attempt if `period` still needs one.
    pub(super) async fn lock_and_start(
        &self,
        locks: &Locks,
        pool: &PgPool,
        period: Period,
        wait: Duration,
        warn: impl FnMut(&Error),
    ) -> Result<Result<Claim, StartDecision>, Error> {
        let request = locks
            .lock(self.format_lock_name())
            .label(period.start.to_string());
        let guard = request.wait(wait).await?;
        match AttemptStarter::new(self, guard.held())
            .start(pool, period, warn)
            .await?
        {
            StartDecision::Start { period, attempt } => {
                let attempt = Attempt::new(self, period, attempt, guard.held());
                Ok(Ok(Claim::new(attempt, guard, pool)))
            }
            decision => Ok(Err(decision)),
        }
    }
}
