//! The rules of hallpass locks, as a state machine with no I/O, clock or randomness. Its inputs are
//! requests, store responses and the time. Its outputs are batches for the store and events for the
//! callers.
//!
//! Programs use the `hallpass` crate, which drives this one.
//!
//! # Structure
//!
//! [`protocol`] defines what a store does: it keeps a queue of *tickets* per name, and grants them
//! by their [`AdmissionRule`]. [`LeaseTiming`] derives a holder's deadlines from its lease.
//! [`Client`] coordinates these components, each of which documents its own invariants:
//!
//! | Component | Responsibility |
//! |---|---|
//! | `RequestTable` | Requests, their nesting, and which of them can advance |
//! | `TicketTable` | The last known state of each ticket |
//! | `Coalescer` | Lets requests for one name share a ticket, as a *coalesced group* |
//! | `NestedQueues` | Queues the children of a request for a name that it holds |
//! | `Outbox` | Batches store work, and resends it after a connection failure |
//! | `Timers` | Timeouts, hold deadlines, delayed sends of coalesced groups, and polling |
//! | `DeadlockDetector` | Publishes and reads wait-for edges, and resolves cycles |
//!
//! # Invariants
//!
//! 1. A request is granted only if each of its tickets is granted to it: by the store under the
//!    current lease, by the previous writer of its coalesced group (a *hand-off*), or by a nested
//!    queue.
//! 2. If other clients were allowed to *requeue* a request's granted tickets (return them to the
//!    wait queue), it removes its wait-for edges and then polls the tickets again before its grant.
//!    A requeue applies only while those edges exist, so it never affects a holder.
//! 3. A request's tickets remain until all its descendants have ended.
//! 4. A lease counts from the time at which its request was sent, never from the response. So a
//!    hold ends before the store expires its ticket.
//! 5. Ticket ids are never reused, operations are idempotent and batch numbers increase. So a lost,
//!    duplicated or delayed message cannot affect a newer ticket.
//! 6. Losing the lease ends every hold and discards every ticket.

mod admission;
mod client;
mod deadlock;
mod lease_timing;
pub mod limits;
mod lock_set;
mod name;
mod owner;
pub mod protocol;
mod time;

pub use admission::{AdmissionRule, GrantedSet};
pub use client::{
    AbandonedLease, AcquireParams, Client, ClientEvent, Failure, ReleaseOutcome, RequestId,
    WaitPolicy,
};
pub use deadlock::{Deadlock, Edge};
pub use lease_timing::{LeaseTiming, Validity};
pub use lock_set::{Invalid, LockSet, Mode};
pub use name::Name;
pub use owner::Owner;
pub use time::MonotonicTime;
