//! Single messages that are lost, late or repeated.

use std::time::Instant;

use hallpass::Locks;
use hallpass_test_support::Proxy;
use tokio::time::sleep;

use super::TestContext;
use crate::support::*;

async fn get_holder_tokens(observer: &Locks, name: &str) -> Vec<u64> {
    let holders = observer.holders(name).await.unwrap();
    holders.iter().map(|holder| holder.token).collect()
}

/// Waits until the store has granted the name, and returns the token.
async fn wait_for_grant(observer: &Locks, name: &str) -> u64 {
    wait_until(async || !get_holder_tokens(observer, name).await.is_empty()).await;
    get_holder_tokens(observer, name).await[0]
}

/// Makes the client reconnect and resend the calls that got no response.
fn reset_connections(proxy: &Proxy) {
    proxy.close_connections();
    proxy.clear_faults();
}

#[tokio::test]
async fn a_lost_grant_is_recognised_when_the_request_is_sent_again() {
    let context = TestContext::start().await;
    context.proxy.drop_replies();
    let request = tokio::spawn(context.client.lock("a").into_future());
    let token = wait_for_grant(&context.other_client, "a").await;
    reset_connections(&context.proxy);

    let guard = expect_grant(request).await;
    assert_eq!(guard.token(), token);
    assert_eq!(get_holder_tokens(&context.other_client, "a").await, [token]);
    guard.release().await.unwrap();
    assert_matches!(
        context.other_client.lock("a").try_acquire().await,
        Ok(Some(_))
    );
}

#[tokio::test]
async fn a_try_whose_grant_was_lost_is_not_busy_against_itself() {
    let context = TestContext::start().await;
    context.proxy.drop_replies();
    let request = tokio::spawn(context.client.lock("a").try_acquire());
    wait_for_grant(&context.other_client, "a").await;
    reset_connections(&context.proxy);
    assert_matches!(
        with_timeout(request).await.unwrap(),
        Ok(Some(_)) | Err(hallpass::Error::Unavailable(_))
    );
    assert_freed(&context.other_client, "a").await;
}

#[tokio::test]
async fn a_request_cancelled_after_a_lost_grant_leaks_nothing() {
    let context = TestContext::start().await;
    let kept = context.client.lock("kept").await.unwrap();
    context.proxy.drop_replies();
    let request = tokio::spawn(context.client.lock("a").into_future());
    wait_for_grant(&context.other_client, "a").await;
    request.abort();
    reset_connections(&context.proxy);
    assert_freed(&context.other_client, "a").await;
    kept.release().await.unwrap();
}

#[tokio::test]
async fn a_grant_that_arrives_after_its_lease_gives_no_guard() {
    let context = TestContext::start().await;
    context.proxy.delay_replies(2 * LEASE);
    let request = tokio::spawn(context.client.lock("a").wait_forever().into_future());
    wait_for_grant(&context.other_client, "a").await;
    context.proxy.drop_requests();
    let other_guard = context.other_client.lock("a").await.unwrap();
    sleep(LEASE + SHORT_DELAY).await;
    assert!(!request.is_finished());

    context.proxy.clear_faults();
    let token = other_guard.token();
    drop(other_guard);
    assert!(expect_grant(request).await.token() > token);
}

#[tokio::test]
async fn a_lost_release_is_sent_again_while_the_lease_is_valid() {
    let context = TestContext::start().await;
    let kept = context.client.lock("kept").await.unwrap();
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.drop_requests();
    drop(guard);
    wait_until(async || context.proxy.drop_count() > 0).await;
    context.proxy.clear_faults();
    assert_freed(&context.other_client, "a").await;
    kept.release().await.unwrap();
}

#[tokio::test]
async fn a_release_whose_reply_was_lost_does_not_touch_the_successor() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.drop_replies();
    let release = tokio::spawn(guard.release());
    let next = context.other_client.lock("a").await.unwrap();
    reset_connections(&context.proxy);
    with_timeout(release).await.unwrap().unwrap();
    assert_eq!(
        get_holder_tokens(&context.other_client, "a").await,
        [next.token()]
    );
}

#[tokio::test]
async fn an_old_release_that_arrives_late_does_not_touch_a_new_hold() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.pause_open_connections();
    drop(guard);
    let guard = context.client.lock("a").wait(TEST_TIMEOUT).await.unwrap();
    context.proxy.clear_faults();
    sleep(SHORT_DELAY).await;
    assert_eq!(
        get_holder_tokens(&context.other_client, "a").await,
        [guard.token()]
    );
    guard.release().await.unwrap();
}

#[tokio::test]
async fn an_old_request_that_arrives_late_does_not_take_the_lock_again() {
    let context = TestContext::start().await;
    context.proxy.pause_open_connections();
    assert_freed(&context.client, "a").await;
    context.proxy.clear_faults();
    sleep(SHORT_DELAY).await;
    assert_matches!(
        context.other_client.lock("a").try_acquire().await,
        Ok(Some(_))
    );
}

#[tokio::test]
async fn a_waiter_whose_grant_notification_is_lost_polls() {
    let context = TestContext::start_with(Proxy::drop_notifications).await;
    let guard = context.other_client.lock("a").await.unwrap();
    let waiter = enqueue(&context.client, context.client.lock("a")).await;
    guard.release().await.unwrap();
    let released = Instant::now();
    assert!(expect_grant(waiter).await.is_held());
    assert!(released.elapsed() < 2 * LEASE);
    assert!(context.proxy.drop_count() > 0);
}

#[tokio::test]
async fn a_waiter_granted_while_disconnected_keeps_its_grant() {
    let context = TestContext::start().await;
    let guard = context.other_client.lock("a").await.unwrap();
    let waiter = enqueue(&context.client, context.client.lock("a")).await;
    let behind = enqueue(&context.other_client, context.other_client.lock("a")).await;
    context.proxy.reject_connections();
    guard.release().await.unwrap();
    context.proxy.clear_faults();
    let _guard = expect_grant(waiter).await;
    assert!(!behind.is_finished());
}
