//! Data and settings with which mutual exclusion cannot be guaranteed.

use hallpass::Locks;
use hallpass_test_support::RedisServer;

use super::KEY;
use crate::support::*;

#[tokio::test]
async fn a_foreign_value_under_our_key_is_rejected_and_not_modified() {
    let server = RedisServer::start();
    for write in [
        &["SET", KEY, "theirs"][..],
        &["RPUSH", KEY, "theirs"],
        &["HSET", KEY, "name", "theirs"],
        &["HSET", KEY, "token", "theirs"],
        &["HSET", KEY, "format", "1", "epoch", "2", "token", "3"],
    ] {
        server.flush();
        server.run(write);
        let before: Vec<u8> = server.query(&["DUMP", KEY]);
        assert_config_error(try_connect(&server.url()).await, &[KEY, "namespace"]);
        assert_eq!(server.query::<Vec<u8>>(&["DUMP", KEY]), before);
    }
}

#[tokio::test]
async fn an_unknown_format_is_rejected_and_not_modified() {
    let mut server = RedisServer::start();
    connect(&server.url()).await.close().await.unwrap();
    server.run(&["HSET", KEY, "format", "999"]);
    assert_config_error(try_connect(&server.url()).await, &["format", "999"]);

    server.run(&["SAVE"]);
    server.restart();
    assert_config_error(try_connect(&server.url()).await, &["format", "999"]);
    assert_eq!(server.query::<u32>(&["HGET", KEY, "format"]), 999);
}

#[tokio::test]
async fn another_max_lease_is_rejected() {
    let server = RedisServer::start();
    let locks = connect(&server.url()).await;
    let guard = locks.lock("a").await.unwrap();
    for other in ["1s", "5s"] {
        let url = format!("{}?max_lease={other}", server.url());
        let result = with_timeout(Locks::connect(&url)).await;
        assert_config_error(result, &["max_lease=2s", other]);
    }
    guard.release().await.unwrap();
}
