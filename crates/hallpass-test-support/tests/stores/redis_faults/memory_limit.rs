//! A server at its `maxmemory`.

use hallpass::Error;
use hallpass_test_support::RedisServer;
use tokio::time::sleep;

use super::{TestContext, evict, remove_memory_limit, set_memory_full};
use crate::support::*;

#[track_caller]
fn assert_full<T: std::fmt::Debug>(result: Result<T, Error>) {
    let error = result.unwrap_err();
    assert_matches!(error, Error::Unavailable(_));
    assert_mentions(&error, &["maxmemory"]);
}

#[tokio::test]
async fn evicting_volatile_keys_keeps_the_locks() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    let server = &context.server;
    server.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]);
    server.run(&["SET", "cached", "value", "EX", "3600"]);
    evict(server);
    sleep(LEASE).await;
    assert_busy(&context.other_client, "a").await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_full_server_rejects_new_locks_and_still_renews_and_releases() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    let waiter = enqueue(
        &context.other_client,
        context.other_client.lock("a").wait_forever(),
    )
    .await;
    set_memory_full(&context.server);

    assert_full(context.client.lock("b").try_acquire().await);
    assert_full(with_timeout(context.client.lock("b")).await);
    assert_full(with_timeout(context.other_client.lock("b").wait_forever()).await);
    assert_full(try_connect(&context.server.url()).await);
    sleep(LEASE + SHORT_DELAY).await;
    assert!(guard.is_held());
    guard.release().await.unwrap();
    expect_grant(waiter).await.release().await.unwrap();

    remove_memory_limit(&context.server);
    assert_freed(&context.client, "b").await;
}

#[tokio::test]
async fn a_rejected_request_does_not_delay_a_release() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    set_memory_full(&context.server);
    let result = context.client.lock("b").try_acquire();
    let (result, released) = with_timeout(async { tokio::join!(result, guard.release()) }).await;
    assert_full(result);
    released.unwrap();
    assert_eq!(context.other_client.holders("a").await.unwrap().len(), 0);
}

#[tokio::test]
async fn a_server_that_is_full_from_the_start_is_named_in_the_error() {
    let server = RedisServer::start();
    set_memory_full(&server);
    assert_full(try_connect(&server.url()).await);
}

/// Redis 8 rejects SUBSCRIBE when it is full. `.ci/run` runs this module on Redis 8.8 too.
#[tokio::test]
async fn a_full_server_releases_after_a_reconnect() {
    let server = RedisServer::start();
    let url = with_default_lease(&server.url());
    let (holder, waiter) = tokio::join!(connect(&url), connect(&url));
    let guard = holder.lock("a").await.unwrap();
    let waiting = enqueue(&waiter, waiter.lock("a").wait_forever()).await;
    set_memory_full(&server);
    server.run(&["CLIENT", "KILL", "TYPE", "pubsub"]);

    guard.release().await.unwrap();
    expect_grant(waiting).await.release().await.unwrap();

    remove_memory_limit(&server);
    let channel_count = || server.query::<Vec<String>>(&["PUBSUB", "CHANNELS"]).len();
    wait_until(async || channel_count() == 2).await;
}

#[tokio::test]
async fn a_full_server_that_rejects_script_load_still_renews_and_releases() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    // The other client would load the script for this one.
    context.other_client.close().await.unwrap();
    context.proxy.reject_script_load_when_full();
    set_memory_full(&context.server);
    context.server.run(&["SCRIPT", "FLUSH"]);

    sleep(LEASE + SHORT_DELAY).await;
    guard.release().await.unwrap();
    assert_eq!(context.client.holders("a").await.unwrap().len(), 0);
}
