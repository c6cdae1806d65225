//! Wait timeouts and their errors.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use hallpass::Error;
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn a_timeout_reports_the_holder(context: &TestContext) {
    let [holder, other_client] = context.clients().await;
    let guard = holder.lock("order:42").label("checkout").await.unwrap();
    let wait = 5 * SHORT_DELAY;
    for locks in [&other_client, &holder] {
        let start = Instant::now();
        let error = with_timeout(locks.lock("order:42").wait(wait))
            .await
            .unwrap_err();
        assert!(start.elapsed() >= wait);
        assert_mentions(&error, &["order:42", "checkout"]);
        let Error::Timeout(timeout) = error else {
            panic!("expected a timeout, got {error:?}");
        };
        assert_eq!(timeout.name.as_str(), "order:42");
        assert!(timeout.waited >= wait);
        let tokens: Vec<_> = timeout.holders.iter().map(|seen| seen.token).collect();
        assert_eq!(tokens, [guard.token()]);
    }
    drop(guard);
    assert_freed(&other_client, "order:42").await;
}

pub(crate) async fn a_wait_of_zero_gets_a_free_lock_and_no_busy_one(context: &TestContext) {
    let [holder, other_client] = context.clients().await;
    let _guard = holder.lock("a").wait(Duration::ZERO).await.unwrap();
    let result = with_timeout(other_client.lock("a").wait(Duration::ZERO)).await;
    assert_matches!(result, Err(Error::Timeout(_)));
}

pub(crate) async fn the_longest_wait_does_not_overflow(context: &TestContext) {
    let locks = context.client().await;
    let guard = locks.lock("a").wait(Duration::MAX).await.unwrap();
    let waiter = enqueue(&locks, locks.lock("a").wait(Duration::MAX)).await;
    drop(guard);
    assert!(expect_grant(waiter).await.is_held());
}

pub(crate) async fn a_wait_longer_than_the_lease_ends_with_a_fresh_hold(context: &TestContext) {
    let [holder, other_client] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let waiter = enqueue(&other_client, other_client.lock("a").wait(10 * LEASE)).await;
    sleep(2 * LEASE).await;
    assert!(!waiter.is_finished());
    guard.release().await.unwrap();
    let guard = expect_grant(waiter).await;
    sleep(LEASE).await;
    assert!(guard.is_held());
}

pub(crate) async fn one_client_waits_on_thousands_of_names(context: &TestContext) {
    let _cpu_permit = reserve_cpu().await;
    let [holder, other_client] = context.clients().await;
    let names = || (0..5000).map(|number| format!("name:{number}"));
    let takes = names().map(|name| holder.lock(name).into_future());
    let guards = try_join_all(takes).await.unwrap();

    let waits =
        names().map(|name| tokio::spawn(other_client.lock(name).wait_forever().into_future()));
    let waiters: Vec<_> = waits.collect();
    wait_until(async || {
        let counts = count_requests(&holder).await;
        counts.values().map(|it| it.waiting).sum::<u64>() == 5000
    })
    .await;
    assert_busy(&other_client, "name:0").await;
    assert!(!waiters.iter().any(|waiter| waiter.is_finished()));

    let tokens: Vec<_> = guards.into_iter().map(|guard| guard.token()).collect();
    for (waiter, token) in waiters.into_iter().zip(tokens) {
        assert!(expect_grant(waiter).await.token() > token);
    }
}
