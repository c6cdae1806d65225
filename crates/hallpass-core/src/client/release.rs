//! The ways in which a hold changes or ends: release, downgrade, revocation and expiry.

use super::outbox::PendingOp;
use super::requests::RequestState;
use super::tickets::{TicketFlag, TicketKey};
use super::{Client, ClientEvent, Failure, ReleaseOutcome, RequestId};
use crate::protocol::Revocation;
use crate::{Invalid, LeaseTiming, Mode, MonotonicTime, Name};

impl<H: Clone> Client<H> {
    /// Ends a pending or held request. Does nothing if it has ended already.
    pub fn release(&mut self, id: RequestId) {
        self.end_request(id);
        self.process_ready_requests();
    }

    /// Releases `id`, and emits the outcome as [`ClientEvent::Released`]. Returns false, and emits
    /// nothing, if `id` is not held.
    pub fn release_and_confirm(&mut self, id: RequestId) -> bool {
        let Some(request) = self.requests.get(id).filter(|it| it.is_held()) else {
            return false;
        };
        let handle = request.handle().clone();
        let needs_store_call =
            !request.has_children() && request.locks().iter().any(|it| it.is_in_store());
        self.release(id);
        if needs_store_call {
            self.outbox.push(PendingOp::ConfirmRelease(handle));
        } else {
            let event = ClientEvent::Released(ReleaseOutcome::Confirmed);
            self.events.push((handle, event));
        }
        true
    }

    /// Ends every request.
    pub fn release_all(&mut self) {
        for id in self.requests.collect_ids(|_| true) {
            self.end_request(id);
        }
        self.process_ready_requests();
    }

    /// Emits [`ClientEvent::Ended`] when `id` is removed, unless
    /// [`on_lease_lost`](Self::on_lease_lost) removes it. Does nothing if `id` has ended already.
    pub fn report_end(&mut self, id: RequestId) {
        if let Some(request) = self.requests.get_mut(id) {
            request.enable_end_report();
        }
    }

    /// Removes `id` now, or when its last child is removed.
    fn end_request(&mut self, id: RequestId) {
        match self.requests.get_mut(id) {
            Some(request) if request.has_children() => request.set_state(RequestState::Ending),
            Some(_) => self.remove_request(id),
            None => {}
        }
    }

    /// Removes a request that has no children, and each `Ending` ancestor that then has none.
    pub(super) fn remove_request(&mut self, id: RequestId) {
        let mut next = Some(id);
        while let Some(id) = next {
            self.set_deadline(id, MonotonicTime::NEVER);
            if self.requests[id].parent().is_some() {
                self.propagate_upgrade_tokens(id);
            }
            self.release_tickets(id);
            if self.requests[id].reports_end() {
                self.emit_event(id, ClientEvent::Ended(id));
            }
            next = self.requests.remove(id);
        }
    }

    /// Removes `id` from every queue, after removing its wait-for edges.
    pub(super) fn release_tickets(&mut self, id: RequestId) {
        self.detector.cancel_check(id, context!(self));
        for index in 0..self.requests[id].locks().len() {
            self.release_ticket(id, index);
        }
        self.requests[id].clear_ticket_state();
    }

    fn release_ticket(&mut self, id: RequestId, index: usize) {
        let lock = self.requests[id].lock_mut(index);
        let Some(key) = lock.ticket.take() else {
            return;
        };
        if let Some(queue_owner) = lock.queue_owner {
            return (self.nested_queues).remove(
                queue_owner,
                key,
                &mut self.tickets,
                &mut self.requests,
            );
        }
        let ticket = &self.tickets[key];
        if ticket.member_count() > 1 {
            self.tickets.remove_member(key, id, &mut self.requests);
            return self.outbox.push_update(key, &mut self.tickets);
        }
        let contended_name =
            (ticket.has_flag(TicketFlag::Contended)).then(|| ticket.name().clone());
        if let Some((store_key, ticket_id)) = self.tickets.remove(key) {
            self.outbox.push(PendingOp::Remove(store_key, ticket_id));
        }
        if let Some(name) = contended_name {
            (self.coalescer).on_contended_ticket_removed(&name, context!(self));
        }
    }

    /// Atomically makes the exclusive locks of `id` shared.
    pub fn downgrade(&mut self, id: RequestId) -> Result<(), Failure> {
        let request = self.requests.get(id).filter(|it| it.is_held());
        if request.ok_or(Failure::ParentLost)?.has_children() {
            return Err(Failure::Invalid(Invalid::DowngradeWithChildren));
        }
        self.propagate_upgrade_tokens(id);
        for index in 0..self.requests[id].locks().len() {
            let lock = self.requests[id].lock_mut(index);
            let (Mode::Exclusive, Some(key)) = (lock.mode, lock.ticket) else {
                continue;
            };
            lock.mode = Mode::Shared;
            match lock.queue_owner {
                _ if lock.is_upgrade => self.release_ticket(id, index),
                Some(queue_owner) => {
                    (self.nested_queues).downgrade(
                        queue_owner,
                        key,
                        &mut self.tickets,
                        &mut self.requests,
                    );
                }
                None => self.downgrade_store_ticket(key),
            }
        }
        self.process_ready_requests();
        Ok(())
    }

    fn downgrade_store_ticket(&mut self, key: TicketKey) {
        // The group's waiting writers must be enqueued before any `Update` makes the ticket shared.
        // Otherwise the store would grant readers that arrived after them.
        if let Some(writers) = self.tickets.split_group(key, &mut self.requests) {
            self.outbox.push_front(PendingOp::EnqueueGroup(writers));
        }
        self.tickets[key].downgrade();
        self.outbox.push_update(key, &mut self.tickets);
    }

    /// Raises the token of `name` in the held request `id`. Later children inherit it.
    pub fn raise_token(&mut self, id: RequestId, name: &Name, token: u64) {
        if self.requests.raise_token(id, name, token) {
            self.emit_event(id, ClientEvent::TokenRaised(token));
        }
    }

    /// Passes an upgrade's token to the readers that it is nested in. A resource that checks
    /// fencing tokens and has seen the upgrade's would reject their older one.
    fn propagate_upgrade_tokens(&mut self, id: RequestId) {
        for index in 0..self.requests[id].locks().len() {
            let lock = &self.requests[id].locks()[index];
            if !lock.is_upgrade || !lock.is_in_store() {
                continue;
            }
            let (name, token) = (lock.name.clone(), lock.token);
            let ancestors: Vec<_> = self
                .requests
                .ancestors(self.requests[id].parent())
                .collect();
            for ancestor in ancestors {
                self.raise_token(ancestor, &name, token);
            }
        }
    }

    /// Revokes the holders of a ticket and their descendants. Ignores a revocation whose token
    /// belongs to an earlier holder. Returns whether a hold was revoked.
    ///
    /// The ticket remains until its holder releases it, or one lease length has elapsed.
    pub fn revoke(&mut self, revocation: Revocation, timing: LeaseTiming) -> bool {
        let key = TicketKey::from_id(revocation.ticket);
        let Some(ticket) = self
            .tickets
            .get(key)
            .filter(|it| it.token() == revocation.token)
        else {
            return false;
        };
        let holds_ticket = |id: &RequestId| {
            let member = self.requests.get(*id).filter(|it| !it.is_pending());
            let lock = member.and_then(|it| it.locks().get(ticket.lock_index()));
            ticket.is_granted_to(*id) && lock.is_some_and(|lock| lock.ticket == Some(key))
        };
        let affected: Vec<_> = (ticket.members().filter(holds_ticket))
            .flat_map(|id| self.requests.collect_subtree(id))
            .collect();
        let mut any_revoked = false;
        for id in affected {
            match self
                .requests
                .get(id)
                .map(|it| (it.state(), it.is_revoked()))
            {
                None | Some((_, true)) | Some((RequestState::Ending, _)) => {}
                Some((RequestState::Held, _)) => {
                    self.start_grace_period(id, timing);
                    any_revoked = true;
                }
                Some(_) => self.fail_request(id, Failure::ParentLost),
            }
        }
        self.process_ready_requests();
        any_revoked
    }

    fn start_grace_period(&mut self, id: RequestId, timing: LeaseTiming) {
        let now = self.timers.now();
        // The holder may have passed its latest deadline to work that it can no longer stop. No
        // renewal so far yields a later deadline than this one.
        let latest_stop_at = timing.renewal_validity(now).stop_at;
        let request = &mut self.requests[id];
        if latest_stop_at < request.deadline() {
            request.mark_revoked(Some(timing.safety_margin()));
            self.set_deadline(id, latest_stop_at);
        } else {
            request.mark_revoked(None);
        }
        let stop_at = now + timing.grace();
        self.emit_event(id, ClientEvent::Revoked { stop_at });
    }

    /// If `id` is held, ends it and its descendants no later than `deadline`, like a fixed lease.
    /// A revoked hold whose own deadline is not after `deadline` keeps its safety margin.
    pub fn limit_hold(&mut self, id: RequestId, deadline: MonotonicTime) {
        if let Some(request) = self.requests.get_mut(id)
            && !request.is_pending()
            && deadline < request.deadline()
        {
            request.take_safety_margin();
            self.set_deadline(id, deadline);
        }
    }

    /// Ends a hold and its descendants. A revoked hold is first extended by its safety margin. That
    /// starts now, so even after a process pause the work stops before the names are released.
    pub(super) fn on_hold_deadline(&mut self, id: RequestId) {
        if let Some(safety_margin) = self.requests[id].take_safety_margin() {
            return self.set_deadline(id, self.timers.now() + safety_margin);
        }
        for id in self.requests.collect_subtree(id) {
            match self.requests.is_pending(id) {
                true => self.fail_request(id, Failure::ParentLost),
                false => self.end_request(id),
            }
        }
    }
}
