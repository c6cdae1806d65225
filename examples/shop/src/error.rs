//! Maps errors to HTTP responses: 409 for a conflicting request, and 503 for a retryable failure.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use hallpass::postgres;

pub struct Error(StatusCode, String);

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self(status, message.to_string())
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}

impl From<postgres::Error> for Error {
    fn from(error: postgres::Error) -> Self {
        use hallpass::Error::{Lost, Timeout, Unavailable};
        use postgres::Error::{Blocked, CommitUnknown, Database, KeyReused, Lock, Stale};

        // Causes name hosts and tables, so they go to the log and not to the customer.
        tracing::warn!(%error, "a request failed");
        let retryable = |message| Self::new(StatusCode::SERVICE_UNAVAILABLE, message);
        match &error {
            Lock(Timeout(_)) => Self::conflict("another request holds the lock on this order"),
            KeyReused { .. } => Self::new(StatusCode::UNPROCESSABLE_ENTITY, error),
            CommitUnknown(_) => retryable("this may or may not have taken effect"),
            Lock(Lost(_) | Unavailable(_)) | Stale { .. } | Blocked(_) => retryable("try again"),
            Database(cause) if is_transient(cause) => retryable("try again"),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal error"),
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        postgres::Error::from(error).into()
    }
}

fn is_transient(error: &sqlx::Error) -> bool {
    // The session was ended for idling or by an operator, or a row lock was not available.
    const CODES: [&str; 3] = ["25P03", "57P01", "55P03"];
    match error {
        sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut => true,
        sqlx::Error::Database(it) => it.code().is_some_and(|code| CODES.contains(&&*code)),
        _ => false,
    }
}
