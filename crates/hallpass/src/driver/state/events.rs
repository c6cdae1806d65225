//! Delivers the core's events to the slots of their requests.

use hallpass_core::{ClientEvent, Failure, ReleaseOutcome};

use super::{State, WakeList};
use crate::driver::{Completion, RequestFailure};

impl State {
    pub(super) fn deliver_events(&mut self, wake_list: &mut WakeList) {
        let (store_error, rejection) = (self.outage.get_error(self.now), self.rejection.take());
        wake_list.wakers.reserve(self.core.event_count());
        for (slot, event) in self.core.drain_events() {
            let completion = match event {
                ClientEvent::Granted {
                    token,
                    fixed_lease_start,
                    was_blocked,
                } => {
                    self.highest_token = self.highest_token.max(token);
                    slot.set_token(token);
                    Completion::Granted {
                        lease: self.lease.clone().expect("a grant needs a lease"),
                        fixed_lease_start,
                        was_blocked,
                    }
                }
                ClientEvent::Failed(Failure::Rejected) => {
                    Completion::Failed(RequestFailure::new(Failure::Rejected, rejection.clone()))
                }
                ClientEvent::Failed(failure) => {
                    Completion::Failed(RequestFailure::new(failure, store_error.clone()))
                }
                ClientEvent::Released(outcome @ ReleaseOutcome::Confirmed) => {
                    Completion::Released(outcome, None)
                }
                ClientEvent::Released(outcome) => {
                    Completion::Released(outcome, store_error.clone())
                }
                ClientEvent::Listed(snapshot) => Completion::Listed(snapshot),
                ClientEvent::TokenRaised(token) => {
                    slot.set_token(token);
                    continue;
                }
                ClientEvent::Revoked { stop_at } => {
                    let (hold_changed, now) = (slot.mark_revoked(stop_at), self.now);
                    self.deferred_calls.push(Box::new(move |driver| {
                        driver.report(move || slot.report_if_lost(now));
                        hold_changed.iter().for_each(|it| it.notify_waiters());
                    }));
                    continue;
                }
                ClientEvent::Ended(id) => {
                    if let Some(outbox) = &mut self.entry_outbox {
                        outbox.release(id);
                    }
                    continue;
                }
            };
            if let Some(waker) = slot.complete(completion) {
                wake_list.wakers.push(waker);
            }
        }
    }
}
