use hallpass_test_support::{Proxy, RedisServer};
use tokio::sync::OnceCell;

use crate::holds::assert_lost;
use crate::support::{
    assert_single_request, connect, sum_metric, wait_for_metric, wait_for_span_close,
};

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_shows_in_every_metric_of_the_store() {
    run_outage_scenario().await;
}

/// Runs once, since the test of the alert rules needs it too.
pub async fn run_outage_scenario() {
    static DONE: OnceCell<()> = OnceCell::const_new();
    DONE.get_or_init(check_outage).await;
}

async fn check_outage() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect(&format!("{}?max_lease=3s", proxy.url())).await;
    let _idle = locks.lock("a").category("idle").await.unwrap();
    let released = locks.lock("b").category("failed_release").await.unwrap();
    for call in ["open", "batch", "renew"] {
        wait_for_metric("store_call_seconds_count", &[call]).await;
    }
    assert!(sum_metric("quarantines_total", &["missing"]) >= 1.0);

    proxy.reject_connections();
    released.release().await.unwrap_err();
    assert_eq!(
        &assert_single_request("failed_release", "granted")["end"],
        "unconfirmed"
    );
    assert_eq!(
        sum_metric("release_failures_total", &["failed_release"]),
        1.0
    );

    let request = locks.lock("c").category("unlocked").fail_open();
    let ran = request.try_with(|held| async move { held.is_none() }).await;
    assert_eq!(ran.unwrap(), Some(true));
    assert_single_request("unlocked", "unavailable");
    assert_eq!(sum_metric("fail_open_total", &["unlocked"]), 1.0);

    wait_for_span_close("idle");
    assert_lost("idle", "unrenewed");
    wait_for_metric("renewal_failures_total", &[]).await;
    wait_for_metric("connection_failures_total", &["connect"]).await;
    wait_for_metric("connection_failures_total", &["broken"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flush_loses_locks_and_starts_a_quarantine() {
    let server = RedisServer::start();
    crate::support::scrape_metrics();
    let (sender, mut notifications) = tokio::sync::mpsc::unbounded_channel();
    let builder = hallpass::Locks::builder(format!("{}?max_lease=3s", server.url()));
    let builder = builder.on_quarantine(move |_| _ = sender.send(()));
    let locks = builder.connect().await.unwrap();
    while notifications.try_recv().is_ok() {}
    let _guard = locks.lock("a").category("flushed").await.unwrap();
    server.flush();
    wait_for_span_close("flushed");
    assert_lost("flushed", "data_lost");

    notifications.recv().await.unwrap();
    locks
        .lock("a")
        .category("early")
        .try_acquire()
        .await
        .unwrap_err();
    assert_single_request("early", "quarantined");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_ended_lease_and_a_restart_have_labels_of_their_own() {
    const END_LEASES: &str = "for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
        if field:sub(1, 1) == 'L' then redis.call('HDEL', KEYS[1], field) end
    end";
    let mut server = RedisServer::start();
    let locks = connect(&format!("{}?max_lease=3s", server.url())).await;
    let _guard = locks.lock("a").category("expired").await.unwrap();
    server.run(&["EVAL", END_LEASES, "1", "hallpass:{hallpass}"]);
    wait_for_span_close("expired");
    assert_lost("expired", "lease_ended");

    server.run(&["SAVE"]);
    server.restart();
    wait_for_metric("quarantines_total", &["restarted"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn missing_permissions_count_as_misconfigured() {
    let server = RedisServer::start();
    let locks = connect(&format!("{}?max_lease=2s", server.url())).await;
    server.run(&["ACL", "SETUSER", "default", "-@scripting"]);
    locks.lock("a").category("denied").await.unwrap_err();
    assert_single_request("denied", "misconfigured");
}
