//! The Redisson entries that the bridge writes. `tests/redisson` tests against a real Redisson.

use std::time::Duration;

use hallpass::doctor::Level;
use hallpass::{Error, Locks, Loss};
use hallpass_test_support::{Proxy, RedisServer, ReservedPort};

use crate::support::*;

const COUNTER: &str = "redisson_lock_token:{a}";

/// Starts a server and a client that has only the permissions that the manual lists.
async fn start_bridge(parameters: &str) -> (RedisServer, String, Locks) {
    let manual = include_str!("../../../../docs/redisson.md");
    let permissions = manual.lines().find(|it| it.starts_with("~*")).unwrap();
    let server = RedisServer::builder()
        .minimal_user()
        .args(permissions.split(' '))
        .start();
    let url = format!("{}?redisson=true{parameters}", server.minimal_user_url());
    let locks = connect(&url).await;
    (server, url, locks)
}

fn has_entry(server: &RedisServer, name: &str) -> bool {
    server.query(&["EXISTS", name])
}

fn get_entry_mode(server: &RedisServer, name: &str) -> Option<String> {
    server.query(&["HGET", name, "mode"])
}

fn write_jvm_entry(server: &RedisServer, name: &str) {
    let script = "redis.call('HSET', KEYS[1], 'jvm:1', 1) redis.call('PEXPIRE', KEYS[1], 600000)";
    server.run(&["EVAL", script, "1", name]);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_left_after_any_kind_of_hold() {
    let (server, _, locks) = start_bridge("&redisson_tokens=false").await;
    let mut writer = locks
        .lock("a")
        .and_read("b")
        .and_permit("c", 2)
        .await
        .unwrap();
    writer.downgrade().unwrap();
    drop(writer.upgrade().await.unwrap());
    drop(writer);
    write_jvm_entry(&server, "d");
    let waiter = enqueue(&locks, locks.lock("d").wait_forever()).await;
    let list_channels = || server.query::<Vec<String>>(&["PUBSUB", "CHANNELS", "redisson_*"]);
    wait_until(async || !list_channels().is_empty()).await;
    waiter.abort();
    wait_until(async || list_channels().is_empty()).await;
    server.run(&["DEL", "d"]);
    drop(locks.lock("e").await.unwrap());
    locks.close().await.unwrap();
    assert_eq!(
        server.query::<Vec<String>>(&["KEYS", "*"]),
        ["hallpass:{hallpass}"]
    );
    assert_eq!(server.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn tokens_continue_from_a_counter_that_is_ahead() {
    let (server, _, locks) = start_bridge("").await;
    let counter_value = 1_u64 << 52;
    server.run(&["SET", COUNTER, &counter_value.to_string()]);
    let reader = locks.lock("b").and_read("a").await.unwrap();
    assert_eq!(reader.token_for("a"), Some(counter_value + 1));
    assert_eq!(reader.read("a").await.unwrap().token(), counter_value + 1);
    assert_eq!(reader.lock("a").await.unwrap().token(), counter_value + 2);
    assert_eq!(reader.token_for("a"), Some(counter_value + 2));
    drop(reader);

    server.run(&["SET", COUNTER, &(1_u64 << 53).to_string()]);
    assert_config_error(locks.lock("a").await, &["2^53"]);
    wait_until(async || !has_entry(&server, "a")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tokens_increase_after_a_lost_counter_and_a_failed_upgrade() {
    let (server, _, locks) = start_bridge("").await;
    let counter = || server.query::<u64>(&["GET", COUNTER]);
    write_jvm_entry(&server, "a");
    let first = enqueue(&locks, locks.lock("a")).await;
    let second = enqueue(&locks, locks.lock("a")).await;
    // Simulate a JVM that incremented the counter, but not beyond the server's clock.
    let (seconds, micros): (u64, u64) = server.query(&["TIME"]);
    let jvm_token = seconds * 1_000_000 + micros;
    server.run(&["SET", COUNTER, &jvm_token.to_string()]);
    server.run(&["DEL", "a"]);
    let first = expect_grant(first).await;
    let earlier = first.token();
    server.run(&["DEL", COUNTER]);
    drop(first);
    let mut reader = expect_grant(second).await;
    assert!(jvm_token < earlier && earlier < reader.token());

    reader.downgrade().unwrap();
    wait_until(async || get_entry_mode(&server, "a").as_deref() == Some("read")).await;
    server.run(&["HSET", "a", "jvm:1", "1"]);
    server.run(&["SET", "{a}:jvm:1:rwlock_timeout:1", "1"]);
    assert_matches!(reader.upgrade().try_acquire().await, Ok(None));
    let last = reader.token();
    reader.release().await.unwrap();
    assert!(counter() >= last);
}

/// A ticket and its Redisson entry are released by separate calls, which may arrive in either
/// order.
#[tokio::test(flavor = "multi_thread")]
async fn only_the_entry_of_an_earlier_grant_does_not_block() {
    let (server, url, locks) = start_bridge("").await;
    let earlier = locks.lock("a").await.unwrap();
    let entry: Vec<String> = server.query(&["HGETALL", "a"]);
    let token = earlier.token();
    earlier.release().await.unwrap();
    let restore_entry = |from: &str, to: &str| {
        server.run(&["DEL", "a"]);
        for pair in entry.chunks(2) {
            server.run(&["HSET", "a", &pair[0].replace(from, to), &pair[1]]);
        }
        server.run(&["PEXPIRE", "a", "600000"]);
    };
    let other = connect(&url).await;
    for request in [other.lock_all(["a", "b"]), other.read("a")] {
        restore_entry("", "");
        let next = request.try_acquire().await.unwrap().unwrap();
        next.release().await.unwrap();
        // The earlier holder may have downgraded, so its entry still excludes JVM writers.
        assert_eq!(get_entry_mode(&server, "a").as_deref(), Some("read"));
    }
    let later = (token.to_string(), (2 * token).to_string());
    for (from, to) in [(&*later.0, &*later.1), (":hallpass:", ":elsewhere:")] {
        restore_entry(from, to);
        assert_busy(&other, "a").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_server_and_denied_names_do_not_affect_other_locks() {
    let (server, _, locks) = start_bridge("").await;
    let keys = "~hallpass:{hallpass} ~redisson_* ~hallpass_yield:* ~ok* ~{ok*}:* ~half";
    let rules = ["ACL", "SETUSER", "hallpass", "resetkeys"].into_iter();
    server.run(&rules.chain(keys.split(' ')).collect::<Vec<_>>());
    assert_config_error(locks.read("half").await, &["~{NAME}:*"]);
    assert!(!has_entry(&server, "half"));
    let (denied, reader) = tokio::join!(locks.lock("denied"), locks.read("ok"));
    assert_config_error(denied, &["~NAME"]);
    let reader = reader.unwrap();

    server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    tokio::time::sleep(LEASE + SHORT_DELAY).await;
    reader.release().await.unwrap();
    assert!(!has_entry(&server, "ok"));
}

#[tokio::test(flavor = "multi_thread")]
async fn doctor_checks_the_bridge() {
    let (server, url, locks) = start_bridge("").await;
    let assert_last_finding = async |level, expected_text: &str| {
        let report = Locks::builder(&url).max_lease(LEASE).check_up().await;
        let finding = report.unwrap().findings().last().unwrap().clone();
        assert_eq!((finding.check, finding.level), ("redisson", level));
        assert!(finding.message.contains(expected_text), "{finding:?}");
    };
    assert_last_finding(Level::Ok, "against a JVM").await;
    let rules = "ACL SETUSER hallpass resetchannels &hallpass:{hallpass}:*";
    server.run(&rules.split(' ').collect::<Vec<_>>());
    assert_last_finding(Level::Warning, "lacks &redisson_*,").await;
    let evicting = "CONFIG SET maxmemory 1gb maxmemory-policy volatile-lru";
    server.run(&evicting.split(' ').collect::<Vec<_>>());
    assert_last_finding(Level::Warning, "can evict").await;
    server.run(&["ACL", "SETUSER", "hallpass", "-pexpire"]);
    assert_last_finding(Level::Fault, "+pexpire").await;

    assert_config_error(locks.lock("a").await, &["+pexpire"]);
    assert!(!has_entry(&server, "a"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_stays_for_the_children_of_a_released_guard() {
    let (server, _, locks) = start_bridge("").await;
    let parent = locks.lock("a").await.unwrap();
    let first = parent.lock("a").await.unwrap();
    let second = spawn_pending(parent.lock("a")).await;
    parent.release().await.unwrap();
    first.release().await.unwrap();
    let second = expect_grant(second).await;
    tokio::time::sleep(LEASE + SHORT_DELAY).await;
    assert_eq!(get_entry_mode(&server, "a").as_deref(), Some("write"));

    server.run(&["DEL", "a"]);
    assert_eq!(with_timeout(second.lost()).await, Loss::EntryRemoved);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_fails_if_the_entry_was_removed_during_the_work() {
    let (server, _, locks) = start_bridge("").await;
    let taken_over = async |_| {
        server.run(&["DEL", "a"]);
        write_jvm_entry(&server, "a");
    };
    assert_matches!(
        locks.lock("a").with(taken_over).await,
        Err(Error::Lost(Loss::EntryRemoved))
    );
    assert_eq!(server.query::<Vec<String>>(&["HKEYS", "a"]), ["jvm:1"]);

    let endless = locks.lock("b").with(async |_| {
        server.run(&["SET", "b", "text"]);
        std::future::pending::<()>().await;
    });
    assert_matches!(
        with_timeout(endless).await,
        Err(Error::Lost(Loss::EntryRemoved))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guard_that_is_kept_after_its_loss_blocks_no_other_client() {
    let (server, url, locks) = start_bridge("").await;
    let other = connect(&url).await;
    let fixed = locks.lock("fixed").fixed_lease(LEASE / 2).await.unwrap();
    let revoked = locks.lock("revoked").await.unwrap();
    let removed = locks.lock("removed").await.unwrap();
    server.run(&["DEL", "removed"]);
    _ = other.inspector().revoke("revoked", None).await.unwrap();
    for (name, guard) in [("fixed", fixed), ("revoked", revoked), ("removed", removed)] {
        let next = with_timeout(other.lock(name)).await.unwrap();
        assert_eq!(
            (guard.is_held(), guard.grace_left()),
            (false, Duration::ZERO)
        );
        next.release().await.unwrap();
        wait_until(async || !has_entry(&server, name)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_entries_of_a_partitioned_client_expire() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.port());
    let locks = connect(&format!("{}?redisson=true", proxy.url())).await;
    let guard = locks.lock("a").and_read("b").await.unwrap();
    proxy.pause_traffic();
    wait_until(async || !has_entry(&server, "a")).await;
    assert_eq!(
        (guard.is_held(), guard.grace_left()),
        (false, Duration::ZERO)
    );
    wait_until(async || !has_entry(&server, "b")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fixed_lease_does_not_start_while_a_jvm_holds() {
    let (server, _, locks) = start_bridge("").await;
    write_jvm_entry(&server, "a");
    let waiter = enqueue(&locks, locks.lock("a").fixed_lease(LEASE)).await;
    tokio::time::sleep(2 * LEASE).await;
    server.run(&["DEL", "a"]);
    expect_grant(waiter).await.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn other_data_under_a_name_is_rejected_and_kept() {
    let (server, _, locks) = start_bridge("").await;
    server.run(&["SET", "text", "kept", "EX", "600"]);
    server.run(&["HSET", "hash", "mode", "read"]);
    for name in ["text", "hash", "hallpass:{hallpass}"] {
        assert_config_error(
            locks.read(name).await,
            &[name, "other than a Redisson lock"],
        );
    }
    assert_eq!(server.query::<String>(&["GET", "text"]), "kept");
    assert_eq!(server.query::<Vec<String>>(&["HKEYS", "hash"]), ["mode"]);
}

#[tokio::test]
async fn the_parameters_are_checked() {
    let port = ReservedPort::any();
    let redis = format!("redis://127.0.0.1:{}", port.number());
    for (url, expected_text) in [
        (format!("{redis}?redisson=maybe"), "true or false"),
        (format!("{redis}?redisson_tokens=false"), "redisson=true"),
        ("memory:?redisson=true".into(), "unknown parameter"),
    ] {
        assert_config_error(try_connect(&url).await, &[expected_text]);
        assert_config_error(Locks::builder(&url).check_up().await, &[expected_text]);
    }
}
