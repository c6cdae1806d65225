//! Scenarios that need a store URL or a Redis server.

use std::sync::mpsc;

use hallpass::blocking::Locks;
use hallpass_test_support::RedisServer;

use crate::support::*;

on_stores!(
    [memory local redis sentinel cluster replicated etcd]
    builder_and_url_select_the_same_namespace
);

async fn builder_and_url_select_the_same_namespace(store: &Store) {
    let builder = hallpass::Locks::builder(store.fixture::<StoreFixture>().address());
    let (from_builder, from_url) = tokio::join!(
        builder.max_lease(LEASE).namespace("selected").connect(),
        store.connect_to_namespace("selected")
    );
    let _guard = from_url.lock("a").await.unwrap();
    assert_busy(&from_builder.unwrap(), "a").await;
}

#[test]
fn a_blocking_guard_outlives_its_client() {
    let locks = Locks::connect("memory:?namespace=outlives").unwrap();
    let guard = locks.lock("a").acquire().unwrap();
    drop(locks);
    assert!(guard.is_held());
}

#[test]
fn a_blocking_call_from_a_hook_is_rejected() {
    let server = RedisServer::start();
    let other = Locks::connect("memory:?namespace=hook").unwrap();
    let (sender, receiver) = mpsc::channel();
    let hook = move |_| _ = sender.send(other.lock("a").acquire());
    let builder = Locks::builder(server.url()).max_lease(LEASE / 2);
    builder.on_quarantine(hook).connect().unwrap();
    assert_config_error(
        receiver.recv_timeout(TEST_TIMEOUT).unwrap(),
        &["on_quarantine"],
    );
}
