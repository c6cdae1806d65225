//! Servers that lack what the guarantee needs, and clients that do without it.

use std::io::{Read, Seek};
use std::time::Duration;

use hallpass::{Locks, Loss};
use hallpass_test_support::{RedisServer, ReplicatedRedis, Topology};

use crate::support::*;

fn with_best_effort(url: &str) -> String {
    with_parameter(url, "best_effort=true")
}

/// With a `max_lease` this long, a quarantine would fail the test.
async fn assert_works_without_quarantine(url: &str) {
    let connect = || Locks::builder(with_best_effort(url)).max_lease(Duration::from_secs(3600));
    let one = with_timeout(connect().connect()).await.unwrap();
    let two = with_timeout(connect().connect()).await.unwrap();
    let guard = one.lock("a").await.unwrap();
    let waiter = enqueue(&two, two.lock("a")).await;
    assert_eq!(two.inspector().status("a").await.unwrap().waiters.len(), 1);
    guard.release().await.unwrap();
    expect_grant(waiter).await.release().await.unwrap();
    two.health().await.unwrap();
}

#[tokio::test]
async fn without_permission_for_info_or_wait_only_best_effort_works() {
    let redis = ReplicatedRedis::plain();
    let primary = redis.server(0);
    for (rules, expected_text) in [(["+wait", "-info"], "info"), (["-wait", "+info"], "wait")] {
        primary.flush();
        primary.run(&["ACL", "SETUSER", "default", rules[0], rules[1]]);
        let result = try_connect(&redis.url()).await;
        assert_config_error(result, &["ACL", expected_text, "best_effort"]);
    }
    primary.flush();
    primary.run(&["ACL", "SETUSER", "default", "-info"]);
    assert_works_without_quarantine(&redis.url()).await;
}

#[tokio::test]
async fn a_server_without_info_or_wait_serves_only_best_effort() {
    let without = |command| ["--rename-command", command, ""];
    let server = RedisServer::builder().args(without("INFO")).start();
    assert_config_error(try_connect(&server.url()).await, &["INFO", "best_effort"]);
    assert_works_without_quarantine(&server.url()).await;

    let redis = ReplicatedRedis::builder(Topology::Plain).nodes(2);
    let redis = redis.args(without("WAIT")).start();
    assert_config_error(try_connect(&redis.url()).await, &["WAIT", "best_effort"]);
    assert_works_without_quarantine(&with_parameter(&redis.url(), "namespace=other")).await;
}

#[tokio::test]
async fn the_guarantee_needs_no_config() {
    let redis = ReplicatedRedis::builder(Topology::Plain).nodes(2);
    let redis = redis.args(["--rename-command", "CONFIG", ""]).start();
    assert_freed(&connect(&redis.url()).await, "a").await;
    let diagnostics = Locks::builder(redis.url()).max_lease(LEASE).check_up();
    let exclusion = hallpass::doctor::Guarantee::MutualExclusion;
    let status = diagnostics.await.unwrap().guarantee_status(exclusion);
    assert_eq!(status, hallpass::doctor::GuaranteeStatus::Holds);
}

#[tokio::test]
async fn the_clients_of_a_namespace_must_agree() {
    let server = RedisServer::start();
    let (strict, relaxed) = (server.url(), with_best_effort(&server.url()));
    for (first, second) in [(&strict, &relaxed), (&relaxed, &strict)] {
        server.flush();
        let locks = connect(first).await;
        let guard = locks.lock("a").await.unwrap();
        assert_config_error(try_connect(second).await, &["best_effort", "namespace"]);
        assert_config_error(Locks::builder(second).inspector().await, &["best_effort"]);
        guard.release().await.unwrap();
        locks.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_release_that_the_server_lost_does_not_block_forever() {
    let mut server = RedisServer::start();
    let url = with_best_effort(&server.url());
    let locks = connect(&url).await;
    let (kept, released) = (locks.lock("kept").await, locks.lock("a").await);
    server.run(&["SAVE"]);
    released.unwrap().release().await.unwrap();
    server.restart();
    let loss = with_timeout(kept.unwrap().lost()).await;
    assert_matches!(loss, Loss::DataLost | Loss::Unrenewed);
    assert_freed(&connect(&url).await, "a").await;
}

#[tokio::test]
async fn the_log_lists_the_lost_guarantees() {
    let (server, mut file) = (RedisServer::start(), tempfile::tempfile().unwrap());
    let logger = tracing_subscriber::fmt().with_writer(file.try_clone().unwrap());
    // With a single dispatcher, the first thread to reach a callsite can disable it for all
    // threads.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _logging = tracing::subscriber::set_default(logger.finish());
    connect(&with_best_effort(&server.url())).await;
    let mut log = String::new();
    file.rewind().unwrap();
    file.read_to_string(&mut log).unwrap();
    for expected_text in ["WARN", "best_effort", "two holders", "tokens can go back"] {
        assert!(log.contains(expected_text), "{log}");
    }
}
