//! A request's path from `acquire` to its grant or failure, in the order of execution.
//!
//! A request with one lock enqueues a ticket. A request with several sends a `TryGrant` for all of
//! them. If that is rejected, it backs off: it releases its tickets, enqueues only on the name that
//! was unavailable, and tries the others again once that ticket is granted. After several
//! rejections it enqueues on all its names atomically, so that it cannot starve.

use std::ops::Range;

use smallvec::SmallVec;

use super::coalescer::Coalescer;
use super::detector::DeadlockDetector;
use super::outbox::PendingOp;
use super::requests::{RequestState, TIMEOUT_EXTENSION};
use super::tickets::TicketKey;
use super::{AcquireParams, Client, ClientEvent, Failure, RequestId, WaitPolicy};
use crate::MonotonicTime;

impl<H: Clone> Client<H> {
    /// Starts a request. Its grant or failure is an event for `handle`.
    pub fn acquire(&mut self, params: AcquireParams, handle: H) -> Result<RequestId, Failure> {
        if self.is_closing {
            return Err(Failure::Closed);
        }
        let timeout = params.timeout;
        let id = self.requests.insert(params, handle)?;
        if self.lease.is_some() {
            self.start_request(id);
            self.process_ready_requests();
        }
        if let Some(timeout) = timeout
            && self.requests.is_pending(id)
        {
            self.set_deadline(id, self.timers.now() + timeout);
        }
        Ok(id)
    }

    /// Starts a request that has no tickets.
    pub(super) fn start_request(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        request.set_state(RequestState::Waiting);
        if request.locks().len() == 1 && request.wait_policy() != WaitPolicy::NoWait {
            self.enqueue_locks(id, 0..1);
        } else {
            self.requests.mark_ready(id);
        }
    }

    /// Enqueues a ticket for each of the locks at `indexes`.
    fn enqueue_locks(&mut self, id: RequestId, indexes: Range<usize>) {
        if Coalescer::accepts(&self.requests[id]) {
            return self.coalescer.enqueue(id, context!(self));
        }
        let keys: Vec<_> = indexes
            .filter_map(|it| self.create_ticket(id, it))
            .collect();
        if !keys.is_empty() {
            self.outbox.push(PendingOp::Enqueue(keys));
        }
        self.requests.mark_ready(id);
    }

    /// Creates the ticket of the lock at `index`. Returns a store ticket, which the caller must
    /// send. Enqueues a nested ticket, and returns `None`.
    fn create_ticket(&mut self, id: RequestId, index: usize) -> Option<TicketKey> {
        let lock = self.requests[id].lock_mut(index);
        let key = self.tickets.insert(id, index, lock);
        if let Some(queue_owner) = lock.queue_owner {
            (self.nested_queues).enqueue(queue_owner, key, &mut self.tickets, &mut self.requests);
            return None;
        }
        let name = lock.name.clone();
        self.coalescer.close_group(&name, context!(self));
        Some(key)
    }

    /// Advances every ready request. Each public method that can make one ready ends with this.
    pub(super) fn process_ready_requests(&mut self) {
        while let Some(id) = self.requests.pop_ready() {
            self.advance_request(id);
        }
    }

    /// Takes the next step of a `Waiting` request: keep waiting, try, confirm or grant.
    fn advance_request(&mut self, id: RequestId) {
        if let Some(index) = self.requests.find_blocked_lock(id, &self.tickets) {
            // An ungranted store ticket may only be awaiting its first response.
            let request = &self.requests[id];
            if request.is_blocked() || !request.locks()[index].is_in_store() {
                self.on_blocked(id);
            }
            return;
        }
        self.detector.cancel_check(id, context!(self));
        let request = &mut self.requests[id];
        if request.locks().iter().any(|lock| lock.ticket.is_none()) {
            self.try_remaining_locks(id);
        } else if request.needs_confirmation()
            && let keys = request.collect_store_tickets()
            && !keys.is_empty()
        {
            request.set_state(RequestState::Confirming);
            self.outbox.push(PendingOp::Confirm(id, keys));
        } else {
            self.grant_request(id);
        }
    }

    /// Handles a request that is known to wait behind another.
    pub(super) fn on_blocked(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        request.mark_blocked();
        if request.is_timeout_extended() {
            self.time_out_request(id);
        } else if request.parent().is_some() || request.enqueues_on_all_names() {
            DeadlockDetector::schedule_check(id, context!(self));
        }
    }

    /// Tries to acquire, without waiting, all locks that have no ticket.
    fn try_remaining_locks(&mut self, id: RequestId) {
        let locks = self.requests[id].locks();
        let remaining = (0..locks.len()).filter(|index| locks[*index].ticket.is_none());
        let remaining: SmallVec<usize, 8> = remaining.collect();
        let would_block = |index: &&usize| self.nested_queues.would_block(&locks[**index]);
        if let Some(&index) = remaining.iter().find(would_block) {
            return self.on_try_rejected(id, index);
        }
        let keys: Vec<_> = (remaining.into_iter())
            .filter_map(|index| self.create_ticket(id, index))
            .collect();
        if keys.is_empty() {
            self.requests.mark_ready(id);
        } else {
            self.requests[id].set_state(RequestState::Trying);
            self.outbox.push(PendingOp::TryGrant(id, keys));
        }
    }

    /// Fails or backs off, because the lock at `index` was unavailable.
    pub(super) fn on_try_rejected(&mut self, id: RequestId, index: usize) {
        let request = &mut self.requests[id];
        if request.wait_policy() == WaitPolicy::NoWait {
            let name = request.locks()[index].name.clone();
            return self.fail_request(id, Failure::Busy(name));
        }
        request.set_state(RequestState::Waiting);
        request.record_rejection();
        let indexes = match request.enqueues_on_all_names() {
            true => 0..request.locks().len(),
            false => index..index + 1,
        };
        self.release_tickets(id);
        self.enqueue_locks(id, indexes);
        self.on_blocked(id);
    }

    /// Starts a request again, because the store no longer has one of its tickets.
    pub(super) fn restart_request(&mut self, id: RequestId) {
        self.release_tickets(id);
        self.start_request(id);
    }

    /// Completes a request whose tickets are all granted.
    pub(super) fn grant_request(&mut self, id: RequestId) {
        self.requests.assign_tokens(id, &self.tickets);
        let request = &mut self.requests[id];
        request.set_state(RequestState::Held);
        let fixed_lease_start = request.fixed_lease_start().unwrap_or(self.timers.now());
        let deadline = match request.fixed_lease() {
            Some(fixed_lease) => fixed_lease_start + fixed_lease,
            None => MonotonicTime::NEVER,
        };
        let event = ClientEvent::Granted {
            token: request.locks()[request.primary_index()].token,
            fixed_lease_start,
            was_blocked: request.was_blocked(),
        };
        self.set_deadline(id, deadline);
        self.emit_event(id, event);
    }

    pub(super) fn on_wait_deadline(&mut self, id: RequestId) {
        if self.requests[id].try_extend_timeout() {
            self.set_deadline(id, self.timers.now() + TIMEOUT_EXTENSION);
        } else {
            self.time_out_request(id);
        }
    }

    fn time_out_request(&mut self, id: RequestId) {
        let request = &self.requests[id];
        let index = self.requests.find_blocked_lock(id, &self.tickets);
        let index = index.unwrap_or(request.primary_index());
        let failure = match request.is_blocked() {
            true => Failure::TimedOut(request.locks()[index].name.clone()),
            false => request.no_response_failure(),
        };
        self.fail_request(id, failure);
    }

    pub(super) fn fail_request(&mut self, id: RequestId, failure: Failure) {
        self.emit_event(id, ClientEvent::Failed(failure));
        self.remove_request(id);
    }
}
