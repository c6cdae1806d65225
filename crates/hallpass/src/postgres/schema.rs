//! The tables, and their versions.

use sqlx::{Executor, PgPool, Row};

use super::Error;

/// One schema migration, for [`migrate`] or for another migration tool.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Migration {
    /// Its version number, from 1.
    pub version: i32,
    /// What it creates.
    pub name: &'static str,
    /// Its statements, to be run in one transaction. They add `version` to `hallpass_migrations`.
    pub sql: &'static str,
}

/// Every migration, in order.
pub const MIGRATIONS: &[Migration] = &[
    Migration {
        version: 1,
        name: "fences_and_keys",
        sql: include_str!("../../migrations/0001_fences_and_keys.sql"),
    },
    Migration {
        version: 2,
        name: "jobs",
        sql: include_str!("../../migrations/0002_jobs.sql"),
    },
    Migration {
        version: 3,
        name: "job_namespaces_and_attempts",
        sql: include_str!("../../migrations/0003_job_namespaces_and_attempts.sql"),
    },
    Migration {
        version: 4,
        name: "fence_classes",
        sql: include_str!("../../migrations/0004_fence_classes.sql"),
    },
];

/// The advisory lock key is "hallpass" in ASCII. `READ COMMITTED` lets a waiter see what the
/// previous holder committed. The idle timeout keeps a frozen replica from blocking the others.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SELECT pg_advisory_xact_lock(x'68616c6c70617373'::bigint)";

/// Sets the transaction's `search_path` to the schema of the existing tables, so that new tables
/// are created there. `to_regclass` could use a cache from before the wait for the lock.
const ENTER_SCHEMA: &str =
    "SELECT set_config('search_path', relnamespace::regnamespace::text, true)
    FROM pg_catalog.pg_class
    WHERE relname = 'hallpass_migrations' AND pg_catalog.pg_table_is_visible(oid)";

/// Applies the [`MIGRATIONS`] that the database lacks, in the schema of hallpass's tables, or else
/// in the first schema of the `search_path`.
///
/// Any number of replicas may call it at once. With nothing to apply, it only reads.
pub async fn migrate(pool: &PgPool) -> Result<(), Error> {
    let mut tx = pool.begin_with(BEGIN).await?;
    let mut applied = Vec::<i32>::new();
    if !tx.fetch_all(ENTER_SCHEMA).await?.is_empty() {
        for row in (tx.fetch_all("SELECT version FROM hallpass_migrations")).await? {
            applied.push(row.try_get(0)?);
        }
    }
    for migration in MIGRATIONS {
        if !applied.contains(&migration.version) {
            tx.execute(migration.sql).await?;
        }
    }
    Ok(tx.commit().await?)
}
