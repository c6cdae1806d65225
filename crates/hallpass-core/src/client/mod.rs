//! [`Client`], which coordinates the components that the crate's overview lists.
//!
//! This file has its inputs (time, lease and store events) and its queries. `acquire` and `release`
//! implement a request's lifecycle, and `response` applies the store's outcomes.

/// Borrows the fields of a [`Client`] that [`Context`] has, and leaves the others unborrowed.
macro_rules! context {
    ($client:ident) => {
        &mut $crate::client::Context {
            requests: &mut $client.requests,
            tickets: &mut $client.tickets,
            nested_queues: &mut $client.nested_queues,
            outbox: &mut $client.outbox,
            timers: &mut $client.timers,
        }
    };
}

mod acquire;
mod coalescer;
mod detector;
mod nested_queues;
mod outbox;
mod release;
mod requests;
mod response;
mod tickets;
mod timers;
mod types;

use smallvec::SmallVec;

use self::coalescer::Coalescer;
use self::detector::DeadlockDetector;
use self::nested_queues::NestedQueues;
use self::outbox::{Outbox, PendingOp};
pub use self::requests::RequestId;
use self::requests::{Request, RequestState, RequestTable};
use self::tickets::TicketTable;
use self::timers::{Timer, Timers};
pub use self::types::{
    AbandonedLease, AcquireParams, ClientEvent, Failure, ReleaseOutcome, WaitPolicy,
};
use crate::protocol::{Batch, LeaseId};
use crate::{LockSet, Mode, MonotonicTime, Name};

/// A fixed seed keeps the iteration order, and so the simulation, deterministic.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

/// All requests of one client. `H` is the caller's handle, which is returned with each
/// [`ClientEvent`].
///
/// Its driver calls [`tick`](Self::tick) before any other method, and afterwards sends
/// [`next_batch`](Self::next_batch) and delivers [`drain_events`](Self::drain_events).
pub struct Client<H> {
    /// `None` between the loss of one lease and the start of the next.
    lease: Option<LeaseId>,
    is_closing: bool,
    requests: RequestTable<H>,
    tickets: TicketTable,
    coalescer: Coalescer,
    nested_queues: NestedQueues,
    outbox: Outbox<H>,
    timers: Timers,
    detector: DeadlockDetector,
    events: Vec<(H, ClientEvent)>,
}

/// The components that the coalescer and the deadlock detector operate on.
struct Context<'a, H> {
    requests: &'a mut RequestTable<H>,
    tickets: &'a mut TicketTable,
    nested_queues: &'a mut NestedQueues,
    outbox: &'a mut Outbox<H>,
    timers: &'a mut Timers,
}

impl<H: Clone> Default for Client<H> {
    fn default() -> Self {
        Self {
            lease: None,
            is_closing: false,
            requests: RequestTable::new(),
            tickets: TicketTable::default(),
            coalescer: Coalescer::default(),
            nested_queues: NestedQueues::default(),
            outbox: Outbox::new(),
            timers: Timers::new(),
            detector: DeadlockDetector::default(),
            events: Vec::new(),
        }
    }
}

/// Time, events and batches.
impl<H: Clone> Client<H> {
    /// Advances the client's clock to `now`, and runs the expired timers.
    #[inline]
    pub fn tick(&mut self, now: MonotonicTime) {
        self.timers.advance_to(now);
        if self.timers.next_expiry() <= self.timers.now() {
            self.run_expired_timers();
        }
    }

    #[cold]
    fn run_expired_timers(&mut self) {
        while let Some((time, timer)) = self.timers.pop_expired() {
            match timer {
                Timer::Deadline(id) if self.requests[id].is_pending() => self.on_wait_deadline(id),
                Timer::Deadline(id) => self.on_hold_deadline(id),
                Timer::DeadlockCheck(id) => self.detector.run_check(id, time, context!(self)),
                Timer::Linger(key) => {
                    if let Some(name) = self.tickets.get(key).map(|it| it.name().clone()) {
                        self.coalescer.stop_lingering(&name, context!(self));
                    }
                }
            }
            self.process_ready_requests();
        }
        if self.timers.is_poll_due() {
            let targets = self.tickets.collect_poll_targets(&self.requests);
            self.timers.finish_poll(!targets.is_empty());
            self.outbox.push_polls(targets, &mut self.tickets);
        }
    }

    /// The time at which [`tick`](Self::tick) next has a timer to run.
    pub fn next_timer(&self) -> MonotonicTime {
        self.timers.next_expiry()
    }

    /// Removes and returns the undelivered events, in order.
    pub fn drain_events(&mut self) -> std::vec::Drain<'_, (H, ClientEvent)> {
        self.events.drain(..)
    }

    /// The number of undelivered events.
    pub fn event_count(&self) -> usize {
        self.events.len()
    }

    /// Whether [`next_batch`](Self::next_batch) may return a batch.
    pub fn can_send(&self) -> bool {
        self.lease.is_some() && self.outbox.can_send(self.timers.now())
    }

    /// Returns the next batch to send. Complete each, in order, with
    /// [`on_response`](Self::on_response), or all that are in flight with
    /// [`on_connection_lost`](Self::on_connection_lost).
    pub fn next_batch(&mut self) -> Option<Batch> {
        let lease = self.lease.filter(|_| self.can_send())?;
        self.coalescer.close_queued_groups();
        (self.outbox).build_batch(lease, self.timers.now(), &self.requests, &mut self.tickets)
    }

    /// Whether the store has confirmed all work.
    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Whether any batch awaits its response.
    pub fn has_in_flight_batches(&self) -> bool {
        self.outbox.has_in_flight_batches()
    }

    /// Requests the first `limit` tickets of `name`, as a [`ClientEvent::Listed`] for `handle`.
    pub fn list_tickets(&mut self, handle: H, name: Name, limit: u32) {
        self.outbox.push(PendingOp::List(handle, name, limit));
    }

    /// Like [`list_tickets`](Self::list_tickets), but at the front of the outbox.
    pub fn list_tickets_first(&mut self, handle: H, name: Name, limit: u32) {
        self.outbox.push_front(PendingOp::List(handle, name, limit));
    }

    fn emit_event(&mut self, id: RequestId, event: ClientEvent) {
        let handle = self.requests[id].handle().clone();
        self.events.push((handle, event));
    }

    fn set_deadline(&mut self, id: RequestId, deadline: MonotonicTime) {
        self.requests.set_deadline(id, deadline, &mut self.timers);
    }

    fn poll_waiting_tickets(&mut self) {
        let waiting = self.tickets.collect_waiting();
        self.outbox.push_polls(waiting, &mut self.tickets);
    }
}

/// Lease and store events.
impl<H: Clone> Client<H> {
    /// Starts using `lease`, and starts the requests that awaited one, in arrival order.
    pub fn on_lease_opened(&mut self, lease: LeaseId) {
        self.lease = Some(lease);
        self.outbox.reset_batch_number();
        for id in (self.requests).collect_ids(|it| it.state() == RequestState::AwaitingLease) {
            self.start_request(id);
        }
        self.process_ready_requests();
    }

    /// Stops using the lease. Holds end, pending nested requests fail, and the other pending
    /// requests await the next lease.
    ///
    /// Nothing is released, because the holders may use their grace period. The store frees the
    /// names when the lease expires, or when it applies the returned batches.
    pub fn on_lease_lost(&mut self) -> AbandonedLease<H> {
        let holders = self.holders().map(|(_, handle)| handle.clone()).collect();
        let batches = match self.lease.take() {
            Some(lease) => self.outbox.build_removal_batches(lease, &self.tickets),
            None => Vec::new(),
        };
        (self.outbox).complete_callers(ReleaseOutcome::Expired, &mut self.events);
        self.outbox.clear();
        self.tickets.clear();
        self.nested_queues.clear();
        self.coalescer.clear();
        self.detector = DeadlockDetector::default();
        self.requests.reset_for_next_lease(|handle| {
            (self.events).push((handle.clone(), ClientEvent::Failed(Failure::ParentLost)));
        });
        (self.timers).retain(|it| matches!(it, Timer::Deadline(id) if self.requests.contains(id)));
        AbandonedLease { holders, batches }
    }

    /// Queues the in-flight batches for resending, and polls the waiting tickets, whose grant
    /// notifications may have been lost.
    pub fn on_connection_lost(&mut self) {
        self.outbox.requeue_in_flight(&self.tickets);
        self.poll_waiting_tickets();
    }

    /// Reports an outage. Fails the pending requests whose policy is at most `wait_policy`.
    pub fn on_store_failed(&mut self, wait_policy: WaitPolicy) {
        if !self.outbox.has_in_flight_batches() {
            self.detector.cancel_round(context!(self));
        }
        (self.outbox).complete_callers(ReleaseOutcome::Unconfirmed, &mut self.events);
        let ids =
            (self.requests).collect_ids(|it| it.is_pending() && it.wait_policy() <= wait_policy);
        self.fail_pending(ids, Request::no_response_failure);
    }

    /// Reports that the store accepts no new tickets. The requests that need one fail, and those
    /// that are enqueued keep their positions. Returns whether any request failed.
    pub fn on_store_full(&mut self) -> bool {
        let ids = self.collect_requests_adding_tickets(|_| true);
        let any_failed = !ids.is_empty();
        self.fail_pending(ids, Request::no_response_failure);
        any_failed
    }

    /// Reports that the store accepts no new tickets for `name`. The requests that need one fail.
    pub fn reject_name(&mut self, name: &Name) {
        let ids = self.collect_requests_adding_tickets(|ticket_name| ticket_name == name);
        self.fail_pending(ids, |_| Failure::Rejected);
    }

    /// Fails every pending request, and every later one.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.detector.discard_queued_reads();
        for id in self.requests.collect_ids(Request::is_pending) {
            self.fail_request(id, Failure::Closed);
        }
        self.process_ready_requests();
    }

    fn collect_requests_adding_tickets(&self, matches: impl Fn(&Name) -> bool) -> Vec<RequestId> {
        (self.outbox).collect_requests_adding_tickets(matches, &self.requests, &self.tickets)
    }

    /// Fails each of `ids` that is still pending, and discards its queued work.
    fn fail_pending(&mut self, ids: Vec<RequestId>, get_failure: impl Fn(&Request<H>) -> Failure) {
        for id in ids {
            if self.requests.is_pending(id) {
                self.fail_request(id, get_failure(&self.requests[id]));
            }
        }
        self.outbox.remove_stale(&self.requests, &self.tickets);
        self.coalescer.close_queued_groups();
        self.process_ready_requests();
    }
}

/// Queries.
impl<H: Clone> Client<H> {
    /// Whether any request is pending or held.
    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Whether `id` is still in the request table.
    pub fn contains(&self, id: RequestId) -> bool {
        self.requests.contains(id)
    }

    /// The requests in the held state, with their handles.
    pub fn holders(&self) -> impl Iterator<Item = (RequestId, &H)> {
        let held = self.requests.iter().filter(|(_, it)| it.is_held());
        held.map(|(id, request)| (id, request.handle()))
    }

    /// Returns the token of `name` in the held request `id`.
    pub fn get_token(&self, id: RequestId, name: &Name) -> Option<u64> {
        self.requests.get_token(id, name)
    }

    /// Whether `id` ever waited behind another request.
    pub fn was_blocked(&self, id: RequestId) -> bool {
        self.requests.get(id).is_some_and(Request::was_blocked)
    }

    /// Returns the names and modes of `id`, starting with the name that the caller listed first.
    pub fn get_locks(&self, id: RequestId) -> Vec<(Name, Mode)> {
        let Some(request) = self.requests.get(id) else {
            return Vec::new();
        };
        let (before, from_primary) = request.locks().split_at(request.primary_index());
        let locks = from_primary
            .iter()
            .chain(before)
            .filter(|it| !it.is_upgrade);
        locks.map(|lock| (lock.name.clone(), lock.mode)).collect()
    }

    /// Returns the names, modes and tokens that `id` holds in the store, not through an ancestor.
    pub fn get_store_locks(&self, id: RequestId) -> SmallVec<(Name, Mode, u64), 1> {
        (self.requests.get(id).into_iter())
            .flat_map(Request::locks)
            .filter(|lock| lock.is_in_store())
            .map(|lock| (lock.name.clone(), lock.mode, lock.token))
            .collect()
    }

    /// Returns `id` and its ancestors, nearest first.
    pub fn get_ancestors(&self, id: RequestId) -> impl Iterator<Item = RequestId> {
        self.requests.ancestors(Some(id))
    }

    /// Whether `id` is `ancestor` or one of its descendants.
    pub fn is_within(&self, id: RequestId, ancestor: RequestId) -> bool {
        self.requests.is_within(id, ancestor)
    }

    /// Whether `id` or an ancestor holds one of the names in `locks`.
    pub fn covers_any(&self, id: RequestId, locks: &LockSet) -> bool {
        let mut ancestors = self
            .get_ancestors(id)
            .filter_map(|id| self.requests.get(id));
        ancestors.any(|it| (locks.sorted.iter()).any(|(name, _)| it.find_lock(name).is_some()))
    }

    /// Returns the hold, among `parent` and its ancestors, that would block an unrelated request
    /// for `name` in `mode`: the nearest that is not a reader, or else the outermost reader.
    pub fn find_conflicting_ancestor(
        &self,
        parent: RequestId,
        name: &Name,
        mode: Mode,
    ) -> Option<RequestId> {
        let mut outermost_reader = None;
        for id in self.get_ancestors(parent) {
            match self.requests.get(id)?.find_lock(name) {
                Some(lock) if lock.mode == Mode::Shared => outermost_reader = Some(id),
                Some(_) => return Some(id),
                None => {}
            }
        }
        outermost_reader.filter(|_| mode != Mode::Shared)
    }
}
