//! URLs and parameters that are rejected before the client connects.

use std::time::Duration;

use hallpass::{Error, Locks};
use hallpass_test_support::ReservedPort;

use crate::support::*;

#[tokio::test]
async fn a_bad_url_or_parameter_is_named_in_the_error() {
    let port = ReservedPort::any();
    for (url, expected_texts) in [
        ("", &["redis://", "local"][..]),
        ("mysql://ADDRESS", &["mysql", "redis://"]),
        ("ADDRESS", &["redis://"]),
        ("redis://127.0.0.1:port", &["port"]),
        ("redis://ADDRESS/first", &["database"]),
        ("redis://ADDRESS?max_leese=1s", &["max_leese"]),
        ("redis://ADDRESS,ADDRESS", &["redis+cluster://"]),
        ("redis-sentinel://ADDRESS/a", &["redis+sentinel://"]),
        ("redis+sentinel://ADDRESS", &["/NAME"]),
        ("redis+sentinel:///locks", &["no host"]),
        ("redis+sentinel://ADDRESS/a/first", &["database"]),
        ("redis+cluster://ADDRESS/2", &["database"]),
        ("redis+cluster://ADDRESS,127.0.0.1:port", &["port"]),
        ("redis+cluster://ADDRESS?ca_file=a", &["ca_file"]),
        ("redis://ADDRESS?replicas=-1", &["replicas", "number"]),
        ("redis://ADDRESS?best_effort", &["best_effort", "true"]),
        ("memory:?colour=red", &["colour", "namespace"]),
        ("memory:?ca_file=ca.pem", &["ca_file"]),
        ("memory:?lease=soon", &["lease"]),
        ("memory:?lease=1ms", &["lease", "100ms"]),
        ("memory:?max_lease=2h", &["max_lease", "1h"]),
        ("memory:?lease=5s&max_lease=2s", &["max_lease"]),
        ("memory:?namespace=", &["namespace"]),
    ] {
        let url = url.replace("ADDRESS", &format!("127.0.0.1:{}", port.number()));
        println!("{url}");
        assert_config_error(with_timeout(Locks::connect(&url)).await, expected_texts);
    }
}

#[tokio::test]
async fn durations_accept_common_units() {
    for (lease, millis) in [("500ms", 500), ("2s", 2000), ("1m 30s", 90_000)] {
        let url = format!("memory:?namespace=n{millis}&max_lease={lease}");
        let locks = Locks::connect(&url).await.unwrap();
        assert_eq!(locks.grace(), Duration::from_millis(millis) / 5);
    }
}

#[tokio::test]
async fn the_builder_overrides_the_url() {
    let builder = Locks::builder("memory:?lease=5s").lease(LEASE);
    assert_eq!(builder.connect().await.unwrap().grace(), LEASE / 5);
}

#[tokio::test]
async fn a_local_path_that_cannot_hold_a_store_is_named_in_the_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().join("locks").display().to_string();
    assert_config_error(try_connect(&format!("local:{path}")).await, &[&path]);
}

#[tokio::test]
async fn a_closed_port_is_unavailable_and_named() {
    let port = ReservedPort::any();
    let address = format!("127.0.0.1:{}", port.number());
    let error = try_connect(&format!("redis://{address}"))
        .await
        .unwrap_err();
    assert_matches!(error, Error::Unavailable(_));
    assert_mentions(&error, &[&address]);
}

#[tokio::test]
async fn no_error_shows_the_password() {
    let port = ReservedPort::any();
    let address = format!("127.0.0.1:{}", port.number());
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("missing.sock").display().to_string();
    let urls = [
        format!("redis://:hunter2@{address}"),
        format!("rediss://app:hunter2@{address}"),
        format!("redis://app:hunter2@{address}/first"),
        format!("redis://app:hunter2@{address}?colour=red"),
        format!("redis://{address}?password=hunter2"),
        format!("reddis://app:hunter2@{address}"),
        format!("app:hunter2@{address}"),
        format!("redis://app:hunter2#x@{address}"),
        format!("redis://app:x/hunter2@{address}"),
        "redis://app:hunter2@127.0.0.1:port".to_owned(),
        "redis://localhost,password=hunter2".to_owned(),
        format!("redis+cluster://app:hunter2@{address},{address}"),
        format!("redis+cluster://app:x/hunter2@{address}"),
        format!("redis+cluster://app:x?hunter2@{address}"),
        format!("redis+cluster://app:x,hunter2#@{address}"),
        format!("redis+sentinel://:hunter2@{address}/a?sentinel_pass=hunter2"),
        format!("redis+sentinel://{address}/a?sentinel_pass=x&hunter2"),
        format!("redis+sentinel://{address},password=hunter2/a"),
        format!("redis+unix://{socket}?user=app&pass=hunter2"),
    ];
    futures_util::future::join_all(urls.iter().map(async |url| {
        let builder = Locks::builder(url);
        let debug_output = format!("{builder:?}");
        let error = with_timeout(builder.connect()).await.unwrap_err();
        let output = format!("{debug_output} {error} {error:?}");
        assert!(!output.contains("hunter2"), "{url} gave {output}");
    }))
    .await;
}
