use std::time::Duration;

use hallpass::Locks;
use hallpass::postgres::{self, Error};
use hallpass_test_support::{PostgresServer, TEST_TIMEOUT};
use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, Row};

/// A migrated database with one counter, and a lock store.
pub struct TestContext {
    pub locks: Locks,
    pub pool: PgPool,
    pub server: PostgresServer,
}

impl TestContext {
    pub async fn start() -> Self {
        let server = PostgresServer::start();
        let pool = postgres::connect(&server.url()).await.unwrap();
        postgres::migrate(&pool).await.unwrap();
        let counter = "CREATE TABLE counter (n bigint); INSERT INTO counter VALUES (0)";
        pool.execute(counter).await.unwrap();
        Self {
            locks: Locks::connect("memory:").await.unwrap(),
            pool,
            server,
        }
    }

    pub async fn read_counter(&self) -> i64 {
        let row = self.pool.fetch_one("SELECT n FROM counter").await;
        row.unwrap().get(0)
    }

    pub async fn is_free(&self, name: &str) -> bool {
        self.locks.holders(name).await.unwrap().is_empty()
    }

    /// Waits until some session's row in `pg_stat_activity` meets `condition`.
    pub async fn wait_for_session(&self, condition: &str) {
        let sql = format!("SELECT FROM pg_stat_activity WHERE {condition}");
        let seen = async {
            let sessions = || self.pool.fetch_all(AssertSqlSafe(sql.as_str()));
            while sessions().await.unwrap().is_empty() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(TEST_TIMEOUT, seen)
            .await
            .expect(condition);
    }

    /// Waits until no other session is in a transaction. sqlx sends the `ROLLBACK` of a dropped
    /// transaction in the background, and so ends the empty one that follows a hallpass commit.
    pub async fn wait_for_idle_sessions(&self) {
        let all_idle = "NOT EXISTS (SELECT FROM pg_stat_activity
            WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND state <> 'idle')";
        self.wait_for_session(all_idle).await;
    }
}

pub async fn read_counter(tx: &mut PgConnection) -> Result<i64, Error> {
    Ok(tx.fetch_one("SELECT n FROM counter").await?.get(0))
}

pub async fn write_counter(tx: &mut PgConnection, n: i64) -> Result<i64, Error> {
    let update = sqlx::query("UPDATE counter SET n = $1").bind(n);
    update.execute(tx).await?;
    Ok(n)
}

/// A read-modify-write, which loses an update if two overlap.
pub async fn increment(tx: &mut PgConnection) -> Result<i64, Error> {
    let n = read_counter(tx).await?;
    write_counter(tx, n + 1).await
}
