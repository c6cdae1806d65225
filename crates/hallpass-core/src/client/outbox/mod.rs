//! The *outbox*: the operations that the store has not confirmed yet, queued or in flight.

mod pending_op;

use std::collections::VecDeque;
use std::time::Duration;

pub use self::pending_op::{PendingOp, Withdrawal};
use super::requests::{RequestId, RequestTable};
use super::tickets::{Ticket, TicketFlag, TicketKey, TicketTable};
use super::{ClientEvent, Failure, ReleaseOutcome};
use crate::protocol::{Batch, LeaseId, Op};
use crate::{MonotonicTime, Name};

/// With two batches in flight, the client and the store work concurrently.
const MAX_IN_FLIGHT: usize = 2;
/// The bounds of a batch's capacity, in tickets. The maximum limits how long it blocks the store.
const MIN_BATCH_CAPACITY: usize = 16;
const MAX_BATCH_CAPACITY: usize = 256;
/// A second batch is sent once this much work is queued, or the first is `PIPELINE_DELAY` old.
const PIPELINE_THRESHOLD: usize = 8;
const PIPELINE_DELAY: Duration = Duration::from_micros(200);
/// The capacity that the queue retains after a burst.
const RETAINED_QUEUE_CAPACITY: usize = 4096;

/// Invariants:
/// - A `PendingOp` is never split between batches, and is resent until it has a response or is
///   stale. Only a `ReadEdges` can be discarded earlier.
/// - Batch numbers increase within a lease. A batch that is sent while another is in flight is
///   chained, so the store never applies it without its predecessor.
/// - The `EnqueueGroup` of the writers that a downgrade splits off precedes every `Update` and
///   `Remove` of the downgraded ticket that is built afterwards, so no reader overtakes them.
/// - At most `MAX_IN_FLIGHT` batches are in flight.
pub struct Outbox<H> {
    queue: VecDeque<PendingOp<H>>,
    in_flight: VecDeque<InFlightBatch<H>>,
    last_batch_number: u64,
}

struct InFlightBatch<H> {
    sent_at: MonotonicTime,
    ticket_count: usize,
    pending_ops: Vec<PendingOp<H>>,
}

impl<H> Outbox<H> {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            in_flight: VecDeque::new(),
            last_batch_number: 0,
        }
    }

    pub fn push(&mut self, pending_op: PendingOp<H>) {
        self.queue.push_back(pending_op);
    }

    pub fn push_front(&mut self, pending_op: PendingOp<H>) {
        self.queue.push_front(pending_op);
    }

    /// Queues an `Update` of `key`, unless the ticket is unsent or one is queued already.
    pub fn push_update(&mut self, key: TicketKey, tickets: &mut TicketTable) {
        if tickets[key].is_sent() && tickets[key].set_flag(TicketFlag::UpdateQueued) {
            self.push(PendingOp::Update(key));
        }
    }

    /// Queues a `Poll` of each of `keys` that has none queued.
    pub fn push_polls(&mut self, keys: Vec<TicketKey>, tickets: &mut TicketTable) {
        for key in keys {
            if tickets[key].set_flag(TicketFlag::PollQueued) {
                self.push(PendingOp::Poll(key));
            }
        }
    }

    pub fn can_send(&self, now: MonotonicTime) -> bool {
        let should_send = self.in_flight.front().is_none_or(|oldest| {
            self.queue.len() >= PIPELINE_THRESHOLD || now - oldest.sent_at >= PIPELINE_DELAY
        });
        !self.queue.is_empty() && self.in_flight.len() < MAX_IN_FLIGHT && should_send
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_empty()
    }

    pub fn has_in_flight_batches(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Moves work from the queue to a new in-flight batch. Returns `None` if all of it was stale.
    pub fn build_batch(
        &mut self,
        lease: LeaseId,
        now: MonotonicTime,
        requests: &RequestTable<H>,
        tickets: &mut TicketTable,
    ) -> Option<Batch> {
        let in_flight_count: usize = self.in_flight.iter().map(|it| it.ticket_count).sum();
        let capacity = ((in_flight_count + self.queue.len()) / MAX_IN_FLIGHT)
            .clamp(MIN_BATCH_CAPACITY, MAX_BATCH_CAPACITY);
        let expected_count = self.queue.len().min(2 * capacity);
        let mut ops = Vec::with_capacity(expected_count.min(capacity));
        let mut pending_ops = Vec::with_capacity(expected_count);
        let mut ticket_count = 0;
        while let Some(pending_op) = self.queue.pop_front_if(|next| {
            ticket_count < capacity || matches!(next, PendingOp::ConfirmRelease(_))
        }) {
            if pending_op.is_stale(requests, tickets) {
                continue;
            }
            let previous_op_count = ops.len();
            pending_op.write_ops(&mut ops, requests, tickets);
            ticket_count += match &pending_op {
                PendingOp::TryGrant(_, keys) => keys.len(),
                _ => ops.len() - previous_op_count,
            };
            pending_ops.push(pending_op);
        }
        if pending_ops.is_empty() {
            return None;
        }
        let chained = self.has_in_flight_batches();
        self.in_flight.push_back(InFlightBatch {
            sent_at: now,
            ticket_count,
            pending_ops,
        });
        self.last_batch_number += 1;
        Some(Batch {
            lease,
            number: self.last_batch_number,
            chained,
            ops,
        })
    }

    /// Removes the oldest in-flight batch. Returns its send time and its work.
    pub fn pop_in_flight(&mut self) -> Option<(MonotonicTime, Vec<PendingOp<H>>)> {
        let batch = self.in_flight.pop_front()?;
        Some((batch.sent_at, batch.pending_ops))
    }

    /// Returns the work of all in-flight batches to the front of the queue, in its original order.
    pub fn requeue_in_flight(&mut self, tickets: &TicketTable) {
        let batches = self.in_flight.drain(..).rev();
        for pending_op in batches.flat_map(|batch| batch.pending_ops.into_iter().rev()) {
            self.queue.push_front(pending_op);
        }
        // A resent `Update` carries the ticket's current weight, which a downgrade may have lowered
        // since. So the writers that the downgrade split off stay ahead of it.
        let is_split_group = |pending_op: &PendingOp<H>| match pending_op {
            PendingOp::EnqueueGroup(key) => tickets.get(*key).is_some_and(Ticket::is_at_head),
            _ => false,
        };
        self.queue
            .make_contiguous()
            .sort_by_key(|it| !is_split_group(it));
    }

    /// Builds unchained batches that remove every ticket and wait-for edge that the store may have.
    pub fn build_removal_batches(&self, lease: LeaseId, tickets: &TicketTable) -> Vec<Batch> {
        let mut entries = tickets.collect_store_entries();
        for pending_op in self.unconfirmed_ops() {
            match pending_op {
                PendingOp::Remove(key, id) => entries.push((key.clone(), *id)),
                PendingOp::Withdraw(withdrawal) => entries.extend_from_slice(&withdrawal.edges),
                _ => {}
            }
        }
        (entries
            .chunks(MAX_BATCH_CAPACITY)
            .zip(self.last_batch_number + 1..))
        .map(|(chunk, number)| Batch {
            lease,
            number,
            chained: false,
            ops: (chunk
                .iter()
                .cloned()
                .map(|(key, id)| Op::Remove { key, id }))
            .collect(),
        })
        .collect()
    }

    /// Completes every caller that awaits a response: releases with `outcome`, and listings with
    /// `NoResponse`.
    pub fn complete_callers(&mut self, outcome: ReleaseOutcome, events: &mut Vec<(H, ClientEvent)>)
    where
        H: Clone,
    {
        for pending_op in self.unconfirmed_ops() {
            let (handle, event) = match pending_op {
                PendingOp::ConfirmRelease(handle) => (handle, ClientEvent::Released(outcome)),
                PendingOp::List(handle, ..) => (handle, ClientEvent::Failed(Failure::NoResponse)),
                _ => continue,
            };
            events.push((handle.clone(), event));
        }
        (self.queue).retain(|it| !matches!(it, PendingOp::ConfirmRelease(_) | PendingOp::List(..)));
    }

    /// Bounds the queue while requests start and time out during an outage.
    pub fn remove_stale(&mut self, requests: &RequestTable<H>, tickets: &TicketTable) {
        self.queue.retain(|it| !it.is_stale(requests, tickets));
    }

    /// Discards the queued reads of the deadlock detector.
    pub fn remove_edge_reads(&mut self) {
        self.queue
            .retain(|it| !matches!(it, PendingOp::ReadEdges(_)));
    }

    /// Returns the pending requests with a queued ticket or wait-for edge whose name matches.
    pub fn collect_requests_adding_tickets(
        &self,
        matches_name: impl Fn(&Name) -> bool,
        requests: &RequestTable<H>,
        tickets: &TicketTable,
    ) -> Vec<RequestId> {
        (self.queue.iter())
            .filter(|it| !it.is_stale(requests, tickets))
            .filter_map(|it| {
                let mut added = it.added_tickets().iter().map(|key| &tickets[*key]);
                added.find(|ticket| matches_name(ticket.name()))
            })
            .flat_map(|ticket| ticket.members())
            .filter(|id| requests.is_pending(*id))
            .collect()
    }

    pub fn shrink_if_idle(&mut self) {
        if self.queue.is_empty() {
            self.queue.shrink_to(RETAINED_QUEUE_CAPACITY);
        }
    }

    pub fn reset_batch_number(&mut self) {
        self.last_batch_number = 0;
    }

    pub fn clear(&mut self) {
        self.queue.clear();
        self.in_flight.clear();
    }

    fn unconfirmed_ops(&self) -> impl Iterator<Item = &PendingOp<H>> {
        let in_flight = self.in_flight.iter().flat_map(|batch| &batch.pending_ops);
        in_flight.chain(&self.queue)
    }
}
