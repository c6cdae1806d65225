//! The wait-for graph, and the resolution of its cycles.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::blocked::{self, BlockerScope, Waiters};
use super::{Deadlock, Edge, GraphSnapshot, QueueId, StoredEdge};
use crate::protocol::{Key, TicketRef};
use crate::{AdmissionRule, GrantedSet, Mode};

pub(crate) enum Resolution {
    /// The waiter is on no cycle.
    Wait,
    /// The waiter is on a cycle of holders, which only a failure can resolve.
    Withdraw {
        preconditions: Vec<(Key, TicketRef)>,
        deadlock: Deadlock,
        /// The waiters on the cycle, which need not resolve it again.
        cycle_waiters: Vec<TicketRef>,
    },
    /// Reordering a wait queue resolves the cycle.
    MoveToHead(Reordering),
}

/// The parameters of an `Op::MoveToHead`, for a store queue or a nested queue.
pub(crate) struct Reordering {
    pub preconditions: Vec<(Key, TicketRef)>,
    pub queue: QueueId,
    pub ticket: TicketRef,
    pub requeue: Vec<TicketRef>,
}

pub(crate) struct Graph<'a> {
    /// One edge of each waiter, keyed by its blocked ticket.
    waiters: BTreeMap<TicketRef, &'a StoredEdge>,
    edges_by_held_queue: BTreeMap<QueueId, Vec<&'a StoredEdge>>,
    /// The waiters that stay blocked under `BlockerScope::Holders`.
    blocked_by_holders: Waiters,
    /// The waiters that stay blocked under `BlockerScope::HoldersAndWaiters`.
    blocked_by_any: Waiters,
}

impl<'a> Graph<'a> {
    pub fn new(snapshot: &'a GraphSnapshot) -> Self {
        let mut graph = Self {
            waiters: snapshot.edges.iter().map(|it| (it.waiter(), it)).collect(),
            edges_by_held_queue: BTreeMap::new(),
            blocked_by_holders: Waiters::new(),
            blocked_by_any: Waiters::new(),
        };
        for stored in &snapshot.edges {
            let queue = stored.get_queue_id(&stored.edge.held);
            graph
                .edges_by_held_queue
                .entry(queue)
                .or_default()
                .push(stored);
        }
        graph.blocked_by_holders = blocked::find_blocked_waiters(snapshot, BlockerScope::Holders);
        graph.blocked_by_any =
            blocked::find_blocked_waiters(snapshot, BlockerScope::HoldersAndWaiters);
        graph
    }

    pub fn resolve(&self, waiter: TicketRef) -> Resolution {
        if let Some(cycle) = self.find_cycle(waiter, BlockerScope::Holders) {
            return Resolution::Withdraw {
                preconditions: self.collect_preconditions(&cycle),
                deadlock: build_report(&cycle),
                cycle_waiters: cycle.iter().map(|stored| stored.waiter()).collect(),
            };
        }
        let cycle = self.find_cycle(waiter, BlockerScope::HoldersAndWaiters);
        let reordering = cycle.and_then(|cycle| self.find_reordering(&cycle));
        let reordering = reordering.or_else(|| self.requeue_tentative_readers(waiter));
        reordering.map_or(Resolution::Wait, Resolution::MoveToHead)
    }

    /// A *tentative* reader has a granted ticket but waits for other names. It is not a holder, so
    /// it must not block an upgrade.
    fn requeue_tentative_readers(&self, waiter: TicketRef) -> Option<Reordering> {
        self.waiters.get(&waiter)?.edge.upgraded_reader?;
        let (queue, _) = self.get_requested_queue(waiter);
        let edges = self.edges_by_held_queue.get(&queue)?.iter();
        let readers = edges.filter(|stored| stored.edge.held.rule == AdmissionRule::SHARED);
        let (preconditions, requeue): (Vec<_>, Vec<_>) = readers
            .filter_map(|stored| {
                Some((
                    stored.as_precondition(),
                    stored.get_ticket_ref(stored.edge.tentative_ticket?),
                ))
            })
            .unzip();
        (!requeue.is_empty()).then_some(Reordering {
            preconditions,
            queue,
            ticket: waiter,
            requeue,
        })
    }

    fn get_requested_queue(&self, waiter: TicketRef) -> (QueueId, AdmissionRule) {
        let stored = self.waiters[&waiter];
        (
            stored.get_queue_id(&stored.edge.requested),
            stored.edge.requested.rule,
        )
    }

    /// Returns the edges that keep tickets in the granted set of `queue`.
    fn get_blockers(
        &self,
        queue: &QueueId,
        blocked: &Waiters,
        scope: BlockerScope,
    ) -> impl Iterator<Item = &'a StoredEdge> {
        let edges = self
            .edges_by_held_queue
            .get(queue)
            .into_iter()
            .flatten()
            .copied();
        edges.filter(move |stored| scope.includes(stored) && blocked.contains(&stored.waiter()))
    }

    fn get_blocking_set(
        &self,
        queue: &QueueId,
        blocked: &Waiters,
        scope: BlockerScope,
    ) -> GrantedSet {
        let mut holders = BTreeSet::new();
        let mut granted = GrantedSet::default();
        for stored in self.get_blockers(queue, blocked, scope) {
            if holders.insert((stored.ticket_ref.lease, stored.edge.holder)) {
                granted.add(stored.edge.held.rule);
            }
        }
        granted
    }

    /// Returns the edges of the holders that block `waiter`.
    fn get_outgoing_edges(&self, waiter: TicketRef, scope: BlockerScope) -> Vec<&'a StoredEdge> {
        let (queue, rule) = self.get_requested_queue(waiter);
        if scope == BlockerScope::HoldersAndWaiters {
            return (self.get_blockers(&queue, &self.blocked_by_any, scope)).collect();
        }
        let mut edges: Vec<_> =
            (self.get_blockers(&queue, &self.blocked_by_holders, scope)).collect();
        // A reader does not block another reader, or an upgrade that is nested in it.
        let own_reader = (waiter.lease, self.waiters[&waiter].edge.upgraded_reader);
        edges.retain(|stored| {
            (stored.ticket_ref.lease, Some(stored.edge.holder)) != own_reader
                && (rule, stored.edge.held.rule) != (AdmissionRule::SHARED, AdmissionRule::SHARED)
        });
        edges
    }

    /// Returns the shortest cycle through `start`. The last edge is one that `start` published.
    fn find_cycle(&self, start: TicketRef, scope: BlockerScope) -> Option<Vec<&'a StoredEdge>> {
        let blocked = match scope {
            BlockerScope::Holders => &self.blocked_by_holders,
            BlockerScope::HoldersAndWaiters => &self.blocked_by_any,
        };
        let mut reached_by = BTreeMap::new();
        let mut frontier: VecDeque<_> = blocked.get(&start).copied().into_iter().collect();
        while let Some(waiter) = frontier.pop_front() {
            for stored in self.get_outgoing_edges(waiter, scope) {
                if stored.waiter() == start {
                    let predecessor = |(_, from): &(_, TicketRef)| reached_by.get(from).copied();
                    let path = std::iter::successors(Some((stored, waiter)), predecessor);
                    let mut cycle: Vec<_> = path.map(|(stored, _)| stored).collect();
                    cycle.reverse();
                    return Some(cycle);
                }
                reached_by.entry(stored.waiter()).or_insert_with(|| {
                    frontier.push_back(stored.waiter());
                    (stored, waiter)
                });
            }
        }
        None
    }

    /// Returns the edges that prove `cycle` to be a deadlock. A wait for a permit is deadlocked
    /// only if every holder is, so it needs all reachable edges.
    fn collect_preconditions(&self, cycle: &[&'a StoredEdge]) -> Vec<(Key, TicketRef)> {
        let mut edges = cycle.to_vec();
        let waits_for_permit =
            |stored: &&StoredEdge| matches!(stored.edge.requested.mode, Mode::Permit(_));
        if cycle.iter().any(waits_for_permit) {
            let mut visited = Waiters::new();
            let mut index = 0;
            while let Some(waiter) = edges.get(index).map(|stored| stored.waiter()) {
                if visited.insert(waiter) {
                    edges.extend(self.get_outgoing_edges(waiter, BlockerScope::Holders));
                }
                index += 1;
            }
        }
        let preconditions: BTreeSet<_> =
            edges.into_iter().map(StoredEdge::as_precondition).collect();
        preconditions.into_iter().collect()
    }

    /// Every client that finds `cycle` chooses the same waiter, so two waiters never overtake each
    /// other alternately.
    fn find_reordering(&self, cycle: &[&'a StoredEdge]) -> Option<Reordering> {
        let is_admitted = |stored: &StoredEdge, scope| {
            let (queue, rule) = self.get_requested_queue(stored.waiter());
            rule.admits(self.get_blocking_set(&queue, &self.blocked_by_any, scope))
        };
        let overtaker = (cycle
            .iter()
            .filter(|it| is_admitted(it, BlockerScope::Holders)))
        .min_by_key(|it| (!it.edge.is_nested, it.ticket_ref.lease, it.edge.waiter))?;
        let (queue, _) = self.get_requested_queue(overtaker.waiter());
        let mut preconditions: Vec<_> = cycle
            .iter()
            .map(|stored| stored.as_precondition())
            .collect();
        let mut requeue = Vec::new();
        if !is_admitted(overtaker, BlockerScope::HoldersAndWaiters) {
            for stored in self.get_blockers(
                &queue,
                &self.blocked_by_any,
                BlockerScope::HoldersAndWaiters,
            ) {
                if let Some(ticket) = stored.edge.tentative_ticket {
                    // While this edge exists, its request has not been granted.
                    preconditions.push(stored.as_precondition());
                    requeue.push(stored.get_ticket_ref(ticket));
                }
            }
        }
        Some(Reordering {
            preconditions,
            queue,
            ticket: overtaker.waiter(),
            requeue,
        })
    }
}

fn build_report(cycle: &[&StoredEdge]) -> Deadlock {
    let waiters = cycle.iter().cycle().skip(cycle.len() - 1);
    let edges = waiters.zip(cycle).map(|(waiter, holder)| Edge {
        name: waiter.edge.requested.name.clone(),
        mode: waiter.edge.requested.mode,
        waiter: waiter.owner.clone(),
        waiter_site: waiter.edge.requested.site.clone(),
        waiter_label: waiter.edge.requested.label.clone(),
        held_mode: holder.edge.held.mode,
        holder: holder.owner.clone(),
        holder_site: holder.edge.held.site.clone(),
        holder_label: holder.edge.held.label.clone(),
    });
    Deadlock {
        edges: edges.collect(),
    }
}
