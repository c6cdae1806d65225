//! Applies the store's responses and grant notifications.

use super::coalescer::Coalescer;
use super::detector::DeadlockDetector;
use super::outbox::PendingOp;
use super::requests::RequestState;
use super::tickets::TicketKey;
use super::{Client, ClientEvent, Failure, ReleaseOutcome, RequestId};
use crate::protocol::{GrantNotification, Outcome};
use crate::{Invalid, MonotonicTime};

impl<H: Clone> Client<H> {
    /// Applies the response to the oldest in-flight batch.
    pub fn on_response(&mut self, outcomes: Vec<Outcome>) {
        let Some((sent_at, pending_ops)) = self.outbox.pop_in_flight() else {
            return;
        };
        let mut outcomes = outcomes.into_iter();
        for pending_op in pending_ops {
            // A truncated response grants nothing: its tickets count as lost, and are resent.
            let next_outcome = || outcomes.next().unwrap_or(Outcome::NotFound);
            self.apply_outcomes(pending_op, next_outcome, sent_at);
        }
        self.process_ready_requests();
        self.outbox.shrink_if_idle();
    }

    /// Applies a grant notification, unless it is a duplicate or its ticket has been removed.
    pub fn on_notification(&mut self, GrantNotification { ticket, token }: GrantNotification) {
        let key = TicketKey::from_id(ticket.id);
        if self.lease == Some(ticket.lease) && self.tickets.awaits_grant(key) {
            // It replaces the response to the `Enqueue`, which is not resent for a granted ticket.
            self.on_enqueue_outcome(key, Outcome::Granted { token });
            self.process_ready_requests();
        }
    }

    fn apply_outcomes(
        &mut self,
        pending_op: PendingOp<H>,
        mut next_outcome: impl FnMut() -> Outcome,
        sent_at: MonotonicTime,
    ) {
        match pending_op {
            PendingOp::EnqueueGroup(key) => self.on_enqueue_outcome(key, next_outcome()),
            PendingOp::Enqueue(keys) => {
                for &key in &keys {
                    let outcome = next_outcome();
                    if matches!(outcome, Outcome::Granted { .. }) {
                        self.record_fixed_lease_start(&keys, sent_at);
                    }
                    self.on_enqueue_outcome(key, outcome);
                }
            }
            PendingOp::TryGrant(id, keys) => {
                self.on_try_outcome(id, &keys, next_outcome(), sent_at)
            }
            PendingOp::Confirm(id, keys) => {
                for &key in &keys {
                    self.on_confirm_outcome(key, next_outcome());
                }
                self.finish_confirmation(id, &keys, sent_at);
            }
            PendingOp::Poll(key) => {
                let outcome = next_outcome();
                if self.tickets.awaits_grant(key) && matches!(outcome, Outcome::Granted { .. }) {
                    // One grant notification was lost, so others may have been lost too.
                    self.poll_waiting_tickets();
                }
                self.update_ticket_state(key, outcome);
            }
            PendingOp::ConfirmRelease(handle) => {
                let event = ClientEvent::Released(ReleaseOutcome::Confirmed);
                self.events.push((handle, event));
            }
            PendingOp::List(handle, ..) => {
                let event = match next_outcome() {
                    Outcome::Snapshot(snapshot) => ClientEvent::Listed(snapshot),
                    _ => ClientEvent::Failed(Failure::NoResponse),
                };
                self.events.push((handle, event));
            }
            PendingOp::PublishEdge(..) => drop(next_outcome()),
            PendingOp::ReadEdges(name) => {
                let outcomes = (next_outcome(), next_outcome());
                (self.detector).on_edges_read(name, outcomes, self.lease, context!(self));
            }
            PendingOp::Withdraw(withdrawal) => {
                let (id, preconditions_held) =
                    (withdrawal.request, next_outcome() == Outcome::Exists(true));
                if let Some(deadlock) = DeadlockDetector::finish_withdrawal(
                    *withdrawal,
                    preconditions_held,
                    context!(self),
                ) {
                    self.fail_request(id, Failure::Deadlock(deadlock));
                }
            }
            PendingOp::Update(_) | PendingOp::Remove(..) | PendingOp::MoveToHead(_) => {}
        }
    }

    /// Updates the ticket, and marks the members that it is not granted to as blocked.
    fn on_enqueue_outcome(&mut self, key: TicketKey, outcome: Outcome) {
        let Some(ticket) = self.tickets.get(key) else {
            return;
        };
        if ticket.member_count() == 1 && matches!(outcome, Outcome::Granted { .. }) {
            return self.update_ticket_state(key, outcome);
        }
        let members: Vec<_> = ticket.members().collect();
        if Coalescer::accepts(&self.requests[ticket.first_member()]) {
            self.coalescer.mark_contended(key, &mut self.tickets);
        }
        self.update_ticket_state(key, outcome);
        for id in members {
            let is_blocked = self
                .tickets
                .get(key)
                .is_some_and(|it| !it.is_granted_to(id));
            if is_blocked && self.requests.is_pending(id) {
                self.on_blocked(id);
            }
        }
    }

    /// Applies the state that the store reported for a ticket. The outcome may be older than a
    /// grant notification that has been applied already.
    fn update_ticket_state(&mut self, key: TicketKey, outcome: Outcome) {
        let Some(ticket) = self.tickets.get(key) else {
            return;
        };
        let id = ticket.first_member();
        let request = &self.requests[id];
        // A ticket's grant is final, unless its request is pending and the ticket can be requeued
        // or can expire.
        let is_tentative =
            request.is_pending() && (request.is_requeueable() || request.fixed_lease().is_some());
        if ticket.is_granted() && !is_tentative {
            return;
        }
        match outcome {
            Outcome::Granted { token } if ticket.is_granted() => self.tickets[key].set_token(token),
            Outcome::Granted { token } => self.tickets.grant(key, token, &mut self.requests),
            Outcome::Waiting { .. } if ticket.is_granted() && !request.is_requeueable() => {}
            Outcome::Waiting {
                class,
                blocker_expires_in,
            } => {
                if !self.fail_on_permit_mismatch(key, class) {
                    let was_granted = self.tickets.mark_waiting(key);
                    if was_granted {
                        self.requests.mark_ready(id);
                    }
                    self.timers.schedule_poll(blocker_expires_in);
                }
            }
            _ => {
                let members: Vec<_> = ticket.members().collect();
                for id in members {
                    if self.requests.contains(id) {
                        self.restart_request(id);
                    }
                }
            }
        }
    }

    fn on_try_outcome(
        &mut self,
        id: RequestId,
        keys: &[TicketKey],
        outcome: Outcome,
        sent_at: MonotonicTime,
    ) {
        if !self.tickets.contains(keys[0]) {
            return;
        }
        match outcome {
            Outcome::Granted { token } => {
                self.record_fixed_lease_start(keys, sent_at);
                for &key in keys {
                    self.tickets.grant(key, token, &mut self.requests);
                }
                self.requests[id].set_state(RequestState::Waiting);
            }
            Outcome::Rejected { index, class } if index < keys.len() => {
                for &key in keys {
                    self.tickets[key].mark_rejected();
                }
                if !self.fail_on_permit_mismatch(keys[index], class) {
                    self.on_try_rejected(id, self.tickets[keys[index]].lock_index());
                }
            }
            _ => self.restart_request(id),
        }
    }

    /// A confirmation overrides an earlier grant notification: if a ticket's fixed lease expired
    /// unobserved, a resent `Enqueue` has returned it to the wait queue.
    fn on_confirm_outcome(&mut self, key: TicketKey, outcome: Outcome) {
        if let (Some(ticket), Outcome::Waiting { .. }) = (self.tickets.get_mut(key), &outcome) {
            ticket.clear_grant();
        }
        self.update_ticket_state(key, outcome);
    }

    fn finish_confirmation(&mut self, id: RequestId, keys: &[TicketKey], sent_at: MonotonicTime) {
        if !self.tickets.contains(keys[0]) {
            return;
        }
        if self.requests.find_blocked_lock(id, &self.tickets).is_none() {
            self.record_fixed_lease_start(keys, sent_at);
            self.grant_request(id);
        } else {
            self.requests[id].set_state(RequestState::Waiting);
            self.requests[id].set_fixed_lease_start(None);
            self.on_blocked(id);
        }
    }

    /// The store started the fixed lease at some time after `sent_at`, so counting from `sent_at`
    /// ends the hold before the store expires the tickets.
    fn record_fixed_lease_start(&mut self, keys: &[TicketKey], sent_at: MonotonicTime) {
        if let Some(ticket) = self.tickets.get(keys[0]) {
            let request = &mut self.requests[ticket.first_member()];
            if request.get_fixed_lease_to_start(keys.len()).is_some() {
                request.set_fixed_lease_start(Some(sent_at));
            }
        }
    }

    /// Fails the ticket's request if the granted set's `class` is a different permit count. Returns
    /// whether it did.
    fn fail_on_permit_mismatch(&mut self, key: TicketKey, class: u32) -> bool {
        let ticket = &self.tickets[key];
        let Some(in_use) = ticket.rule().get_conflicting_permit_count(class) else {
            return false;
        };
        let mismatch = Invalid::PermitMismatch {
            name: ticket.name().clone(),
            requested: ticket.rule().class,
            in_use,
        };
        self.fail_request(ticket.first_member(), Failure::Invalid(mismatch));
        true
    }
}
