//! Deletes old rows in batches, which skip locked rows and never wait for the client.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor, PgPool};

use super::Error;

const BATCH_ROWS: u64 = 10_000;
/// The upper bound on `age`, which keeps the cutoff within PostgreSQL's timestamp range.
const MAX_AGE: Duration = Duration::from_secs(1000 * 365 * 24 * 60 * 60);

/// Deletes the fence rows of grants that are older than `age`. Returns the number of deleted rows.
///
/// Stale tokens are rejected for any `age`: a name with no row rejects every token below the
/// highest that was pruned in its namespace. If `age` is shorter than a hold, that holder's
/// transaction may fail with [`Error::Stale`]. The names of a request's ancestors are exempt, so a
/// leader can outlast `age`.
pub async fn prune_fences(pool: &PgPool, age: Duration) -> Result<u64, Error> {
    // Tokens follow the lock store's clock in microseconds.
    let condition = format!(
        "token < (extract(epoch FROM {}) * 1e6)::bigint",
        format_cutoff(age)
    );
    // An exclusive row hides the floor, so the shared rows above it must stay as long as it does.
    let older_exclusive_row = "SELECT FROM hallpass_fences own
        WHERE own.namespace = it.namespace AND own.name = it.name AND own.token < it.token";
    let shared_condition = format!("{condition} AND NOT EXISTS ({older_exclusive_row})");
    let mut pruned = 0;
    for (table, condition) in [
        ("hallpass_fences", condition),
        ("hallpass_shared_fences", shared_condition),
    ] {
        let delete = format!(
            "WITH old AS MATERIALIZED (
                SELECT ctid, namespace, token FROM {table} it WHERE {condition}
                LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED
            ), raised AS (
                INSERT INTO hallpass_fence_floors AS floor
                SELECT namespace, max(token) FROM old GROUP BY namespace ORDER BY namespace
                ON CONFLICT (namespace) DO UPDATE SET token = greatest(floor.token, excluded.token)
            )
            DELETE FROM {table} WHERE ctid = ANY (ARRAY(SELECT ctid FROM old))"
        );
        pruned += delete_in_batches(pool, &delete).await?;
    }
    Ok(pruned)
}

/// Deletes the idempotency keys that were first used more than `age` ago. Returns the number of
/// deleted keys. A later call with a deleted key runs its work again.
pub async fn prune_idempotency_keys(pool: &PgPool, age: Duration) -> Result<u64, Error> {
    let delete = format!(
        "DELETE FROM hallpass_idempotency_keys WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM hallpass_idempotency_keys WHERE created_at < {}
            LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED))",
        format_cutoff(age)
    );
    delete_in_batches(pool, &delete).await
}

fn format_cutoff(age: Duration) -> String {
    let seconds = age.min(MAX_AGE).as_secs_f64();
    format!("now() - make_interval(secs => {seconds})")
}

async fn delete_in_batches(pool: &PgPool, delete: &str) -> Result<u64, Error> {
    // The statements of one message share a transaction, which ends with the message.
    let batch = format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {delete}");
    let mut total = 0;
    loop {
        let deleted = pool.execute(AssertSqlSafe(batch.as_str())).await?;
        total += deleted.rows_affected();
        if deleted.rows_affected() < BATCH_ROWS {
            return Ok(total);
        }
    }
}
