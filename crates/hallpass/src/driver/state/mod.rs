//! The mutable state of a client: the core, and what is known of the lease and the store.

mod closing;
mod events;
mod lease;
mod sending;
mod timers;
mod wake_list;

use std::collections::BTreeMap;
use std::sync::Arc;

use hallpass_core::{Client, Failure, LeaseTiming, MonotonicTime, RequestId};

pub(super) use self::closing::Phase;
use self::wake_list::DeferredCall;
pub(super) use self::wake_list::WakeList;
use super::outage_state::OutageState;
use super::redisson::EntryOutbox;
use super::roles::{Role, SenderRoles};
use super::{Driver, Lease, RequestFailure, RequestSlot};
use crate::error::Loss;
use crate::store::{Revocation, StoreError};

pub(crate) type Core = Client<Arc<RequestSlot>>;

/// Invariants, whenever the state is unlocked:
///
/// - `lease` is `Some` exactly when the core has a lease, and each grant carries the lease under
///   which the core made it.
/// - The core has no undelivered event, and `deferred_calls` is empty.
/// - The timer task wakes no later than the earliest timer.
pub(super) struct State {
    core: Core,
    now: MonotonicTime,
    timing: LeaseTiming,
    phase: Phase,
    lease: Option<Arc<Lease>>,
    /// The highest token granted so far. The tokens of the next lease are above it.
    highest_token: u64,
    /// The number of lost leases whose tickets may still be in the store.
    abandoned_lease_count: usize,
    senders: SenderRoles,
    outage: OutageState,
    /// The cause of the [`Failure::Rejected`] events that are not yet delivered.
    rejection: Option<StoreError>,
    entry_outbox: Option<EntryOutbox>,
    /// When to report the loss of each hold that has a fixed lease.
    fixed_lease_ends: BTreeMap<(MonotonicTime, RequestId), Arc<RequestSlot>>,
    /// The time until which the timer task sleeps.
    timer_deadline: MonotonicTime,
    deferred_calls: Vec<DeferredCall>,
}

/// The start and the end of each [`Driver::update`].
impl State {
    pub fn new(timing: LeaseTiming, entry_outbox: Option<EntryOutbox>) -> Self {
        Self {
            core: Client::default(),
            now: MonotonicTime::default(),
            timing,
            phase: Phase::Open,
            lease: None,
            highest_token: 0,
            abandoned_lease_count: 0,
            senders: SenderRoles::default(),
            outage: OutageState::default(),
            rejection: None,
            entry_outbox,
            fixed_lease_ends: BTreeMap::new(),
            timer_deadline: MonotonicTime::NEVER,
            deferred_calls: Vec::new(),
        }
    }

    #[inline]
    pub fn advance_time(&mut self, now: MonotonicTime) {
        self.now = self.now.max(now);
        // A closing client grants nothing, and still needs the lease for its releases.
        let loss = self.lease.as_ref().and_then(|lease| lease.get_loss(now));
        if let Some(loss) = loss.filter(|loss| *loss != Loss::Closed) {
            self.abandon_lease(loss);
        }
        self.core.tick(now);
    }

    pub fn collect_wakeups(&mut self, wake_list: &mut WakeList) {
        if self.core.event_count() > 0 {
            self.deliver_events(wake_list);
        }
        if self.senders.is_handback_requested() && self.can_hand_back() {
            self.activate_sender(Role::Primary);
            wake_list.wakes_monitor = true;
        }
        if self.senders.has_idle_task() && self.has_work() {
            if let Some(waker) = self.senders.take_active_waker() {
                wake_list.wakers.push(waker);
            }
            if self.senders.is_monitor_idle() {
                self.senders.set_monitor_idle(false);
                wake_list.wakes_monitor = true;
            }
        }
        let next_timer = self.core.next_timer();
        if next_timer < self.timer_deadline || self.has_closing_progressed() {
            self.timer_deadline = self.timer_deadline.min(next_timer);
            wake_list.wakes_timers = true;
        }
        if !self.deferred_calls.is_empty() {
            wake_list.deferred_calls.append(&mut self.deferred_calls);
        }
    }

    /// Runs `call` after the state is unlocked.
    pub fn defer(&mut self, call: impl FnOnce(&Driver) + Send + 'static) {
        self.deferred_calls.push(Box::new(call));
    }

    fn defer_report(&mut self, emit: impl FnOnce() + Send + 'static) {
        self.defer(|driver| driver.report(emit));
    }
}

/// Requests and holds.
impl State {
    #[inline]
    pub fn now(&self) -> MonotonicTime {
        self.now
    }

    #[inline]
    pub fn core(&mut self) -> &mut Core {
        &mut self.core
    }

    /// # Panics
    ///
    /// Without `redisson=true`.
    pub fn entry_outbox(&mut self) -> &mut EntryOutbox {
        (self.entry_outbox.as_mut()).expect("entries need redisson=true")
    }

    /// Fails a call that does not wait, if it would have to wait for a lease.
    pub fn require_lease(&self) -> Result<(), Box<RequestFailure>> {
        match &self.lease {
            _ if self.phase != Phase::Open => Err(RequestFailure::new(Failure::Closed, None)),
            None if self.outage.is_active() => {
                let store_error = self.outage.get_error(self.now);
                Err(RequestFailure::new(Failure::NoResponse, store_error))
            }
            _ => Ok(()),
        }
    }

    pub fn revoke(&mut self, revocation: Revocation) {
        if self.core.revoke(revocation, self.timing) {
            let token = revocation.token;
            self.defer_report(move || tracing::warn!(token, "a hold was revoked"));
        }
    }

    /// Ends the holds whose Redisson entries are lost. A holder may have passed its last deadline
    /// to work that it cannot reach, so the names stay taken for one more lease.
    pub fn on_entries_lost(&mut self, request_ids: &[RequestId]) {
        for id in request_ids {
            self.core
                .limit_hold(*id, self.now + self.timing.lease_length);
        }
        self.report_lost_holds(self.collect_holders());
    }

    fn collect_holders(&self) -> Vec<Arc<RequestSlot>> {
        self.core.holders().map(|(_, slot)| slot.clone()).collect()
    }

    /// Reports those of `slots` that are lost, even if their holders never check.
    fn report_lost_holds(&mut self, slots: Vec<Arc<RequestSlot>>) {
        if !slots.is_empty() {
            let now = self.now;
            self.defer_report(move || slots.iter().for_each(|slot| slot.report_if_lost(now)));
        }
    }
}
