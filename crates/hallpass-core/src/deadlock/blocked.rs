//! Graph reduction: finds the waiters that stay blocked after all others have finished.

use std::collections::{BTreeMap, BTreeSet};

use super::{GraphSnapshot, QueueId, StoredEdge};
use crate::protocol::{LeaseId, TicketRef};
use crate::{AdmissionRule, GrantedSet};

/// Waiters, identified by their blocked tickets.
pub(super) type Waiters = BTreeSet<TicketRef>;

/// Which requests count as blocking a waiter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BlockerScope {
    /// Only requests that are held.
    Holders,
    /// Also earlier waiters, and pending requests that have a granted ticket.
    HoldersAndWaiters,
}

impl BlockerScope {
    pub fn includes(self, stored: &StoredEdge) -> bool {
        stored.edge.tentative_ticket.is_none() || self == Self::HoldersAndWaiters
    }
}

/// The holders and waiters of one queue that the reduction has not removed.
#[derive(Default)]
struct BlockedQueue {
    granted: GrantedSet,
    /// Each holder's admission rule, and the number of its remaining edges.
    holders: BTreeMap<(LeaseId, u64), (AdmissionRule, usize)>,
    waiters: BTreeMap<TicketRef, AdmissionRule>,
}

pub(super) fn find_blocked_waiters(snapshot: &GraphSnapshot, scope: BlockerScope) -> Waiters {
    let mut blocked_queues = BTreeMap::<QueueId, BlockedQueue>::new();
    let mut edges_by_waiter = BTreeMap::<TicketRef, Vec<&StoredEdge>>::new();
    for stored in &snapshot.edges {
        let requested = blocked_queues
            .entry(stored.get_queue_id(&stored.edge.requested))
            .or_default();
        (requested.waiters).insert(stored.waiter(), stored.edge.requested.rule);
        if scope.includes(stored) {
            let held = blocked_queues
                .entry(stored.get_queue_id(&stored.edge.held))
                .or_default();
            held.add(stored);
            edges_by_waiter
                .entry(stored.waiter())
                .or_default()
                .push(stored);
        }
    }
    let mut dirty_queues: BTreeSet<QueueId> = blocked_queues.keys().cloned().collect();
    while let Some(queue) = dirty_queues.pop_first() {
        let BlockedQueue {
            granted, waiters, ..
        } = blocked_queues
            .get_mut(&queue)
            .expect("a dirty queue is in blocked_queues");
        let unblocked = waiters.extract_if(.., |_, rule| {
            let first_rule = match scope {
                BlockerScope::Holders => None,
                BlockerScope::HoldersAndWaiters => get_first_waiter_rule(snapshot, &queue, *rule),
            };
            rule.admits(*granted) && first_rule.is_none_or(|first_rule| first_rule.admits(*granted))
        });
        let edges = unblocked.filter_map(|(waiter, _)| edges_by_waiter.remove(&waiter));
        for stored in edges.flatten().collect::<Vec<_>>() {
            let held = stored.get_queue_id(&stored.edge.held);
            if blocked_queues
                .get_mut(&held)
                .is_some_and(|blocked_queue| blocked_queue.remove(stored))
            {
                dirty_queues.insert(held);
            }
        }
    }
    let remaining = blocked_queues
        .into_values()
        .flat_map(|blocked_queue| blocked_queue.waiters.into_keys());
    remaining.collect()
}

fn get_first_waiter_rule(
    snapshot: &GraphSnapshot,
    queue: &QueueId,
    waiter: AdmissionRule,
) -> Option<AdmissionRule> {
    // Another client's nested queue cannot be read, but only a writer can block a reader there.
    let assumed_rule = (waiter == AdmissionRule::SHARED).then_some(AdmissionRule::EXCLUSIVE);
    snapshot
        .first_waiter_rules
        .get(queue)
        .copied()
        .unwrap_or(assumed_rule)
}

impl BlockedQueue {
    fn add(&mut self, stored: &StoredEdge) {
        let holder = self
            .holders
            .entry((stored.ticket_ref.lease, stored.edge.holder));
        let (rule, edge_count) = holder.or_insert((stored.edge.held.rule, 0));
        *edge_count += 1;
        if *edge_count == 1 {
            self.granted.add(*rule);
        }
    }

    /// Removes one edge. Returns whether it was its holder's last.
    fn remove(&mut self, stored: &StoredEdge) -> bool {
        let holder = self
            .holders
            .get_mut(&(stored.ticket_ref.lease, stored.edge.holder));
        let (rule, edge_count) = holder.expect("the edge was added");
        *edge_count -= 1;
        if *edge_count == 0 {
            self.granted.remove(*rule);
        }
        *edge_count == 0
    }
}
