//! A store that is running must not make `fail_open` run work while another client holds the lock.

use std::time::Duration;

use hallpass::{Error, Guard, Held, Locks};
use hallpass_test_support::{Proxy, RedisServer};

use super::set_memory_full;
use crate::support::*;

/// A client behind a proxy, and another client that holds the name `a`.
struct HeldName {
    server: RedisServer,
    proxy: Proxy,
    client: Locks,
    _guard: Guard,
}

impl HeldName {
    async fn start() -> Self {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.port());
        let holder = connect(&with_default_lease(&server.url())).await;
        Self {
            client: connect(&with_default_lease(&proxy.url())).await,
            _guard: holder.lock("a").await.unwrap(),
            server,
            proxy,
        }
    }

    /// Returns whether the work had the lock.
    async fn run_fail_open(&self, wait: Duration) -> Result<bool, Error> {
        let request = self.client.lock("a").wait(wait).fail_open();
        with_timeout(request.with(async |held: Option<Held>| held.is_some())).await
    }
}

#[tokio::test]
async fn one_dead_connection_is_not_an_outage() {
    let context = HeldName::start().await;
    context.proxy.pause_open_connections();
    assert_matches!(
        context.run_fail_open(SHORT_DELAY).await,
        Err(Error::Unavailable(_))
    );
    let result = context.run_fail_open(Duration::ZERO).await;
    assert_matches!(result, Err(Error::Unavailable(_) | Error::Timeout(_)));
}

#[tokio::test]
async fn a_store_that_is_slower_than_the_wait_is_not_an_outage() {
    let context = HeldName::start().await;
    context.proxy.delay_replies(Duration::from_millis(650));
    let result = context.run_fail_open(SHORT_DELAY).await;
    assert_matches!(&result, Err(Error::Unavailable(it)) if !it.is_outage());
}

#[tokio::test]
async fn a_store_that_responds_on_no_connection_is_an_outage() {
    let context = HeldName::start().await;
    context.proxy.pause_traffic();
    assert_matches!(context.run_fail_open(SHORT_DELAY).await, Ok(false));
}

#[tokio::test]
async fn a_full_store_fails_closed_for_a_held_name() {
    let context = HeldName::start().await;
    set_memory_full(&context.server);
    let error = context.run_fail_open(LEASE).await.unwrap_err();
    assert_mentions(&error, &["maxmemory"]);
}

#[tokio::test]
async fn a_store_at_maxclients_is_not_an_outage() {
    let context = HeldName::start().await;
    context.server.run(&["CONFIG", "SET", "maxclients", "1"]);
    context.proxy.close_connections();
    let error = context.run_fail_open(LEASE).await.unwrap_err();
    assert_mentions(&error, &["maxclients"]);
}

#[tokio::test]
async fn a_store_that_runs_a_long_script_is_not_an_outage() {
    let context = HeldName::start().await;
    (context.server).run(&["CONFIG", "SET", "busy-reply-threshold", "10"]);
    let mut admin = context.server.admin();
    let endless_loop = redis::cmd("EVAL")
        .arg("while true do end")
        .arg(0)
        .get_packed_command();
    admin.send_packed_command(&endless_loop).unwrap();
    wait_until(async || context.server.try_query::<()>(&["PING"]).is_err()).await;

    let error = context.run_fail_open(SHORT_DELAY).await.unwrap_err();
    assert_matches!(&error, Error::Unavailable(it) if !it.is_outage());
}

#[tokio::test]
async fn a_store_that_is_blocked_for_three_seconds_is_not_an_outage() {
    let context = HeldName::start().await;
    context.server.freeze();
    let (result, ()) = tokio::join!(context.run_fail_open(SHORT_DELAY), async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        context.server.thaw();
    });
    assert_matches!(result, Err(Error::Unavailable(_)));
}

#[tokio::test]
async fn a_store_that_rejects_all_writes_fails_closed_for_a_held_name() {
    let context = HeldName::start().await;
    (context.server).run(&["CONFIG", "SET", "min-replicas-to-write", "1"]);
    let error = context.run_fail_open(SHORT_DELAY).await.unwrap_err();
    assert_mentions(&error, &["rejects all writes"]);
}
