//! How replicas are counted, and the effects of their joining and leaving.

use std::time::Instant;

use hallpass::inspect::State;
use hallpass::{Error, Locks, QuarantineCause};
use hallpass_test_support::{Proxy, RedisServer, ReplicatedRedis, Topology};
use tokio::time::sleep;

use crate::support::*;

#[track_caller]
fn assert_outage<T: std::fmt::Debug>(result: Result<T, Error>, expected_texts: &[&str]) {
    let error = result.unwrap_err();
    assert_matches!(&error, Error::Unavailable(cause) if cause.quarantine().is_none());
    assert_mentions(&error, expected_texts);
}

#[tokio::test]
async fn the_url_of_a_replica_is_rejected() {
    let redis = ReplicatedRedis::plain();
    for parameters in ["", "?best_effort=true"] {
        let result = try_connect(&(redis.server(1).url() + parameters)).await;
        assert_config_error(result, &["replica", "primary"]);
    }
}

#[tokio::test]
async fn the_first_replica_starts_a_quarantine() {
    let primary = RedisServer::start();
    primary.run(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    let (holder, other_client) = (connect(&primary.url()).await, connect(&primary.url()).await);
    let guard = holder.lock("a").await.unwrap();
    let watch = HoldMonitor::start(&holder, &guard);
    let waiter = enqueue(&other_client, other_client.lock("a").wait_forever()).await;
    let args = ["--replicaof", "127.0.0.1", &primary.port().to_string()];
    let _replica = RedisServer::builder().args(args).start();
    watch.assert_replaced_by(&expect_grant(waiter).await).await;
}

#[tokio::test]
async fn two_nodes_stop_granting_while_one_is_down_and_report_the_cause() {
    let mut redis = ReplicatedRedis::builder(Topology::Plain).nodes(2).start();
    let locks = connect(&redis.url()).await;
    let guard = locks.lock("a").await.unwrap();
    redis.kill(1);
    with_timeout(guard.lost()).await;
    let expected_texts = ["only replica", "three", "replicas=N"];
    assert_outage(try_connect(&redis.url()).await, &expected_texts);
    assert_outage(locks.inspector().health().await, &expected_texts);

    redis.clear_faults();
    let next = with_timeout(locks.lock("a").wait_forever()).await.unwrap();
    assert!(next.token() > guard.token());
    drop(next);
    locks.close().await.unwrap();

    redis.kill(1);
    assert_freed(&connect(&(redis.url() + "?replicas=0")).await, "a").await;
}

#[tokio::test]
async fn a_count_in_the_url_outlasts_the_data() {
    let restarted_empty = RedisServer::start();
    let result = try_connect(&(restarted_empty.url() + "?replicas=2")).await;
    assert_outage(result, &["0 of its 2"]);
}

#[tokio::test]
async fn a_replica_that_connects_again_counts_once_and_stops_no_holder() {
    let mut redis = ReplicatedRedis::plain();
    let locks = connect(&redis.url()).await;
    let guard = locks.lock("a").await.unwrap();
    // The primary keeps the old link, as when a replica's host has lost power.
    redis.freeze(1);
    let [primary, replica_port] = [0, 1].map(|node| redis.server(node).port().to_string());
    let _rebooted = RedisServer::builder()
        .args(["--replicaof", "127.0.0.1", &primary])
        .args(["--replica-announce-port", &replica_port])
        .start();
    hallpass_test_support::wait_until("it is listed twice", || {
        let info: String = redis.server(0).query(&["INFO", "replication"]);
        info.matches("state=online").count() == 3
    });
    sleep(LEASE / 2).await;
    redis.kill(2);
    sleep(LEASE).await;
    assert!(guard.is_held());
    locks.health().await.unwrap();
}

#[tokio::test]
async fn a_replica_that_reconnects_with_no_client_connected_starts_a_quarantine() {
    let redis = ReplicatedRedis::plain();
    connect(&redis.url()).await.close().await.unwrap();
    let inspector = Locks::builder(redis.url()).inspector().await.unwrap();
    sleep(LEASE).await;
    assert_matches!(inspector.state().await, Ok(State::Open));

    // A partial sync is enough: a replica can restart from a snapshot that predates its absence.
    redis.server(1).run(&["CLIENT", "KILL", "TYPE", "master"]);
    let cause = QuarantineCause::ReplicaReturned;
    wait_until(async || inspector.state().await.unwrap() == State::Unopened(cause)).await;
    let builder = Locks::builder(redis.url()).max_lease(LEASE);
    let result = builder
        .quarantine_wait(SHORT_DELAY)
        .connect()
        .await
        .unwrap_err();
    assert_mentions(&result, &["quarantine", "another primary"]);
    assert_freed(&connect(&redis.url()).await, "a").await;
    inspector.health().await.unwrap();
}

#[tokio::test]
async fn a_quarantine_starts_only_once_a_majority_confirms() {
    let mut redis = ReplicatedRedis::builder(Topology::Plain).nodes(2).start();
    redis.freeze(1);
    assert_outage(try_connect(&redis.url()).await, &["only replica"]);
    sleep(LEASE).await;
    redis.clear_faults();
    let start = Instant::now();
    connect(&redis.url()).await;
    assert!(start.elapsed() >= LEASE - SHORT_DELAY);
}

#[tokio::test]
async fn a_replica_that_connects_during_the_wait_starts_the_quarantine_at_once() {
    let mut redis = ReplicatedRedis::builder(Topology::Plain).nodes(2).start();
    redis.freeze(1);
    redis.server(0).run(&["CLIENT", "KILL", "TYPE", "replica"]);
    let builder = || Locks::builder(redis.url() + "?replicas=1").max_lease(30 * LEASE);
    let _client = tokio::spawn(builder().connect());
    wait_until(async || redis.server(0).info::<u32>("blocked_clients") == 1).await;
    redis.server(1).thaw();
    let inspector = builder().inspector();
    hallpass_test_support::wait_until("the replica is back", || {
        redis.server(0).info::<u32>("connected_slaves") == 1
    });
    let inspector = inspector.await.unwrap();
    let is_running = |state| matches!(state, Ok(State::Quarantined(it)) if it.left < 30 * LEASE);
    wait_until(async || is_running(inspector.state().await)).await;
}

/// The replica may have kept the leases of another primary alive until its return.
#[tokio::test]
async fn a_confirmation_from_within_a_quarantine_does_not_cover_a_later_disconnection() {
    let redis = ReplicatedRedis::builder(Topology::Plain).nodes(2).start();
    let builder = || Locks::builder(redis.url()).max_lease(LEASE);
    let first = builder().quarantine_wait(SHORT_DELAY).connect().await;
    assert_mentions(&first.unwrap_err(), &["quarantine"]);
    let end = Instant::now() + LEASE;
    sleep(LEASE / 2).await;
    let (sender, notifications) = std::sync::mpsc::channel();
    let late = builder().on_quarantine(move |_| _ = sender.send(()));
    let late = tokio::spawn(late.connect());
    wait_until(async || notifications.try_recv().is_ok() || late.is_finished()).await;
    redis.server(1).run(&["REPLICAOF", "NO", "ONE"]);
    tokio::time::sleep_until((end + SHORT_DELAY).into()).await;

    let returned = Instant::now();
    redis.follow(1, 0);
    // On a slow machine its WAIT ends first.
    if with_timeout(late).await.unwrap().is_err() {
        redis.wait_until_stable();
        connect(&redis.url()).await;
    }
    assert!(returned.elapsed() >= LEASE);
}

#[tokio::test]
async fn a_replica_with_two_links_is_not_a_majority_of_four() {
    let mut redis = ReplicatedRedis::plain();
    let (proxy, replica) = (Proxy::start(redis.server(0).port()), 1);
    let port = proxy.port().to_string();
    (redis.server(replica)).run(&["REPLICAOF", "127.0.0.1", &port]);
    wait_until(async || redis.server(replica).info::<String>("master_link_status") == "up").await;
    let locks = connect(&(redis.url() + "?replicas=3")).await;
    let guard = locks.lock("a").await.unwrap();
    redis.kill(2);
    let killed = Instant::now();
    while killed.elapsed() < LEASE {
        // The primary keeps the old link, and what was confirmed on it.
        proxy.pause_open_connections();
        (redis.server(replica)).run(&["CLIENT", "KILL", "TYPE", "master"]);
        sleep(SHORT_DELAY).await;
    }
    assert!(!guard.is_held());
}

#[tokio::test]
async fn a_connection_that_was_routed_to_an_old_primary_is_replaced() {
    let (primary, old) = (RedisServer::start(), RedisServer::start());
    let endpoint = Proxy::start(primary.port());
    let locks = connect(&endpoint.url()).await;
    let guard = locks.lock("a").await.unwrap();
    // Renewals get a connection of their own, which stays with the primary.
    wait_until(async || endpoint.connection_count() >= 2).await;
    endpoint.set_server_port(old.port());
    primary.run(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    let waiter = tokio::spawn(locks.lock("b").wait_forever().into_future());
    with_timeout(guard.lost()).await;
    endpoint.set_server_port(primary.port());
    assert!(expect_grant(waiter).await.is_held());
}
