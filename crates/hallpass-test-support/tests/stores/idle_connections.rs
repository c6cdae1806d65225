//! Clients behind a proxy that silently drops idle connections.

use std::time::Duration;

use hallpass::Locks;
use hallpass_test_support::{EtcdCluster, IdleProxy, RedisServer};
use tokio::time::sleep;

use crate::support::*;

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

async fn connect_through(proxy: &IdleProxy, scheme: &str, parameters: &str) -> Locks {
    let port = proxy.port();
    connect(&format!(
        "{scheme}://127.0.0.1:{port}?max_lease=10s{parameters}"
    ))
    .await
}

/// Uses each connection of a client, before and after `idle`.
async fn assert_survives(locks: &Locks, idle: impl Future<Output = ()>) {
    let guard = locks.lock("held").await.unwrap();
    locks.health().await.unwrap();
    idle.await;

    let request = locks.lock("held").fail_open();
    assert_matches!(request.try_with(async |_| ()).await, Ok(None));
    locks.health().await.unwrap();
    guard.release().await.unwrap();
}

#[tokio::test]
async fn redis_connections_are_kept_alive() {
    let server = RedisServer::start();
    let proxy = IdleProxy::start(server.port(), IDLE_TIMEOUT);
    let locks = connect_through(&proxy, "redis", "").await;
    assert_survives(&locks, async { sleep(IDLE_TIMEOUT + LEASE).await }).await;
}

#[tokio::test]
async fn etcd_connections_are_kept_alive() {
    let etcd = EtcdCluster::start();
    let proxy = IdleProxy::start(etcd.port(0), IDLE_TIMEOUT);
    let locks = connect_through(&proxy, "etcd", "").await;
    assert_survives(&locks, async { sleep(IDLE_TIMEOUT + LEASE).await }).await;
}

#[tokio::test]
async fn connections_are_replaced_after_the_runtime_was_blocked() {
    let server = RedisServer::start();
    let proxy = IdleProxy::start(server.port(), IDLE_TIMEOUT);
    let locks = connect_through(&proxy, "redis", "").await;
    assert_survives(&locks, async { std::thread::sleep(IDLE_TIMEOUT + LEASE) }).await;
}

#[tokio::test]
async fn idle_redisson_connections_are_replaced() {
    let server = RedisServer::start();
    let proxy = IdleProxy::start(server.port(), IDLE_TIMEOUT);
    let locks = connect_through(&proxy, "redis", "&redisson=true").await;
    assert_freed(&locks, "a").await;
    sleep(IDLE_TIMEOUT + LEASE).await;
    assert_matches!(locks.lock("a").try_acquire().await, Ok(Some(_)));
}
