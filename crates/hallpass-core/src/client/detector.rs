//! The client's part of deadlock detection. A blocked request publishes a
//! wait-for edge under each name that is granted to it or to an ancestor, reads the edges that are
//! reachable from the name that it waits for, and applies the resolution that [`crate::deadlock`]
//! computes.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use slotmap::Key as _;

use super::Context;
use super::outbox::{PendingOp, Withdrawal};
use super::requests::{Request, RequestId, RequestState, RequestedLock};
use super::tickets::TicketKey;
use super::timers::Timer;
use crate::deadlock::{
    GraphSnapshot, LockDescriptor, QueueId, Reordering, Resolution, WaitForEdge,
};
use crate::protocol::{Key, LeaseId, Op, Outcome, TicketRef};
use crate::{Deadlock, MonotonicTime, Name};

/// The delay of a request's first check. Most waits end earlier, and publish no edges.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(4);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A round that reads more names than this is followed by a cooldown, in which no round starts.
const COOLDOWN_THRESHOLD: usize = 32;
const MAX_COOLDOWN: Duration = Duration::from_secs(1);
/// A read returns any number of edges. This limits the size of a response, and the number of reads
/// that a release waits behind.
const MAX_PENDING_READS: usize = 32;

/// Reads the wait-for graph in *rounds*. One round serves all requests that were due at its start.
///
/// Invariants:
/// - At most one round is active, and it reads each name once.
/// - A published edge is never modified. It is removed before its request is granted or releases a
///   ticket, so its existence in the store proves that the wait still exists.
#[derive(Default)]
pub struct DeadlockDetector {
    /// The requests that the active round serves.
    round_requests: Vec<RequestId>,
    next_round_requests: BTreeSet<RequestId>,
    read_names: BTreeSet<Name>,
    /// The number of `ReadEdges` without a response. A round is active while it is not 0.
    pending_read_count: usize,
    /// The names to read once fewer than `MAX_PENDING_READS` are pending.
    queued_reads: VecDeque<Name>,
    round_start: MonotonicTime,
    /// The cooldown is as long as the round, so that a large graph leaves time for other work.
    cooldown_end: MonotonicTime,
    snapshot: GraphSnapshot,
}

/// The detector's state for one blocked request.
pub struct DeadlockCheck {
    /// The time of its `Timer::DeadlockCheck`.
    next_check: MonotonicTime,
    interval: Duration,
    published: Option<PublishedWait>,
    edges: Vec<TicketKey>,
    /// Whether a `Withdraw` is pending. New edges would let a second victim prove the same cycle.
    is_withdrawing: bool,
}

/// The state that a request's published edges describe.
#[derive(PartialEq)]
struct PublishedWait {
    blocked_ticket: TicketKey,
    granted_tickets: Vec<TicketKey>,
}

impl Default for DeadlockCheck {
    fn default() -> Self {
        Self {
            next_check: MonotonicTime::NEVER,
            interval: MIN_CHECK_INTERVAL,
            published: None,
            edges: Vec::new(),
            is_withdrawing: false,
        }
    }
}

impl DeadlockDetector {
    /// Schedules an early check for a request that became blocked, or is blocked on another lock.
    pub fn schedule_check<H>(id: RequestId, context: &mut Context<'_, H>) {
        let (time, timer) = (
            context.timers.now() + MIN_CHECK_INTERVAL,
            Timer::DeadlockCheck(id),
        );
        let check = context.requests[id].get_or_insert_deadlock_check();
        if time < check.next_check {
            context.timers.cancel(check.next_check, timer);
            (check.next_check, check.interval) = (time, MIN_CHECK_INTERVAL);
            context.timers.schedule(time, timer);
        }
    }

    /// Stops the checks of `id`, and removes its edges.
    #[inline]
    pub fn cancel_check<H>(&mut self, id: RequestId, context: &mut Context<'_, H>) {
        if let Some(check) = context.requests[id].take_deadlock_check() {
            (context.timers).cancel(check.next_check, Timer::DeadlockCheck(id));
            self.next_round_requests.remove(&id);
            remove_edges(check.edges, context);
        }
    }

    /// Handles the timer of `id` that was scheduled for `time`.
    pub fn run_check<H>(
        &mut self,
        id: RequestId,
        time: MonotonicTime,
        context: &mut Context<'_, H>,
    ) {
        let now = context.timers.now();
        let Some(check) = get_check(id, context).filter(|check| check.next_check == time) else {
            return;
        };
        check.interval = (check.interval * 2).min(MAX_CHECK_INTERVAL);
        check.next_check = now + check.interval;
        let (next_check, is_withdrawing) = (check.next_check, check.is_withdrawing);
        (context.timers).schedule(next_check, Timer::DeadlockCheck(id));
        let is_waiting = context.requests[id].state() == RequestState::Waiting;
        if !is_withdrawing && is_waiting && publish_edges(id, context) {
            if context.requests[id].is_requeueable() {
                let keys = context.requests[id].collect_store_tickets();
                context.outbox.push_polls(keys, context.tickets);
            }
            self.next_round_requests.insert(id);
            self.try_start_round(context);
        }
    }

    /// Handles the two outcomes of `ReadEdges(name)`, and finishes the round after the last read.
    pub fn on_edges_read<H>(
        &mut self,
        name: Name,
        outcomes: (Outcome, Outcome),
        lease: Option<LeaseId>,
        context: &mut Context<'_, H>,
    ) {
        if let (Outcome::Snapshot(edges), Outcome::Snapshot(queue)) = outcomes {
            (self.snapshot).set_first_waiter_rule(QueueId::store(name), queue.first_waiter_rule);
            for requested_name in self.snapshot.add_edges(edges.tickets) {
                self.read_edges(requested_name, context);
            }
        }
        self.pending_read_count -= 1;
        self.start_queued_reads(context);
        if let (0, Some(lease)) = (self.pending_read_count, lease) {
            self.resolve_deadlocks(lease, context);
            let now = context.timers.now();
            if self.read_names.len() > COOLDOWN_THRESHOLD {
                self.cooldown_end = now + (now - self.round_start).min(MAX_COOLDOWN);
            }
            self.try_start_round(context);
        }
    }

    /// Ends the active round after a store failure, which a large response may have caused.
    /// Resending its reads would then fail for ever, and block every release behind them. The
    /// requests' timers start the next round. No batch may be in flight.
    pub fn cancel_round<H>(&mut self, context: &mut Context<'_, H>) {
        if self.pending_read_count > 0 {
            context.outbox.remove_edge_reads();
            let now = context.timers.now();
            *self = Self {
                cooldown_end: now + (now - self.round_start).min(MAX_COOLDOWN),
                ..Self::default()
            };
        }
    }

    /// Makes the active round end with the reads that are pending.
    pub fn discard_queued_reads(&mut self) {
        self.queued_reads.clear();
    }

    /// Handles the outcome of a `Withdraw`. Returns the deadlock if its request must fail.
    pub fn finish_withdrawal<H>(
        withdrawal: Withdrawal,
        preconditions_held: bool,
        context: &mut Context<'_, H>,
    ) -> Option<Deadlock> {
        if preconditions_held && context.tickets.awaits_grant(withdrawal.blocked_ticket) {
            return Some(withdrawal.deadlock);
        }
        if let Some(check) = get_check(withdrawal.request, context) {
            check.is_withdrawing = false;
        }
        None
    }

    fn try_start_round<H>(&mut self, context: &mut Context<'_, H>) {
        let now = context.timers.now();
        if self.pending_read_count > 0 || now < self.cooldown_end {
            return;
        }
        let requests = std::mem::take(self).next_round_requests;
        self.round_start = now;
        for id in requests {
            if let Some(index) = find_lock_to_publish(id, context) {
                self.round_requests.push(id);
                self.read_edges(context.requests[id].locks()[index].name.clone(), context);
            }
        }
    }

    fn read_edges<H>(&mut self, name: Name, context: &mut Context<'_, H>) {
        if self.read_names.insert(name.clone()) {
            self.queued_reads.push_back(name);
            self.start_queued_reads(context);
        }
    }

    fn start_queued_reads<H>(&mut self, context: &mut Context<'_, H>) {
        while self.pending_read_count < MAX_PENDING_READS
            && let Some(name) = self.queued_reads.pop_front()
        {
            self.pending_read_count += 1;
            context.outbox.push(PendingOp::ReadEdges(name));
        }
    }

    fn resolve_deadlocks<H>(&mut self, lease: LeaseId, context: &mut Context<'_, H>) {
        let mut snapshot = std::mem::take(&mut self.snapshot);
        if snapshot.is_empty() {
            return;
        }
        for (queue_owner, name, first_waiter) in context.nested_queues.first_waiters() {
            let queue = QueueId::nested(name.clone(), lease, encode_id(queue_owner));
            snapshot
                .set_first_waiter_rule(queue, first_waiter.map(|key| context.tickets[key].rule()));
        }
        let graph = snapshot.build_graph();
        let mut resolved_waiters = BTreeSet::new();
        for id in std::mem::take(&mut self.round_requests) {
            let published = get_check(id, context).and_then(|check| check.published.as_ref());
            let Some(blocked_ticket) = published.map(|it| it.blocked_ticket) else {
                continue;
            };
            let waiter = TicketRef {
                lease,
                id: blocked_ticket.id(),
            };
            if resolved_waiters.contains(&waiter) {
                continue;
            }
            match graph.resolve(waiter) {
                Resolution::Wait => {}
                Resolution::MoveToHead(reordering) => move_to_head(lease, reordering, context),
                Resolution::Withdraw {
                    preconditions,
                    deadlock,
                    cycle_waiters,
                } => {
                    resolved_waiters.extend(cycle_waiters);
                    let check = get_check(id, context).expect("the request has published edges");
                    (check.published, check.is_withdrawing) = (None, true);
                    let edges = std::mem::take(&mut check.edges).into_iter();
                    let withdrawal = Withdrawal {
                        request: id,
                        blocked_ticket,
                        preconditions,
                        edges: edges
                            .filter_map(|key| context.tickets.remove(key))
                            .collect(),
                        deadlock,
                    };
                    context.outbox.push(PendingOp::Withdraw(withdrawal.into()));
                }
            }
        }
    }
}

fn get_check<'a, H>(
    id: RequestId,
    context: &'a mut Context<'_, H>,
) -> Option<&'a mut DeadlockCheck> {
    context.requests.get_mut(id)?.deadlock_check_mut()
}

/// Returns the index of the lock whose wait `id` publishes. It stays the same until its ticket is
/// granted. If a request switched to a lock on which it was just overtaken, it would overtake the
/// other request next, and the two would livelock.
fn find_lock_to_publish<H>(id: RequestId, context: &Context<'_, H>) -> Option<usize> {
    let published = context.requests[id].deadlock_check()?.published.as_ref();
    let ticket = published.and_then(|it| context.tickets.get(it.blocked_ticket));
    (ticket
        .filter(|it| !it.is_granted())
        .map(|it| it.lock_index()))
    .or_else(|| context.requests.find_blocked_lock(id, context.tickets))
}

/// Returns the locks of `id` whose tickets are granted.
fn get_granted_locks<'a, H>(
    id: RequestId,
    context: &'a Context<'_, H>,
) -> impl Iterator<Item = (&'a RequestedLock, TicketKey)> {
    (context.requests[id].locks().iter())
        .filter_map(|lock| Some((lock, lock.ticket?)))
        .filter(|(_, key)| context.tickets[*key].is_granted())
}

/// Replaces the edges of `id` if they are outdated. Returns whether it has any; a request without
/// edges is on no cycle.
fn publish_edges<H>(id: RequestId, context: &mut Context<'_, H>) -> bool {
    let Some(index) = find_lock_to_publish(id, context) else {
        return false;
    };
    let request = &context.requests[id];
    let blocked_lock = &request.locks()[index];
    let blocked_ticket = blocked_lock.ticket.expect("a blocked lock has a ticket");
    let wait = Some(PublishedWait {
        blocked_ticket,
        granted_tickets: get_granted_locks(id, context).map(|(_, key)| key).collect(),
    });
    if let Some(check) = request.deadlock_check().filter(|it| it.published == wait) {
        return !check.edges.is_empty();
    }
    let edges = build_edges(id, blocked_lock, blocked_ticket, context);
    if (edges.iter()).any(|it| it.tentative_ticket.is_some() && it.held.queue_owner.is_none()) {
        context.requests[id].mark_requeueable();
    }
    let mut keys = Vec::with_capacity(edges.len());
    for edge in &edges {
        let key = context.tickets.insert_edge(id, edge.held.name.clone());
        context
            .outbox
            .push(PendingOp::PublishEdge(key, edge.encode()));
        keys.push(key);
    }
    if let Some(check) = get_check(id, context) {
        check.published = wait;
        let outdated = std::mem::replace(&mut check.edges, keys);
        remove_edges(outdated, context);
    }
    !edges.is_empty()
}

/// Builds one edge for each granted lock of `id` and its ancestors.
fn build_edges<H>(
    id: RequestId,
    blocked_lock: &RequestedLock,
    blocked_ticket: TicketKey,
    context: &Context<'_, H>,
) -> Vec<WaitForEdge> {
    let requests = &*context.requests;
    let request = &requests[id];
    // The owner of a nested queue, and its ancestors, wait for the granted sibling regardless of
    // this request. So that sibling publishes their edges.
    let holders =
        (requests.ancestors(Some(id))).take_while(|it| Some(*it) != blocked_lock.queue_owner);
    let upgraded_reader = requests.ancestors(request.parent()).find(|ancestor| {
        let lock = requests[*ancestor].find_lock(&blocked_lock.name);
        blocked_lock.is_upgrade && lock.is_some_and(|it| it.queue_owner == blocked_lock.queue_owner)
    });
    let mut edges = Vec::new();
    for holder in holders {
        edges.extend(
            get_granted_locks(holder, context).map(|(lock, key)| WaitForEdge {
                waiter: encode_id(id),
                is_nested: request.parent().is_some(),
                requested: describe_lock(request, blocked_lock),
                blocked_ticket: blocked_ticket.id(),
                upgraded_reader: upgraded_reader.map(encode_id),
                holder: encode_id(holder),
                held: describe_lock(&requests[holder], lock),
                tentative_ticket: (holder == id).then_some(key.id()),
            }),
        );
    }
    edges
}

fn remove_edges<H>(keys: Vec<TicketKey>, context: &mut Context<'_, H>) {
    for key in keys {
        if let Some((store_key, id)) = context.tickets.remove(key) {
            context.outbox.push(PendingOp::Remove(store_key, id));
        }
    }
}

fn move_to_head<H>(lease: LeaseId, reordering: Reordering, context: &mut Context<'_, H>) {
    if reordering.queue.is_in_store() {
        return context
            .outbox
            .push(PendingOp::MoveToHead(Box::new(Op::MoveToHead {
                preconditions: reordering.preconditions,
                key: Key::Lock(reordering.queue.name),
                ticket: reordering.ticket,
                requeue: reordering.requeue,
            })));
    }
    // Only the client that owns a nested queue can reorder it. That client finds the same cycle.
    let find_own_pending = |ticket_ref: &TicketRef| {
        let key = TicketKey::from_id(ticket_ref.id);
        let ticket = context
            .tickets
            .get(key)
            .filter(|_| ticket_ref.lease == lease)?;
        context
            .requests
            .is_pending(ticket.first_member())
            .then_some(key)
    };
    let key = find_own_pending(&reordering.ticket);
    let Some(key) = key.filter(|key| context.tickets.awaits_grant(*key)) else {
        return;
    };
    let requeue: Vec<_> = reordering
        .requeue
        .iter()
        .filter_map(find_own_pending)
        .collect();
    let ticket = &context.tickets[key];
    let lock = &context.requests[ticket.first_member()].locks()[ticket.lock_index()];
    if let Some(queue_owner) = lock.queue_owner {
        (context.nested_queues).move_to_head(
            queue_owner,
            key,
            &requeue,
            context.tickets,
            context.requests,
        );
    }
}

fn encode_id(id: RequestId) -> u64 {
    id.data().as_ffi()
}

fn describe_lock<H>(request: &Request<H>, lock: &RequestedLock) -> LockDescriptor {
    LockDescriptor {
        name: lock.name.clone(),
        queue_owner: lock.queue_owner.map(encode_id),
        mode: lock.mode,
        rule: lock.rule(),
        site: request.site().to_string(),
        label: (request.label()).map(|label| String::from_utf8_lossy(label).into()),
    }
}
