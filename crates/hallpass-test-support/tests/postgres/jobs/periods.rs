//! Schedules, with the current time as a parameter.

use std::collections::BTreeSet;
use std::time::Duration;

use hallpass::postgres::job::{Schedule, Timestamp};

fn parse_time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

/// Checks the next periods after `from`, and that `period_at` maps each time within a period to
/// that period.
#[track_caller]
pub fn assert_starts(schedule: &Schedule, from: &str, starts: &[&str]) {
    let mut period = schedule.period_at(parse_time(from)).unwrap();
    for start in starts {
        period = schedule.period_at(period.end).unwrap();
        assert_eq!(period.start, parse_time(start), "{schedule:?}");
        let length = period.start.duration_until(period.end);
        let inside = (0..97).map(|part| period.start + length * part / 97);
        for time in inside.chain([period.end - Duration::from_micros(1)]) {
            assert_eq!(schedule.period_at(time).unwrap(), period, "{time}");
        }
    }
}

#[test]
fn cron_accepts_common_spellings() {
    for (expression, next) in [
        ("*/15 * * * *", "2026-01-01T00:15Z"),
        ("*/10 * * * * *", "2026-01-01T00:00:10Z"),
        (" 05  09 * *\tMon-wed ", "2026-01-05T09:05Z"),
        ("0 0 1 feb,AUG *", "2026-02-01T00:00Z"),
        ("0 0 * * 7", "2026-01-04T00:00Z"),
        ("0 0 * * 0", "2026-01-04T00:00Z"),
        ("0 0 * * sat-sun", "2026-01-03T00:00Z"),
        ("0 0 13 * fri", "2026-01-02T00:00Z"),
        ("5/20 * * * *", "2026-01-01T00:05Z"),
        ("0 0 * * MONDAY", "2026-01-05T00:00Z"),
        ("0 0 * * Saturday-sunday", "2026-01-03T00:00Z"),
        ("0 0 1 JULY,april *", "2026-04-01T00:00Z"),
        ("0 0 * september wednesday", "2026-09-02T00:00Z"),
        ("@daily", "2026-01-02T00:00Z"),
        ("@Hourly", "2026-01-01T01:00Z"),
    ] {
        assert_starts(
            &Schedule::cron(expression).unwrap(),
            "2026-01-01T00:00Z",
            &[next],
        );
    }
}

#[test]
fn daylight_saving_neither_skips_nor_doubles() {
    let berlin = |expression| {
        Schedule::cron(expression)
            .unwrap()
            .in_zone("Europe/Berlin")
            .unwrap()
    };
    let (spring, autumn) = ("2026-03-28T22:00Z", "2026-10-24T22:00Z");
    assert_starts(
        &berlin("30 2 * * *"),
        spring,
        &["2026-03-29T01:00Z", "2026-03-30T00:30Z"],
    );
    assert_starts(
        &berlin("30 2 * * *"),
        autumn,
        &["2026-10-25T00:30Z", "2026-10-26T01:30Z"],
    );
    assert_starts(
        &berlin("30 2,14 * * *"),
        autumn,
        &["2026-10-25T00:30Z", "2026-10-25T13:30Z"],
    );
    let hours = [
        "2026-10-25T00:00Z",
        "2026-10-25T01:00Z",
        "2026-10-25T02:00Z",
    ];
    assert_starts(&berlin("@hourly"), "2026-10-24T23:30Z", &hours);
    let daily = Schedule::every(Duration::from_secs(86_400)).unwrap();
    let midnights = ["2026-03-28T23:00Z", "2026-03-29T22:00Z"];
    assert_starts(&daily.in_zone("Europe/Berlin").unwrap(), spring, &midnights);
}

#[test]
fn early_and_late_triggers_find_their_period_at_any_minute() {
    for (every, jitter) in [(60, 14), (3600, 29), (86_400, 29)] {
        let schedule = Schedule::every(Duration::from_secs(every as u64)).unwrap();
        for minute in (0..every).step_by(60) {
            let ticks = (0..20).map(|tick| 1_767_225_600 + minute + tick * every);
            let periods = ticks.map(|tick| {
                let [early, late] = [tick - jitter, tick + jitter].map(|second| {
                    schedule
                        .period_for_trigger(Timestamp::from_second(second).unwrap())
                        .unwrap()
                });
                assert_eq!(early, late);
                early.start
            });
            assert_eq!(periods.collect::<BTreeSet<_>>().len(), 20);
        }
    }
}

#[test]
fn an_interval_that_is_not_whole_days_rejects_a_zone() {
    for hours in [6, 36] {
        let schedule = Schedule::every(Duration::from_secs(hours * 3600)).unwrap();
        schedule.clone().in_zone("UTC").unwrap();
        let message = schedule.in_zone("Asia/Tokyo").unwrap_err().to_string();
        assert!(message.contains("not whole days"), "{message}");
    }
}
