//! Commits that are slow, are rejected or get no response.

use hallpass::postgres::job::{self, AttemptOutcome};
use hallpass::postgres::{self, Error};
use hallpass_test_support::Proxy;
use sqlx::{Executor, PgTransaction};

use crate::jobs::runners::{build_long_period_job, claim_job};
use crate::support::{TestContext, increment};

/// Blocks every commit that changed the counter, until the returned transaction ends.
async fn block_commits(context: &TestContext) -> PgTransaction<'static> {
    let trigger = "CREATE FUNCTION block_commit() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER block_commit AFTER UPDATE ON counter INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION block_commit()";
    context.pool.execute(trigger).await.unwrap();
    let blocker = (context.pool).begin_with("BEGIN; SELECT pg_advisory_xact_lock(1)");
    blocker.await.unwrap()
}

const COMMIT_WAITS: &str = "wait_event = 'advisory' AND query LIKE '%COMMIT%'";

async fn assert_lock_outlasts_commit(context: &TestContext, blocker: PgTransaction<'static>) {
    context.wait_for_session(COMMIT_WAITS).await;
    assert!(!context.is_free("a").await);
    blocker.rollback().await.unwrap();
    let _guard = context.locks.lock("a").await.unwrap();
    assert_eq!(context.read_counter().await, 1);
}

#[tokio::test]
async fn a_future_dropped_during_the_commit_keeps_the_lock() {
    let context = TestContext::start().await;
    let blocker = block_commits(&context).await;
    let request = context.locks.lock("a");
    tokio::select! {
        _ = request.transaction(&context.pool, async |tx| increment(tx).await) => unreachable!(),
        () = context.wait_for_session(COMMIT_WAITS) => {}
    }
    assert_lock_outlasts_commit(&context, blocker).await;
}

#[tokio::test]
async fn a_commit_whose_connection_closes_is_unknown_and_keeps_the_lock() {
    let context = TestContext::start().await;
    let blocker = block_commits(&context).await;
    let proxy = Proxy::start(context.server.port());
    let url = format!("postgres://postgres@127.0.0.1:{}", proxy.port());
    let pool = postgres::connect(&url).await.unwrap();
    let transaction = (context.locks.lock("a")).transaction(&pool, async |tx| increment(tx).await);
    let (outcome, ()) = tokio::join!(transaction, async {
        context.wait_for_session(COMMIT_WAITS).await;
        proxy.close_connections();
    });
    assert!(matches!(outcome, Err(Error::CommitUnknown(_))));
    assert_lock_outlasts_commit(&context, blocker).await;
}

#[tokio::test]
async fn a_commit_that_postgres_rejects_is_a_plain_failure() {
    let context = TestContext::start().await;
    let outcome = context
        .locks
        .lock("a")
        .transaction(&context.pool, async |tx| {
            let twice = "CREATE TABLE t (n int UNIQUE INITIALLY DEFERRED);
            INSERT INTO t VALUES (1), (1)";
            tx.execute(twice).await?;
            increment(tx).await
        });
    let Err(Error::Database(sqlx::Error::Database(rejection))) = outcome.await else {
        panic!("the commit was not rejected");
    };
    assert!(rejection.is_unique_violation());
    assert!(context.is_free("a").await);
    assert_eq!(context.read_counter().await, 0);
}

#[tokio::test]
async fn a_job_commit_with_no_response_is_unknown_until_its_row_is_read() {
    let context = TestContext::start().await;
    let blocker = block_commits(&context).await;
    let proxy = Proxy::start(context.server.port());
    let url = format!("postgres://postgres@127.0.0.1:{}", proxy.port());
    let pool = postgres::connect(&url).await.unwrap();
    let claim = claim_job(&build_long_period_job(), &context.locks, &context.pool).await;
    let mut tx = claim.attempt().begin(&pool).await.unwrap();
    increment(&mut tx).await.unwrap();
    let (outcome, ()) = tokio::join!(claim.attempt().succeed_in(tx), async {
        context.wait_for_session(COMMIT_WAITS).await;
        proxy.close_connections();
    });
    assert!(matches!(
        outcome,
        Err(job::Error::Database(Error::CommitUnknown(_)))
    ));
    blocker.rollback().await.unwrap();
    let ended = claim.finish::<()>(Err("unknown".into())).await.unwrap();
    assert_eq!(
        (ended, context.read_counter().await),
        (AttemptOutcome::Succeeded(None), 1)
    );
}
