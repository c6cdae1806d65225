//! Work that takes effect once for each key.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{Connection, PgConnection, PgPool, Postgres, Row};

use super::error::as_server_error;
use super::fence::require_transaction;
use super::options::{DEFAULT_WAIT, to_timeout_millis};
use super::{Error, completion, pool};

/// Scope and key together must fit an index entry.
const MAX_BYTES: usize = 512;
const SERIALIZATION_FAILURE: &str = "40001";
const DEFAULT_IDLE_LIMIT: Duration = Duration::from_secs(30);

/// Inserts the key. Waits for a concurrent first call to commit or roll back.
const INSERT_KEY: &str = "INSERT INTO hallpass_idempotency_keys (scope, key, request_sha256)
    VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
const SELECT_RESULT: &str = "SELECT request_sha256 = $3, result FROM hallpass_idempotency_keys
    WHERE scope = $1 AND key = $2";
const UPDATE_RESULT: &str = "UPDATE hallpass_idempotency_keys SET result = $4
    WHERE scope = $1 AND key = $2 AND request_sha256 = $3 AND result IS NULL";

/// A key under which work takes effect once. A unique constraint enforces it, so it needs no lock.
#[derive(Clone, Debug)]
#[must_use = "a key does nothing until work is run with it"]
pub struct IdempotencyKey {
    scope: String,
    key: String,
    request_sha256: [u8; 32],
    idle_limit: Duration,
}

/// The result of work under an [`IdempotencyKey`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdempotentOutput<T> {
    /// The value that the first call returned.
    pub value: T,
    /// Whether `value` is a stored result, in which case the work did not run.
    pub replayed: bool,
}

impl IdempotencyKey {
    /// `scope` separates the keys of different operations or customers. `scope` and `key` each have
    /// 1 to 512 bytes. `request` is compared as JSON, ignoring the order of object fields.
    pub fn new(
        scope: impl Into<String>,
        key: impl Into<String>,
        request: &(impl Serialize + ?Sized),
    ) -> Result<Self, Error> {
        let (scope, key) = (scope.into(), key.into());
        for (subject, bytes) in [("scope", scope.len()), ("key", key.len())] {
            if !(1..=MAX_BYTES).contains(&bytes) {
                return Err(Error::Config(format!(
                    "the idempotency {subject} has {bytes} bytes; use 1 to {MAX_BYTES}"
                )));
            }
        }
        let mut request = serde_json::to_value(request).map_err(Error::Json)?;
        request.sort_all_objects();
        Ok(Self {
            scope,
            key,
            request_sha256: Sha256::digest(request.to_string()).into(),
            idle_limit: DEFAULT_IDLE_LIMIT,
        })
    }

    /// How long the work of [`run`](Self::run) may go without a statement, and so how long a
    /// frozen first call blocks its repeats. The default is 30 s.
    pub fn idle_limit(mut self, limit: Duration) -> Self {
        self.idle_limit = limit;
        self
    }

    /// Runs `work` and stores its result in one transaction, unless the key has a result already.
    ///
    /// A concurrent repeat waits for the first call. If `work` fails, nothing is stored and the
    /// next call runs. The same key with another request is [`Error::KeyReused`].
    ///
    /// # Cancel safety
    ///
    /// The work and its result are committed together or not at all. Call again to learn which.
    pub async fn run<T, E>(
        &self,
        pool: &PgPool,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, E>,
    ) -> Result<IdempotentOutput<T>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let idle = to_timeout_millis(self.idle_limit);
        let marker = completion::SET_MARKER;
        let begin = format!("BEGIN; {marker} SELECT hallpass_limit_idle({idle})");
        let (mut tx, checkout, stored) = loop {
            let (mut tx, checkout) = pool::begin(pool, Vec::new(), begin.clone()).await?;
            // A repeat waits here for the first call, which may need a second connection.
            let inserting = checkout.create_scope().enter(async {
                let _blocked = pool::BlockedGuard::new(Vec::new);
                self.insert_or_read(&mut tx).await
            });
            match inserting.await {
                // The first call committed after this snapshot. The next snapshot shows its result.
                Err(Error::Database(error))
                    if as_server_error(&error)
                        .is_some_and(|it| it.code() == SERIALIZATION_FAILURE) => {}
                stored => break (tx, checkout, stored?),
            }
        };
        let running = self.replay_or_run(&mut tx, stored, work);
        let output = checkout.create_scope().enter(running).await?;
        if !output.replayed {
            completion::commit(tx, DEFAULT_WAIT).await?;
        }
        Ok(output)
    }

    /// As [`run`](Self::run), in a savepoint of an open transaction, such as one under a lock. The
    /// result counts once that transaction commits.
    pub async fn run_in<T, E>(
        &self,
        tx: &mut PgConnection,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, E>,
    ) -> Result<IdempotentOutput<T>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        require_transaction(tx, "run_in")?;
        let mut savepoint = tx.begin().await.map_err(Error::from)?;
        let stored = self.insert_or_read(&mut savepoint).await?;
        let output = self.replay_or_run(&mut savepoint, stored, work).await?;
        savepoint.commit().await.map_err(Error::from)?;
        Ok(output)
    }

    /// Replays `stored`, or else runs `work` and stores its result.
    async fn replay_or_run<T, E>(
        &self,
        tx: &mut PgConnection,
        stored: Option<String>,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, E>,
    ) -> Result<IdempotentOutput<T>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        if let Some(stored) = stored {
            return Ok(IdempotentOutput {
                value: serde_json::from_str(&stored).map_err(Error::Json)?,
                replayed: true,
            });
        }
        let value = work(tx).await?;
        let json = serde_json::to_string(&value).map_err(Error::Json)?;
        // A result that cannot be read back, such as NaN, would fail every repeat.
        serde_json::from_str::<T>(&json).map_err(Error::Json)?;
        let stored = self.build_query(UPDATE_RESULT).bind(json).execute(tx).await;
        match stored.map_err(Error::from)?.rows_affected() {
            0 => Err(Error::EndedByWork.into()),
            _ => Ok(IdempotentOutput {
                value,
                replayed: false,
            }),
        }
    }

    /// Inserts the key and returns `None`, or returns the stored result of the call that inserted
    /// it.
    async fn insert_or_read(&self, tx: &mut PgConnection) -> Result<Option<String>, Error> {
        while self
            .build_query(INSERT_KEY)
            .execute(&mut *tx)
            .await?
            .rows_affected()
            == 0
        {
            // With no row, the key was pruned between the two statements.
            let Some(row) = self
                .build_query(SELECT_RESULT)
                .fetch_optional(&mut *tx)
                .await?
            else {
                continue;
            };
            let (scope, key) = (self.scope.clone(), self.key.clone());
            return match (row.try_get(0)?, row.try_get(1)?) {
                (false, _) => Err(Error::KeyReused { scope, key }),
                (true, Some(result)) => Ok(Some(result)),
                (true, None) => Err(Error::Config(format!(
                    "the idempotency key {key:?} of {scope:?} has no result: its work must \
                     neither use the key again nor commit"
                ))),
            };
        }
        Ok(None)
    }

    fn build_query(&self, sql: &'static str) -> Query<'static, Postgres, PgArguments> {
        sqlx::query(sql)
            .persistent(false)
            .bind(self.scope.as_bytes())
            .bind(self.key.as_bytes())
            .bind(self.request_sha256)
    }
}
