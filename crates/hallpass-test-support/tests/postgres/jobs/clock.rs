//! A database clock that the test sets.

use sqlx::{Executor, PgPool};

/// Returns a pool whose `search_path` finds a settable `clock_timestamp()` before the real one.
pub async fn connect_with_test_clock(pool: &PgPool) -> PgPool {
    let sql = "CREATE TABLE clock AS SELECT now() AS time;
        CREATE FUNCTION clock_timestamp() RETURNS timestamptz RETURN (SELECT time FROM clock)";
    pool.execute(sql).await.unwrap();
    let options = (*pool.connect_options()).clone();
    let options = options.options([("search_path", "public,pg_catalog")]);
    PgPool::connect_with(options).await.unwrap()
}

pub async fn set_clock(pool: &PgPool, time: &str) {
    let query = sqlx::query("UPDATE clock SET time = $1::timestamptz").bind(time);
    query.execute(pool).await.unwrap();
}
