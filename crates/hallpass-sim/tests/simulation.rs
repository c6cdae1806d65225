//! Runs the simulation on a small range of seeds.

use hallpass_sim::{Coverage, run};

#[test]
fn guarantees_hold_under_every_fault() {
    let mut coverage = Coverage::default();
    for seed in 0..1000 {
        let report = run(seed, false);
        assert!(report.violation.is_none(), "{report}");
        coverage.add(&report.coverage);
    }
    let faults = "network partition,pause,disconnection,data loss,crash,close,cancellation";
    let outcomes = "done,busy,timeout,unavailable,lost,revoked,closed,deadlock,downgrade";
    for kind in faults.split(',').chain(outcomes.split(',')) {
        assert!(coverage.contains(kind), "no seed covered {kind}");
    }
}

/// In this seed, two requests that are enqueued on all their names could overtake each other
/// indefinitely.
#[test]
fn overtaking_terminates() {
    let report = run(930_819, false);
    assert!(report.violation.is_none(), "{report}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..100 {
        assert_eq!(run(seed, true), run(seed, true));
    }
}
