//! The deadline of the timer task, and the timers that the core does not have.

use std::sync::Arc;

use hallpass_core::{MonotonicTime, RequestId};

use super::State;
use crate::driver::RequestSlot;

impl State {
    /// Makes the timer task wake no later than `deadline`.
    pub fn wake_timers_by(&mut self, deadline: MonotonicTime) {
        if deadline < self.timer_deadline {
            self.timer_deadline = deadline;
            self.wake_timers();
        }
    }

    /// Makes the timer task read the state again.
    pub(super) fn wake_timers(&mut self) {
        self.defer(|driver| driver.signals.timer_changed.notify_one());
    }

    /// Fires the timers that the core does not have, and returns the time of the next of any kind.
    pub fn fire_timers(&mut self) -> MonotonicTime {
        let mut ended_holds = Vec::new();
        while let Some(first) = self.fixed_lease_ends.first_entry()
            && first.key().0 <= self.now
        {
            ended_holds.push(first.remove());
        }
        self.report_lost_holds(ended_holds);
        let deadlines = [
            self.fixed_lease_ends.keys().next().map(|(at, _)| *at),
            self.lease.as_ref().map(|lease| lease.held_until()),
            (self.entry_outbox.as_mut()).map(|outbox| outbox.retry_failed(self.now)),
        ];
        let deadlines = deadlines.into_iter().flatten();
        self.timer_deadline = deadlines.fold(self.core.next_timer(), Ord::min);
        self.timer_deadline
    }

    pub fn add_fixed_lease_end(&mut self, id: RequestId, slot: &Arc<RequestSlot>) {
        if let Some(ends_at) = slot.get_fixed_lease_end() {
            self.fixed_lease_ends.insert((ends_at, id), slot.clone());
            self.wake_timers_by(ends_at);
        }
    }

    #[inline]
    pub fn remove_fixed_lease_end(&mut self, id: RequestId, slot: &RequestSlot) {
        if let Some(ends_at) = slot.get_fixed_lease_end() {
            self.fixed_lease_ends.remove(&(ends_at, id));
        }
    }
}
