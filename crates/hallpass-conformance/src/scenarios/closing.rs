//! Closing and dropping a client.

use std::future::pending;

use hallpass::{Error, Loss};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn close_flushes_releases(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    drop(locks.lock("a").await.unwrap());
    locks.close().await.unwrap();
    assert_matches!(other_client.lock("a").try_acquire().await, Ok(Some(_)));
}

pub(crate) async fn close_fails_waiters_and_later_requests(context: &TestContext) {
    let [locks, holder] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let waiter = enqueue(&locks, locks.lock("a").wait_forever()).await;
    locks.clone().close().await.unwrap();

    assert_matches!(with_timeout(waiter).await.unwrap(), Err(Error::Closed));
    assert_matches!(locks.lock("b").await, Err(Error::Closed));
    assert_matches!(locks.lock("b").try_acquire().await, Err(Error::Closed));
    assert_matches!(locks.holders("b").await, Err(Error::Closed));
    with_timeout(locks.close()).await.unwrap();
    guard.release().await.unwrap();
    assert_matches!(holder.lock("a").try_acquire().await, Ok(Some(_)));
}

pub(crate) async fn close_waits_for_the_grace_period(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let guard = locks.lock("a").await.unwrap();
    let watch = HoldMonitor::start(&locks, &guard);
    let succeed = async {
        let next = other_client.lock("a").await.unwrap();
        (watch.assert_replaced_by(&next).await, next)
    };
    let (closed, (loss, _next)) = tokio::join!(locks.close(), succeed);
    closed.unwrap();
    assert_matches!(loss, Loss::Closed);

    assert_matches!(guard.release().await, Err(Error::Lost(Loss::Closed)));
    assert_busy(&context.client().await, "a").await;
}

pub(crate) async fn close_stops_work_before_it_frees_the_lock(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let (started, start) = oneshot::channel();
    let (working, mut stopped) = oneshot::channel::<()>();
    let work = tokio::spawn(locks.lock("a").with(async move |_| {
        let _working = working;
        started.send(()).unwrap();
        pending::<()>().await;
    }));
    start.await.unwrap();
    let succeed = async {
        let _next = other_client.lock("a").await.unwrap();
        assert_eq!(
            stopped.try_recv(),
            Err(oneshot::error::TryRecvError::Closed)
        );
    };
    tokio::join!(locks.close(), succeed).0.unwrap();
    assert_matches!(work.await.unwrap(), Err(Error::Lost(Loss::Closed)));
}

pub(crate) async fn a_guard_outlives_its_client_handle(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let guard = locks.lock("a").await.unwrap();
    drop(locks);
    sleep(LEASE + SHORT_DELAY).await;
    assert!(guard.is_held());
    assert_busy(&other_client, "a").await;
    drop(guard);
    assert_freed(&other_client, "a").await;
}
