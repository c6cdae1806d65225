//! Compaction, restarts and restores from a snapshot.

use std::time::{Duration, Instant};

use hallpass::Locks;
use hallpass_test_support::EtcdCluster;

use super::{TestContext, assert_handoff};
use crate::support::*;

#[tokio::test]
async fn a_waiter_whose_grant_event_was_compacted_is_granted() {
    let context = TestContext::start().await;
    let guard = context.other_client.lock("a").await.unwrap();
    let waiter = enqueue(&context.client, context.client.lock("a").wait_forever()).await;
    context.proxy.reject_connections();
    guard.release().await.unwrap();
    context.etcd.compact();
    context.proxy.clear_faults();
    expect_grant(waiter).await.release().await.unwrap();
    assert_handoff(&context.other_client, &context.client).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn compactions_under_load_end_no_hold_and_leak_no_name() {
    let context = TestContext::with_default_lease().await;
    let _cpu = reserve_cpu().await;
    let guard = context.client.lock("kept").await.unwrap();
    let load =
        [&context.client, &context.other_client].map(|locks| tokio::spawn(churn(locks.clone())));
    while !load.iter().all(|task| task.is_finished()) {
        context.etcd.compact();
        tokio::time::sleep(SHORT_DELAY).await;
    }
    for task in load {
        task.await.unwrap();
    }
    for name in churned_names() {
        assert_freed(&context.other_client, &name).await;
    }
    guard.release().await.unwrap();
}

/// The snapshot contains the holder's lease but not its ticket, and the only request comes from a
/// client that connects after the restore.
#[tokio::test]
async fn a_holder_that_does_not_observe_a_restore_is_safe() {
    let mut context = TestContext::start().await;
    context.other_client.close().await.unwrap();
    assert_freed(&context.client, "a").await;
    let snapshot = context.etcd.snapshot();
    let guard = context.client.lock("a").await.unwrap();
    let watch = HoldMonitor::start(&context.client, &guard);

    context.proxy.pause_traffic();
    context.etcd.restore(&snapshot);
    // A slow restore would outlast the hold, and hide a missing quarantine.
    let restored = Instant::now();
    let new_client = connect(&context.etcd.url()).await;
    let next = new_client.lock("a").wait(TEST_TIMEOUT).await.unwrap();
    assert!(restored.elapsed() >= LEASE, "granted in quarantine");
    watch.assert_replaced_by(&next).await;
}

#[tokio::test]
async fn tokens_increase_across_a_restore_with_no_connected_client() {
    let mut etcd = EtcdCluster::start();
    let locks = connect(&etcd.url()).await;
    assert_freed(&locks, "a").await;
    let snapshot = etcd.snapshot();
    let mut highest = 0;
    for _ in 0..20 {
        let guard = locks.lock("a").await.unwrap();
        highest = guard.token();
        guard.release().await.unwrap();
    }
    locks.close().await.unwrap();

    let revision = etcd.get_revision();
    etcd.restore(&snapshot);
    assert!(etcd.get_revision() < revision);
    let locks = connect(&etcd.url()).await;
    assert!(locks.lock("a").wait(TEST_TIMEOUT).await.unwrap().token() > highest);
}

#[tokio::test]
async fn a_released_lock_that_a_restore_brings_back_is_released_again() {
    let mut context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    let (snapshot, token) = (context.etcd.snapshot(), guard.token());
    guard.release().await.unwrap();

    context.etcd.restore(&snapshot);
    let next = context
        .other_client
        .lock("a")
        .wait(TEST_TIMEOUT)
        .await
        .unwrap();
    assert!(next.token() > token);
    next.release().await.unwrap();
    assert_freed(&context.client, "a").await;
}

/// A restart keeps the log, so it must not be mistaken for a restore.
#[tokio::test]
async fn a_restart_starts_no_quarantine() {
    let mut etcd = EtcdCluster::start();
    let locks = connect(&etcd.url()).await;
    assert_freed(&locks, "a").await;
    locks.close().await.unwrap();
    etcd.compact();
    etcd.restart(0);
    let builder = Locks::builder(etcd.url()).max_lease(LEASE);
    let connecting = builder.quarantine_wait(Duration::ZERO).connect();
    assert_freed(&connecting.await.unwrap(), "a").await;
}
