//! URLs, migrations and PgBouncer.

use std::time::Duration;

use futures_util::future::try_join_all;
use hallpass::Locks;
use hallpass::postgres::{self, Error, IdempotencyKey, MIGRATIONS};
use hallpass_test_support::{PgBouncer, PostgresServer, ReservedPort};
use sqlx::{Executor, Row};

use crate::support::{TestContext, increment};

#[tokio::test]
async fn a_wrong_url_names_the_cause_and_hides_the_password() {
    let server = PostgresServer::start();
    let (closed, open) = (ReservedPort::any(), server.port());
    let build_url = |user, port, rest| format!("postgres://{user}:secret@127.0.0.1:{port}/{rest}");
    for (url, cause) in [
        (String::new(), "not valid"),
        ("redis://:secret@127.0.0.1".into(), "start with postgres://"),
        (format!("postgres://127.0.0.1:{open}/secret@db"), "stray"),
        (
            format!("postgres://127.0.0.1:{open}/secret?x@db/a"),
            "stray",
        ),
        (
            format!("postgres://127.0.0.1:{open}?secret=x@db/a"),
            "stray",
        ),
        (
            build_url("postgres", open, "?ssl_mode=secret"),
            "\"ssl_mode\"",
        ),
        (
            build_url("postgres", open, "?options[a=secret"),
            "unknown parameter",
        ),
        (
            build_url("postgres", open, "?password=a&secret"),
            "unknown parameter",
        ),
        (
            build_url("postgres", open, "?user=me@corp&options[a.b]=c"),
            "\"me@corp\" does not exist",
        ),
        (build_url("postgres", closed.number(), ""), "refused"),
        (
            build_url("postgres", open, "shpo"),
            "\"shpo\" does not exist",
        ),
        (
            build_url("nobody", open, "postgres"),
            "\"nobody\" does not exist",
        ),
        (build_url("postgres", open, "?sslmode=maybe"), "maybe"),
    ] {
        let message = postgres::connect(&url).await.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
        assert!(!message.contains("secret"), "{message}");
    }
}

#[tokio::test]
async fn nothing_runs_until_one_of_many_replicas_has_migrated() {
    let server = PostgresServer::start_with(&["default_transaction_isolation=serializable"]);
    let pool = &postgres::connect(&server.url()).await.unwrap();
    let locks = Locks::connect("memory:").await.unwrap();
    let key = IdempotencyKey::new("s", "k", &()).unwrap();
    let transaction = || (locks.lock("a")).transaction::<(), Error>(pool, async |_| unreachable!());
    let keyed = key.run::<(), Error>(pool, async |_| unreachable!());
    for error in [transaction().await.unwrap_err(), keyed.await.unwrap_err()] {
        assert!(error.to_string().contains("hallpass migrate"), "{error}");
    }

    let replicas = (0..8).map(|_| postgres::migrate(pool));
    try_join_all(replicas).await.unwrap();
    let versions = pool.fetch_all("SELECT FROM hallpass_migrations").await;
    assert_eq!(versions.unwrap().len(), MIGRATIONS.len());

    pool.execute("DROP TABLE hallpass_fences").await.unwrap();
    let message = transaction().await.unwrap_err().to_string();
    assert!(
        message.contains("\"hallpass_fences\" does not"),
        "{message}"
    );
}

#[tokio::test]
async fn migrations_that_another_tool_applied_are_skipped() {
    let server = PostgresServer::start();
    let pool = postgres::connect(&server.url()).await.unwrap();
    for migration in MIGRATIONS {
        pool.execute(migration.sql).await.unwrap();
    }
    postgres::migrate(&pool).await.unwrap();
    let versions = pool.fetch_all("SELECT FROM hallpass_migrations").await;
    assert_eq!(versions.unwrap().len(), MIGRATIONS.len());
}

#[tokio::test]
async fn everything_works_through_pgbouncer_and_leaks_no_advisory_lock() {
    let context = TestContext::start().await;
    let bouncer = PgBouncer::start(&context.server);
    let uncached = bouncer.url() + "?statement-cache-capacity=0";
    let pool = &postgres::connect(&uncached).await.unwrap();
    let locks = &context.locks;
    let calls = (0..40).map(|call| async move {
        postgres::migrate(pool).await?;
        let key = IdempotencyKey::new("s", (call % 20).to_string(), &())?;
        let keyed = locks.lock("a").transaction(pool, async |tx| {
            key.run_in(tx, async |tx| increment(tx).await).await
        });
        keyed.await
    });
    try_join_all(calls).await.unwrap();
    assert_eq!(context.read_counter().await, 20);

    // hallpass's own statements do not need the statement cache to be off.
    let caching = &postgres::connect(&bouncer.url()).await.unwrap();
    let calls = (0..20).map(|call| async move {
        let key = IdempotencyKey::new("t", (call % 5).to_string(), &())?;
        postgres::migrate(caching).await?;
        key.run(caching, async |_| Ok::<_, Error>(())).await?;
        let keyed = locks.lock("a").transaction(caching, async |tx| {
            key.run_in(tx, async |_| Ok::<_, Error>(())).await
        });
        keyed.await
    });
    try_join_all(calls).await.unwrap();
    let pruned = postgres::prune_idempotency_keys(caching, Duration::ZERO).await;
    assert_eq!(pruned.unwrap(), 25);
    let pruned = postgres::prune_fences(caching, Duration::ZERO).await;
    assert_eq!(pruned.unwrap(), 1);

    let advisory = "SELECT FROM pg_locks WHERE locktype = 'advisory'";
    assert!(context.pool.fetch_all(advisory).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_query_may_return_an_enum() {
    let context = TestContext::start().await;
    let create = "CREATE TYPE state AS ENUM ('paid')";
    context.pool.execute(create).await.unwrap();
    let bouncer = PgBouncer::start(&context.server);
    let uncached = bouncer.url() + "?statement-cache-capacity=0";
    for (url, persistent) in [(context.server.url(), true), (uncached, false)] {
        let pool = postgres::connect(&url).await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        let query = sqlx::query("SELECT 'paid'::state").persistent(persistent);
        let row = query.fetch_one(&mut *tx).await.unwrap();
        assert_eq!(row.get_unchecked::<&str, _>(0), "paid");
    }
}
