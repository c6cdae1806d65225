//! An unused name leaves no data in the store.

use futures_util::future::{join, try_join_all};
use hallpass_test_support::EtcdCluster;

use super::{PREFIX, TestContext};
use crate::support::*;

/// Waits until etcd has only the namespace's own two keys, and those of one live client.
async fn wait_for_one_remaining_client(etcd: &EtcdCluster) {
    wait_for_key_kinds(etcd, &["floor", "header", "leases"]).await;
}

/// Waits until etcd has one key of each of these kinds, apart from those under `clients/`.
async fn wait_for_key_kinds(etcd: &EtcdCluster, expected: &[&str]) {
    let kind = |key: &String| key[PREFIX.len()..].split('/').next().unwrap().to_owned();
    wait_until(async || {
        let mut kinds: Vec<_> = etcd.list_keys("").iter().map(kind).collect();
        kinds.retain(|kind| kind != "clients");
        kinds == expected
    })
    .await;
}

async fn assert_nothing_is_left(etcd: &EtcdCluster) {
    let own = ["floor", "header"].map(|key| format!("{PREFIX}{key}"));
    assert_eq!(etcd.list_keys(""), own);
    wait_until(async || etcd.list_leases().is_empty()).await;
}

#[tokio::test]
async fn churn_leaves_nothing_and_close_ends_all_watches() {
    let etcd = EtcdCluster::start();
    let url = with_default_lease(&etcd.url());
    let (one, two) = join(connect(&url), connect(&url)).await;
    let _cpu = reserve_cpu().await;
    join(churn(one.clone()), churn(two.clone())).await;
    one.close().await.unwrap();
    wait_for_one_remaining_client(&etcd).await;
    two.close().await.unwrap();
    assert_nothing_is_left(&etcd).await;
    wait_until(async || etcd.get_metric(0, "etcd_debugging_mvcc_watcher_total") == 0.0).await;
}

#[tokio::test]
async fn a_disconnected_client_is_swept_without_requests_for_its_names() {
    let context = TestContext::start().await;
    let contended = context.other_client.lock("contended").await.unwrap();
    let _waiter = enqueue(&context.client, context.client.lock("contended")).await;
    let requests =
        (0..300).map(|number| context.client.lock(format!("name:{number}")).into_future());
    let _guards = try_join_all(requests).await.unwrap();
    assert!(context.etcd.list_keys(PREFIX).len() > 300);

    context.proxy.reject_connections();
    contended.release().await.unwrap();
    wait_for_one_remaining_client(&context.etcd).await;
    context.other_client.close().await.unwrap();
    assert_nothing_is_left(&context.etcd).await;
}

#[tokio::test]
async fn a_disconnected_waiter_behind_another_waiter_leaves_no_keys() {
    let context = TestContext::start().await;
    let guard = context.other_client.lock("a").await.unwrap();
    let next = enqueue(
        &context.other_client,
        context.other_client.lock("a").wait_forever(),
    )
    .await;
    let _last = enqueue(&context.client, context.client.lock("a").wait_forever()).await;

    context.proxy.reject_connections();
    // The sweep finishes before the next grant.
    wait_for_key_kinds(&context.etcd, &["floor", "header", "leases", "queues"]).await;
    guard.release().await.unwrap();
    expect_grant(next).await.release().await.unwrap();
    context.other_client.close().await.unwrap();
    assert_nothing_is_left(&context.etcd).await;
}

#[tokio::test]
async fn a_release_that_is_lost_while_the_lease_is_valid_is_sent_again() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.drop_requests();
    drop(guard);
    wait_until(async || context.proxy.drop_count() > 0).await;
    context.proxy.close_connections();
    context.proxy.clear_faults();
    assert_freed(&context.other_client, "a").await;
}
