//! Transports, authentication and ACL permissions.

use hallpass::{Error, Locks};
use hallpass_test_support::{Certificates, RedisServer};
use tokio::time::sleep;

use super::KEY;
use crate::support::*;

/// Every rule of the minimal ACL user, and the text that the error must contain if it is missing.
const PERMISSIONS: [(&str, &str); 17] = [
    ("~hallpass:*", "hallpass:"),
    ("&hallpass:*", "channel"),
    ("+select", "select"),
    ("+subscribe", "subscribe"),
    ("+evalsha", "evalsha"),
    ("+script|load", "script"),
    ("+info", "info"),
    ("+time", "time"),
    ("+hget", "hget"),
    ("+hmget", "hmget"),
    ("+hset", "hset"),
    ("+hdel", "hdel"),
    ("+hscan", "hscan"),
    ("+hlen", "hlen"),
    ("+exists", "exists"),
    ("+unlink", "unlink"),
    ("+publish", "publish"),
];

fn build_url_with_login(server: &RedisServer, login: &str) -> String {
    server.url().replace("://", &format!("://{login}@"))
}

/// Creates a user with every permission except `missing`, and returns its URL.
fn create_user_without(server: &RedisServer, missing: &str) -> String {
    let mut command = vec!["ACL", "SETUSER", "app", "reset", "on", ">hunter2"];
    command.extend(
        PERMISSIONS
            .iter()
            .map(|r| r.0)
            .filter(|&permission| permission != missing),
    );
    server.run(&command);
    build_url_with_login(server, "app:hunter2") + "/1"
}

/// Hands a lock off between two new clients, and returns one of them.
pub async fn assert_handoff_works(url: &str) -> Locks {
    let (one, two) = tokio::join!(connect(url), connect(url));
    let guard = one.lock("a").await.unwrap();
    assert_busy(&two, "a").await;
    let waiter = enqueue(&two, two.lock("a")).await;
    guard.release().await.unwrap();
    expect_grant(waiter).await.release().await.unwrap();
    two.close().await.unwrap();
    one
}

#[track_caller]
pub fn assert_no_password(output: impl std::fmt::Debug) {
    let output = format!("{output:?}");
    assert!(!output.contains("hunter2"), "{output}");
}

#[tokio::test]
async fn a_password_may_contain_any_character_and_is_never_shown() {
    let args = ["--requirepass", "hunter2 @/#%"];
    let mut server = RedisServer::builder().args(args).start();
    let locks =
        assert_handoff_works(&build_url_with_login(&server, ":hunter2%20%40%2F%23%25")).await;
    let guard = locks.lock("a").await.unwrap();
    assert_no_password((&locks, locks.lock("a"), &guard, guard.held()));
    server.kill();
    let error = locks.lock("b").try_acquire().await.unwrap_err();
    assert_no_password((error.to_string(), error));
}

#[tokio::test]
async fn a_wrong_or_missing_password_is_named_in_the_error() {
    let args = ["--requirepass", "right"];
    let server = RedisServer::builder().args(args).start();
    for url in [
        server.url(),
        build_url_with_login(&server, ":hunter2"),
        build_url_with_login(&server, "nobody:hunter2"),
        server.unix_url() + "?pass=hunter2",
    ] {
        let result = try_connect(&url).await;
        assert_no_password(&result);
        assert_config_error(result, &["password"]);
    }
}

#[tokio::test]
async fn the_minimal_permissions_are_enough() {
    let mut server = RedisServer::start();
    let url = create_user_without(&server, "");
    let locks = assert_handoff_works(&url).await;
    churn(locks.clone()).await;
    std::mem::forget(locks.lock("a").fixed_lease(LEASE / 2).await.unwrap());
    sleep(LEASE).await;
    assert_freed(&locks, "a").await;
    locks.close().await.unwrap();
    assert_eq!(server.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);

    server.run(&["SAVE"]);
    server.restart();
    assert_handoff_works(&create_user_without(&server, "")).await;
}

#[tokio::test]
async fn each_missing_permission_is_named_at_connect() {
    for (permission, expected_text) in PERMISSIONS {
        println!("without {permission}");
        let server = RedisServer::start();
        let result = try_connect(&create_user_without(&server, permission)).await;
        assert_no_password(&result);
        assert_config_error(result, &["ACL", expected_text]);
    }
}

#[tokio::test]
async fn databases_never_interact() {
    let server = RedisServer::start();
    let urls = [3, 4].map(|number| format!("{}/{number}", server.url()));
    let (three, four) = tokio::join!(
        assert_handoff_works(&urls[0]),
        assert_handoff_works(&urls[1])
    );
    let _guard = three.lock("a").await.unwrap();
    assert_matches!(four.lock("a").try_acquire().await, Ok(Some(_)));
    assert!(!server.query::<bool>(&["EXISTS", KEY]));
}

#[tokio::test]
async fn a_database_that_the_server_lacks_is_named_in_the_error() {
    let server = RedisServer::start();
    let result = try_connect(&format!("{}/99", server.url())).await;
    assert_config_error(result, &["database"]);
}

#[tokio::test]
async fn a_unix_socket_and_the_valkey_scheme_reach_the_same_locks() {
    let server = RedisServer::start();
    create_user_without(&server, "");
    let socket = assert_handoff_works(&(server.unix_url() + "?db=1&user=app&pass=hunter2")).await;
    let _guard = socket.lock("a").await.unwrap();
    let valkey = connect(&format!("valkey://127.0.0.1:{}/1", server.port())).await;
    assert_busy(&valkey, "a").await;
}

pub fn with_ca_file(url: &str, files: &Certificates) -> String {
    format!("{url}?ca_file={}", files.ca_file.display())
}

#[tokio::test]
async fn tls_works_under_both_schemes() {
    let server = RedisServer::builder().tls().start();
    let url = with_ca_file(&server.url(), server.certificates());
    assert_handoff_works(&url).await;
    assert_handoff_works(&url.replace("rediss:", "valkeys:")).await;
}

#[tokio::test]
async fn a_certificate_of_an_unknown_authority_is_rejected() {
    let server = RedisServer::builder().tls().start();
    let dir = tempfile::tempdir().unwrap();
    let untrusted_url = with_ca_file(&server.url(), &Certificates::generate(dir.path()));
    for url in [server.url(), untrusted_url] {
        assert_config_error(try_connect(&url).await, &["certificate", "ca_file"]);
    }
}

#[tokio::test]
async fn a_missing_ca_file_is_named_in_the_error() {
    let server = RedisServer::builder().tls().start();
    let path = server.dir().join("missing.pem").display().to_string();
    let result = try_connect(&format!("{}?ca_file={path}", server.url())).await;
    assert_config_error(result, &[&path]);
}

#[tokio::test]
async fn a_client_certificate_is_presented() {
    let args = ["--tls-auth-clients", "yes"];
    let server = RedisServer::builder().tls().args(args).start();
    let files = server.certificates();
    let anonymous = with_ca_file(&server.url(), files);
    let result = try_connect(&anonymous).await;
    assert_matches!(result, Err(Error::Config(_) | Error::Unavailable(_)));
    let (cert, key) = (files.cert_file.display(), files.key_file.display());
    assert_handoff_works(&format!("{anonymous}&cert_file={cert}&key_file={key}")).await;
}
