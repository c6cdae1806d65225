//! Passwords, roles and certificates.

use std::time::Duration;

use hallpass::Error;
use hallpass_test_support::{Certificates, EtcdCluster};
use tokio::time::sleep;

use super::{PREFIX, assert_handoff, assert_handoff_works, assert_no_password};
use crate::support::*;

fn build_url_with_login(etcd: &EtcdCluster, login: &str) -> String {
    etcd.url().replace("://", &format!("://{login}@"))
}

/// A member with the user `app`, who may use the default namespace alone.
fn start_with_user(password: &str, args: &[&str]) -> EtcdCluster {
    let etcd = EtcdCluster::builder().authentication().args(args).start();
    etcd.add_user("app", password, PREFIX);
    etcd
}

#[tokio::test]
async fn a_password_may_contain_any_character_and_is_never_shown() {
    let mut etcd = start_with_user("hunter2 @/#%:,é", &[]);
    let url = build_url_with_login(&etcd, "app:hunter2%20%40%2F%23%25%3A%2C%C3%A9");
    let locks = assert_handoff_works(&url).await;
    let guard = locks.lock("a").await.unwrap();
    assert_no_password((&locks, locks.lock("a"), &guard, guard.held()));
    etcd.kill(0);
    let error = locks.lock("b").try_acquire().await.unwrap_err();
    assert_matches!(error, Error::Unavailable(_));
    assert_no_password((error.to_string(), error));
}

#[tokio::test]
async fn a_wrong_or_missing_password_is_named_in_the_error() {
    let etcd = start_with_user("right", &[]);
    let logins = ["app:hunter2", "nobody:hunter2", ":hunter2", "app"];
    let urls = logins.map(|login| build_url_with_login(&etcd, login));
    for url in urls.into_iter().chain([etcd.url()]) {
        println!("{url}");
        let result = try_connect(&url).await;
        assert_no_password(&result);
        assert_config_error(result, &["password"]);
    }
}

#[tokio::test]
async fn a_namespace_that_the_role_lacks_is_named_in_the_error() {
    let etcd = start_with_user("hunter2", &[]);
    let result =
        try_connect(&(build_url_with_login(&etcd, "app:hunter2") + "?namespace=other")).await;
    assert_no_password(&result);
    assert_config_error(result, &["other"]);
}

#[tokio::test]
async fn clients_reauthenticate_when_their_tokens_expire() {
    const TOKEN_TTL: Duration = Duration::from_secs(2);
    let dir = tempfile::tempdir().unwrap();
    let key = Certificates::generate(dir.path()).key_file;
    // Unlike a simple token, a JWT expires even while it is in use.
    let jwt = format!(
        "--auth-token=jwt,sign-method=HS256,ttl={TOKEN_TTL:?},priv-key={}",
        key.display()
    );
    let etcd = start_with_user("hunter2", &[&jwt]);
    // A stall of a loaded machine could expire a short lease.
    let url = with_default_lease(&build_url_with_login(&etcd, "app:hunter2"));
    let (holder, idle) = tokio::join!(connect(&url), connect(&url));
    let guard = holder.lock("kept").await.unwrap();
    // The hold lasts this long only if the lease is renewed after the first token has expired.
    sleep(TOKEN_TTL + DEFAULT_LEASE).await;
    assert_handoff(&holder, &idle).await;
    let second_grant = idle.lock("kept").try_acquire().await;
    assert!(guard.is_held(), "the holder lost its lease");
    assert_matches!(second_grant, Ok(None));
    guard.release().await.unwrap();
}

#[tokio::test]
async fn clients_reauthenticate_when_roles_change_and_when_the_member_restarts() {
    let mut etcd = start_with_user("hunter2", &[]);
    // With a short lease, the restart could expire it between a grant and its release.
    let url = with_default_lease(&build_url_with_login(&etcd, "app:hunter2"));
    let (one, two) = tokio::join!(connect(&url), connect(&url));
    etcd.add_user("colleague", "other", "elsewhere/");
    // This invalidates the user's tokens.
    etcd.etcdctl(&["user", "grant-role", "app", "colleague"]);
    assert_handoff(&one, &two).await;
    etcd.restart(0);
    assert_freed(&one, "b").await;
    assert_freed(&two, "b").await;
}

fn with_ca_file(url: &str, files: &Certificates) -> String {
    format!("{url}?ca_file={}", files.ca_file.display())
}

#[tokio::test]
async fn tls_works_by_address_and_by_name_with_a_password() {
    let etcd = EtcdCluster::builder().tls().authentication().start();
    etcd.add_user("app", "hunter2", PREFIX);
    let url = with_ca_file(
        &build_url_with_login(&etcd, "app:hunter2"),
        etcd.certificates(),
    );
    assert_handoff_works(&url).await;
    assert_handoff_works(&url.replace("127.0.0.1", "localhost")).await;
}

#[tokio::test]
async fn an_unknown_authority_and_a_missing_ca_file_are_named_in_the_error() {
    let etcd = EtcdCluster::builder().tls().start();
    let dir = tempfile::tempdir().unwrap();
    let untrusted_url = with_ca_file(&etcd.url(), &Certificates::generate(dir.path()));
    for url in [etcd.url(), untrusted_url] {
        assert_config_error(try_connect(&url).await, &["certificate", "ca_file"]);
    }
    let path = etcd.dir().join("missing.pem").display().to_string();
    let result = try_connect(&format!("{}?ca_file={path}", etcd.url())).await;
    assert_config_error(result, &[&path]);
}

#[tokio::test]
async fn a_client_certificate_is_presented() {
    let etcd = EtcdCluster::builder().client_certificates().start();
    let files = etcd.certificates();
    let anonymous = with_ca_file(&etcd.url(), files);
    let result = try_connect(&anonymous).await;
    assert_matches!(result, Err(Error::Config(_) | Error::Unavailable(_)));
    let (cert, key) = (files.cert_file.display(), files.key_file.display());
    assert_handoff_works(&format!("{anonymous}&cert_file={cert}&key_file={key}")).await;
}
