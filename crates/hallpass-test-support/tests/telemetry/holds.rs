use std::time::Duration;

use crate::support::{WARNINGS, assert_single_request, connect, sum_metric, wait_for_metric};

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
pub fn assert_lost(category: &str, reason: &str) {
    let span = assert_single_request(category, "granted");
    assert_eq!(
        [&span["end"], &span["events"]],
        [reason, "lock granted;lock lost;"]
    );
    assert_eq!(sum_metric("locks_lost_total", &[category, reason]), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_loss_shows_once_and_before_the_guard_is_dropped() {
    let locks = connect("memory:").await;
    let kept = locks
        .lock("kept")
        .category("kept")
        .fixed_lease(60 * SECOND)
        .await
        .unwrap();
    let fixed = locks.lock("a").category("fixed").fixed_lease(SECOND);
    let fixed = fixed.await.unwrap();
    wait_for_metric("locks_lost_total", &["fixed"]).await;
    assert_lost("fixed", "fixed_lease_ended");
    fixed.release().await.unwrap_err();
    assert_lost("fixed", "fixed_lease_ended");

    let revoked = locks.lock("b").category("revocation").await.unwrap();
    _ = locks.inspector().revoke("b", None).await.unwrap();
    wait_for_metric("locks_lost_total", &["revocation"]).await;
    assert_lost("revocation", "revoked");
    let mut warnings = WARNINGS.lock().unwrap().clone();
    warnings.retain(|it| it["token"] == revoked.token().to_string());
    assert_eq!(warnings.len(), 1);
    assert_eq!(&warnings[0]["message"], "a hold was revoked");

    assert_eq!(sum_metric("holders", &["kept"]), 1.0);
    locks.close().await.unwrap();
    assert_lost("kept", "closed");
    drop(kept);
}

#[tokio::test(start_paused = true)]
async fn work_that_panics_or_is_cancelled_leaves_no_holder() {
    let locks = connect("memory:").await;
    let work = locks
        .lock("a")
        .category("panic")
        .with(|_| async { panic!("on purpose") });
    assert!(tokio::spawn(work).await.unwrap_err().is_panic());
    assert_eq!(
        &assert_single_request("panic", "granted")["end"],
        "panicked"
    );

    let work = locks
        .lock("a")
        .category("cut")
        .with(|_| std::future::pending::<()>());
    tokio::time::timeout(SECOND, work).await.unwrap_err();
    assert_eq!(&assert_single_request("cut", "granted")["end"], "released");
}

#[test]
fn a_blocking_request_joins_the_trace_of_its_thread() {
    crate::support::scrape_metrics();
    let locks = hallpass::blocking::Locks::connect("memory:").unwrap();
    let work = || locks.lock("a").category("thread").with(drop).unwrap();
    tracing::info_span!("import").in_scope(work);
    assert_eq!(
        &assert_single_request("thread", "granted")["parent"],
        "import"
    );
}
