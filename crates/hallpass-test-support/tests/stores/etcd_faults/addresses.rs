//! URLs, and endpoints that do not respond.

use futures_util::future::join_all;
use hallpass::{Error, Locks};
use hallpass_test_support::{EtcdCluster, Proxy, ReservedPort};

use super::{assert_handoff_works, assert_no_password};
use crate::support::*;

fn format_address(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

#[tokio::test]
async fn a_dead_or_silent_first_endpoint_is_skipped() {
    let (etcd, dead) = (EtcdCluster::start(), ReservedPort::any());
    let unresponsive = Proxy::start(etcd.port(0));
    unresponsive.pause_traffic();
    for first in [dead.number(), unresponsive.port()] {
        let [first, second] = [first, etcd.port(0)].map(format_address);
        assert_handoff_works(&format!("etcd://{first},{second}")).await;
    }
}

#[tokio::test]
async fn endpoints_that_are_all_dead_are_unavailable_and_one_is_named_in_the_error() {
    let ports = [ReservedPort::any(), ReservedPort::any()];
    let [one, two] = ports.each_ref().map(|port| format_address(port.number()));
    let error = try_connect(&format!("etcd://{one},{two}")).await;
    let error = error.unwrap_err();
    assert_matches!(error, Error::Unavailable(_));
    let message = error.to_string();
    assert!(message.contains(&one) || message.contains(&two), "{error}");
}

#[tokio::test]
async fn a_bad_url_is_named_in_the_error() {
    let port = ReservedPort::any();
    let host = format_address(port.number());
    for (url, expected_texts) in [
        ("etcd://".to_owned(), &["host"][..]),
        ("etcd://127.0.0.1:port".to_owned(), &["port"]),
        (format!("etcd://{host},127.0.0.1:99999"), &["port"]),
        (format!("etcd://http://{host}"), &["scheme"]),
        (format!("etcd://{host}/locks"), &["namespace"]),
        (format!("etcd://{host}?colour=red"), &["colour"]),
        (format!("etcd://{host}?ca_file=ca.pem"), &["ca_file"]),
    ] {
        println!("{url}");
        assert_config_error(try_connect(&url).await, expected_texts);
    }
}

#[tokio::test]
async fn no_error_shows_the_password() {
    let port = ReservedPort::any();
    let host = format_address(port.number());
    let urls = [
        format!("etcd://app:hunter2@{host}"),
        format!("etcds://app:hunter2@{host},{host}"),
        format!("etcd://app:hunter2@{host},app:hunter2@{host}"),
        format!("etcd://app:hunter2@{host}/locks"),
        format!("etcd://app:hunter2@{host}?colour=red"),
        format!("etcd://{host}?password=hunter2"),
        format!("etcd://app:hunter2#x@{host}"),
        format!("etcd://app:hunter2?x@{host}"),
        format!("etcd://app:x/hunter2@{host}"),
        format!("etcd://app:x,hunter2@{host}"),
        "etcd://app:hunter2@127.0.0.1:port".to_owned(),
        "etcd://127.0.0.1:hunter2".to_owned(),
    ];
    join_all(urls.iter().map(|url| async move {
        let builder = Locks::builder(url).max_lease(LEASE);
        let debug_output = format!("{builder:?}");
        let error = with_timeout(builder.connect()).await.unwrap_err();
        assert_no_password((debug_output, error.to_string(), error));
    }))
    .await;
}
