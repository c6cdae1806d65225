//! Which failures let work run without its lock.

use std::time::Duration;

use hallpass::{Error, Held, Locks, blocking};
use hallpass_test_support::RedisServer;

use super::{TestContext, set_memory_full};
use crate::support::{LEASE, SHORT_DELAY, connect, enqueue, wait_until, with_timeout};

async fn get_token(held: Option<Held>) -> Option<u64> {
    held.map(|held| held.token())
}

#[tokio::test]
async fn a_working_store_locks_as_usual_and_busy_stays_busy() {
    let context = TestContext::start().await;
    let nested = context.client.lock("a").fail_open().with(async |held| {
        assert!(
            context
                .other_client
                .lock("a")
                .try_acquire()
                .await
                .unwrap()
                .is_none()
        );
        let inner = context
            .client
            .lock("a")
            .fail_open()
            .try_with(get_token)
            .await;
        assert_eq!(inner.unwrap(), Some(Some(held.unwrap().token())));
    });
    with_timeout(nested).await.unwrap();

    let _holder = context.other_client.lock("a").await.unwrap();
    let attempt = context
        .client
        .lock("a")
        .fail_open()
        .try_with(get_token)
        .await;
    assert_matches!(attempt, Ok(None));
    let waited = context
        .client
        .lock("a")
        .wait(SHORT_DELAY)
        .fail_open()
        .with(get_token);
    assert_matches!(waited.await, Err(Error::Timeout(_)));
    let invalid = context.client.lock("").fail_open().with(get_token);
    assert_matches!(invalid.await, Err(Error::Invalid(_)));
}

#[tokio::test]
async fn an_outage_runs_only_fail_open_work_and_gives_it_no_token() {
    let context = TestContext::start().await;
    context.proxy.reject_connections();
    let request = || context.client.lock("a").wait(SHORT_DELAY);
    assert_matches!(request().await, Err(Error::Unavailable(_)));
    let spawned = tokio::spawn(request().fail_open().with(get_token));
    assert_matches!(spawned.await.unwrap(), Ok(None));
    assert_matches!(
        request().fail_open().try_with(get_token).await,
        Ok(Some(None))
    );

    context.proxy.clear_faults();
    wait_until(async || matches!(request().fail_open().with(get_token).await, Ok(Some(_)))).await;
}

#[tokio::test]
async fn a_full_store_fails_open_for_a_free_name() {
    let context = TestContext::start().await;
    set_memory_full(&context.server);
    assert_matches!(
        context.client.lock("a").fail_open().with(get_token).await,
        Ok(None)
    );
}

#[tokio::test]
async fn a_waiter_that_was_behind_a_holder_fails_closed() {
    let context = TestContext::start().await;
    let _holder = context.other_client.lock("a").await.unwrap();
    let request = || context.client.lock("a");
    // The waits end before the lease expires, after it expires, and at the default outage timeout.
    let mut waiters = Vec::new();
    for request in [
        request().wait(LEASE / 2),
        request().wait(LEASE * 2),
        request(),
    ] {
        waiters.push(enqueue(&context.client, request.fail_open().with(get_token)).await);
    }
    context.proxy.reject_connections();
    for waiter in waiters {
        let outcome = with_timeout(waiter).await.unwrap();
        assert_matches!(&outcome, Err(Error::Unavailable(it)) if !it.is_outage());
    }
}

#[tokio::test]
async fn a_quarantine_fails_closed() {
    let context = TestContext::start().await;
    context.server.flush();
    let attempt = context
        .client
        .lock("a")
        .fail_open()
        .try_with(get_token)
        .await;
    assert_matches!(&attempt, Err(Error::Unavailable(it)) if it.quarantine().is_some());
    let waited = with_timeout(context.client.lock("a").fail_open().with(get_token)).await;
    assert_matches!(waited, Ok(Some(_)));
}

#[tokio::test]
async fn a_lost_parent_fails_closed() {
    let context = TestContext::start().await;
    let parent = context.client.lock("a").await.unwrap();
    context.proxy.reject_connections();
    let waiting = parent.lock("b").wait_forever().fail_open().with(get_token);
    assert_matches!(with_timeout(waiting).await, Err(Error::Lost(_)));
    let late = parent.lock("b").fail_open().try_with(get_token);
    assert_matches!(late.await, Err(Error::Lost(_)));
}

#[tokio::test]
async fn missing_permissions_fail_closed() {
    let server = RedisServer::start();
    let locks = connect(&server.url()).await;
    server.run(&["ACL", "SETUSER", "default", "-evalsha"]);
    let result = with_timeout(locks.lock("a").fail_open().with(get_token)).await;
    assert_matches!(result, Err(Error::Config(_)));
}

#[tokio::test(start_paused = true)]
async fn a_deadlock_fails_closed() {
    let locks = Locks::connect("memory:").await.unwrap();
    let both_hold = tokio::sync::Barrier::new(2);
    let lock_in_order = async |first, second| {
        let parent = locks.lock(first).await.unwrap();
        both_hold.wait().await;
        parent.lock(second).fail_open().with(get_token).await
    };
    assert_matches!(
        tokio::join!(lock_in_order("a", "b"), lock_in_order("b", "a")),
        (Ok(Some(_)), Err(Error::Deadlock(_))) | (Err(Error::Deadlock(_)), Ok(Some(_)))
    );
}

#[test]
fn blocking_requests_fail_open_too() {
    let mut server = RedisServer::start();
    let builder = blocking::Locks::builder(server.url()).max_lease(LEASE);
    let locks = builder.connect().unwrap();
    let request = || locks.lock("a").wait(SHORT_DELAY).fail_open();
    let locked = |held: Option<blocking::Held>| held.is_some();
    let holder = locks.lock("a").acquire().unwrap();
    assert_matches!(request().try_with(locked), Ok(None));
    holder.release().unwrap();
    assert_matches!(request().with(locked), Ok(true));

    server.kill();
    assert_matches!(request().with(locked), Ok(false));
    assert_matches!(request().try_with(locked), Ok(Some(false)));
}

#[tokio::test]
async fn bad_input_is_an_error_in_an_outage_too() {
    let context = TestContext::start().await;
    context.proxy.reject_connections();
    let request = || context.client.lock("a").wait(SHORT_DELAY);
    assert_matches!(request().fail_open().with(get_token).await, Ok(None));
    for bad in [
        request().label("x".repeat(257)),
        request().fixed_lease(Duration::ZERO),
    ] {
        assert_matches!(
            bad.fail_open().with(get_token).await,
            Err(Error::Invalid(_))
        );
    }
}
