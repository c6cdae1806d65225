//! Finds cycles in the wait-for edges that blocked requests publish.

mod blocked;
mod graph;
mod report;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::graph::{Graph, Reordering, Resolution};
pub use self::report::{Deadlock, Edge};
use crate::protocol::{Key, LeaseId, TicketId, TicketInfo, TicketRef};
use crate::{AdmissionRule, Mode, Name, Owner};

/// States that `holder` cannot release `held` until `waiter` acquires `requested`. Both are
/// requests of the client that stores the edge under the held name. An edge is immutable, so its
/// existence proves the statement.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WaitForEdge {
    /// The encoded `RequestId` of the blocked request.
    pub waiter: u64,
    /// Whether the waiter has a parent.
    pub is_nested: bool,
    pub requested: LockDescriptor,
    /// The waiter's ticket for `requested`.
    pub blocked_ticket: TicketId,
    /// If the waiter is an upgrade: its ancestor that is a reader in the same queue.
    pub upgraded_reader: Option<u64>,
    /// The encoded `RequestId` of the waiter itself or of one of its ancestors.
    pub holder: u64,
    pub held: LockDescriptor,
    /// If the holder is the waiter itself, which is not a holder yet: its granted ticket.
    pub tentative_ticket: Option<TicketId>,
}

/// A requested lock, as other clients see it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LockDescriptor {
    pub name: Name,
    /// The encoded `RequestId` that owns the nested queue, or `None` for the store's queue.
    pub queue_owner: Option<u64>,
    pub mode: Mode,
    pub rule: AdmissionRule,
    /// The request's source location, as `file:line:column`.
    pub site: String,
    pub label: Option<String>,
}

/// Identifies a store queue, or a nested queue of some client's request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueId {
    pub name: Name,
    queue_owner: Option<(LeaseId, u64)>,
}

/// An edge that was read from the store.
struct StoredEdge {
    edge: WaitForEdge,
    ticket_ref: TicketRef,
    owner: Owner,
}

/// The edges that one client has read. The reads need not be atomic, because the store checks that
/// the edges still exist when it applies a resolution.
#[derive(Default)]
pub(crate) struct GraphSnapshot {
    edges: Vec<StoredEdge>,
    /// The admission rule of each queue's first waiter, where known.
    first_waiter_rules: BTreeMap<QueueId, Option<AdmissionRule>>,
}

impl WaitForEdge {
    pub fn encode(&self) -> Arc<[u8]> {
        let bytes = postcard::to_vec(self).expect("serializing to a Vec cannot fail");
        bytes.into()
    }
}

impl QueueId {
    pub fn store(name: Name) -> Self {
        Self {
            name,
            queue_owner: None,
        }
    }

    pub fn nested(name: Name, lease: LeaseId, queue_owner: u64) -> Self {
        let queue_owner = Some((lease, queue_owner));
        Self { name, queue_owner }
    }

    pub fn is_in_store(&self) -> bool {
        self.queue_owner.is_none()
    }
}

impl StoredEdge {
    fn get_queue_id(&self, lock: &LockDescriptor) -> QueueId {
        QueueId {
            name: lock.name.clone(),
            queue_owner: lock
                .queue_owner
                .map(|queue_owner| (self.ticket_ref.lease, queue_owner)),
        }
    }

    /// Refers to ticket `id` of the client that published this edge.
    fn get_ticket_ref(&self, id: TicketId) -> TicketRef {
        TicketRef {
            id,
            ..self.ticket_ref
        }
    }

    fn waiter(&self) -> TicketRef {
        self.get_ticket_ref(self.edge.blocked_ticket)
    }

    fn as_precondition(&self) -> (Key, TicketRef) {
        (
            Key::WaitForEdges(self.edge.held.name.clone()),
            self.ticket_ref,
        )
    }
}

impl GraphSnapshot {
    /// Decodes and adds edges. Returns the names that their waiters request.
    pub fn add_edges(&mut self, tickets: Vec<TicketInfo>) -> Vec<Name> {
        let previous_count = self.edges.len();
        self.edges.extend(tickets.into_iter().filter_map(|info| {
            Some(StoredEdge {
                edge: postcard::from_bytes(&info.payload).ok()?,
                ticket_ref: info.ticket,
                owner: Owner::decode(&info.owner),
            })
        }));
        let added = self.edges[previous_count..].iter();
        added
            .map(|stored| stored.edge.requested.name.clone())
            .collect()
    }

    pub fn set_first_waiter_rule(&mut self, queue: QueueId, rule: Option<AdmissionRule>) {
        self.first_waiter_rules.insert(queue, rule);
    }

    pub fn is_empty(&self) -> bool {
        self.edges.is_empty()
    }

    pub fn build_graph(&self) -> Graph<'_> {
        Graph::new(self)
    }
}
