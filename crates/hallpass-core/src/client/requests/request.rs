//! The state of one request.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::RequestId;
use crate::client::detector::DeadlockCheck;
use crate::client::tickets::TicketKey;
use crate::client::{Failure, WaitPolicy};
use crate::limits::{MAX_FIXED_LEASE, MAX_LABEL_BYTES, MIN_LEASE};
use crate::{AdmissionRule, Invalid, Mode, MonotonicTime, Name};

/// How long a request with a shorter timeout may keep waiting for the store's first response.
pub const TIMEOUT_EXTENSION: Duration = Duration::from_millis(500);
/// How often a multi-name request backs off before it enqueues on all its names at once.
const MAX_BACKOFFS: u8 = 3;

/// A request, from `acquire` until it fails or its tickets are released.
///
/// Invariants:
/// - `locks` is non-empty and sorted by name. An upgrade has several locks for one name, the
///   innermost first.
/// - `deadline` is `NEVER`, or is scheduled as the request's `Timer::Deadline`.
pub struct Request<H> {
    pub(super) handle: H,
    pub(super) locks: SmallVec<RequestedLock, 1>,
    /// The index of the first lock of the name that the caller listed first.
    pub(super) primary_index: u32,
    pub(super) parent: Option<RequestId>,
    pub(super) child_count: u32,
    /// The caller's source location.
    pub(super) site: &'static Location<'static>,
    /// Orders the requests by arrival.
    pub(super) sequence: u64,
    pub(super) state: RequestState,
    pub(super) wait_policy: WaitPolicy,
    /// The timeout while it is pending, and the end of the hold afterwards.
    pub(super) deadline: MonotonicTime,
    pub(super) timeout_extension: TimeoutExtension,
    /// Whether it was seen behind another request under the current lease.
    pub(super) is_blocked: bool,
    /// Whether it was seen behind another request under any lease.
    pub(super) was_blocked: bool,
    /// How often a `TryGrant` for it was rejected.
    pub(super) rejection_count: u8,
    pub(super) extras: Option<Box<RequestExtras>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestState {
    /// The client has no lease.
    AwaitingLease,
    /// The locks that have a ticket are enqueued.
    Waiting,
    /// A `TryGrant` for the remaining locks is pending.
    Trying,
    /// Every ticket was reported as granted, and a `Poll` that confirms this is pending.
    Confirming,
    /// Granted, and not yet released.
    Held,
    /// Released, but its tickets remain until its children have ended.
    Ending,
}

/// Lets a request whose timeout is shorter than a round trip receive one response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TimeoutExtension {
    /// The request has no timeout, or one of at least `TIMEOUT_EXTENSION`.
    Unavailable,
    /// The timeout is shorter than `TIMEOUT_EXTENSION`, and has not been extended.
    Available,
    /// The timeout has elapsed, and the request waits only for the store's response.
    Active,
}

/// Optional request fields, boxed to keep `Request` small.
#[derive(Default)]
pub(super) struct RequestExtras {
    label: Option<Arc<[u8]>>,
    fixed_lease: Option<Duration>,
    /// The send time of the batch that started the fixed lease on all its tickets.
    fixed_lease_start: Option<MonotonicTime>,
    /// Whether a wait-for edge allows other clients to requeue its granted tickets.
    is_requeueable: bool,
    deadlock_check: Option<DeadlockCheck>,
    revocation: RevocationPhase,
    /// Whether its removal emits `ClientEvent::Ended`.
    reports_end: bool,
}

/// The progress of a hold's revocation. `LeaseTiming` defines the safety margin.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RevocationPhase {
    #[default]
    NotRevoked,
    /// The tickets remain for `safety_margin` after the deadline is observed.
    BeforeSafetyMargin { safety_margin: Duration },
    /// The tickets are released at the deadline.
    Final,
}

/// One lock that a request needs: a name, a mode and the queue in which it waits.
pub struct RequestedLock {
    pub name: Name,
    pub mode: Mode,
    /// The ancestor that owns the nested queue, or `None` for the store's queue.
    pub queue_owner: Option<RequestId>,
    /// Whether an ancestor is a reader in the same queue.
    pub is_upgrade: bool,
    pub ticket: Option<TicketKey>,
    /// The fencing token, once the request is held.
    pub token: u64,
}

impl RequestedLock {
    #[inline]
    pub fn rule(&self) -> AdmissionRule {
        match self.mode {
            _ if self.is_upgrade => AdmissionRule::UPGRADE,
            // The children of a request that holds one permit use it one at a time.
            Mode::Permit(_) if !self.is_in_store() => AdmissionRule::EXCLUSIVE,
            mode => AdmissionRule::for_mode(mode),
        }
    }

    pub fn is_in_store(&self) -> bool {
        self.queue_owner.is_none()
    }
}

impl RequestExtras {
    /// Validates the options. Returns `None`, without allocating, if neither is set.
    #[inline]
    pub(super) fn from_options(
        label: Option<&str>,
        fixed_lease: Option<Duration>,
    ) -> Result<Option<Box<Self>>, Invalid> {
        if let Some(bytes) = label.map(str::len)
            && bytes > MAX_LABEL_BYTES
        {
            return Err(Invalid::LongLabel { bytes });
        }
        if let Some(lease) = fixed_lease
            && !(MIN_LEASE..=MAX_FIXED_LEASE).contains(&lease)
        {
            return Err(Invalid::FixedLease { lease });
        }
        Ok((label.is_some() || fixed_lease.is_some()).then(|| {
            Box::new(Self {
                label: label.map(|label| label.as_bytes().into()),
                fixed_lease,
                ..Self::default()
            })
        }))
    }
}

impl<H> Request<H> {
    pub fn handle(&self) -> &H {
        &self.handle
    }

    pub fn parent(&self) -> Option<RequestId> {
        self.parent
    }

    pub fn has_children(&self) -> bool {
        self.child_count > 0
    }

    pub fn site(&self) -> &'static Location<'static> {
        self.site
    }

    pub fn wait_policy(&self) -> WaitPolicy {
        self.wait_policy
    }

    pub fn label(&self) -> Option<&Arc<[u8]>> {
        self.extras.as_ref()?.label.as_ref()
    }

    pub fn locks(&self) -> &[RequestedLock] {
        &self.locks
    }

    pub fn lock_mut(&mut self, index: usize) -> &mut RequestedLock {
        &mut self.locks[index]
    }

    pub fn primary_index(&self) -> usize {
        self.primary_index as usize
    }

    /// Returns the indexes of its locks for `name`.
    pub fn find_lock_range(&self, name: &Name) -> Range<usize> {
        let start = self.locks.partition_point(|lock| lock.name < *name);
        let matching = self.locks[start..].iter().take_while(|it| it.name == *name);
        start..start + matching.count()
    }

    /// Returns its innermost lock for `name`.
    pub fn find_lock(&self, name: &Name) -> Option<&RequestedLock> {
        match self.locks.as_slice() {
            [only] => (only.name == *name).then_some(only),
            locks => locks[self.find_lock_range(name)].first(),
        }
    }

    pub fn collect_store_tickets(&self) -> Vec<TicketKey> {
        let store_locks = self.locks.iter().filter(|lock| lock.is_in_store());
        store_locks.filter_map(|lock| lock.ticket).collect()
    }

    pub fn state(&self) -> RequestState {
        self.state
    }

    pub fn set_state(&mut self, state: RequestState) {
        self.state = state;
    }

    /// Whether it has not been granted yet.
    pub fn is_pending(&self) -> bool {
        !matches!(self.state, RequestState::Held | RequestState::Ending)
    }

    pub fn is_held(&self) -> bool {
        self.state == RequestState::Held
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn was_blocked(&self) -> bool {
        self.was_blocked
    }

    pub fn mark_blocked(&mut self) {
        (self.is_blocked, self.was_blocked) = (true, true);
    }

    /// The failure to report if the store does not respond.
    pub fn no_response_failure(&self) -> Failure {
        match self.was_blocked {
            true => Failure::NoResponseWhileQueued,
            false => Failure::NoResponse,
        }
    }

    /// Records that a `TryGrant` for it was rejected.
    pub fn record_rejection(&mut self) {
        self.rejection_count = self.rejection_count.saturating_add(1);
    }

    /// Whether it has stopped backing off, and so keeps granted tickets while it waits.
    pub fn enqueues_on_all_names(&self) -> bool {
        self.rejection_count > MAX_BACKOFFS
    }

    pub fn deadline(&self) -> MonotonicTime {
        self.deadline
    }

    /// Activates the timeout extension, if it is available and the request is not known to be
    /// blocked. Returns whether it did.
    pub fn try_extend_timeout(&mut self) -> bool {
        let can_extend = self.timeout_extension == TimeoutExtension::Available && !self.is_blocked;
        if can_extend {
            self.timeout_extension = TimeoutExtension::Active;
        }
        can_extend
    }

    pub fn is_timeout_extended(&self) -> bool {
        self.timeout_extension == TimeoutExtension::Active
    }

    pub fn fixed_lease(&self) -> Option<Duration> {
        self.extras.as_ref()?.fixed_lease
    }

    /// Returns the fixed lease if an operation on `ticket_count` tickets starts it. The operation
    /// must cover every store lock, and its success must complete the request.
    pub fn get_fixed_lease_to_start(&self, ticket_count: usize) -> Option<Duration> {
        let fixed_lease = self.fixed_lease()?;
        let store_locks = self.locks.iter().filter(|lock| lock.is_in_store());
        let completes_request = self.state != RequestState::Waiting || self.locks.len() == 1;
        (completes_request && store_locks.count() == ticket_count).then_some(fixed_lease)
    }

    pub fn fixed_lease_start(&self) -> Option<MonotonicTime> {
        self.extras.as_ref()?.fixed_lease_start
    }

    pub fn set_fixed_lease_start(&mut self, start: Option<MonotonicTime>) {
        self.extras_mut().fixed_lease_start = start;
    }

    pub fn is_requeueable(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.is_requeueable)
    }

    pub fn mark_requeueable(&mut self) {
        self.extras_mut().is_requeueable = true;
    }

    /// Whether its granted tickets must be polled before the grant, either to start the fixed
    /// lease or because another client may have requeued them.
    pub fn needs_confirmation(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| {
            extras.is_requeueable
                || (extras.fixed_lease.is_some() && extras.fixed_lease_start.is_none())
        })
    }

    pub fn deadlock_check(&self) -> Option<&DeadlockCheck> {
        self.extras.as_ref()?.deadlock_check.as_ref()
    }

    pub fn deadlock_check_mut(&mut self) -> Option<&mut DeadlockCheck> {
        self.extras.as_mut()?.deadlock_check.as_mut()
    }

    pub fn get_or_insert_deadlock_check(&mut self) -> &mut DeadlockCheck {
        self.extras_mut().deadlock_check.get_or_insert_default()
    }

    pub fn take_deadlock_check(&mut self) -> Option<DeadlockCheck> {
        self.extras.as_mut()?.deadlock_check.take()
    }

    pub fn is_revoked(&self) -> bool {
        (self.extras.as_ref()).is_some_and(|it| it.revocation != RevocationPhase::NotRevoked)
    }

    /// Marks it as revoked. Its tickets remain for `safety_margin`, if any, after its deadline.
    pub fn mark_revoked(&mut self, safety_margin: Option<Duration>) {
        self.extras_mut().revocation = match safety_margin {
            Some(safety_margin) => RevocationPhase::BeforeSafetyMargin { safety_margin },
            None => RevocationPhase::Final,
        };
    }

    /// Returns the safety margin that was passed to `mark_revoked`, at most once.
    pub fn take_safety_margin(&mut self) -> Option<Duration> {
        let extras = self.extras.as_mut()?;
        let RevocationPhase::BeforeSafetyMargin { safety_margin } = extras.revocation else {
            return None;
        };
        extras.revocation = RevocationPhase::Final;
        Some(safety_margin)
    }

    pub fn reports_end(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.reports_end)
    }

    pub fn enable_end_report(&mut self) {
        self.extras_mut().reports_end = true;
    }

    /// Clears the state that describes tickets which the request no longer has.
    pub fn clear_ticket_state(&mut self) {
        if let Some(extras) = &mut self.extras {
            (extras.fixed_lease_start, extras.is_requeueable) = (None, false);
        }
    }

    /// Clears the state that depends on the lease.
    pub(super) fn reset_for_next_lease(&mut self) {
        self.state = RequestState::AwaitingLease;
        self.is_blocked = false;
        self.locks.iter_mut().for_each(|lock| lock.ticket = None);
        self.clear_ticket_state();
        self.take_deadlock_check();
    }

    fn extras_mut(&mut self) -> &mut RequestExtras {
        self.extras.get_or_insert_default()
    }
}
