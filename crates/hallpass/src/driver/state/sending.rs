//! The work that the senders take, and what a store error does to it.

use hallpass_core::{MonotonicTime, Name};

use super::State;
use crate::driver::redisson::{EntryBatch, EntryOutbox};
use crate::driver::roles::{Role, SenderRoles};
use crate::store::{StoreError, StoreErrorKind};

impl State {
    pub fn senders(&mut self) -> &mut SenderRoles {
        &mut self.senders
    }

    /// Whether the active sender has something to send.
    #[inline]
    pub fn has_work(&self) -> bool {
        let has_entry_work = self
            .entry_outbox
            .as_ref()
            .is_some_and(EntryOutbox::can_send);
        self.core.can_send() || has_entry_work || self.is_ready_to_end_lease()
    }

    /// Whether nothing is queued or in flight.
    pub fn is_flushed(&self) -> bool {
        self.core.is_flushed()
            && self
                .entry_outbox
                .as_ref()
                .is_none_or(EntryOutbox::is_flushed)
    }

    pub fn take_entry_batch(&mut self) -> Option<EntryBatch> {
        self.entry_outbox.as_mut()?.next_batch()
    }

    pub fn activate_sender(&mut self, role: Role) {
        self.senders.activate(role);
        self.requeue_in_flight();
    }

    /// Discards the responses to all calls in flight, and queues their work again.
    pub fn requeue_in_flight(&mut self) {
        self.senders.increment_generation();
        self.core.on_connection_lost();
        if let Some(outbox) = &mut self.entry_outbox {
            outbox.requeue_in_flight();
        }
    }

    pub(super) fn can_hand_back(&self) -> bool {
        let has_entry_calls = (self.entry_outbox.as_ref()).is_some_and(EntryOutbox::has_in_flight);
        let has_in_flight = self.core.has_in_flight_batches() || has_entry_calls;
        !has_in_flight && (self.senders.is_handing_back() || !self.has_work())
    }

    #[inline]
    pub fn on_store_response(&mut self) {
        if self.outage.clear() {
            self.defer_report(|| tracing::info!("the lock store is available again"));
        }
    }

    /// Fails the callers whose wait policy does not tolerate `error`.
    pub fn on_store_error(&mut self, error: StoreError) {
        self.record_store_error(error.clone());
        let policy = (self.outage).get_failing_policy(self.lease.is_some(), self.now);
        self.core.on_store_failed(policy);
        self.fail_entry_calls(error);
        self.wake_timers();
    }

    /// Fails the requests that need a new ticket. Returns whether there were any.
    pub fn on_store_full(&mut self, error: StoreError) -> bool {
        self.record_store_error(error);
        self.core.on_store_full()
    }

    /// Fails the requests that need a new ticket for `name`. The store is otherwise healthy.
    pub fn on_name_rejected(&mut self, name: &Name, error: StoreError) {
        self.rejection = Some(error);
        self.core.reject_name(name);
    }

    pub fn get_store_error_since(&self, since: MonotonicTime) -> Option<StoreError> {
        self.outage.get_error_since(since, self.now)
    }

    fn record_store_error(&mut self, error: StoreError) {
        if !self.outage.is_active() && !matches!(error.kind(), StoreErrorKind::Quarantined(_)) {
            let error = error.clone();
            self.defer_report(move || tracing::warn!(%error, "the lock store is unavailable"));
        }
        self.outage.record_error(error, self.now);
    }

    pub(super) fn fail_entry_calls(&mut self, error: StoreError) {
        if let Some(outbox) = &mut self.entry_outbox {
            let undelivered = outbox.fail_callers(error, self.now);
            self.defer(|_| undelivered.send());
        }
    }
}
