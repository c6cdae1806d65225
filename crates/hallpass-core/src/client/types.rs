//! The parameters and events of a [`Client`](super::Client).

use std::panic::Location;
use std::time::Duration;

use super::RequestId;
use crate::protocol::{Batch, QueueSnapshot};
use crate::{Deadlock, Invalid, LockSet, MonotonicTime, Name};

/// Whether a request waits for other holders and for an unavailable store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitPolicy {
    /// A try: it waits for neither.
    NoWait,
    /// It waits for holders, and through a short outage.
    UntilOutage,
    /// It waits through any outage, until its timeout.
    ThroughOutage,
}

/// The parameters of [`Client::acquire`](super::Client::acquire).
#[derive(Clone, Copy, Debug)]
pub struct AcquireParams<'a> {
    /// The names and modes to acquire.
    pub locks: &'a LockSet,
    /// The request that it is nested in.
    pub parent: Option<RequestId>,
    /// Whether it waits for holders and through outages.
    pub wait_policy: WaitPolicy,
    /// Its timeout, or `None` to wait indefinitely.
    pub timeout: Option<Duration>,
    /// The length of its fixed lease.
    pub fixed_lease: Option<Duration>,
    /// Text that listings and deadlock reports show.
    pub label: Option<&'a str>,
    /// The caller's source location.
    pub site: &'static Location<'static>,
}

/// An event for the caller that a handle identifies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClientEvent {
    /// The request holds its names.
    Granted {
        /// The fencing token of the name that the caller listed first.
        token: u64,
        /// The store started the fixed lease, if there is one, no earlier than this.
        fixed_lease_start: MonotonicTime,
        /// Whether the request ever waited behind another request.
        was_blocked: bool,
    },
    /// The request's token rose to this value, for example because a nested upgrade ended.
    TokenRaised(u64),
    /// An operator revoked the hold.
    Revoked {
        /// The end of its grace period.
        stop_at: MonotonicTime,
    },
    /// The request ended without a grant.
    Failed(Failure),
    /// The outcome of a release.
    Released(ReleaseOutcome),
    /// The response to [`Client::list_tickets`](super::Client::list_tickets).
    Listed(Box<QueueSnapshot>),
    /// A request marked with [`Client::report_end`](super::Client::report_end) was removed.
    Ended(RequestId),
}

/// Why a request was not granted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A try would have had to wait for this name.
    Busy(Name),
    /// The timeout elapsed while the request waited for this name.
    TimedOut(Name),
    /// The store did not report whether the names are free.
    NoResponse,
    /// Like `NoResponse`, but the request had been blocked by another, which may still hold.
    NoResponseWhileQueued,
    /// The store rejected a ticket for one of the names.
    Rejected,
    /// The request is the *victim* of a deadlock: the one request on the cycle that fails.
    Deadlock(Deadlock),
    /// The request can never be granted.
    Invalid(Invalid),
    /// The request that it is nested in lost its hold.
    ParentLost,
    /// The client is closing.
    Closed,
}

/// The outcome of a release. In every case the client no longer holds the names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReleaseOutcome {
    /// The store applied it under a valid lease, or it needed no store call.
    Confirmed,
    /// The store did not respond. The release stays queued.
    Unconfirmed,
    /// The hold had ended already.
    Expired,
}

/// The holders and cleanup batches of a lease that the client no longer uses.
/// [`Client::on_lease_lost`](super::Client::on_lease_lost) returns it.
#[derive(Debug)]
pub struct AbandonedLease<H> {
    /// The handles of the requests that were in the held state.
    pub holders: Vec<H>,
    /// Unchained batches that remove every ticket and wait-for edge that the store may still have.
    /// Sending them releases the locks, so send them only after all `holders` have stopped.
    pub batches: Vec<Batch>,
}
