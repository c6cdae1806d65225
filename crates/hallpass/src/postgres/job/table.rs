//! Connections, transactions, timeouts and retries for the job tables.

use std::io;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{
    ConnectOptions, Connection, Executor, PgConnection, PgPool, PgTransaction, Postgres, Row,
    SqlSafeStr,
};
use tokio::time::{Instant, sleep, timeout};

use super::Error;

/// Longer than a frozen runner can block others.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// The retry policy of a write that records the start or the result of an attempt.
pub struct WriteRetry<W> {
    deadline: Instant,
    warn: W,
    last_message: String,
}

impl<W: FnMut(&Error)> WriteRetry<W> {
    pub fn new(warn: W) -> Self {
        Self {
            deadline: Instant::now() + RETRY_TIMEOUT,
            warn,
            last_message: String::new(),
        }
    }

    /// Returns `error` unless the write should be retried. Otherwise passes it to `warn`, if its
    /// message has changed, and sleeps for `RETRY_DELAY`.
    pub async fn wait_after(&mut self, error: Error) -> Result<(), Error> {
        if !matches!(error, Error::Database(_)) || Instant::now() >= self.deadline {
            return Err(error);
        }
        let message = error.to_string();
        if message != self.last_message {
            (self.warn)(&error);
            self.last_message = message;
        }
        sleep(RETRY_DELAY).await;
        Ok(())
    }
}

/// Acquires a connection that accepts writes. Pooled connections to a replica are closed, since
/// they would stay there after the endpoint leads to the primary again.
pub async fn acquire_writable(pool: &PgPool) -> Result<PoolConnection<Postgres>, Error> {
    let sql = "SELECT current_setting('transaction_read_only')::boolean";
    for _ in 0..2 {
        let mut connection = pool.acquire().await?;
        if !connection.fetch_one(sql).await?.try_get::<bool, _>(0)? {
            return Ok(connection);
        }
        let idle = (0..pool.num_idle()).map_while(|_| pool.try_acquire());
        for connection in Vec::from_iter(idle.chain([connection])) {
            // The socket is closed even if the termination message cannot be sent.
            let _ = connection.close().await;
        }
    }
    let cause = "the server is a read-only replica, or default_transaction_read_only is on";
    Err(sqlx::Error::Io(io::Error::other(cause)).into())
}

/// Every statement with parameters is in a transaction and unnamed, so a pooler may switch servers
/// between any two transactions.
pub async fn begin(connection: &mut PgConnection) -> Result<PgTransaction<'_>, Error> {
    let begin = "BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL idle_in_transaction_session_timeout = '5s'";
    Ok(connection.begin_with(begin).await?)
}

pub fn query<'q>(sql: impl SqlSafeStr) -> Query<'q, Postgres, PgArguments> {
    sqlx::query(sql).persistent(false)
}

/// Fails `work` after `RESPONSE_TIMEOUT`, so that an unresponsive database cannot block a runner
/// that holds the job's lock.
pub async fn with_timeout<T>(
    pool: &PgPool,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    use crate::postgres::Error::Database;

    let timeout_error = match timeout(RESPONSE_TIMEOUT, work).await {
        Ok(Err(Error::Database(Database(error @ sqlx::Error::PoolTimedOut)))) => error,
        Ok(result) => return result,
        Err(_) => {
            let message = format!("no response within {RESPONSE_TIMEOUT:?}");
            io::Error::new(io::ErrorKind::TimedOut, message).into()
        }
    };
    // A pool retries a rejected connection and discards the cause, so connect once without it.
    let options = pool.connect_options();
    let probe = async { options.connect().await?.close().await };
    let cause = timeout(PROBE_TIMEOUT, probe)
        .await
        .ok()
        .and_then(Result::err);
    Err(cause.unwrap_or(timeout_error).into())
}

pub async fn read_clock(db: &mut PgConnection) -> Result<Timestamp, Error> {
    let sql = "SELECT extract(epoch FROM clock_timestamp())::float8 AS now";
    to_timestamp(query(sql).fetch_one(db).await?.try_get("now")?)
}

pub fn get_optional_timestamp(row: &PgRow, column: &str) -> Result<Option<Timestamp>, Error> {
    row.try_get::<Option<f64>, _>(column)?
        .map(to_timestamp)
        .transpose()
}

pub fn to_timestamp(seconds: f64) -> Result<Timestamp, Error> {
    let time = Timestamp::from_microsecond((seconds * 1e6).round() as i64);
    Ok(time.map_err(|error| sqlx::Error::Decode(error.into()))?)
}
