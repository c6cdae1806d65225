//! The records of a namespace, and the storage interface of a [`QueueEngine`](super::QueueEngine).

use std::sync::Arc;
use std::time::Duration;

use hallpass_core::protocol::{Key, LeaseId, Revocation, TicketRef};
use hallpass_core::{AdmissionRule, GrantedSet, Name};
use serde::{Deserialize, Serialize};

use crate::store::{Epoch, QuarantineCause, StoreError};

/// Microseconds on the store's clock.
pub type Micros = u64;

/// The namespace's metadata.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeaderRecord {
    /// The current epoch.
    pub epoch: Epoch,
    /// The `max_lease` that every client must have.
    pub max_lease: Duration,
    /// When the quarantine ends.
    pub opens_at: Micros,
    /// The cause of the epoch's quarantine.
    pub cause: QuarantineCause,
    /// An upper bound of the tokens granted so far.
    pub last_token: u64,
}

/// The store's record of one client's lease. Its tickets end when it ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaseRecord {
    /// When the lease expires.
    pub ends_at: Micros,
    /// The number of the last batch that was applied.
    pub last_batch: u64,
    /// The id of the connection that receives this lease's notifications, from
    /// [`Backend::subscribe`](super::Backend::subscribe).
    pub address: u64,
    /// The encoded [`Owner`](hallpass_core::Owner).
    pub owner: Arc<[u8]>,
    /// The revocations that the next renewal returns.
    pub revocations: Vec<Revocation>,
}

/// A doubly linked list of tickets: the granted set, then the wait queue.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueueRecord {
    /// The first ticket, granted or waiting.
    pub head: Option<TicketRef>,
    /// The first ticket of the wait queue.
    pub first_waiting: Option<TicketRef>,
    /// The last ticket.
    pub tail: Option<TicketRef>,
    /// The class and the total weight of the granted tickets.
    pub granted: GrantedSet,
    /// No granted ticket expires before this time, so none has to be checked until then.
    pub alive_until: Micros,
}

/// One entry of a queue, for one request or coalesced group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TicketRecord {
    /// The preceding ticket of the same queue.
    pub previous: Option<TicketRef>,
    /// The following ticket of the same queue.
    pub next: Option<TicketRef>,
    /// Decides when the ticket can be granted.
    pub rule: AdmissionRule,
    /// The number of coalesced requests, and so of tokens that a grant takes.
    pub request_count: u32,
    /// The fencing token, or 0 while the ticket waits.
    pub token: u64,
    /// When the ticket was granted or, while it waits, enqueued.
    pub since: Micros,
    /// When its fixed lease ends, if it has one.
    pub fixed_lease_ends_at: Option<Micros>,
    /// The request's label, or its encoded wait-for edges.
    pub payload: Option<Arc<[u8]>>,
}

/// Identifies a lease or queue that the sweep checks for expiry.
#[derive(Clone, Debug)]
pub enum SweepTarget {
    /// A lease, which is deleted if it has expired.
    Lease(LeaseId),
    /// A queue, whose expired granted tickets are removed.
    Queue(Key),
}

/// The records of one namespace, within one transaction. Putting `None` deletes.
pub trait Tables {
    /// Reads the header. It is missing before first use, and must be missing after data loss.
    fn get_header(&mut self) -> Result<Option<HeaderRecord>, StoreError>;
    /// Writes the header.
    fn put_header(&mut self, header: HeaderRecord) -> Result<(), StoreError>;

    /// Reads a lease.
    fn get_lease(&mut self, id: LeaseId) -> Result<Option<LeaseRecord>, StoreError>;
    /// Writes or deletes a lease.
    fn put_lease(&mut self, id: LeaseId, lease: Option<LeaseRecord>) -> Result<(), StoreError>;

    /// Reads a queue.
    fn get_queue(&mut self, key: &Key) -> Result<Option<QueueRecord>, StoreError>;
    /// Writes or deletes a queue.
    fn put_queue(&mut self, key: &Key, queue: Option<QueueRecord>) -> Result<(), StoreError>;

    /// The number of [`Key::Lock`] queues.
    fn name_count(&mut self) -> Result<u64, StoreError>;
    /// Up to `count` [`Key::Lock`] queues that follow `name`, in a stable order.
    fn queues_after(
        &mut self,
        name: Option<&Name>,
        count: usize,
    ) -> Result<Vec<(Name, QueueRecord)>, StoreError>;

    /// Reads a ticket.
    fn get_ticket(&mut self, id: TicketRef) -> Result<Option<TicketRecord>, StoreError>;
    /// Writes or deletes a ticket.
    fn put_ticket(&mut self, id: TicketRef, ticket: Option<TicketRecord>)
    -> Result<(), StoreError>;

    /// About `count` leases and queues. The cursor is shared by all clients, and wraps around.
    fn next_to_sweep(&mut self, count: usize) -> Result<Vec<SweepTarget>, StoreError>;

    /// Whether a missing header may mean that data was lost while locks were held. `true` starts a
    /// quarantine, and is the safe choice.
    fn may_have_lost_data(&mut self) -> Result<bool, StoreError>;
}
