//! The errors of the public API.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::{Deadlock, Invalid, Name};

use crate::holder::Holder;
use crate::outage::OutageProbe;
use crate::store::Quarantine;
use crate::store::{StoreError, StoreErrorKind};

/// Why a lock was not taken, or was not kept.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Someone else had the lock for the whole wait.
    #[error(transparent)]
    Timeout(Timeout),
    /// The request closed a cycle of nested requests. It alone fails; the others go on.
    #[error("{0}")]
    Deadlock(Deadlock),
    /// The lock was held, and then lost.
    #[error("the lock was lost: {0}")]
    Lost(Loss),
    /// The store cannot tell whether the lock is free. Trying again later may work.
    #[error(transparent)]
    Unavailable(Unavailable),
    /// The URL, the settings, the permissions or the deployment are wrong.
    #[error("{0}")]
    Config(String),
    /// The request is not valid.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// The client was closed.
    #[error("the client is closed; connect again")]
    Closed,
}

/// A wait that ended while the store was working.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timeout {
    /// The name that the request was waiting for.
    pub name: Name,
    /// How long it waited.
    pub waited: Duration,
    /// Who held the name just afterwards; see [`Locks::holders`](crate::Locks::holders).
    /// It may be empty if requests for more than 256 names time out together.
    pub holders: Vec<Holder>,
    /// With `redisson=true`: whether a Redisson client held it, which `holders` does not show.
    pub by_redisson: bool,
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.waited.as_secs_f64();
        write!(f, "{} is busy: timed out after {seconds:.1}s", self.name)?;
        if self.by_redisson {
            f.write_str("; held through Redisson")?;
        }
        self.holders.iter().try_for_each(|it| write!(f, "; {it}"))
    }
}

impl std::error::Error for Timeout {}

/// A store that is unreachable, overloaded, full or in quarantine.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the lock store is unavailable: {store_error}")]
pub struct Unavailable {
    store_error: StoreError,
    /// False if the request saw a holder, or has another reason never to fail open.
    may_fail_open: bool,
    probe: Option<Arc<OutageProbe>>,
}

impl Unavailable {
    /// Whether the store is known to be down: a new connection failed, or the store reports that
    /// it can serve no client. It is false for a request that was last seen behind a holder.
    pub fn is_outage(&self) -> bool {
        self.may_fail_open && *self.store_error.kind() == StoreErrorKind::Unreachable
    }

    /// Whether [`fail_open`](crate::Request::fail_open) applies to a request for `names`.
    ///
    /// If [`is_outage`](Self::is_outage) does not decide it, this queries the store on a new
    /// connection. After a timeout, the result is true if that connection fails, or gets no
    /// response for 5 s. For a full store, it is true if nobody holds or waits for any of `names`.
    pub async fn allows_fail_open(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
        match (
            self.store_error.kind(),
            self.probe.as_ref().filter(|_| self.may_fail_open),
        ) {
            (
                StoreErrorKind::TimedOut
                | StoreErrorKind::ConnectTimedOut
                | StoreErrorKind::Disconnected,
                Some(probe),
            ) => probe.is_store_down().await,
            (StoreErrorKind::Full | StoreErrorKind::ReadOnly, Some(probe)) => {
                probe.are_names_free(names).await
            }
            _ => self.is_outage(),
        }
    }

    /// The store's error, with its kind, stable code and remediation.
    pub fn store_error(&self) -> &StoreError {
        &self.store_error
    }

    /// The quarantine, if that is the cause.
    pub fn quarantine(&self) -> Option<Quarantine> {
        match *self.store_error.kind() {
            StoreErrorKind::Quarantined(quarantine) => Some(quarantine),
            _ => None,
        }
    }
}

impl From<StoreError> for Error {
    fn from(store_error: StoreError) -> Self {
        if store_error.is_configuration_error() {
            return Self::Config(store_error.to_string());
        }
        Self::Unavailable(Unavailable {
            store_error,
            may_fail_open: true,
            probe: None,
        })
    }
}

impl Error {
    /// The same error, for which [`Unavailable::allows_fail_open`] is always false.
    pub(crate) fn forbid_fail_open(mut self) -> Self {
        if let Self::Unavailable(unavailable) = &mut self {
            unavailable.may_fail_open = false;
        }
        self
    }

    /// The same error, able to evaluate [`Unavailable::allows_fail_open`].
    pub(crate) fn with_probe(mut self, probe: &Arc<OutageProbe>) -> Self {
        if let Self::Unavailable(unavailable) = &mut self {
            unavailable.probe = Some(probe.clone());
        }
        self
    }
}

/// Why a hold ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// No renewal was confirmed in time.
    #[error(
        "the lease was not renewed in time: the store was unreachable, or this process was paused"
    )]
    Unrenewed,
    /// The lease expired while the store rejected this client's credentials or permissions.
    #[error(
        "the lease was not renewed in time: the store rejected this client's password, \
         certificate or permissions"
    )]
    AccessDenied,
    /// The lease expired while the store's address led to a replica.
    #[error("the lease was not renewed in time: the store's address led to a replica")]
    NotPrimary,
    /// The lease expired while the store was running but rejected renewals. The log has its error.
    #[error(
        "the lease was not renewed in time: the store was running, but rejected the renewals; \
         `hallpass doctor` shows why"
    )]
    RenewalRejected,
    /// The store ended the lease before this client expected it to. There is no grace period.
    #[error("the store ended the lease early; check that its clock does not jump")]
    LeaseEnded,
    /// The store restarted, was flushed or evicted the namespace.
    #[error("the store restarted or lost its data")]
    DataLost,
    /// The fixed lease of the request, or of one that it is nested in, expired.
    #[error("its fixed lease ended")]
    FixedLeaseEnded,
    /// Someone revoked the hold, or one that it is nested in.
    #[error("it was revoked")]
    Revoked,
    /// With `redisson=true`: the entry that keeps Redisson out is gone, so a JVM may hold the name.
    #[error("its Redisson entry was removed or taken over")]
    EntryRemoved,
    /// The client was closed.
    #[error("the client was closed")]
    Closed,
    /// This process is a fork of the one that holds the lock.
    #[error("it belongs to the process that this one was forked from")]
    Forked,
    /// The guard was released. Only a [`Held`](crate::Held) that outlives its guard sees this.
    #[error("its guard was released")]
    Released,
}

impl Loss {
    /// The loss to report if the lease expires after a renewal failed with `store_error`.
    pub(crate) fn from_renewal_error(store_error: &StoreError) -> Self {
        match store_error.kind() {
            StoreErrorKind::Unreachable
            | StoreErrorKind::TimedOut
            | StoreErrorKind::ConnectTimedOut => Self::Unrenewed,
            StoreErrorKind::Denied => Self::AccessDenied,
            StoreErrorKind::NotPrimary | StoreErrorKind::Replica => Self::NotPrimary,
            _ => Self::RenewalRejected,
        }
    }

    /// Whether the lease expired on this client's clock.
    pub(crate) fn is_expiry(self) -> bool {
        matches!(
            self,
            Self::Unrenewed | Self::AccessDenied | Self::NotPrimary | Self::RenewalRejected
        )
    }
}
