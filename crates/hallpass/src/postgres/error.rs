use crate::Name;

pub(super) const IDLE_TIMEOUT_CODE: &str = "25P03";

/// Why work on PostgreSQL failed. Only after [`CommitUnknown`](Self::CommitUnknown) and
/// [`EndedByWork`](Self::EndedByWork) may a transaction have been committed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The lock was not acquired, or was lost before the commit.
    #[error(transparent)]
    Lock(#[from] crate::Error),
    /// The fence rejected the token, because a later holder has committed.
    #[error("the fence of {name} rejected the stale token {token}: the highest token is {highest}")]
    Stale {
        /// The lock name.
        name: Name,
        /// The rejected token.
        token: u64,
        /// The later holder's token, or the highest that was pruned.
        highest: u64,
    },
    /// Another transaction held the fence for the whole wait.
    #[error("another holder's transaction is still open on the fence of {0}; try again later")]
    Blocked(Name),
    /// The work began a second transaction, which would have deadlocked with the first.
    #[error("an enclosing transaction holds the fence of {0}; pass that transaction down instead")]
    Nested(Name),
    /// Every connection of the pool, and every overflow connection, waits for a lock or for another
    /// connection.
    #[error(
        "the connection pool is exhausted: with max_connections={max_connections}, \
         {blocked_count} transactions wait for a lock or a connection; take their names in one \
         request before the transaction, or raise max_connections"
    )]
    PoolExhausted {
        /// The pool's limit.
        max_connections: u32,
        /// How many transactions were waiting.
        blocked_count: usize,
    },
    /// A statement failed and aborted the transaction, but the work ignored the error.
    #[error("nothing was committed: an earlier statement failed and aborted the transaction")]
    Aborted,
    /// The work sent a `COMMIT` or `ROLLBACK` of its own.
    #[error("the work ended the transaction itself; leave COMMIT and ROLLBACK to hallpass")]
    EndedByWork,
    /// `COMMIT` was sent, but no response shows whether it took effect.
    #[error("the transaction may or may not have been committed: {}", format_error(.0))]
    CommitUnknown(sqlx::Error),
    /// The idempotency key was first used with another request.
    #[error("the idempotency key {key:?} of {scope:?} was already used with a different request")]
    KeyReused {
        /// The key's scope.
        scope: String,
        /// The key.
        key: String,
    },
    /// A request or a result does not convert to or from JSON.
    #[error("cannot convert the request or the result to or from JSON: {0}")]
    Json(serde_json::Error),
    /// The database lacks hallpass's tables.
    #[error(
        "hallpass's tables are missing ({}); call hallpass::postgres::migrate or run \
         `hallpass migrate`, and check the search_path",
        format_error(.0)
    )]
    NotMigrated(sqlx::Error),
    /// The first connection failed.
    #[error("cannot connect to PostgreSQL at {address}: {}", format_error(.cause))]
    Connect {
        /// The host, port and database.
        address: String,
        /// The underlying error.
        cause: sqlx::Error,
    },
    /// The URL or an argument is invalid.
    #[error("{0}")]
    Config(String),
    /// Any other failure of a statement or a connection.
    #[error("{}", format_error(.0))]
    Database(sqlx::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        const UNDEFINED_TABLE: &str = "42P01";
        const UNDEFINED_FUNCTION: &str = "42883";
        const IN_FAILED_TRANSACTION: &str = "25P02";
        const INVALID_TEXT: &str = "22P02";

        let Some(server_error) = as_server_error(&error) else {
            return Self::Database(error);
        };
        match server_error.code() {
            UNDEFINED_TABLE | UNDEFINED_FUNCTION
                if server_error.message().contains("hallpass_") =>
            {
                Self::NotMigrated(error)
            }
            IN_FAILED_TRANSACTION => Self::Aborted,
            // From `completion::CHECK_MARKER`.
            INVALID_TEXT if server_error.message().contains("hallpass_unmarked") => {
                Self::EndedByWork
            }
            _ => Self::Database(error),
        }
    }
}

/// Formats `error` without the line number of the server's source, which sqlx would add and which
/// looks like a line of the caller's SQL.
fn format_error(error: &sqlx::Error) -> String {
    match as_server_error(error) {
        Some(it) if it.code() == IDLE_TIMEOUT_CODE => {
            format!(
                "{}; do less between statements, or raise idle_limit",
                it.message()
            )
        }
        Some(it) => it.message().into(),
        None => error.to_string(),
    }
}

/// Returns the server's error response, if `error` is one.
pub(super) fn as_server_error(error: &sqlx::Error) -> Option<&sqlx::postgres::PgDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}
