//! The protocol between a client and a store.
//!
//! A store keeps one queue per [`Key`]. Its granted tickets form the
//! [`GrantedSet`](crate::GrantedSet), and the others the wait queue. After every change, the store
//! grants the first waiting ticket for as long as the granted set satisfies that ticket's
//! [`AdmissionRule`]. A grant assigns a token above all earlier ones, and sends the ticket's owner
//! a [`GrantNotification`]. A ticket whose lease or fixed lease has expired is removed when it
//! blocks another.
//!
//! Every operation is idempotent, so a client that lost a response resends the same work.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AdmissionRule, Name};

/// Identifies a *lease*: a client's time-limited registration in the store, with which all its
/// tickets end. The client generates the id randomly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LeaseId(pub u64);

/// Identifies a *ticket*, an entry in one queue, among those of one lease. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TicketId(pub u64);

/// Identifies a ticket among those of all clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TicketRef {
    /// The lease that owns it.
    pub lease: LeaseId,
    /// Its id within that lease.
    pub id: TicketId,
}

/// Identifies a queue in the store.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Key {
    /// The holders and waiters of a name.
    Lock(Name),
    /// The wait-for edges of a name's holders.
    WaitForEdges(Name),
}

/// A ticket to add to a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The queue to add the ticket to.
    pub key: Key,
    /// The ticket's id within the batch's lease.
    pub id: TicketId,
    /// The condition under which it is granted.
    pub rule: AdmissionRule,
    /// The number of requests that it represents. Its grant reserves that many tokens.
    pub request_count: u32,
    /// Whether it is enqueued at the head of the wait queue instead of the tail.
    pub at_head: bool,
    /// A label or an encoded wait-for edge, which is opaque to the store.
    pub payload: Option<Arc<[u8]>>,
}

/// One operation of a batch. A `fixed_lease` makes a granted ticket expire after that duration.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Op {
    /// Enqueues a ticket unless it exists. Its outcome is that of `Poll`.
    Enqueue {
        entry: Entry,
        fixed_lease: Option<Duration>,
    },
    /// Grants tickets of distinct queues with one token if all can be granted now, and otherwise
    /// changes nothing. Its outcome is `Granted` or `Rejected`.
    TryGrant {
        entries: Vec<Entry>,
        fixed_lease: Option<Duration>,
    },
    /// Removes a ticket if it exists. It has no outcome.
    Remove { key: Key, id: TicketId },
    /// Lowers a ticket's `weight` and `request_count` and, if `token` is not 0, records which of
    /// its tokens is in use. It has no outcome.
    Update {
        key: Key,
        id: TicketId,
        weight: u32,
        request_count: u32,
        token: u64,
    },
    /// Reads a ticket's state. Its outcome is `Granted`, `Waiting` or `NotFound`.
    Poll {
        key: Key,
        id: TicketId,
        fixed_lease: Option<Duration>,
    },
    /// Reads a queue. Its outcome is `Snapshot`, with at most `limit` tickets.
    List { key: Key, limit: u32 },
    /// Its outcome is `Exists`: whether all `preconditions` exist.
    CheckExists {
        preconditions: Vec<(Key, TicketRef)>,
    },
    /// If all `preconditions` exist and `ticket` is waiting, moves `ticket`, followed by the
    /// granted `requeue` tickets, to the head of the wait queue. It has no outcome.
    MoveToHead {
        preconditions: Vec<(Key, TicketRef)>,
        key: Key,
        ticket: TicketRef,
        requeue: Vec<TicketRef>,
    },
}

/// Operations that a store applies atomically and in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// The lease that owns the tickets. If it has ended, nothing is applied.
    pub lease: LeaseId,
    /// Increases with each batch. The store rejects a number that is not above the last one
    /// applied, so a delayed batch cannot undo a later one.
    pub number: u64,
    /// Whether the store rejects the batch unless it applied batch `number - 1`.
    pub chained: bool,
    /// The operations.
    pub ops: Vec<Op>,
}

/// The result of one [`Op`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Outcome {
    /// The ticket is granted, with this token.
    Granted { token: u64 },
    /// The ticket waits behind a granted set of this `class`, none of whose tickets expires within
    /// `blocker_expires_in`.
    Waiting {
        class: u32,
        blocker_expires_in: Duration,
    },
    /// The entry at `index` cannot be added to a granted set of this `class`.
    Rejected { index: usize, class: u32 },
    /// The ticket is in no queue.
    NotFound,
    /// The current state of a queue.
    Snapshot(Box<QueueSnapshot>),
    /// Whether all preconditions exist.
    Exists(bool),
}

/// The first tickets of a queue, as [`Op::List`] returns them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSnapshot {
    /// The admission rule of the first waiting ticket.
    pub first_waiter_rule: Option<AdmissionRule>,
    /// The granted tickets and then the waiting ones, without expired tickets.
    pub tickets: Vec<TicketInfo>,
}

/// A ticket in a [`QueueSnapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TicketInfo {
    /// The ticket's lease and id.
    pub ticket: TicketRef,
    /// Its rule, as enqueued or last updated.
    pub rule: AdmissionRule,
    /// Its request count, as enqueued or last updated.
    pub request_count: u32,
    /// Its payload, as enqueued.
    pub payload: Vec<u8>,
    /// Its token, or 0 while it waits.
    pub token: u64,
    /// The time since its grant, or since it was enqueued if it waits.
    pub age: Duration,
    /// The time until its lease or fixed lease expires.
    pub time_left: Duration,
    /// The encoded [`Owner`](crate::Owner) of its lease.
    pub owner: Vec<u8>,
}

/// Reports that a waiting ticket was granted. It may be lost, delayed or duplicated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantNotification {
    /// The granted ticket.
    pub ticket: TicketRef,
    /// Its token, or 0 if the next renewal returns a [`Revocation`] of the ticket.
    pub token: u64,
}

/// A request to revoke one grant. The store returns it from the holder's next renewal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    /// The granted ticket's id within the holder's lease.
    pub ticket: TicketId,
    /// The token of the grant to revoke.
    pub token: u64,
}
