//! Locks against the connection pool, and pooled connections that a proxy drops.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use hallpass::postgres::{self, Error, IdempotencyKey};
use hallpass_test_support::{IdleProxy, TEST_TIMEOUT, wait_until};
use sqlx::postgres::PgPoolOptions;
use sqlx::{Executor, PgPool};
use tokio::sync::Barrier;

use crate::jobs::runners::{build_long_period_job, claim_job};
use crate::support::{TestContext, increment};

/// A stall lasts for the pool's `acquire_timeout` or the lock's wait, which are both longer.
async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(TEST_TIMEOUT, future).await;
    result.expect("the locks and the pool stalled each other")
}

fn create_pool(url: &str, max_connections: u32) -> PgPool {
    let options = PgPoolOptions::new().max_connections(max_connections);
    options.connect_lazy(url).unwrap()
}

#[tokio::test]
async fn transactions_that_take_a_nested_lock_do_not_stall() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let tasks = (0..30).map(|seed| async move {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..40 {
            // Names are taken in ascending order, so there is no lock cycle.
            let outer = rng.u32(0..59);
            let inner = rng.u32(outer + 1..60).to_string();
            let request = locks.lock(outer.to_string());
            let transaction = request.transaction(pool, async |tx| {
                let _guard = locks.lock(inner).await?;
                Ok::<_, Error>(tx.execute("SELECT 1").await?)
            });
            with_timeout(transaction).await?;
        }
        Ok::<_, Error>(())
    });
    try_join_all(tasks).await.unwrap();
}

#[tokio::test]
async fn nested_transactions_get_a_connection_with_the_settings_of_the_pool() {
    let TestContext { locks, server, .. } = &TestContext::start().await;
    let options = PgPoolOptions::new().max_connections(3);
    let options = options.after_connect(|connection, _| {
        Box::pin(async { connection.execute("SET shop.tenant = 'a'").await.map(drop) })
    });
    let pool = &options.connect_lazy(&server.url()).unwrap();
    let all_began = &Barrier::new(3);
    let tasks = (0..3).map(|index| {
        (locks.lock(format!("outer:{index}"))).transaction(pool, async move |_| {
            all_began.wait().await;
            let inner = locks.lock(format!("inner:{index}"));
            let show = inner.transaction(pool, async |tx| {
                let tenant = sqlx::query_scalar("SHOW shop.tenant").fetch_one(&mut **tx);
                Ok::<String, Error>(tenant.await?)
            });
            show.await
        })
    });
    assert_eq!(with_timeout(try_join_all(tasks)).await.unwrap(), ["a"; 3]);
}

#[tokio::test]
async fn a_holder_gets_a_connection_while_transactions_wait_for_its_lock() {
    let context = TestContext::start().await;
    let (locks, pool) = (&context.locks, &create_pool(&context.server.url(), 3));
    let guard = locks.lock("account").await.unwrap();
    let all_began = &Barrier::new(4);
    let waiters = try_join_all((0..3).map(|index| {
        (locks.lock(format!("order:{index}"))).transaction(pool, async move |_| {
            all_began.wait().await;
            Ok::<_, Error>(locks.lock("account").with(async |_| ()).await?)
        })
    }));
    let holder = async {
        all_began.wait().await;
        pool.execute("SELECT 1").await?;
        let child = (guard.lock("account")).transaction(pool, async |tx| increment(tx).await);
        child.await?;
        Ok(guard.release().await?)
    };
    let both = async { tokio::try_join!(waiters, holder) };
    with_timeout(both).await.unwrap();
    assert_eq!(context.read_counter().await, 1);
}

#[tokio::test]
async fn idempotency_keys_whose_work_takes_a_connection_do_not_stall() {
    let context = TestContext::start().await;
    let (locks, pool) = (&context.locks, &create_pool(&context.server.url(), 3));
    // Each key is used twice, so repeats also wait inside PostgreSQL with a connection.
    let calls = (0..12).map(|index| async move {
        let key = IdempotencyKey::new("charge", (index / 2).to_string(), &())?;
        let response = key.run(pool, async |_| {
            let request = locks.lock("counter");
            (request.transaction(pool, async |tx| increment(tx).await)).await
        });
        response.await
    });
    with_timeout(try_join_all(calls)).await.unwrap();
    assert_eq!(context.read_counter().await, 6);
}

#[tokio::test]
async fn a_job_transaction_on_the_last_connection_does_not_stall_a_nested_one() {
    let context = TestContext::start().await;
    let pool = &create_pool(&context.server.url(), 1);
    let claim = claim_job(&build_long_period_job(), &context.locks, pool).await;
    let attempt = claim.attempt();
    let tx = attempt.begin(pool).await.unwrap();
    let nested = (attempt.held().lock("a")).transaction(pool, async |tx| increment(tx).await);
    assert_eq!(with_timeout(nested).await.unwrap(), 1);
    attempt.succeed_in(tx).await.unwrap();
}

#[tokio::test]
async fn a_stall_that_overflow_connections_cannot_end_names_the_pool() {
    let context = TestContext::start().await;
    let (locks, pool) = (&context.locks, &create_pool(&context.server.url(), 2));
    let guard = locks.lock("account").await.unwrap();
    let guard = &std::sync::Mutex::new(Some(guard));
    let calls = (0..5).map(|index| async move {
        let request = locks.lock(format!("order:{index}"));
        let transaction = request.transaction(pool, async |_| {
            Ok::<_, Error>(locks.lock("account").with(async |_| ()).await?)
        });
        let result = transaction.await;
        guard.lock().unwrap().take();
        result.err()
    });
    let errors = with_timeout(join_all(calls)).await.into_iter().flatten();
    let messages: Vec<_> = errors.map(|error| error.to_string()).collect();
    assert_eq!(messages.len(), 1, "{messages:?}");
    assert!(messages[0].contains("max_connections=2"), "{messages:?}");
}

#[tokio::test]
async fn connections_that_a_proxy_dropped_are_replaced() {
    let context = TestContext::start().await;
    let proxy = IdleProxy::start(context.server.port(), Duration::from_secs(5));
    let url = format!("postgres://postgres@127.0.0.1:{}", proxy.port());
    let own_pool = postgres::connect(&url).await.unwrap();
    let user_pool = create_pool(&url, 10);
    for pool in [&own_pool, &user_pool] {
        let connections = try_join_all([pool.acquire(), pool.acquire()]).await;
        drop(connections.unwrap());
    }
    let all_dropped = move || {
        wait_until("4 connections are dropped", || proxy.dropped_count() == 4);
        proxy
    };
    let _proxy = tokio::task::spawn_blocking(all_dropped).await.unwrap();

    with_timeout(own_pool.execute("SELECT 1")).await.unwrap();
    let request = context.locks.lock("a");
    let transaction = request.transaction(&user_pool, async |tx| increment(tx).await);
    assert_eq!(with_timeout(transaction).await.unwrap(), 1);
}
