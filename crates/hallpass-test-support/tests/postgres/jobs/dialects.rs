//! Expressions copied from crontab, Spring and Quartz.

use hallpass::postgres::job::Schedule;

use super::periods::assert_starts;

#[test]
fn accepted_expressions_run_on_the_days_of_their_dialect() {
    // 2026-01-01 is a Thursday.
    for (expression, dates) in [
        ("0 9 */2 * 1", "01-05 01-19 02-09"),
        ("0 9 1-7 * */7", "01-04 02-01"),
        ("0 9 1-31/10 * 1", "01-01 01-05 01-11"),
        ("0 9 * * */2", "01-01 01-03 01-04 01-06"),
        ("0 0 9 * * 1-5", "01-01 01-02 01-05"),
        ("0 0 9 ? * MON-FRI", "01-01 01-02 01-05"),
        ("0 0 9 ? * FRI-MON", "01-02 01-03 01-04 01-05 01-09"),
        ("0 0 9 * * SAT-SUN", "01-03 01-04 01-10"),
        ("0 0 9 1-7 * +MON", "01-05 02-02"),
        ("0 0 9 */2 * MON", "01-05 01-19"),
        ("0 0 9 ? * FRI#3", "01-16 02-20"),
        ("0 0 9 * * 5L", "01-30 02-27"),
        ("0 0 9 L * ?", "01-31 02-28"),
        ("0 0 9 LW * ?", "01-30 02-27"),
        ("0 0 9 15W * ?", "01-15 02-16"),
        ("0 0 9 1 */3 ?", "01-01 04-01"),
    ] {
        let starts = dates.split(' ').map(|date| format!("2026-{date}T09:00Z"));
        let starts = Vec::from_iter(starts);
        let starts = Vec::from_iter(starts.iter().map(String::as_str));
        let schedule = Schedule::cron(expression).expect(expression);
        assert_starts(&schedule, "2026-01-01T00:00Z", &starts);
    }
}

#[test]
fn ambiguous_expressions_are_rejected_with_valid_spellings() {
    for (expression, spellings) in [
        (
            "0 0 9 ? * 2-6",
            &["0 0 9 ? * MON-FRI", "0 0 9 ? * TUE-SAT"][..],
        ),
        ("0 0 9 1-7 * MON", &["0 0 9 1-7 * +MON", "0 9 1-7 * MON"]),
        ("0 0 9 ? * 6#3", &["0 0 9 ? * FRI#3", "0 0 9 ? * SAT#3"]),
        ("0 0 9 ? * 6L", &["0 0 9 ? * FRIL", "0 0 9 ? * SATL"]),
        ("0 0 9 ? * 1", &["0 0 9 ? * SUN", "0 0 9 ? * MON"]),
        (
            "0 0 9 * * */3",
            &["0 0 9 * * SUN-MON,THU", "0 0 9 * * SUN,WED,SAT"],
        ),
        ("0 0 9 * * MON/2", &["0 0 9 * * MON,WED,FRI"]),
        ("0 0 9 * * SUN-SUN", &["0 0 9 * * SUN-SAT", "0 0 9 * * SUN"]),
        ("0 0 9 ? * 2-6 *", &["0 0 9 ? * MON-FRI"]),
        ("0 22-2 * nov-feb *", &["0 22-23,0-2 * 11-12,1-2 *"]),
        ("0 0 22-4/3 * * ?", &["0 0 22,1,4 * * ?"]),
        ("0 9 * * fri-mon", &["0 9 * * SUN-MON,FRI-SAT"]),
    ] {
        let message = Schedule::cron(expression).unwrap_err().to_string();
        for spelling in spellings {
            assert!(message.contains(&format!("{spelling:?}")), "{message}");
            Schedule::cron(spelling).expect(spelling);
        }
    }
    for (expression, cause) in [
        ("0 0 9 31W * ?", "write LW"),
        ("0 0 9 L-3 * ?", "offset"),
        ("0 9 ? * MON *", "bad schedule"),
    ] {
        let message = Schedule::cron(expression).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn five_fields_without_a_leading_wildcard_run_once_in_a_repeated_hour() {
    let schedule = Schedule::cron("30 0-23/2 * * *").unwrap();
    let schedule = schedule.in_zone("Europe/Berlin").unwrap();
    let starts = ["2026-10-25T00:30Z", "2026-10-25T03:30Z"];
    assert_starts(&schedule, "2026-10-24T23:00Z", &starts);
}
