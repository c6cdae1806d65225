//! The timeouts of store calls and connections.

use std::time::Duration;

use super::{StoreError, StoreErrorKind};

/// The timeout of a connection attempt, and of one call.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The interval between pings on the sender's connection.
pub(crate) const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// A connection that was idle for longer is replaced, since a proxy may have dropped it silently.
pub(crate) const MAX_IDLE_TIME: Duration = Duration::from_secs(4);
/// A timeout that fires this late shows that this process was stalled.
const STALL_THRESHOLD: Duration = Duration::from_millis(500);

/// Fails `call` after [`CALL_TIMEOUT`].
pub(crate) async fn with_call_timeout<T>(
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let result = tokio::time::timeout(CALL_TIMEOUT, call).await;
    result.unwrap_or_else(|_| Err(StoreError::timed_out(CALL_TIMEOUT)))
}

/// As [`with_call_timeout`], for a call that opens a connection. A timeout is reported as transient
/// if this process was stalled in the meantime.
pub(crate) async fn with_connect_timeout<T>(
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let start = tokio::time::Instant::now();
    with_call_timeout(call)
        .await
        .map_err(|error| match error.kind() {
            StoreErrorKind::TimedOut | StoreErrorKind::ConnectTimedOut
                if start.elapsed() > CALL_TIMEOUT + STALL_THRESHOLD =>
            {
                let stall = start.elapsed() - CALL_TIMEOUT;
                StoreError::transient(
                    "process_stalled",
                    format!("this process was stalled for at least {stall:.1?} while it connected"),
                )
                .with_remediation("look for a blocked runtime or a lack of CPU")
            }
            StoreErrorKind::TimedOut => StoreError::connect_timed_out(CALL_TIMEOUT),
            _ => error,
        })
}
