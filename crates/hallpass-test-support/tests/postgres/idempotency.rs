use std::time::Duration;

use futures_util::future::join_all;
use hallpass::postgres::{Error, IdempotencyKey, prune_idempotency_keys};
use serde_json::json;
use sqlx::Executor;

use crate::support::{TestContext, increment};

fn build_key(key: &str) -> IdempotencyKey {
    IdempotencyKey::new("charge", key, &json!({ "cents": 5, "to": "x" })).unwrap()
}

#[tokio::test]
async fn concurrent_repeats_get_the_first_result_with_no_lock() {
    let context = TestContext::start().await;
    let calls = (0..20).map(|_| {
        let pool = context.pool.clone();
        tokio::spawn(async move {
            build_key("k\0'")
                .run(&pool, async |tx| increment(tx).await)
                .await
        })
    });
    let responses = join_all(calls).await.into_iter();
    let responses: Vec<_> = responses.map(|it| it.unwrap().unwrap()).collect();
    assert!(responses.iter().all(|it| it.value == 1));
    assert_eq!(responses.iter().filter(|it| !it.replayed).count(), 1);
    assert_eq!(context.read_counter().await, 1);
}

#[tokio::test]
async fn a_key_belongs_to_one_request_in_its_scope_until_it_is_pruned() {
    let TestContext { pool, .. } = &TestContext::start().await;
    let run = async |scope, request: &str| {
        let request: serde_json::Value = serde_json::from_str(request).unwrap();
        let key = IdempotencyKey::new(scope, "k", &request)?;
        Ok::<_, Error>(key.run(pool, async |tx| increment(tx).await).await?.value)
    };
    assert_eq!(run("a", r#"{"x":1,"y":2}"#).await.unwrap(), 1);
    assert_eq!(run("a", r#"{"y":2, "x":1}"#).await.unwrap(), 1);
    assert!(matches!(run("a", "3").await, Err(Error::KeyReused { .. })));
    assert_eq!(run("b", "3").await.unwrap(), 2);
    assert!(matches!(run("", "3").await, Err(Error::Config(_))));

    let prune = |seconds| prune_idempotency_keys(pool, Duration::from_secs(seconds));
    assert_eq!(prune(3600).await.unwrap(), 0);
    assert_eq!(prune(0).await.unwrap(), 2);
    assert_eq!(run("a", "3").await.unwrap(), 3);
}

#[tokio::test]
async fn failed_work_leaves_neither_its_writes_nor_the_key() {
    let context = TestContext::start().await;
    let (key, pool) = (build_key("k"), &context.pool);
    let aborted = key.run(pool, async |tx| Ok(tx.execute("SELECT 1/0").await.is_ok()));
    assert!(matches!(aborted.await, Err(Error::Aborted)));
    let unreadable = key.run(pool, async |tx| increment(tx).await.map(|_| f64::NAN));
    assert!(matches!(unreadable.await, Err(Error::Json(_))));

    // The enclosing transaction goes on, and commits.
    let enclosing = context.locks.lock("a").transaction(pool, async |tx| {
        let failed = key.run_in::<(), _>(tx, async |tx| {
            increment(tx).await?;
            Err(Error::Config("no".into()))
        });
        assert!(failed.await.is_err());
        let text = async |tx: &mut _| increment(tx).await.map(|n| format!("{n}\0"));
        key.run_in(tx, text).await
    });
    assert!(!enclosing.await.unwrap().replayed);
    let repeat = key.run::<String, Error>(pool, async |_| unreachable!());
    assert_eq!(repeat.await.unwrap().value, "1\0");
    assert_eq!(context.read_counter().await, 1);
}

#[tokio::test]
async fn a_repeat_that_waited_gets_the_result_above_read_committed() {
    let context = TestContext::start().await;
    let url = context.server.url() + "?options[default_transaction_isolation]=serializable";
    let pool = hallpass::postgres::connect(&url).await.unwrap();
    let key = build_key("k");
    let mut first = context.pool.begin().await.unwrap();
    let response = key.run_in(&mut first, async |tx| increment(tx).await);
    response.await.unwrap();
    let repeat = key.run::<i64, Error>(&pool, async |_| unreachable!());
    let (repeat, ()) = tokio::join!(repeat, async {
        context.wait_for_session("wait_event_type = 'Lock'").await;
        first.commit().await.unwrap();
    });
    assert_eq!(repeat.unwrap().value, 1);
}
