//! The server loses, or may have lost, its lock data.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use hallpass::{Error, Guard, Locks, Loss, QuarantineCause};
use hallpass_test_support::{RedisServer, wait_until};
use tokio::time::sleep;

use super::{TestContext, evict};
use crate::support::*;

/// The server counts a quarantine in whole milliseconds of its own clock.
const QUARANTINE: Duration = LEASE.saturating_sub(Duration::from_millis(5));

/// Calls `try_acquire` on an uncontended name until it is granted. It must never report busy.
async fn try_through_quarantine(locks: &Locks, name: &str) -> Guard {
    let mut saw_quarantine = false;
    loop {
        match locks.lock(name).try_acquire().await {
            Ok(Some(guard)) => {
                assert!(saw_quarantine, "no attempt reported the quarantine");
                return guard;
            }
            Err(Error::Unavailable(cause)) => saw_quarantine |= cause.quarantine().is_some(),
            other => panic!("expected Unavailable during the quarantine, got {other:?}"),
        }
        sleep(SHORT_DELAY / 5).await;
    }
}

/// Injects `fault` into a server with a holder, a waiter and an idle client, and checks every
/// guarantee.
async fn assert_safe_across(mut server: RedisServer, fault: impl FnOnce(&mut RedisServer)) {
    let url = server.url();
    let (holder, waiting_client, idle_client) =
        tokio::join!(connect(&url), connect(&url), connect(&url));
    let (a, b) = (holder.lock("a").await, holder.lock("b").await);
    let (a, b) = (a.unwrap(), b.unwrap());
    let (watch_a, watch_b) = (
        HoldMonitor::start(&holder, &a),
        HoldMonitor::start(&holder, &b),
    );
    let waiter = enqueue(&waiting_client, waiting_client.lock("a").wait_forever()).await;

    let fault_time = Instant::now();
    fault(&mut server);
    let assert_successor = async |watch: HoldMonitor, next: Guard| {
        let loss = watch.assert_replaced_by(&next).await;
        assert_matches!(loss, Loss::DataLost | Loss::Unrenewed);
        assert!(fault_time.elapsed() >= QUARANTINE, "granted in quarantine");
        next
    };
    let (next_a, next_b) = tokio::join!(
        async { assert_successor(watch_a, expect_grant(waiter).await).await },
        async {
            assert_successor(
                watch_b,
                with_timeout(try_through_quarantine(&idle_client, "b")).await,
            )
            .await
        },
    );

    assert_matches!(a.release().await, Err(Error::Lost(_)));
    assert_busy(&idle_client, "a").await;
    next_a.release().await.unwrap();
    let token = next_b.token();
    drop(next_b);
    assert!(holder.lock("b").await.unwrap().token() > token);
    assert!(!b.is_held());
}

#[tokio::test]
async fn a_restart_with_no_persistence() {
    assert_safe_across(RedisServer::start(), RedisServer::restart).await;
}

#[tokio::test]
async fn a_restart_from_the_append_only_file() {
    let args = ["--appendonly", "yes", "--appendfsync", "no"];
    assert_safe_across(RedisServer::builder().args(args).start(), |server| {
        server.restart();
        assert_eq!(server.query::<u64>(&["DBSIZE"]), 1);
    })
    .await;
}

#[tokio::test]
async fn a_restart_from_a_snapshot_older_than_the_holds() {
    let server = RedisServer::start();
    connect(&server.url()).await.close().await.unwrap();
    server.run(&["SAVE"]);
    assert_safe_across(server, |server| {
        server.restart();
        assert_eq!(server.query::<u64>(&["DBSIZE"]), 1);
    })
    .await;
}

#[tokio::test]
async fn a_flush() {
    assert_safe_across(RedisServer::start(), |server| server.flush()).await;
}

#[tokio::test]
async fn an_eviction() {
    let args = ["--maxmemory-policy", "allkeys-lru"];
    let server = RedisServer::builder().args(args).start();
    assert_safe_across(server, |server| evict(server)).await;
}

#[tokio::test]
async fn a_holder_that_does_not_observe_a_flush_is_safe() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    let watch = HoldMonitor::start(&context.client, &guard);
    context.proxy.pause_traffic();
    context.server.flush();
    let next = context.other_client.lock("a").await.unwrap();
    assert_matches!(watch.assert_replaced_by(&next).await, Loss::Unrenewed);
}

#[tokio::test]
async fn a_short_lease_does_not_shorten_the_quarantine() {
    let server = RedisServer::start();
    let url = with_parameter(&server.url(), "lease=1s");
    let start = Instant::now();
    connect(&url).await;
    assert!(start.elapsed() >= QUARANTINE);
}

#[tokio::test]
async fn a_second_flush_starts_the_quarantine_again() {
    let server = RedisServer::start();
    let locks = connect(&server.url()).await;
    server.flush();
    wait_until("the quarantine starts", || server.query(&["DBSIZE"]));
    sleep(LEASE / 4).await;
    let fault_time = Instant::now();
    server.flush();
    let _guard = locks.lock("a").await.unwrap();
    assert!(fault_time.elapsed() >= QUARANTINE);
}

#[tokio::test]
async fn a_lock_reacquired_after_a_flush_is_renewed() {
    let server = RedisServer::start();
    let locks = connect(&server.url()).await;
    let lost = locks.lock("a").await.unwrap();
    server.flush();
    assert_matches!(with_timeout(lost.lost()).await, Loss::DataLost);

    let guard = locks.lock("a").await.unwrap();
    assert!(guard.token() > lost.token());
    drop(lost);
    sleep(3 * LEASE).await;
    assert!(guard.is_held());
    assert_busy(&connect(&server.url()).await, "a").await;
}

#[tokio::test]
async fn tokens_increase_when_no_client_remembers_them() {
    let mut server = RedisServer::start();
    let locks = connect(&server.url()).await;
    let saved = locks.lock("a").await.unwrap();
    server.run(&["SAVE"]);
    drop(saved);
    let mut highest = 0;
    for _ in 0..100 {
        highest = locks.lock("a").await.unwrap().token();
    }
    locks.close().await.unwrap();

    let faults: [fn(&mut RedisServer); 2] = [RedisServer::restart, |server| server.flush()];
    for fault in faults {
        fault(&mut server);
        let new_client = connect(&server.url()).await;
        let guard = new_client.lock("a").try_acquire().await.unwrap().unwrap();
        assert!(highest < guard.token() && guard.token() < 1 << 53);
        highest = guard.token();
        drop(guard);
        new_client.close().await.unwrap();
    }
}

#[tokio::test]
async fn on_quarantine_reports_the_cause_and_the_remaining_time() {
    let mut server = RedisServer::start();
    let (sender, notifications) = mpsc::channel();
    let builder = Locks::builder(server.url()).max_lease(LEASE);
    let builder = builder.on_quarantine(move |quarantine| _ = sender.send(quarantine));
    let locks = builder.connect().await.unwrap();
    let first_use = notifications.try_iter().next().unwrap();
    assert_eq!(first_use.cause, QuarantineCause::Missing);
    assert!(first_use.left <= LEASE && !first_use.left.is_zero());
    assert!(first_use.to_string().contains("quarantine for another"));
    notifications.try_iter().for_each(drop);

    server.run(&["SAVE"]);
    server.restart();
    assert_freed(&locks, "a").await;
    assert_eq!(
        notifications.try_recv().unwrap().cause,
        QuarantineCause::Restarted
    );
}

#[tokio::test]
async fn connect_fails_if_the_quarantine_exceeds_quarantine_wait() {
    let server = RedisServer::start();
    let builder = Locks::builder(server.url()).max_lease(Duration::from_secs(3600));
    let result = with_timeout(builder.quarantine_wait(LEASE).connect()).await;
    assert_matches!(result, Err(Error::Unavailable(ref cause)) if cause.quarantine().is_some());
}

#[tokio::test]
async fn a_wait_that_ends_in_quarantine_is_not_a_timeout() {
    let context = TestContext::start().await;
    let _guard = context.client.lock("a").await.unwrap();
    context.server.flush();
    let result = context.other_client.lock("a").wait(LEASE / 2).await;
    assert_matches!(result, Err(Error::Unavailable(_)));
}

#[tokio::test]
async fn an_emptied_script_cache_loses_nothing() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.server.run(&["SCRIPT", "FLUSH"]);
    assert_busy(&context.other_client, "a").await;
    context.server.run(&["SCRIPT", "FLUSH"]);
    sleep(LEASE).await;
    guard.release().await.unwrap();
}
