//! The phases in which a client closes.

use hallpass_core::WaitPolicy;

use super::State;
use crate::error::Loss;
use crate::store::StoreError;

/// The progress of closing a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::driver) enum Phase {
    Open,
    /// The holders have been notified, and may work until their `stop_at`.
    GracePeriod,
    /// The last releases are being sent, and then the end of the lease.
    Flushing,
    Closed,
}

impl State {
    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn begin_closing(&mut self) {
        if self.phase != Phase::Open {
            return;
        }
        self.core.close();
        self.phase = match self.core.has_requests() {
            true => Phase::GracePeriod,
            false => Phase::Flushing,
        };
        if let Some(lease) = self.lease.clone() {
            lease.mark_ended(Loss::Closed, self.now + self.timing.grace());
            self.defer(move |_| lease.wake_waiters());
            self.report_lost_holds(self.collect_holders());
        }
    }

    /// Releases the holds that have outlasted their grace period.
    pub fn end_grace_period(&mut self) {
        self.core.release_all();
        if self.phase == Phase::GracePeriod {
            self.phase = Phase::Flushing;
        }
    }

    pub fn finish_closing(&mut self) {
        self.begin_closing();
        self.phase = Phase::Closed;
        self.take_lease();
        // No sender runs after this, so every caller that awaits a response fails now.
        self.requeue_in_flight();
        self.core.on_store_failed(WaitPolicy::ThroughOutage);
        self.fail_entry_calls(StoreError::lease_ended());
    }

    #[inline]
    pub fn is_ready_to_end_lease(&self) -> bool {
        self.phase == Phase::Flushing && self.lease.is_some() && self.is_flushed()
    }

    /// Whether the client has no lease, and the store has nothing left of an earlier one.
    pub fn is_cleaned_up(&self) -> bool {
        self.lease.is_none() && self.abandoned_lease_count == 0 && self.is_flushed()
    }

    #[inline]
    pub(super) fn has_closing_progressed(&self) -> bool {
        match self.phase {
            Phase::Open | Phase::Closed => false,
            Phase::GracePeriod => !self.core.has_requests(),
            Phase::Flushing => self.is_cleaned_up(),
        }
    }
}
