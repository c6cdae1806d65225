//! Decides from a job's newest run whether a period needs an attempt. It does no I/O.

use std::time::Duration;

use jiff::Timestamp;

use super::schedule::duration_between;
use super::{Job, Period, Run, Skip, Status};

pub enum StartDecision {
    Start { period: Period, attempt: u32 },
    Skip(Skip),
    RetryIn(Duration),
}

impl Job {
    /// Returns `Start` for a running attempt, because only the lock shows whether its runner is
    /// alive.
    pub(super) fn decide(
        &self,
        period: Period,
        now: Timestamp,
        newest: Option<&Run>,
    ) -> StartDecision {
        let period = newest.map_or(period, |run| self.adjust_period(period, now, run));
        let Some(run) = newest.filter(|run| run.period >= period.start) else {
            return StartDecision::Start { period, attempt: 1 };
        };
        let since_end = duration_between(run.finished_at.unwrap_or(now), now);
        match run.status {
            _ if run.period > period.start => StartDecision::Skip(Skip::Superseded),
            Status::Succeeded => StartDecision::Skip(Skip::Done),
            Status::Failed | Status::Abandoned if run.attempts >= self.max_attempts => {
                StartDecision::Skip(Skip::Exhausted)
            }
            Status::Failed if since_end < self.retry_delay => {
                StartDecision::RetryIn(self.retry_delay - since_end)
            }
            _ => StartDecision::Start {
                period,
                attempt: run.attempts + 1,
            },
        }
    }

    /// Handles a changed interval or zone, where `newest` is a run of the previous schedule that
    /// started within `period`. Its period stays current until it ends. The remainder of `period`
    /// is then a period of its own, unless it is at most half as long.
    fn adjust_period(&self, period: Period, now: Timestamp, newest: &Run) -> Period {
        let Some(end) = newest.period_end.filter(|_| !self.schedule.is_cron()) else {
            return period;
        };
        let start = newest.period;
        let previous = Period { start, end };
        let overlaps = start < period.end && period.start < end;
        if !overlaps || start.max(newest.started_at) < period.start {
            return period;
        }
        let has_ended = duration_between(now, end) <= previous.get_early_trigger_window();
        match has_ended && duration_between(end, period.end) > duration_between(start, end) / 2 {
            true => Period {
                start: end,
                end: period.end,
            },
            false => previous,
        }
    }

    /// Whether `run` is for one of this schedule's periods.
    pub(super) fn has_same_schedule(&self, run: &Run) -> bool {
        self.schedule.period_at(run.period).is_ok_and(|period| {
            period.start == run.period && run.period_end.is_none_or(|end| end == period.end)
        })
    }
}
