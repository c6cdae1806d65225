//! Dividing time into periods. Nothing here reads a clock.

use std::time::Duration;

use croner::Cron;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan, civil};

use super::Error;
use super::expression::parse_expression;

const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(3660 * 86_400);
const DAY_MILLIS: i64 = 86_400_000;
/// Days count from a Monday, so that weeks begin on one.
const FIRST_DAY: civil::Date = civil::date(1970, 1, 5);
/// Cron triggers on whole minutes, so a period boundary is at most this far from a trigger.
const MAX_EARLY_TRIGGER_WINDOW: Duration = Duration::from_secs(30);

/// When a job's periods begin. Each lasts until the next.
#[derive(Clone, Debug)]
pub struct Schedule {
    rule: ScheduleRule,
    zone: TimeZone,
}

#[derive(Clone, Debug)]
enum ScheduleRule {
    Cron(Box<Cron>),
    Days(i64),
    Millis(i64),
}

/// The interval between two consecutive scheduled times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    /// When it begins, which is also its key in the table.
    pub start: Timestamp,
    /// When the next one begins.
    pub end: Timestamp,
}

impl Period {
    /// A trigger at most this long before the end is early for the next period.
    pub(super) fn get_early_trigger_window(self) -> Duration {
        (duration_between(self.start, self.end) / 4).min(MAX_EARLY_TRIGGER_WINDOW)
    }
}

impl Schedule {
    /// Parses five fields as Vixie cron does, six with the seconds first, or a name such as
    /// `@daily`.
    ///
    /// If Spring, Quartz and crontab would run six fields on different days, the error gives the
    /// unambiguous spellings.
    pub fn cron(expression: &str) -> Result<Self, Error> {
        let invalid =
            |reason: &str| Error::Invalid(format!("bad schedule {expression:?}: {reason}"));
        let cron = parse_expression(expression);
        let cron = cron.map_err(|reason| invalid(&reason.replace(char::is_control, " ")))?;
        cron.find_next_occurrence(&FIRST_DAY.at(0, 0, 0, 0), true)
            .map_err(|_| invalid("no date matches it"))?;
        Ok(Self::in_utc(ScheduleRule::Cron(cron.into())))
    }

    /// Periods of one length, counted from 1970. Whole days begin at midnight in the zone.
    pub fn every(interval: Duration) -> Result<Self, Error> {
        if !(MIN_INTERVAL..=MAX_INTERVAL).contains(&interval) {
            let interval = humantime::format_duration(interval);
            let message = format!("bad interval {interval}: it must be from 100ms to 10 years");
            return Err(Error::Invalid(message));
        }
        Ok(Self::in_utc(match interval.as_millis() as i64 {
            millis if millis % DAY_MILLIS == 0 => ScheduleRule::Days(millis / DAY_MILLIS),
            millis => ScheduleRule::Millis(millis),
        }))
    }

    fn in_utc(rule: ScheduleRule) -> Self {
        let zone = TimeZone::UTC;
        Self { rule, zone }
    }

    /// Uses the local time of an IANA time zone, such as `Europe/Berlin`, instead of UTC.
    ///
    /// An interval that is not whole days does not depend on local time, so it rejects any zone but
    /// UTC.
    pub fn in_zone(self, name: &str) -> Result<Self, Error> {
        let zone = TimeZone::get(name).map_err(|_| {
            Error::Invalid(format!(
                "unknown time zone {name:?}: use a name such as Europe/Berlin, \
                 and check that tzdata is installed"
            ))
        })?;
        if matches!(self.rule, ScheduleRule::Millis(_))
            && !matches!(zone.iana_name(), Some("UTC" | "Etc/UTC"))
        {
            return Err(Error::Invalid(format!(
                "the time zone {name:?} cannot apply to an interval that is not whole days: \
                 leave the zone out, or use a cron expression"
            )));
        }
        Ok(Self { zone, ..self })
    }

    /// The period that `time` falls in.
    pub fn period_at(&self, time: Timestamp) -> Result<Period, Error> {
        let bounds = || {
            Some(match self.rule {
                ScheduleRule::Cron(ref cron) => {
                    let second = Timestamp::from_second(time.as_second()).ok()?;
                    let local = second.to_zoned_datetime(self.zone.clone());
                    let start = cron.find_previous_occurrence(&local, true).ok()?;
                    let end = cron.find_next_occurrence(&local, false).ok()?;
                    (start.timestamp(), end.timestamp())
                }
                ScheduleRule::Days(days) => {
                    let today = time.to_zoned_datetime(self.zone.clone()).date();
                    let count = today.duration_since(FIRST_DAY).as_hours() / 24;
                    let first = count - count.rem_euclid(days);
                    let midnight = |count: i64| {
                        let date = FIRST_DAY.checked_add(count.days()).ok()?;
                        Some(date.to_zoned_datetime(self.zone.clone()).ok()?.timestamp())
                    };
                    (midnight(first)?, midnight(first + days)?)
                }
                ScheduleRule::Millis(length) => {
                    let start = time.as_millisecond().div_euclid(length) * length;
                    let at = |millis| Timestamp::from_millisecond(millis).ok();
                    (at(start)?, at(start + length)?)
                }
            })
        };
        let period = bounds().map(|(start, end)| Period { start, end });
        period.ok_or_else(|| Error::Invalid(format!("the schedule has no period at {time}")))
    }

    /// The period that a trigger at `time` is meant for. A trigger counts as early for the next
    /// period if it precedes it by at most 30 s and at most a quarter of the current period.
    pub fn period_for_trigger(&self, time: Timestamp) -> Result<Period, Error> {
        let period = self.period_at(time)?;
        match duration_between(time, period.end) <= period.get_early_trigger_window() {
            true => self.period_at(period.end),
            false => Ok(period),
        }
    }

    /// Whether a trigger at the host's local time of `time` would fall in another period under one
    /// of the UTC offsets that the host's zone has in the next year. If so, a daily trigger from
    /// the host's cron hits one period twice and misses another when the offset changes.
    ///
    /// It is false unless the interval is whole days.
    #[doc(hidden)]
    pub fn depends_on_host_offset(&self, time: Timestamp) -> bool {
        if !matches!(self.rule, ScheduleRule::Days(_)) {
            return false;
        }
        let host_zone = TimeZone::system();
        let local_time = host_zone.to_offset(time).to_datetime(time);
        let get_period = |time| self.period_for_trigger(time).ok();
        (1..=52_i64)
            .filter_map(|weeks| time.checked_add((weeks * 7 * 24).hours()).ok())
            .filter_map(|later| host_zone.to_offset(later).to_timestamp(local_time).ok())
            .any(|shifted| get_period(shifted) != get_period(time))
    }

    /// Formats `time` in the schedule's zone, such as `Mon 2026-01-05 09:00:00 CET`.
    pub fn format_time(&self, time: Timestamp) -> String {
        let local = time.to_zoned_datetime(self.zone.clone());
        local.strftime("%a %Y-%m-%d %H:%M:%S %Z").to_string()
    }

    pub(super) fn is_cron(&self) -> bool {
        matches!(self.rule, ScheduleRule::Cron(_))
    }
}

/// Returns the time from `from` to `to`, or zero if `to` is earlier.
pub(super) fn duration_between(from: Timestamp, to: Timestamp) -> Duration {
    from.duration_until(to).try_into().unwrap_or_default()
}
