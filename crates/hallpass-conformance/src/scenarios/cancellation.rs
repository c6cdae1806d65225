//! Dropping a future at any await point leaks no ticket.

use std::time::Duration;

use futures_util::future::try_join_all;
use hallpass::Locks;
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

/// Drops the future after 0, 1, 2... polls, until it completes. For each poll count, it is dropped
/// once immediately and once after a delay in which the store can respond.
async fn assert_cancel_safe<F: Future>(context: &TestContext, start: impl AsyncFn(&Locks) -> F) {
    let [locks, other_client] = context.clients().await;
    let pause = Duration::from_millis(20);
    for polls in 0.. {
        let mut finished = false;
        for delay_before_drop in [false, true] {
            let mut future = Box::pin(start(&locks).await);
            for poll in 0..polls {
                if poll > 0 {
                    sleep(pause).await;
                }
                finished = poll_once(future.as_mut()).await.is_ready();
                if finished {
                    break;
                }
            }
            if delay_before_drop {
                sleep(pause).await;
            }
            drop(future);
            for name in ["a", "b", "c"] {
                assert_freed(&other_client, name).await;
                assert_freed(&locks, name).await;
            }
        }
        if finished {
            return;
        }
    }
}

pub(crate) async fn an_acquire_can_be_dropped_anywhere(context: &TestContext) {
    assert_cancel_safe(context, async |locks| locks.lock("a").into_future()).await;
    assert_cancel_safe(context, async |locks| locks.read("a").into_future()).await;
    let fixed = |locks: &Locks| locks.lock("a").fixed_lease(Duration::from_secs(3600));
    assert_cancel_safe(context, async |locks| fixed(locks).into_future()).await;
}

pub(crate) async fn a_request_for_three_names_can_be_dropped_anywhere(context: &TestContext) {
    let three = |locks: &Locks| locks.lock("a").and_read("b").and_permit("c", 2);
    assert_cancel_safe(context, async |locks| three(locks).into_future()).await;

    let [locks, other_client] = context.clients().await;
    let (waiter, blocker) =
        force_queue_reservation(&locks, three(&locks), &other_client, ["a", "b"]).await;
    waiter.abort();
    assert_freed(&other_client, "a").await;
    assert_freed(&other_client, "c").await;
    drop(blocker);
    assert_freed(&other_client, "b").await;
}

pub(crate) async fn an_upgrade_can_be_dropped_anywhere(context: &TestContext) {
    let upgrade = async |reader: hallpass::Held| reader.upgrade().await.map(drop).unwrap();
    let both = |locks: &Locks| locks.read_all(["a", "b"]);
    assert_cancel_safe(context, async |locks| both(locks).with(upgrade)).await;
}

pub(crate) async fn a_try_can_be_dropped_anywhere(context: &TestContext) {
    assert_cancel_safe(context, async |locks| locks.lock("a").try_acquire()).await;
}

pub(crate) async fn scoped_work_can_be_dropped_anywhere(context: &TestContext) {
    let work = async |_| tokio::task::yield_now().await;
    assert_cancel_safe(context, async |locks| locks.lock("a").with(work)).await;
}

pub(crate) async fn a_release_can_be_dropped_anywhere(context: &TestContext) {
    let release = async |locks: &Locks| locks.lock("a").await.unwrap().release();
    assert_cancel_safe(context, release).await;
}

pub(crate) async fn a_waiter_dropped_after_its_grant_releases_the_lock(context: &TestContext) {
    let [one, two] = &context.clients().await;
    for (unpolled_client, next) in [(one, one), (one, two), (two, one), (two, two)] {
        let guard = one.lock("a").await.unwrap();
        let mut unpolled = Box::pin(unpolled_client.lock("a").into_future());
        assert!(poll_once(unpolled.as_mut()).await.is_pending());
        wait_for_waiters(one, "a", 1).await;
        let waiter = enqueue(next, next.lock("a")).await;
        guard.release().await.unwrap();
        // The store has granted `unpolled` when only `waiter` is left in the wait queue.
        wait_for_waiters(one, "a", 1).await;
        unpolled_client.holders("round trip").await.unwrap();
        drop(unpolled);
        expect_grant(waiter).await.release().await.unwrap();
    }
}

pub(crate) async fn a_cancelled_waiter_does_not_block_the_next(context: &TestContext) {
    let [holder, cancelling_client, next_client] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let first = enqueue(&cancelling_client, cancelling_client.lock("a")).await;
    let second = enqueue(&next_client, next_client.lock("a")).await;
    first.abort();
    wait_for_waiters(&holder, "a", 1).await;
    sleep(SHORT_DELAY).await;
    assert!(!second.is_finished());
    drop(guard);
    assert!(expect_grant(second).await.is_held());
}

pub(crate) async fn aborting_a_holder_frees_the_lock(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let guard = locks.lock("a").await.unwrap();
    let holder = tokio::spawn(async move { guard.lost().await });
    holder.abort();
    assert_freed(&other_client, "a").await;
}

pub(crate) async fn churn_leaves_no_ticket_and_no_task(context: &TestContext) {
    let _cpu_permit = reserve_cpu().await;
    let clients: [_; 2] = context.clients().await;
    // A store may start the tasks of a connection with its first batch.
    for locks in &clients {
        assert_freed(locks, "first batch").await;
    }
    let metrics = tokio::runtime::Handle::current().metrics();
    let tasks_before = metrics.num_alive_tasks();
    try_join_all(
        clients
            .iter()
            .map(|locks| tokio::spawn(churn(locks.clone()))),
    )
    .await
    .unwrap();
    for name in churned_names() {
        for locks in &clients {
            assert_freed(locks, &name).await;
        }
    }
    wait_until(async || metrics.num_alive_tasks() <= tasks_before).await;
}
