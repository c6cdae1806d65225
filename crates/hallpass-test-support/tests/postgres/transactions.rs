use std::time::Duration;

use futures_util::future::join_all;
use hallpass::postgres::{Error, Isolation, Options};
use hallpass::{Locks, Loss};
use sqlx::{Executor, Row};
use tokio::sync::oneshot;

use crate::support::{TestContext, increment};

/// Checks the order in PostgreSQL's log, where a second client runs a marker query when it is
/// granted the lock.
#[tokio::test]
async fn the_lock_surrounds_the_commit_or_the_rollback() {
    let context = TestContext::start().await;
    let TestContext { locks, server, .. } = &context;
    let url = server.url() + "?options=-c%20log_statement%3Dall";
    let pool = &hallpass::postgres::connect(&url).await.unwrap();
    for (succeeds, end) in [(true, "COMMIT"), (false, "ROLLBACK")] {
        // This keeps the background `ROLLBACK` of the first iteration out of the second one's log.
        context.wait_for_idle_sessions().await;
        let log_offset = server.log().len();
        let first = locks.lock("a").await.unwrap();
        let (started_sender, started_receiver) = oneshot::channel();
        let transaction = locks.lock("a").transaction(pool, async |tx| {
            started_sender.send(()).unwrap();
            increment(tx).await?;
            succeeds.then_some(()).ok_or(Error::Config("no".into()))
        });
        let other_client = async {
            pool.execute("SELECT 'acquired next'").await.unwrap();
            drop(first);
            started_receiver.await.unwrap();
            let _guard = locks.lock("a").await.unwrap();
            pool.execute("SELECT 'released'").await.unwrap();
        };
        let (outcome, ()) = tokio::join!(transaction, other_client);
        assert_eq!(outcome.is_ok(), succeeds);
        let log = &server.log()[log_offset..];
        let steps = ["acquired", "BEGIN", "_fence", "UPDATE", end, "released"];
        assert!(steps.map(|it| log.find(it).expect(it)).is_sorted(), "{log}");
        assert!(!log.contains("WARNING"), "{log}");
        let count = pool.fetch_one("SELECT n FROM counter").await.unwrap();
        assert_eq!(count.get::<i64, _>(0), 1);
    }
}

#[tokio::test]
async fn spawned_transactions_lose_no_update() {
    let context = TestContext::start().await;
    let tasks = (0..20).map(|task| {
        let (locks, pool) = (context.locks.clone(), context.pool.clone());
        tokio::spawn(async move {
            let names = [["a", "b"], ["b", "a"]][task % 2];
            let request = locks.lock_all(names);
            (request.transaction(&pool, async |tx| increment(tx).await)).await
        })
    });
    for outcome in join_all(tasks).await {
        outcome.unwrap().unwrap();
    }
    assert_eq!(context.read_counter().await, 20);
}

#[tokio::test]
async fn a_lost_lock_rolls_back() {
    let context = TestContext::start().await;
    for finishes in [true, false] {
        let request = (context.locks.lock("a")).fixed_lease(Duration::from_millis(500));
        let outcome = request.transaction(&context.pool, async |tx| {
            increment(tx).await?;
            tx.held().lost().await;
            if !finishes {
                std::future::pending::<()>().await;
            }
            Ok(())
        });
        let lost = outcome.await.unwrap_err();
        assert!(matches!(
            lost,
            Error::Lock(hallpass::Error::Lost(Loss::FixedLeaseEnded))
        ));
    }
    let next = (context.locks.lock("a")).transaction(&context.pool, async |tx| increment(tx).await);
    assert_eq!(next.await.unwrap(), 1);
}

#[tokio::test]
async fn a_panic_rolls_back_and_then_releases() {
    let context = TestContext::start().await;
    let (locks, pool) = (context.locks.clone(), context.pool.clone());
    let task = tokio::spawn(async move {
        let panics = locks.lock("a").transaction::<(), Error>(&pool, async |tx| {
            increment(tx).await?;
            panic!("on purpose")
        });
        panics.await
    });
    assert!(task.await.unwrap_err().is_panic());
    let _guard = context.locks.lock("a").await.unwrap();
    let unlocked = "SELECT n FROM counter FOR UPDATE NOWAIT";
    let row = context.pool.fetch_one(unlocked).await.unwrap();
    assert_eq!(row.get::<i64, _>(0), 0);
}

#[tokio::test]
async fn work_that_ends_or_aborts_its_transaction_is_not_reported_as_committed() {
    let context = TestContext::start().await;
    let run_ignoring_error = |sql: &'static str| {
        context
            .locks
            .lock("a")
            .transaction(&context.pool, async move |tx| {
                increment(tx).await?;
                let _ = tx.execute(sql).await;
                Ok(())
            })
    };
    assert!(matches!(
        run_ignoring_error("SELECT 1/0").await,
        Err(Error::Aborted)
    ));
    for sql in [
        "ROLLBACK",
        "ROLLBACK; BEGIN",
        "ROLLBACK AND CHAIN",
        "ROLLBACK; BEGIN; UPDATE counter SET n = 7",
    ] {
        let outcome = run_ignoring_error(sql).await;
        assert!(matches!(outcome, Err(Error::EndedByWork)), "{sql}");
    }
    assert_eq!(context.read_counter().await, 0);
    assert!(context.is_free("a").await);
}

#[tokio::test]
async fn a_transaction_inside_another_on_the_same_name_fails_at_once() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let outer = locks.lock("a").transaction(pool, async |_| {
        let inner = |name| (locks.lock(name)).transaction(pool, async |tx| increment(tx).await);
        inner("b").await?;
        inner("a").await
    });
    assert!(matches!(outer.await, Err(Error::Nested(name)) if name.as_str() == "a"));
}

#[tokio::test]
async fn settings_apply_to_the_transaction_only() {
    let TestContext { pool, .. } = &TestContext::start().await;
    let locks = Locks::connect("memory:?lease=7s").await.unwrap();
    const SHOW: &str = "SELECT current_setting('idle_in_transaction_session_timeout')
        || ' ' || current_setting('transaction_isolation')";
    let options = Options::default().isolation(Isolation::Serializable);
    let inside = locks.lock("a").transaction_with(pool, options, async |tx| {
        Ok::<String, Error>(tx.fetch_one(SHOW).await?.get(0))
    });
    assert_eq!(inside.await.unwrap(), "7s serializable");
    for row in join_all((0..3).map(|_| pool.fetch_one(SHOW))).await {
        assert_eq!(row.unwrap().get::<&str, _>(0), "0 read committed");
    }
}

#[tokio::test]
async fn work_that_outlasts_the_idle_limit_fails_with_an_error_that_names_it() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let options = Options::default().idle_limit(Duration::from_millis(500));
    let outcome = locks.lock("a").transaction_with(pool, options, async |tx| {
        let others = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'";
        while pool.fetch_one(others).await?.get::<i64, _>(0) > 0 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok::<_, Error>(tx.execute("SELECT 1").await?)
    });
    let message = outcome.await.unwrap_err().to_string();
    assert!(message.ends_with("raise idle_limit"), "{message}");
}
