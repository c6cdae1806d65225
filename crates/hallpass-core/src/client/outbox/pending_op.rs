//! Store work that is not confirmed yet, and its translation to operations.

use std::sync::Arc;
use std::time::Duration;

use crate::client::requests::{RequestId, RequestState, RequestTable};
use crate::client::tickets::{Ticket, TicketFlag, TicketKey, TicketTable};
use crate::protocol::{Entry, Key, Op, TicketId, TicketRef};
use crate::{Deadlock, Name};

/// A unit of store work. It becomes operations each time it is sent, from the state at that time.
pub enum PendingOp<H> {
    /// Enqueues the ticket of a coalesced group.
    EnqueueGroup(TicketKey),
    /// Enqueues tickets of one request.
    Enqueue(Vec<TicketKey>),
    /// Grants all these tickets of a request immediately, or none.
    TryGrant(RequestId, Vec<TicketKey>),
    /// Polls all store tickets of a request before its grant, and starts its fixed lease.
    Confirm(RequestId, Vec<TicketKey>),
    Poll(TicketKey),
    /// Sends a ticket's current weight, member count and token.
    Update(TicketKey),
    Remove(Key, TicketId),
    /// Has no operation. Its response confirms a release, since all earlier work was applied.
    ConfirmRelease(H),
    /// Lists at most this many tickets of a name for a caller.
    List(H, Name, u32),
    /// Stores an encoded wait-for edge.
    PublishEdge(TicketKey, Arc<[u8]>),
    /// Reads the wait-for edges of a name, and the admission rule of its first waiter.
    ReadEdges(Name),
    /// Sends an `Op::MoveToHead`, which resolves a cycle by reordering a wait queue.
    MoveToHead(Box<Op>),
    /// Removes the wait-for edges of a deadlock victim, and checks that its cycle still exists.
    Withdraw(Box<Withdrawal>),
}

/// A request's attempt to become the *victim* of a deadlock: the one request on the cycle that
/// fails. It atomically checks that the cycle's edges exist and removes its own edges, so that the
/// check fails for every other request on the cycle.
pub struct Withdrawal {
    pub request: RequestId,
    pub blocked_ticket: TicketKey,
    pub preconditions: Vec<(Key, TicketRef)>,
    pub edges: Vec<(Key, TicketId)>,
    pub deadlock: Deadlock,
}

impl<H> PendingOp<H> {
    /// Whether it no longer needs to be sent.
    pub(super) fn is_stale(&self, requests: &RequestTable<H>, tickets: &TicketTable) -> bool {
        // A request releases its tickets together, so checking the first is sufficient.
        match self {
            Self::EnqueueGroup(key) => !tickets.awaits_grant(*key),
            Self::Poll(key) | Self::Update(key) | Self::PublishEdge(key, _) => {
                !tickets.contains(*key)
            }
            Self::Enqueue(keys) => {
                (tickets.get(keys[0])).is_none_or(|it| !requests[it.first_member()].is_pending())
            }
            Self::TryGrant(_, keys) => !tickets.contains(keys[0]),
            Self::Confirm(id, keys) => {
                !tickets.contains(keys[0]) || requests[*id].state() != RequestState::Confirming
            }
            _ => false,
        }
    }

    /// The tickets that it adds to the store.
    pub(super) fn added_tickets(&self) -> &[TicketKey] {
        match self {
            Self::EnqueueGroup(key) | Self::PublishEdge(key, _) => std::slice::from_ref(key),
            Self::Enqueue(keys) | Self::TryGrant(_, keys) => keys,
            _ => &[],
        }
    }

    /// Appends its operations to `ops`, and records in `tickets` that they are sent.
    pub(super) fn write_ops(
        &self,
        ops: &mut Vec<Op>,
        requests: &RequestTable<H>,
        tickets: &mut TicketTable,
    ) {
        let get_fixed_lease = |keys: &[TicketKey], tickets: &TicketTable| {
            requests[tickets[keys[0]].first_member()].get_fixed_lease_to_start(keys.len())
        };
        let build_lock_entry = |key: TicketKey, tickets: &mut TicketTable| {
            let label = requests[tickets[key].first_member()].label().cloned();
            build_entry(key, &mut tickets[key], label)
        };
        match self {
            Self::EnqueueGroup(key) => ops.push(Op::Enqueue {
                entry: build_lock_entry(*key, tickets),
                fixed_lease: None,
            }),
            Self::Enqueue(keys) => {
                let fixed_lease = get_fixed_lease(keys, tickets);
                let entries = keys.iter().map(|key| build_lock_entry(*key, tickets));
                ops.extend(entries.map(|entry| Op::Enqueue { entry, fixed_lease }));
            }
            Self::TryGrant(_, keys) => ops.push(Op::TryGrant {
                fixed_lease: get_fixed_lease(keys, tickets),
                entries: (keys.iter().map(|key| build_lock_entry(*key, tickets))).collect(),
            }),
            Self::Confirm(_, keys) => {
                let fixed_lease = get_fixed_lease(keys, tickets);
                ops.extend((keys.iter()).map(|key| build_poll(*key, &tickets[*key], fixed_lease)));
            }
            Self::Poll(key) => {
                tickets[*key].clear_flag(TicketFlag::PollQueued);
                ops.push(build_poll(*key, &tickets[*key], None));
            }
            Self::Update(key) => {
                let ticket = &mut tickets[*key];
                ticket.clear_flag(TicketFlag::UpdateQueued);
                ops.push(Op::Update {
                    key: ticket.store_key(),
                    id: key.id(),
                    weight: ticket.group_rule().weight,
                    request_count: ticket.member_count(),
                    token: ticket.token(),
                });
            }
            Self::Remove(key, id) => ops.push(Op::Remove {
                key: key.clone(),
                id: *id,
            }),
            Self::ConfirmRelease(_) => {}
            Self::List(_, name, limit) => ops.push(build_list(Key::Lock(name.clone()), *limit)),
            Self::PublishEdge(key, edge) => ops.push(Op::Enqueue {
                entry: build_entry(*key, &mut tickets[*key], Some(edge.clone())),
                fixed_lease: None,
            }),
            Self::ReadEdges(name) => {
                ops.push(build_list(Key::WaitForEdges(name.clone()), u32::MAX));
                ops.push(build_list(Key::Lock(name.clone()), 0));
            }
            Self::MoveToHead(op) => ops.push(Op::clone(op)),
            Self::Withdraw(withdrawal) => {
                let preconditions = withdrawal.preconditions.clone();
                ops.push(Op::CheckExists { preconditions });
                let edges = withdrawal.edges.iter().cloned();
                ops.extend(edges.map(|(key, id)| Op::Remove { key, id }));
            }
        }
    }
}

/// Builds the store entry of `ticket`, and marks the ticket as sent.
#[inline]
fn build_entry(key: TicketKey, ticket: &mut Ticket, payload: Option<Arc<[u8]>>) -> Entry {
    ticket.mark_sent();
    Entry {
        key: ticket.store_key(),
        id: key.id(),
        rule: ticket.group_rule(),
        request_count: ticket.member_count(),
        at_head: ticket.is_at_head(),
        payload,
    }
}

fn build_poll(key: TicketKey, ticket: &Ticket, fixed_lease: Option<Duration>) -> Op {
    Op::Poll {
        key: ticket.store_key(),
        id: key.id(),
        fixed_lease,
    }
}

fn build_list(key: Key, limit: u32) -> Op {
    Op::List { key, limit }
}
