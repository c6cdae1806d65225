use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::Instrument;

use crate::support::{assert_single_request, connect, scrape_metrics, sum_metric};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn a_grant_joins_the_callers_trace_with_its_wait_and_hold() {
    let locks = connect("memory:").await;
    hallpass::declare_resource_types(["invoice"]);
    let first = locks
        .lock("acme/invoice/7")
        .category("first")
        .await
        .unwrap();
    let second = locks.read("acme/invoice/7").category("second");
    let second = second.with(|held| async move {
        assert_eq!(sum_metric("holders", &["second"]), 1.0);
        assert_eq!(sum_metric("waiters", &["second"]), 0.0);
        sleep(3 * SECOND).await;
        held.token()
    });
    let second = tokio::spawn(second.instrument(tracing::info_span!("checkout")));
    sleep(2 * SECOND).await;
    assert_eq!(sum_metric("waiters", &["second"]), 1.0);
    drop(first);
    let token = second.await.unwrap().unwrap();

    let span = assert_single_request("first", "granted");
    assert_eq!(
        [&span["mode"], &span["contended"], &span["end"]],
        ["exclusive", "false", "released"]
    );
    let span = assert_single_request("second", "granted");
    assert_eq!(
        [&span["mode"], &span["contended"], &span["end"]],
        ["shared", "true", "released"]
    );
    assert_eq!(
        [&span["parent"], &span["resource_type"]],
        ["checkout", "invoice"]
    );
    assert_eq!(&span["events"], "lock granted;lock released;");
    assert_eq!(span["token"], token.to_string());
    for (phase, seconds) in [("wait", 2.0), ("hold", 3.0)] {
        assert_eq!((span.number(&format!("{phase}_ms")) / 1e3).round(), seconds);
        assert_eq!(
            sum_metric(&format!("{phase}_seconds_sum"), &["second"]).round(),
            seconds
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_name_gives_busy_timeout_or_cancelled() {
    let locks = connect("memory:").await;
    let _holder = locks.lock("a").await.unwrap();
    let attempt = locks.lock("a").category("try").try_acquire().await;
    assert!(attempt.unwrap().is_none());
    assert_eq!(&assert_single_request("try", "busy")["contended"], "true");

    let request = locks.lock("a").and_read("b").category("slow");
    request.wait(SECOND).await.unwrap_err();
    let span = assert_single_request("slow", "timeout");
    assert_eq!(
        [&span["mode"], &span["names"], &span["events"]],
        ["mixed", "2", "lock not taken;"]
    );
    assert!(span.number("wait_ms") >= 1000.0);

    let request = locks.lock("a").category("dropped");
    timeout(SECOND, request).await.unwrap_err();
    assert_single_request("dropped", "cancelled");
}

#[tokio::test(start_paused = true)]
async fn a_deadlock_is_counted_for_the_request_that_fails() {
    let locks = connect("memory:").await;
    let [a, b] = [locks.lock("a").await, locks.lock("b").await].map(Result::unwrap);
    let _waiting = tokio::spawn(a.lock("b").into_future());
    // The paused clock advances only when all tasks are idle, and makes the first request older.
    sleep(SECOND).await;
    assert_eq!(locks.inspector().status("b").await.unwrap().waiting(), 1);
    b.lock("a").category("cycle").await.unwrap_err();
    assert_single_request("cycle", "deadlock");
}

#[tokio::test(start_paused = true)]
async fn requests_that_never_reach_the_store_are_counted() {
    let locks = connect("memory:").await;
    locks.permit("a", 0).category("wrong").await.unwrap_err();
    assert_eq!(&assert_single_request("wrong", "invalid")["mode"], "permit");

    let parent = locks.lock("a").fixed_lease(SECOND).await.unwrap();
    parent.lost().await;
    parent.lock("b").category("orphan").await.unwrap_err();
    assert_single_request("orphan", "parent_lost");

    drop(parent);
    locks.clone().close().await.unwrap();
    locks.lock("a").category("late").await.unwrap_err();
    assert_single_request("late", "closed");
}

#[tokio::test]
async fn only_declared_resource_types_of_a_name_are_shown() {
    let locks = connect("memory:").await;
    hallpass::declare_resource_types(["cart"]);
    for name in ["alice:cart", "alice:42", "alice", "alice@example.com/cart7"] {
        drop(locks.lock(name).await.unwrap());
    }
    let span = assert_single_request("cart", "granted");
    assert!(!format!("{span:?}{}", scrape_metrics()).contains("alice"));
    assert!(sum_metric("attempts_total", &["other", "granted"]) >= 3.0);
}
