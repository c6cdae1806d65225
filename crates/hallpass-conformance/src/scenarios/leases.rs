//! Renewed leases stay valid, and fixed leases expire.

use std::future::pending;
use std::time::{Duration, Instant};

use hallpass::{Error, Loss, Outcome};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn renewed_work_outlasts_several_leases(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let work = locks.lock("a").with(async |held| {
        let start = Instant::now();
        while start.elapsed() < 3 * LEASE {
            assert!(held.is_held());
            let try_lock = tokio::spawn(other_client.lock("a").try_acquire());
            assert_matches!(try_lock.await.unwrap(), Ok(None));
            sleep(SHORT_DELAY).await;
        }
    });
    work.await.unwrap();
}

pub(crate) async fn a_fixed_lease_ends_a_grace_period_before_the_next_grant(context: &TestContext) {
    let [locks, other] = &context.clients().await;
    for other_client in [other, locks] {
        let start = Instant::now();
        let guard = locks.lock("a").fixed_lease(LEASE).await.unwrap();
        let watch = HoldMonitor::start(locks, &guard);
        let next = other_client.lock("a").await.unwrap();
        assert_matches!(watch.assert_replaced_by(&next).await, Loss::FixedLeaseEnded);
        assert!(start.elapsed() >= LEASE - locks.grace());
    }
}

pub(crate) async fn a_fixed_lease_stops_slow_work(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let request = locks.lock("a").fixed_lease(LEASE / 2);
    assert_matches!(
        with_timeout(request.with_outcome(async |_| pending::<()>().await)).await,
        Ok(Outcome::Lost {
            loss: Loss::FixedLeaseEnded,
            output: None,
        })
    );
    assert_freed(&other_client, "a").await;
}

pub(crate) async fn a_fixed_lease_counts_from_the_grant(context: &TestContext) {
    let [holder, locks] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let waiter = enqueue(&locks, locks.lock("a").fixed_lease(LEASE)).await;
    sleep(LEASE + SHORT_DELAY).await;
    let released = Instant::now();
    drop(guard);

    let guard = expect_grant(waiter).await;
    assert!(guard.is_held());
    assert_matches!(with_timeout(guard.lost()).await, Loss::FixedLeaseEnded);
    assert!(released.elapsed() >= LEASE - 2 * locks.grace());
}

pub(crate) async fn a_fixed_lease_can_be_longer_than_max_lease(context: &TestContext) {
    let connect = || context.connect_to_namespace("short");
    let (locks, other_client) = tokio::join!(connect(), connect());
    let guard = locks.lock("a").fixed_lease(3 * LEASE).await.unwrap();
    let watch = HoldMonitor::start(&locks, &guard);
    sleep(2 * LEASE).await;
    assert!(guard.is_held());
    assert_busy(&other_client, "a").await;
    let next = other_client.lock("a").await.unwrap();
    assert_matches!(watch.assert_replaced_by(&next).await, Loss::FixedLeaseEnded);
}

pub(crate) async fn a_fixed_lease_frees_a_leaked_guard(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    std::mem::forget(locks.lock("a").fixed_lease(LEASE / 2).await.unwrap());
    assert_freed(&other_client, "a").await;
    assert_freed(&locks, "a").await;
}

pub(crate) async fn a_fixed_lease_does_not_affect_the_clients_other_holds(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let renewed = locks.read("a").await.unwrap();
    let fixed = locks.read("a").fixed_lease(LEASE / 2).await.unwrap();
    with_timeout(fixed.lost()).await;
    sleep(LEASE / 2).await;
    assert!(renewed.is_held());
    assert_busy(&other_client, "a").await;
}

pub(crate) async fn a_late_release_does_not_affect_the_successor(context: &TestContext) {
    let [locks, other, observer] = &context.clients().await;
    for successor in [other, locks] {
        let stale = locks.lock("a").fixed_lease(LEASE / 2).await.unwrap();
        let next = successor.lock("a").await.unwrap();
        let released = stale.release().await;
        assert_matches!(released, Err(Error::Lost(Loss::FixedLeaseEnded)));
        assert_busy(observer, "a").await;
        next.release().await.unwrap();
    }
}

pub(crate) async fn a_fixed_lease_out_of_range_is_invalid(context: &TestContext) {
    let locks = context.client().await;
    for fixed_lease in [Duration::ZERO, Duration::from_millis(99), Duration::MAX] {
        let error = locks.lock("a").fixed_lease(fixed_lease).await.unwrap_err();
        assert_matches!(error, Error::Invalid(_));
        assert_mentions(&error, &["lease"]);
    }
}
