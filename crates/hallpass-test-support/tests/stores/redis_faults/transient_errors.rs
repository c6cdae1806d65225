//! Transient errors are retried, and reported with their cause.

use std::time::Duration;

use hallpass::Error;
use hallpass_test_support::{Proxy, RedisServer, ReservedPort};
use tokio::time::sleep;

use super::TestContext;
use crate::support::*;

/// Makes the server reject the login of every client but the admin, on open connections too.
fn reject_logins(server: &RedisServer) {
    server.run(&["ACL", "SETUSER", "default", "resetpass", ">other"]);
    server.run(&["CLIENT", "KILL", "USER", "default"]);
}

fn accept_logins(server: &RedisServer) {
    server.run(&["ACL", "SETUSER", "default", "nopass"]);
}

/// A replica whose primary never responds.
fn start_replica() -> (RedisServer, ReservedPort) {
    let (replica, primary_port) = (RedisServer::start(), ReservedPort::any());
    replica.run(&["REPLICAOF", "127.0.0.1", &primary_port.number().to_string()]);
    (replica, primary_port)
}

#[tokio::test]
async fn a_waiter_outlasts_a_password_that_is_wrong_for_three_seconds() {
    let server = RedisServer::start();
    let url = with_default_lease(&server.url());
    let (holder, waiter) = tokio::join!(connect(&url), connect(&url));
    let guard = holder.lock("a").await.unwrap();
    let waiting = enqueue(&waiter, waiter.lock("a").wait_forever()).await;

    reject_logins(&server);
    let error = waiter.lock("b").try_acquire().await.unwrap_err();
    assert_matches!(&error, Error::Unavailable(it) if !it.is_outage());
    assert_mentions(&error, &["password"]);
    sleep(Duration::from_secs(3)).await;
    accept_logins(&server);

    drop(guard);
    expect_grant(waiting).await.release().await.unwrap();
}

#[tokio::test]
async fn a_password_that_stays_wrong_is_a_configuration_error_and_the_cause_of_the_loss() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    reject_logins(&context.server);
    assert_mentions(
        &Error::Lost(with_timeout(guard.lost()).await),
        &["password"],
    );
    assert_config_error(with_timeout(context.client.lock("b")).await, &["password"]);
}

#[tokio::test]
async fn the_loss_reports_that_the_endpoint_led_to_a_replica() {
    let (context, (replica, _primary_port)) = (TestContext::start().await, start_replica());
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.set_server_port(replica.port());
    context.proxy.close_connections();
    assert_mentions(&Error::Lost(with_timeout(guard.lost()).await), &["replica"]);

    context.proxy.set_server_port(context.server.port());
    assert_freed(&context.client, "b").await;
}

#[tokio::test]
async fn connect_retries_while_an_endpoint_resolves_to_a_replica() {
    let (primary, (replica, _primary_port)) = (RedisServer::start(), start_replica());
    let proxy = Proxy::start(replica.port());
    let url = proxy.url();
    let (connected, ()) = tokio::join!(try_connect(&url), async {
        wait_until(async || proxy.connection_count() > 0).await;
        sleep(SHORT_DELAY).await;
        proxy.set_server_port(primary.port());
    });
    assert_freed(&connected.unwrap(), "a").await;
}
