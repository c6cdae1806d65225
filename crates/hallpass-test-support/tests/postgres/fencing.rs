use std::time::Duration;

use hallpass::postgres::{Error, Fence, prune_fences};
use hallpass::{Locks, Request};
use sqlx::PgPool;

use crate::support::{TestContext, increment, read_counter};

/// Returns the fence of a holder that was paused after its last check and has lost the lock.
async fn create_fence(request: Request) -> Fence {
    Fence::of(request.await.unwrap().held()).unwrap()
}

async fn commit_fenced(pool: &PgPool, fence: &Fence) -> Result<(), Error> {
    let mut tx = pool.begin().await?;
    fence.apply(&mut tx).await?;
    Ok(tx.commit().await?)
}

async fn is_stale(pool: &PgPool, fence: &Fence) -> bool {
    match commit_fenced(pool, fence).await {
        Err(Error::Stale { token, highest, .. }) => token < highest,
        other => other.map(|()| false).unwrap(),
    }
}

#[tokio::test]
async fn a_stale_token_is_rejected_and_a_second_write_is_not() {
    let context = TestContext::start().await;
    let TestContext { locks, pool, .. } = &context;
    for name in [
        "a",
        "a\0b",
        "'); DROP TABLE counter; --\\",
        &"é".repeat(256),
    ] {
        let old = create_fence(locks.lock(name)).await;
        let new = create_fence(locks.lock(name)).await;
        for fence in [&old, &new, &new] {
            commit_fenced(pool, fence).await.unwrap();
        }
        // Even a caller who ignores the error commits nothing.
        let mut tx = pool.begin().await.unwrap();
        increment(&mut tx).await.unwrap();
        let rejection = old.apply(&mut tx).await;
        assert!(matches!(rejection, Err(Error::Stale { name: it, .. }) if it.as_str() == name));
        tx.commit().await.unwrap();
    }
    assert_eq!(context.read_counter().await, 0);
}

#[tokio::test]
async fn transaction_runs_nothing_with_a_stale_token() {
    let context = TestContext::start().await;
    let later = Fence::exclusive(&context.locks, "b", (1 << 53) - 1).unwrap();
    commit_fenced(&context.pool, &later).await.unwrap();
    let request = context.locks.lock_all(["a", "b"]);
    let outcome = request.transaction::<(), _>(&context.pool, async |_| unreachable!());
    assert!(matches!(outcome.await, Err(Error::Stale { name, .. }) if name.as_str() == "b"));
    assert!(context.is_free("b").await);

    let other_namespace = Locks::connect("memory:?namespace=other").await.unwrap();
    assert!(
        !is_stale(
            &context.pool,
            &create_fence(other_namespace.lock("b")).await
        )
        .await
    );
}

#[tokio::test]
async fn a_fence_needs_a_transaction_and_a_hold() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let guard = locks.lock("a").await.unwrap();
    let outside = guard.fence(&mut pool.acquire().await.unwrap()).await;
    assert!(matches!(outside, Err(Error::Config(_))));

    let held = guard.held().clone();
    drop(guard);
    let mut tx = pool.begin().await.unwrap();
    assert!(matches!(held.fence(&mut tx).await, Err(Error::Lock(_))));
    assert!(matches!(read_counter(&mut tx).await, Err(Error::Aborted)));
}

#[tokio::test]
async fn a_successor_reads_after_its_predecessor_has_committed() {
    let context = TestContext::start().await;
    let TestContext { locks, pool, .. } = &context;
    let mut old = pool.begin().await.unwrap();
    let fence = create_fence(locks.lock("a")).await;
    fence.apply(&mut old).await.unwrap();

    let no_wait = create_fence(locks.lock("a")).await.wait(Duration::ZERO);
    assert!(matches!(
        commit_fenced(pool, &no_wait).await,
        Err(Error::Blocked(_))
    ));

    let successor = (locks.lock("a")).transaction(pool, async |tx| increment(tx).await);
    let (count, ()) = tokio::join!(successor, async {
        context.wait_for_session("wait_event = 'advisory'").await;
        increment(&mut old).await.unwrap();
        old.commit().await.unwrap();
    });
    assert_eq!(count.unwrap(), 2);
}

#[tokio::test]
async fn an_old_snapshot_does_not_pass_the_fence() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    // The name has no row in the first round, and one in the second.
    for _ in 0..2 {
        let old = create_fence(locks.lock("a")).await;
        let begin = pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
        let mut tx = begin.await.unwrap();
        commit_fenced(pool, &create_fence(locks.lock("a")).await)
            .await
            .unwrap();
        let rejection = old.apply(&mut tx).await.unwrap_err().to_string();
        assert!(rejection.contains("could not serialize"), "{rejection}");
    }
}

#[tokio::test]
async fn readers_and_permits_overlap_and_are_fenced_against_writers() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    type BuildRequest = fn(&Locks) -> Request;
    let shared_requests: [(_, BuildRequest); 2] =
        [("a", |it| it.read("a")), ("b", |it| it.permit("b", 2))];
    for (name, build_request) in shared_requests {
        let writer = create_fence(locks.lock(name)).await;
        commit_fenced(pool, &writer).await.unwrap();
        let first = create_fence(build_request(locks)).await;
        let second = create_fence(build_request(locks)).await;

        let mut open = pool.begin().await.unwrap();
        second.apply(&mut open).await.unwrap();
        commit_fenced(pool, &first).await.unwrap();
        let next = create_fence(locks.lock(name)).await;
        let blocked = commit_fenced(pool, &next.clone().wait(Duration::ZERO)).await;
        assert!(matches!(blocked, Err(Error::Blocked(_))));
        open.commit().await.unwrap();

        assert!(!is_stale(pool, &first).await);
        assert!(is_stale(pool, &writer).await);
        commit_fenced(pool, &next).await.unwrap();
        assert!(is_stale(pool, &second).await);
    }
}

#[tokio::test]
async fn upgrades_downgrades_and_re_entries_pass() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let is_accepted =
        async |held: &hallpass::Held| !is_stale(pool, &Fence::of(held).unwrap()).await;
    let reader = locks.read("a").await.unwrap();
    commit_fenced(pool, &create_fence(locks.read("a")).await)
        .await
        .unwrap();
    assert!(is_accepted(reader.upgrade().await.unwrap().held()).await);
    assert!(is_accepted(reader.held()).await);

    let mut writer = locks.lock("b").await.unwrap();
    assert!(is_accepted(writer.read("b").await.unwrap().held()).await);
    assert!(is_accepted(writer.held()).await);
    writer.downgrade().unwrap();
    commit_fenced(pool, &create_fence(locks.read("b")).await)
        .await
        .unwrap();
    assert!(is_accepted(writer.held()).await);
}

#[tokio::test]
async fn pruning_lets_no_stale_token_through() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let stale = [
        create_fence(locks.lock("a")).await,
        create_fence(locks.lock("b")).await,
    ];
    commit_fenced(pool, &create_fence(locks.lock("a")).await)
        .await
        .unwrap();
    commit_fenced(pool, &create_fence(locks.read("b")).await)
        .await
        .unwrap();
    for age in [Duration::from_secs(3600), Duration::MAX] {
        assert_eq!(prune_fences(pool, age).await.unwrap(), 0);
    }
    assert_eq!(prune_fences(pool, Duration::ZERO).await.unwrap(), 2);
    for fence in &stale {
        assert!(is_stale(pool, fence).await);
    }
    assert!(!is_stale(pool, &create_fence(locks.lock("a")).await).await);
}

#[tokio::test]
async fn the_manual_s_token_column_rejects_only_a_lower_token() {
    let context = TestContext::start().await;
    let table = "CREATE TABLE documents AS SELECT 1 AS id, text '' AS body, 0::bigint AS token";
    sqlx::query(table).execute(&context.pool).await.unwrap();
    let mut samples = hallpass_test_support::list_samples("sql").into_iter();
    let (_, update) = samples.find(|it| it.1.contains("documents")).unwrap();
    for (token, rows) in [(5_i64, 1), (5, 1), (4, 0), (6, 1)] {
        let update = sqlx::query(sqlx::AssertSqlSafe(update.as_str())).bind("text");
        let done = update.bind(token).bind(1).execute(&context.pool).await;
        assert_eq!(done.unwrap().rows_affected(), rows);
    }
}
