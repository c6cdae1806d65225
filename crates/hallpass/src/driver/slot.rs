//! What the driver and the caller of one request share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use hallpass_core::protocol::QueueSnapshot;
use hallpass_core::{Failure, MonotonicTime, ReleaseOutcome, Validity};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Lease;
use crate::error::Loss;
use crate::store::StoreError;
use crate::telemetry::HoldMetrics;

/// Why a request failed, with the store's error at that time.
pub(crate) struct RequestFailure {
    pub failure: Failure,
    pub store_error: Option<StoreError>,
}

impl RequestFailure {
    pub(super) fn new(failure: Failure, store_error: Option<StoreError>) -> Box<Self> {
        Box::new(Self {
            failure,
            store_error,
        })
    }
}

/// The result that a caller waits for.
pub(crate) enum Completion {
    Granted {
        lease: Arc<Lease>,
        /// The store started the fixed lease, if there is one, no earlier than this.
        fixed_lease_start: MonotonicTime,
        was_blocked: bool,
    },
    Failed(Box<RequestFailure>),
    Released(ReleaseOutcome, Option<StoreError>),
    Listed(Box<QueueSnapshot>),
}

impl Completion {
    pub fn into_failure(self) -> Box<RequestFailure> {
        match self {
            Self::Failed(failure) => failure,
            _ => RequestFailure::new(Failure::NoResponse, None),
        }
    }
}

/// The deadlines that a hold depends on.
pub(crate) struct HoldValidity {
    pub lease: Arc<Lease>,
    /// The earliest of its own fixed lease and those of its ancestors.
    pub fixed: Validity,
}

/// One request's result, and after its grant the state of its hold. The core's request table
/// has a reference to it, so that table is the one list of live holds.
///
/// Invariant: `is_released` is set before the core releases the request, so no `Held` reports a
/// name that is being passed on.
#[derive(Default)]
pub(crate) struct RequestSlot {
    token: AtomicU64,
    is_released: AtomicBool,
    /// The end of the grace period after a revocation, or 0.
    revoked_stop_at: AtomicU64,
    /// Set before the caller gets its guard.
    validity: OnceLock<HoldValidity>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    state: SlotState,
    /// Notified at a release or a revocation. It is allocated only if someone waits.
    hold_changed: Option<Arc<Notify>>,
}

/// A caller awaits one completion at a time, and none between its grant and its release.
#[derive(Default)]
enum SlotState {
    #[default]
    Idle,
    Awaited(Waker),
    Completed(Completion),
    /// The metrics are taken by whoever first sees that the hold is over.
    Holding(HoldMetrics),
}

impl SlotState {
    fn take_metrics(&mut self) -> Option<HoldMetrics> {
        match std::mem::take(self) {
            Self::Holding(metrics) => return Some(metrics),
            other => *self = other,
        }
        None
    }
}

impl RequestSlot {
    /// Returns the waker to call once the client's state is unlocked.
    pub(super) fn complete(&self, completion: Completion) -> Option<Waker> {
        let mut inner = self.inner.lock();
        match std::mem::replace(&mut inner.state, SlotState::Completed(completion)) {
            SlotState::Awaited(waker) => Some(waker),
            SlotState::Idle | SlotState::Completed(_) => None,
            SlotState::Holding(_) => unreachable!("a hold completes only after its release"),
        }
    }

    pub fn wait_for_completion(&self) -> impl Future<Output = Completion> {
        std::future::poll_fn(|cx| {
            let mut inner = self.inner.lock();
            if let SlotState::Completed(completion) = std::mem::take(&mut inner.state) {
                return Poll::Ready(completion);
            }
            inner.state = SlotState::Awaited(cx.waker().clone());
            Poll::Pending
        })
    }

    pub fn token(&self) -> u64 {
        self.token.load(Ordering::Acquire)
    }

    pub(super) fn set_token(&self, token: u64) {
        self.token.store(token, Ordering::Release);
    }

    pub fn set_validity(&self, validity: HoldValidity) {
        _ = self.validity.set(validity);
    }

    /// # Panics
    ///
    /// Before [`set_validity`](Self::set_validity).
    #[inline]
    pub fn validity(&self) -> &HoldValidity {
        self.validity.get().expect("a hold has a validity")
    }

    /// When the hold's fixed lease makes `is_held()` false, if it has one.
    pub(super) fn get_fixed_lease_end(&self) -> Option<MonotonicTime> {
        let held_until = self.validity.get()?.fixed.held_until;
        (held_until != MonotonicTime::NEVER).then_some(held_until)
    }

    /// Why the hold is over at `now`, apart from a release.
    #[inline]
    pub fn get_loss(&self, now: MonotonicTime) -> Option<Loss> {
        self.get_loss_under(self.validity.get()?, now)
    }

    /// As [`get_loss`](Self::get_loss), before the validity is set.
    #[inline]
    pub fn get_loss_under(&self, validity: &HoldValidity, now: MonotonicTime) -> Option<Loss> {
        let HoldValidity { lease, fixed } = validity;
        let revoked = self.get_revoked_stop_at().map(|_| Loss::Revoked);
        let fixed_lease_ended = (now >= fixed.held_until).then_some(Loss::FixedLeaseEnded);
        revoked.or(lease.get_loss(now)).or(fixed_lease_ended)
    }

    /// When work under the hold must have stopped, unless a renewal extends it.
    pub fn get_stop_at(&self) -> MonotonicTime {
        let HoldValidity { lease, fixed } = self.validity();
        let revoked = self.get_revoked_stop_at().unwrap_or(MonotonicTime::NEVER);
        lease.stop_at().min(fixed.stop_at).min(revoked)
    }

    #[inline]
    pub fn is_released(&self) -> bool {
        self.is_released.load(Ordering::Acquire)
    }

    /// Returns the hold's metrics, unless its loss has been reported.
    pub fn mark_released(&self) -> Option<HoldMetrics> {
        self.is_released.store(true, Ordering::Release);
        let mut inner = self.inner.lock();
        let (hold_changed, metrics) = (inner.hold_changed.take(), inner.state.take_metrics());
        drop(inner);
        if let Some(hold_changed) = hold_changed {
            super::catch_panic(|| hold_changed.notify_waiters());
        }
        metrics
    }

    #[inline]
    pub fn get_revoked_stop_at(&self) -> Option<MonotonicTime> {
        let stop_at = self.revoked_stop_at.load(Ordering::Acquire);
        (stop_at != 0).then_some(MonotonicTime(stop_at))
    }

    /// Returns the signal to notify once the client's state is unlocked.
    pub(super) fn mark_revoked(&self, stop_at: MonotonicTime) -> Option<Arc<Notify>> {
        self.revoked_stop_at.store(stop_at.0, Ordering::Release);
        self.inner.lock().hold_changed.clone()
    }

    /// Resolves when `condition` is true. It is checked at a release and at a revocation.
    pub async fn wait_until(&self, condition: impl Fn(&Self) -> bool) {
        let hold_changed = (self.inner.lock().hold_changed.get_or_insert_default()).clone();
        loop {
            let changed = hold_changed.notified();
            if condition(self) {
                return;
            }
            changed.await;
        }
    }

    pub fn set_metrics(&self, metrics: HoldMetrics) {
        self.inner.lock().state = SlotState::Holding(metrics);
    }

    /// Reports the hold's loss, if it is lost at `now` and has not been reported.
    pub fn report_if_lost(&self, now: MonotonicTime) {
        if let Some(loss) = self.get_loss(now) {
            let metrics = self.inner.lock().state.take_metrics();
            drop(metrics.map(|metrics| metrics.finish(now, Some(loss))));
        }
    }
}
