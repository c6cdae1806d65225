use std::time::Duration;

use super::Locks;
use crate::Error;

#[test]
fn time_left_is_bounded_by_the_fixed_lease_and_zero_after_release() {
    let locks = Locks::connect("memory:?namespace=blocking-time-left").unwrap();
    let fixed_lease = Duration::from_secs(600);
    let guard = locks.lock("a").fixed_lease(fixed_lease).acquire().unwrap();
    let held = guard.held().clone();

    assert!(Duration::ZERO < held.time_left() && held.time_left() < fixed_lease);
    guard.release().unwrap();
    assert_eq!(held.time_left(), Duration::ZERO);
}

#[test]
fn check_up_returns_findings_and_rejects_invalid_settings() {
    let builder = Locks::builder("memory:?namespace=blocking-check-up");

    assert!(!builder.clone().check_up().unwrap().findings().is_empty());
    let result = builder.lease(Duration::ZERO).check_up();
    assert!(matches!(result, Err(Error::Config(_))), "{result:?}");
}

#[cfg(feature = "redis")]
#[test]
fn an_unreachable_store_allows_fail_open() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("redis+unix://{}/missing.sock", directory.path().display());

    let result = Locks::connect(url);
    let Err(Error::Unavailable(cause)) = result else {
        panic!("expected Error::Unavailable, got {result:?}");
    };
    assert!(super::allows_fail_open(&cause, ["a"]).unwrap());
}
