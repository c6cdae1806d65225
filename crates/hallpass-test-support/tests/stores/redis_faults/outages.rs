//! The server keeps its data, and a client cannot reach it.

use std::future::pending;
use std::time::Instant;

use hallpass::{Error, Loss, Outcome};
use hallpass_test_support::{Proxy, RedisServer};
use tokio::time::sleep;

use super::TestContext;
use crate::support::*;

/// Partitions the holder until another client has acquired the lock, then restores the link.
async fn assert_holder_loses_lock(fault: fn(&Proxy)) {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    let watch = HoldMonitor::start(&context.client, &guard);
    fault(&context.proxy);
    let next = context.other_client.lock("a").await.unwrap();
    assert_matches!(watch.assert_replaced_by(&next).await, Loss::Unrenewed);

    context.proxy.clear_faults();
    assert_freed(&context.client, "b").await;
    assert!(!guard.is_held());
    assert_matches!(guard.release().await, Err(Error::Lost(Loss::Unrenewed)));
    assert_busy(&context.client, "a").await;
    let token = next.token();
    next.release().await.unwrap();
    assert!(context.client.lock("a").await.unwrap().token() > token);
}

#[tokio::test]
async fn a_holder_loses_its_lock_on_a_silent_link() {
    assert_holder_loses_lock(Proxy::pause_traffic).await;
}

#[tokio::test]
async fn a_holder_loses_its_lock_when_connections_are_rejected() {
    assert_holder_loses_lock(Proxy::reject_connections).await;
}

#[tokio::test]
async fn a_holder_loses_its_lock_when_its_requests_are_dropped() {
    assert_holder_loses_lock(Proxy::drop_requests).await;
}

#[tokio::test]
async fn a_holder_loses_its_lock_when_its_replies_are_dropped() {
    assert_holder_loses_lock(Proxy::drop_replies).await;
}

#[tokio::test]
async fn a_holder_loses_its_lock_when_replies_come_too_late() {
    assert_holder_loses_lock(|proxy| proxy.delay_replies(LEASE)).await;
}

/// Applies `fault` for just long enough to affect one renewal.
async fn assert_hold_survives(fault: fn(&Proxy)) {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    fault(&context.proxy);
    sleep(LEASE / 4).await;
    context.proxy.clear_faults();
    sleep(LEASE).await;
    assert!(guard.is_held());
    assert_busy(&context.other_client, "a").await;
    with_timeout(guard.release()).await.unwrap();
}

#[tokio::test]
async fn a_hold_survives_a_short_disconnection() {
    assert_hold_survives(Proxy::reject_connections).await;
}

#[tokio::test]
async fn a_hold_survives_a_short_traffic_pause() {
    assert_hold_survives(Proxy::pause_traffic).await;
}

#[tokio::test]
async fn a_hold_survives_a_renewal_that_gets_no_response() {
    assert_hold_survives(Proxy::drop_replies).await;
}

#[tokio::test]
async fn a_hold_survives_a_slow_link() {
    let context = TestContext::start().await;
    // Renewals get a connection of their own, which takes several round trips.
    wait_until(async || context.proxy.connection_count() >= 2).await;
    context.proxy.delay_requests(LEASE / 20);
    context.proxy.delay_replies(LEASE / 20);
    let guard = context.client.lock("a").await.unwrap();
    sleep(2 * LEASE).await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn work_is_stopped_when_the_link_goes_silent() {
    let context = TestContext::start().await;
    let work = context.client.lock("a").with_outcome(async |_| {
        context.proxy.pause_traffic();
        pending::<()>().await;
    });
    assert_matches!(
        with_timeout(work).await,
        Ok(Outcome::Lost {
            loss: Loss::Unrenewed,
            output: None,
        })
    );
}

#[tokio::test]
async fn a_frozen_server_ends_holds_and_clients_recover() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    let watch = HoldMonitor::start(&context.client, &guard);
    let waiter = enqueue(
        &context.other_client,
        context.other_client.lock("a").wait_forever(),
    )
    .await;
    context.server.freeze();
    assert_matches!(with_timeout(guard.lost()).await, Loss::Unrenewed);
    context.server.thaw();

    watch.assert_replaced_by(&expect_grant(waiter).await).await;
    assert_freed(&context.client, "a").await;
}

#[tokio::test]
async fn a_silent_server_is_unavailable_and_never_busy() {
    let context = TestContext::start().await;
    let _guard = context.other_client.lock("a").await.unwrap();
    context.server.freeze();
    let (locks, url) = (&context.client, context.server.url());
    let bounded = async {
        let start = Instant::now();
        let result = locks.lock("a").wait(LEASE).await;
        assert!((LEASE..2 * LEASE).contains(&start.elapsed()));
        result
    };
    let errors = tokio::join!(
        async { with_timeout(bounded).await.unwrap_err() },
        async { with_timeout(locks.lock("b")).await.unwrap_err() },
        async {
            with_timeout(locks.lock("a").try_acquire())
                .await
                .unwrap_err()
        },
        async { with_timeout(locks.holders("a")).await.unwrap_err() },
        async { try_connect(&url).await.unwrap_err() },
    );
    for error in <[Error; 5]>::from(errors) {
        assert_matches!(error, Error::Unavailable(_));
    }
}

#[tokio::test]
async fn an_explicit_wait_outlasts_a_long_outage() {
    let mut server = RedisServer::start();
    let locks = connect(&server.url()).await;
    server.kill();
    let waiter = tokio::spawn(locks.lock("a").wait_forever().into_future());
    assert_matches!(
        with_timeout(locks.lock("b")).await,
        Err(Error::Unavailable(_))
    );
    sleep(SHORT_DELAY).await;
    server.restart();
    assert!(expect_grant(waiter).await.is_held());
}

#[tokio::test]
async fn a_waiter_whose_lease_expired_in_the_queue_is_requeued() {
    let context = TestContext::start().await;
    let first = context.other_client.lock("a").await.unwrap();
    let expired = enqueue(&context.client, context.client.lock("a").wait_forever()).await;
    let behind = enqueue(&context.other_client, context.other_client.lock("a")).await;
    // The proxy delays the grant notification until after the waiter's lease has expired.
    context.proxy.pause_traffic();
    first.release().await.unwrap();
    let second = expect_grant(behind).await;
    context.proxy.clear_faults();

    assert_freed(&context.client, "b").await;
    sleep(SHORT_DELAY).await;
    assert!(!expired.is_finished());
    let token = second.token();
    drop(second);
    assert!(expect_grant(expired).await.token() > token);
}

#[tokio::test]
async fn a_release_that_cannot_be_confirmed_fails_and_the_lock_expires() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.reject_connections();
    assert_matches!(
        with_timeout(guard.release()).await,
        Err(Error::Unavailable(_))
    );
    assert_freed(&context.other_client, "a").await;
}

#[tokio::test]
async fn close_does_not_hang_on_a_silent_server() {
    let context = TestContext::start().await;
    context.proxy.pause_traffic();
    assert_matches!(
        with_timeout(context.client.close()).await,
        Err(Error::Unavailable(_))
    );
}

#[tokio::test]
async fn close_releases_after_an_outage_that_has_passed() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.reject_connections();
    let attempt = with_timeout(context.client.lock("b").try_acquire()).await;
    context.proxy.clear_faults();
    assert_matches!(attempt, Err(Error::Unavailable(_)));
    drop(guard);
    with_timeout(context.client.close()).await.unwrap();
    assert_eq!(context.other_client.holders("a").await.unwrap(), []);
}

#[tokio::test]
async fn close_succeeds_after_a_flush() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.server.flush();
    drop(guard);
    with_timeout(context.client.close()).await.unwrap();
}

#[tokio::test]
async fn a_fixed_lease_that_is_shorter_than_a_round_trip_is_named_in_the_error() {
    let context = TestContext::start().await;
    context.proxy.delay_replies(SHORT_DELAY);
    let request = context
        .client
        .lock("a")
        .fixed_lease(SHORT_DELAY)
        .wait_forever();
    assert_mentions(
        &with_timeout(request).await.unwrap_err(),
        &["raise the fixed lease"],
    );
}
