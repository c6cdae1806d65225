//! The checker catches each kind of violation, and nothing else.

use std::ops::Range;
use std::time::Duration;

use hallpass_test_support::ViolationKind::{self, Overlap, ShortGracePeriod, TokenOrder};
use hallpass_test_support::{History, Hold};

fn build_exclusive_hold(token: u64, millis: Range<u64>) -> Hold {
    Hold {
        client: 0,
        name: "a".into(),
        is_shared: false,
        token,
        from: Duration::from_millis(millis.start),
        until: Duration::from_millis(millis.end),
        grace: Duration::ZERO,
    }
}

fn build_shared_hold(token: u64, millis: Range<u64>) -> Hold {
    let mut hold = build_exclusive_hold(token, millis);
    hold.is_shared = true;
    hold
}

fn mark_lost(mut hold: Hold) -> Hold {
    hold.grace = Duration::from_millis(10);
    hold
}

/// Holds are recorded as they end, so the checker gets them out of order.
fn find_violations<const N: usize>(holds: [Hold; N]) -> Vec<ViolationKind> {
    let holds = holds.into_iter().rev().collect();
    let violations = History { holds }.find_violations();
    violations.iter().map(|it| it.violation_kind).collect()
}

#[test]
fn sequential_holds_readers_and_other_names_pass() {
    let mut other_name = build_exclusive_hold(1, 0..90);
    other_name.name = "b".into();
    let holds = [
        mark_lost(build_exclusive_hold(2, 0..10)),
        build_shared_hold(4, 20..40),
        build_shared_hold(3, 25..30),
        build_shared_hold(3, 26..50),
        build_exclusive_hold(5, 50..60),
        other_name,
    ];
    assert_eq!(find_violations(holds), []);
}

#[test]
fn an_overlap_is_caught_in_any_conflicting_modes() {
    assert_eq!(
        find_violations([
            build_exclusive_hold(1, 0..10),
            build_exclusive_hold(2, 9..20)
        ]),
        [Overlap]
    );
    assert_eq!(
        find_violations([build_exclusive_hold(1, 0..10), build_shared_hold(2, 5..5)]),
        [Overlap]
    );
    assert_eq!(
        find_violations([build_shared_hold(1, 0..10), build_exclusive_hold(2, 5..6)]),
        [Overlap]
    );
}

#[test]
fn a_short_hold_does_not_hide_a_long_one() {
    let holds = [
        build_shared_hold(1, 0..90),
        build_shared_hold(2, 10..20),
        build_exclusive_hold(3, 30..40),
    ];
    assert_eq!(find_violations(holds), [Overlap]);
}

#[test]
fn a_grant_within_the_grace_period_is_caught() {
    let holds = [
        mark_lost(build_shared_hold(1, 0..10)),
        build_shared_hold(2, 5..12),
        build_exclusive_hold(3, 19..30),
    ];
    assert_eq!(find_violations(holds), [ShortGracePeriod]);
}

#[test]
fn a_token_that_repeats_or_decreases_is_caught() {
    assert_eq!(
        find_violations([build_exclusive_hold(2, 0..1), build_exclusive_hold(2, 2..3)]),
        [TokenOrder]
    );
    assert_eq!(
        find_violations([build_exclusive_hold(2, 0..1), build_shared_hold(1, 2..3)]),
        [TokenOrder]
    );
    let holds = [
        build_shared_hold(5, 0..1),
        build_shared_hold(3, 2..3),
        build_exclusive_hold(4, 4..5),
    ];
    assert_eq!(find_violations(holds), [TokenOrder]);
}

#[test]
#[should_panic = "1 violations"]
fn a_violation_fails_the_test() {
    let holds = vec![
        build_exclusive_hold(1, 0..10),
        build_exclusive_hold(2, 5..20),
    ];
    History { holds }.assert_no_violations();
}

#[test]
#[should_panic = "the history has no holds"]
fn an_empty_history_fails_the_test() {
    History::default().assert_no_violations();
}
