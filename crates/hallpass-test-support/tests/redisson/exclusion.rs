use std::time::Duration;

use hallpass::{Error, Loss, Request};
use hallpass_test_support::TEST_TIMEOUT;
use tokio::time::{sleep, timeout};

use crate::context::{LEASE, TestContext};

const KINDS: [&str; 5] = ["plain", "fenced", "fair", "write", "read"];

async fn is_free(request: Request) -> bool {
    let Some(guard) = request.try_acquire().await.unwrap() else {
        return false;
    };
    guard.release().await.unwrap();
    true
}

pub async fn a_lock_excludes_each_kind(TestContext { locks, jvm, .. }: &TestContext) {
    for name in ["job", "a{tag}b", "größe:42"] {
        for kind in KINDS {
            let guard = locks.lock(name).await.unwrap();
            assert!(!jvm.can_lock(kind, name).await, "{kind} {name}");
            guard.release().await.unwrap();

            jvm.lock(kind, name).await;
            assert!(!is_free(locks.lock(name)).await, "{kind} {name}");
            assert_eq!(
                is_free(locks.read(name)).await,
                kind == "read",
                "{kind} {name}"
            );
            jvm.unlock(kind, name).await;
        }
    }
    jvm.lock("plain", "job").await;
    let error = locks
        .lock("job")
        .wait(Duration::from_millis(50))
        .await
        .unwrap_err();
    assert!(
        matches!(&error, Error::Timeout(it) if it.by_redisson),
        "{error}"
    );
    jvm.unlock("plain", "job").await;
}

pub async fn readers_share_and_exclude_the_rest(TestContext { locks, jvm, .. }: &TestContext) {
    for (name, request) in [
        ("catalog", locks.read("catalog")),
        ("c{tag}d", locks.read("c{tag}d")),
        ("pool", locks.permit("pool", 2)),
    ] {
        let reader = request.await.unwrap();
        // The round with "read" shows that a Redisson reader's release keeps the hallpass reader's
        // entry.
        for kind in KINDS.into_iter().chain(KINDS) {
            assert_eq!(
                jvm.can_lock(kind, name).await,
                kind == "read",
                "{kind} {name}"
            );
        }
        jvm.lock("read", name).await;
        reader.release().await.unwrap();
        assert!(!is_free(locks.lock(name)).await);
        jvm.unlock("read", name).await;
        assert!(jvm.can_lock("plain", name).await);
    }
}

pub async fn an_upgrade_waits_for_redisson_readers(TestContext { locks, jvm, .. }: &TestContext) {
    let reader = locks.read("prices").await.unwrap();
    jvm.lock("read", "prices").await;
    assert!(!is_free(reader.upgrade()).await);
    let upgrade = tokio::spawn(reader.upgrade().into_future());
    jvm.unlock("read", "prices").await;
    let writer = upgrade.await.unwrap().unwrap();
    assert!(!jvm.can_lock("read", "prices").await);
    writer.release().await.unwrap();
    assert!(jvm.can_lock("read", "prices").await);
    assert!(!jvm.can_lock("write", "prices").await);
    reader.release().await.unwrap();

    let mut guard = locks.lock("prices").await.unwrap();
    guard.downgrade().unwrap();
    jvm.lock("read", "prices").await;
    jvm.unlock("read", "prices").await;
    assert!(!jvm.can_lock("write", "prices").await);
    guard.release().await.unwrap();
}

pub async fn several_names_are_all_or_none(context: &TestContext) {
    let TestContext { locks, jvm, .. } = context;
    let names: Vec<_> = (0..8).map(|number| format!("account:{number}")).collect();
    jvm.lock("plain", "account:5").await;
    let all = tokio::spawn(locks.lock_all(&names).into_future());
    context.wait_for_subscription("account:5", true).await;
    jvm.lock("plain", "account:0").await;
    jvm.unlock("plain", "account:0").await;
    locks
        .lock("account:7")
        .await
        .unwrap()
        .release()
        .await
        .unwrap();
    assert!(!all.is_finished());

    jvm.unlock("plain", "account:5").await;
    let all = all.await.unwrap().unwrap();
    for name in &names {
        assert!(!jvm.can_lock("plain", name).await);
    }
    all.release().await.unwrap();
    for name in &names {
        assert!(jvm.can_lock("plain", name).await);
    }
}

pub async fn a_forced_unlock_is_a_loss(TestContext { locks, jvm, .. }: &TestContext) {
    let guard = locks.lock("forced").await.unwrap();
    assert_eq!(jvm.call("force plain forced").await, "true");
    jvm.lock("plain", "forced").await;
    assert_eq!(
        timeout(TEST_TIMEOUT, guard.lost()).await,
        Ok(Loss::EntryRemoved)
    );
    drop(guard);
    assert!(!is_free(locks.lock("forced")).await);
    jvm.unlock("plain", "forced").await;
}

pub async fn entries_outlast_their_first_lease(TestContext { locks, jvm, .. }: &TestContext) {
    let guard = locks.lock("long").and_read("long-read").await.unwrap();
    sleep(LEASE + LEASE / 4).await;
    assert!(!jvm.can_lock("plain", "long").await);
    assert!(jvm.can_lock("read", "long-read").await);
    assert!(!jvm.can_lock("write", "long-read").await);
    guard.release().await.unwrap();
}
