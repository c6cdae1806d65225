//! The start, the renewals and the loss of the client's lease.

use std::sync::Arc;

use super::{State, WakeList};
use crate::driver::Lease;
use crate::driver::abandoned::AbandonedLease;
use crate::error::Loss;
use crate::store::StoreError;

impl State {
    pub fn lease(&self) -> Option<&Arc<Lease>> {
        self.lease.as_ref()
    }

    pub fn highest_token(&self) -> u64 {
        self.highest_token
    }

    pub fn on_lease_opened(&mut self, lease: Arc<Lease>) {
        self.on_store_response();
        self.wake_timers_by(lease.held_until());
        self.core.on_lease_opened(lease.id());
        self.lease = Some(lease);
    }

    pub fn on_lease_renewed(&mut self) {
        // With nothing to send, no batch would show that an outage is over.
        match self.core.is_flushed() {
            true => self.on_store_response(),
            false => self.outage.record_renewal(self.now),
        }
    }

    /// Ends every hold of a lease that is no longer valid, and schedules its cleanup.
    #[cold]
    pub fn abandon_lease(&mut self, loss: Loss) {
        let Some(abandoned) = self.take_lease() else {
            return;
        };
        self.defer_report(move || {
            tracing::warn!(%loss, "the lease is lost, and with it every lock of this client");
        });
        self.abandoned_lease_count += 1;
        self.defer(|driver| _ = driver.signals.abandoned_leases.send(abandoned));
    }

    pub fn on_abandoned_lease_removed(&mut self) {
        self.abandoned_lease_count -= 1;
    }

    pub(super) fn take_lease(&mut self) -> Option<AbandonedLease> {
        // Grants that are not yet delivered go out with the lease that they depend on.
        let mut wake_list = WakeList::default();
        self.deliver_events(&mut wake_list);
        let lease = self.lease.take()?;
        let ended_lease = lease.clone();
        self.defer(move |driver| {
            ended_lease.wake_waiters();
            wake_list.wake_all(driver);
        });
        self.wake_timers();
        let abandoned_state = self.core.on_lease_lost();
        self.report_lost_holds(abandoned_state.holders.clone());
        self.senders.increment_generation();
        self.fail_entry_calls(StoreError::lease_ended());
        Some(AbandonedLease::new(lease, abandoned_state))
    }
}
