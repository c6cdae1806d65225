//! The error type of store calls, and the quarantine that a store reports through it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::Name;
use serde::{Deserialize, Serialize};

/// A failed store call.
///
/// The [kind](Self::kind) decides how the client reacts: whether it retries, ends the lease or
/// allows `fail_open`. The [code](Self::code) identifies the cause, and is stable across releases.
/// The message and the remediation are for people, may change, and never contain a password.
///
/// ```
/// use hallpass::store::{StoreError, StoreErrorKind};
///
/// let error = StoreError::new(StoreErrorKind::Full, "disk_full", "the disk is full")
///     .with_remediation("free some space");
/// assert_eq!(error.to_string(), "the disk is full; free some space");
/// assert!(!error.is_retryable());
/// ```
///
/// The built-in stores use these codes. A code can occur with another kind too, because the
/// client reclassifies some errors: `wrong_password` is transient during a rotation.
///
/// | Kind | Codes |
/// |---|---|
/// | `ConnectTimedOut` | `connect_timed_out` |
/// | `Denied` | `permission_denied`, `tls_handshake`, `wrong_password` |
/// | `EpochEnded` | `epoch_ended` |
/// | `Full` | `database_full`, `disk_full`, `io_error`, `out_of_memory` |
/// | `LeaseEnded` | `lease_ended` |
/// | `Misconfigured` | `address_space_limit`, `best_effort_mismatch`, `boot_id_mismatch`, `cross_slot_name`, `damaged_data`, `feature_disabled`, `foreign_key`, `info_unavailable`, `invalid_database`, `invalid_tls_file`, `invalid_url`, `io_error`, `max_lease_mismatch`, `missing_command`, `network_filesystem`, `no_boot_id`, `no_randomness`, `not_a_directory`, `permission_denied`, `redisson_key_conflict`, `response_too_large`, `server_limit`, `time_namespace`, `unknown_format`, `unknown_primary_name`, `unsupported_version`, `untrusted_directory`, `wrong_topology` |
/// | `NotPrimary` | `not_primary` |
/// | `OutOfOrder` | `out_of_order` |
/// | `Quarantined` | `quarantined` |
/// | `ReadOnly` | `quota_exceeded`, `writes_rejected` |
/// | `Replica` | `replica` |
/// | `TimedOut` | `no_response`, `timed_out` |
/// | `Transient` | `auth_changing`, `call_rejected`, `connection_idle`, `data_lost`, `invalid_response`, `local_resource_limit`, `no_response`, `overloaded`, `primary_changed`, `process_stalled`, `queue_limit`, `replica_connected`, `request_too_large`, `slot_moving`, `store_too_slow`, `too_many_clients` |
/// | `Unreachable` | `connection_dropped`, `connection_failed`, `no_primary`, `no_quorum`, `node_removed`, `replicas_missing`, `slot_unassigned` |
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreError(Arc<ErrorDetails>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct ErrorDetails {
    kind: StoreErrorKind,
    code: &'static str,
    message: String,
    remediation: Option<String>,
    rejected_name: Option<Name>,
}

/// The category of a [`StoreError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// The connection failed, or the store reports that it can serve no client. The call may have
    /// been applied. This kind allows `fail_open`, so a store that may be serving other clients
    /// must return [`Transient`](Self::Transient).
    Unreachable,
    /// An established connection gave no response in time. The store may be healthy, and the call
    /// may have been applied.
    TimedOut,
    /// A new connection got no response in time. The store may be blocked or down.
    ConnectTimedOut,
    /// A call failed on an established connection. A new connection may work.
    Disconnected,
    /// The store serves reads, and rejects every client's writes.
    ReadOnly,
    /// The store is running, and may accept the call later.
    Transient,
    /// The server was the primary and is now a replica.
    NotPrimary,
    /// The URL leads to a replica, and has never led this client to a primary.
    Replica,
    /// The store rejected the credentials, a permission or the TLS handshake.
    Denied,
    /// The store has no space for new tickets. It still accepts releases and renewals.
    Full,
    /// The settings or the deployment are wrong, and a retry will not help.
    Misconfigured,
    /// No lease can start until the quarantine ends.
    Quarantined(Quarantine),
    /// The lease has ended.
    LeaseEnded,
    /// The epoch has ended: the store may have lost data.
    EpochEnded,
    /// The batch's sequence number was not the expected one, and the batch was not applied.
    OutOfOrder,
}

impl StoreError {
    /// Creates an error. `code` is a stable `snake_case` identifier of the cause.
    pub fn new(kind: StoreErrorKind, code: &'static str, message: impl Into<String>) -> Self {
        Self(Arc::new(ErrorDetails {
            kind,
            code,
            message: message.into(),
            remediation: None,
            rejected_name: None,
        }))
    }

    /// An established connection gave no response within `timeout`.
    pub fn timed_out(timeout: Duration) -> Self {
        let message = format!("no response within {timeout:?}");
        Self::new(StoreErrorKind::TimedOut, "timed_out", message)
            .with_remediation(REACHABILITY_REMEDIATION)
    }

    /// A new connection got no response within `timeout`.
    pub fn connect_timed_out(timeout: Duration) -> Self {
        let message = format!("no response within {timeout:?}");
        Self::new(
            StoreErrorKind::ConnectTimedOut,
            "connect_timed_out",
            message,
        )
        .with_remediation(REACHABILITY_REMEDIATION)
    }

    /// A request's wait ended before the store responded. The kind is `TimedOut`.
    pub fn no_response() -> Self {
        let message = "no response before the wait ended";
        Self::new(StoreErrorKind::TimedOut, "no_response", message)
            .with_remediation("check the store's latency, or wait longer")
    }

    /// No lease can start until `quarantine` ends.
    pub fn quarantined(quarantine: Quarantine) -> Self {
        let kind = StoreErrorKind::Quarantined(quarantine);
        Self::new(kind, "quarantined", quarantine.to_string())
    }

    /// The caller's lease has expired or was ended.
    pub fn lease_ended() -> Self {
        let message = "the lease ended in the store";
        Self::new(StoreErrorKind::LeaseEnded, "lease_ended", message)
    }

    /// The caller's epoch is not the namespace's current one.
    pub fn epoch_ended() -> Self {
        let message = "the store restarted or lost its data";
        Self::new(StoreErrorKind::EpochEnded, "epoch_ended", message)
    }

    /// A batch arrived with an unexpected sequence number.
    pub fn out_of_order() -> Self {
        let message = "a call reached the store out of order";
        Self::new(StoreErrorKind::OutOfOrder, "out_of_order", message)
    }

    /// Adds the action that fixes the cause.
    #[must_use]
    pub fn with_remediation(mut self, remediation: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).remediation = Some(remediation.into());
        self
    }

    /// Changes the kind, and keeps the code, the message and the remediation.
    #[must_use]
    pub fn with_kind(mut self, kind: StoreErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// Limits the error to new tickets for `name`. The client fails the requests that need one,
    /// and sends the rest of the batch again.
    #[must_use]
    pub fn for_name(mut self, name: Name) -> Self {
        Arc::make_mut(&mut self.0).rejected_name = Some(name);
        self
    }

    /// The category.
    pub fn kind(&self) -> &StoreErrorKind {
        &self.0.kind
    }

    /// The stable identifier of the cause, such as `wrong_password`.
    pub fn code(&self) -> &'static str {
        self.0.code
    }

    /// The description of the cause, without the remediation.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The action that fixes the cause, if one is known.
    pub fn remediation(&self) -> Option<&str> {
        self.0.remediation.as_deref()
    }

    /// The name that was passed to [`for_name`](Self::for_name). Other names are unaffected.
    pub fn rejected_name(&self) -> Option<&Name> {
        self.0.rejected_name.as_ref()
    }

    /// Whether the same call may succeed on a new connection. It is false for a rejected name.
    pub fn is_retryable(&self) -> bool {
        use StoreErrorKind::*;
        self.rejected_name().is_none()
            && matches!(
                self.kind(),
                Unreachable
                    | TimedOut
                    | ConnectTimedOut
                    | Disconnected
                    | ReadOnly
                    | Transient
                    | NotPrimary
            )
    }

    /// Whether an operator has to change the settings or the deployment.
    pub fn is_configuration_error(&self) -> bool {
        use StoreErrorKind::*;
        matches!(self.kind(), Misconfigured | Denied | Replica)
    }

    pub(crate) fn misconfigured(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StoreErrorKind::Misconfigured, code, message)
    }

    pub(crate) fn transient(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StoreErrorKind::Transient, code, message)
    }

    #[cfg(any(feature = "etcd", feature = "redis"))]
    pub(crate) fn unreachable(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StoreErrorKind::Unreachable, code, message)
    }

    #[cfg(any(feature = "etcd", feature = "local", feature = "redis"))]
    pub(crate) fn unknown_format(version: impl fmt::Display) -> Self {
        let message = format!(
            "the namespace has format version {version}, and this client knows only version {}",
            super::FORMAT_VERSION
        );
        Self::misconfigured("unknown_format", message)
            .with_remediation("upgrade hallpass or use another namespace")
    }

    pub(crate) fn max_lease_mismatch(stored: Duration, configured: Duration) -> Self {
        let [stored, configured] = [stored, configured].map(humantime::format_duration);
        let message = format!(
            "the namespace has max_lease={stored}, and this client has max_lease={configured}"
        );
        Self::misconfigured("max_lease_mismatch", message).with_remediation(format!(
            "all clients must agree, so set max_lease={stored} or use another namespace"
        ))
    }
}

const REACHABILITY_REMEDIATION: &str = "check that the store runs and can be reached";

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        self.remediation()
            .map_or(Ok(()), |remediation| write!(f, "; {remediation}"))
    }
}

impl std::error::Error for StoreError {}

/// A period in which the store grants nothing, because it may have lost data and earlier holders
/// may not have stopped yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quarantine {
    /// The event that started the quarantine.
    pub cause: QuarantineCause,
    /// The remaining duration.
    pub left: Duration,
}

/// The event that started a [`Quarantine`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum QuarantineCause {
    /// The namespace was missing: first use, a flush, an eviction or a restart with no data.
    Missing,
    /// The namespace was written by another server process, and may be stale.
    Restarted,
    /// A replica resynchronized, and may have followed another primary in the meantime.
    ReplicaReturned,
}

impl fmt::Display for Quarantine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.cause {
            QuarantineCause::Missing => "is new, or lost its data to a flush, eviction or restart",
            QuarantineCause::Restarted => {
                "comes from before a restart or failover and may be out of date"
            }
            QuarantineCause::ReplicaReturned => {
                "has a replica that may have followed another primary"
            }
        };
        write!(
            f,
            "the store is in quarantine for another {:.1}s: the namespace {cause}, so nothing is \
             granted until any earlier holder has stopped",
            self.left.as_secs_f64()
        )
    }
}

/// Whether this host ran out of file descriptors or memory, which says nothing about the store.
#[cfg(any(feature = "etcd", feature = "redis"))]
pub(crate) fn is_local_resource_error(error: &std::io::Error) -> bool {
    use rustix::io::Errno;
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)
    )
}
