//! The ticket table: the client's view of its entries in store queues and nested queues.

mod ticket;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use slotmap::{Key as _, KeyData, SlotMap};

use self::ticket::TicketState;
pub use self::ticket::{Ticket, TicketFlag};
use super::requests::{RequestId, RequestTable, RequestedLock};
use crate::protocol::{Key, TicketId};
use crate::{AdmissionRule, Name};

slotmap::new_key_type! {
    /// Identifies a ticket in the table. The store sees the same value as a [`TicketId`].
    pub struct TicketKey;
}

impl TicketKey {
    pub fn id(self) -> TicketId {
        TicketId(self.data().as_ffi())
    }

    pub fn from_id(id: TicketId) -> Self {
        KeyData::from_ffi(id.0).into()
    }
}

/// Invariants:
/// - A key is never reused, also after `clear`, so a late response cannot match a newer ticket.
/// - A request's lock refers to a ticket exactly if the request is one of the ticket's members.
/// - `waiting` contains the store tickets that the store last reported as waiting.
#[derive(Default)]
pub struct TicketTable {
    tickets: SlotMap<TicketKey, Ticket>,
    /// Keyed by `Ticket::order`.
    waiting: BTreeMap<i64, TicketKey>,
    last_order: i64,
}

impl TicketTable {
    /// Creates the ticket for `lock`, which is at `lock_index` in request `id`.
    #[inline]
    pub fn insert(
        &mut self,
        id: RequestId,
        lock_index: usize,
        lock: &mut RequestedLock,
    ) -> TicketKey {
        let state = match lock.is_in_store() {
            true => TicketState::Unsent,
            false => TicketState::NestedWaiting,
        };
        let ticket = Ticket {
            lock_index: lock_index as u32,
            // An upgrade goes to the head, because every waiter waits for its ancestor anyway.
            order: self.allocate_order(lock.is_upgrade),
            ..Ticket::new(lock.name.clone(), lock.rule(), id, state)
        };
        *lock.ticket.insert(self.tickets.insert(ticket))
    }

    /// Creates the ticket that stores a wait-for edge of request `id` under `name`.
    pub fn insert_edge(&mut self, id: RequestId, name: Name) -> TicketKey {
        let ticket = Ticket::new(name, AdmissionRule::SHARED, id, TicketState::UnsentEdge);
        self.tickets.insert(ticket)
    }

    /// Returns the store entry to remove, if the store may have the ticket.
    pub fn remove(&mut self, key: TicketKey) -> Option<(Key, TicketId)> {
        let ticket = self.tickets.remove(key)?;
        if !self.waiting.is_empty() {
            self.waiting.remove(&ticket.order);
        }
        let store_key = match ticket.state {
            _ if !ticket.is_sent() => return None,
            TicketState::SentEdge => Key::WaitForEdges(ticket.name),
            _ => Key::Lock(ticket.name),
        };
        Some((store_key, key.id()))
    }

    pub fn clear(&mut self) {
        self.tickets.clear();
        self.waiting.clear();
    }

    #[inline]
    pub fn get(&self, key: TicketKey) -> Option<&Ticket> {
        self.tickets.get(key)
    }

    #[inline]
    pub fn get_mut(&mut self, key: TicketKey) -> Option<&mut Ticket> {
        self.tickets.get_mut(key)
    }

    #[inline]
    pub fn contains(&self, key: TicketKey) -> bool {
        self.tickets.contains_key(key)
    }

    /// Whether `key` is in the table, represents a lock and is not granted.
    #[inline]
    pub fn awaits_grant(&self, key: TicketKey) -> bool {
        (self.get(key)).is_some_and(|ticket| !ticket.is_granted() && !ticket.is_edge())
    }

    /// Records the store's grant, and marks the members that it applies to as ready.
    pub fn grant<H>(&mut self, key: TicketKey, token: u64, requests: &mut RequestTable<H>) {
        let ticket = &mut self.tickets[key];
        let resent = ticket.was_resent();
        (ticket.state, ticket.token) = (TicketState::Granted { resent }, token);
        self.waiting.remove(&ticket.order);
        match ticket.rule {
            AdmissionRule::SHARED => ticket.members().for_each(|id| requests.mark_ready(id)),
            _ => requests.mark_ready(ticket.first_member),
        }
    }

    pub fn grant_nested(&mut self, key: TicketKey) {
        self.tickets[key].state = TicketState::NestedGranted;
    }

    /// Records that the store reported `key` as waiting. Returns whether it was granted before.
    pub fn mark_waiting(&mut self, key: TicketKey) -> bool {
        let ticket = &mut self.tickets[key];
        let was_granted = ticket.is_granted();
        ticket.clear_grant();
        self.waiting.insert(ticket.order, key);
        was_granted
    }

    /// Makes a nested ticket wait again, with an order below all others. Returns that order.
    pub fn requeue_nested(&mut self, key: TicketKey) -> i64 {
        let order = self.allocate_order(true);
        let ticket = &mut self.tickets[key];
        (ticket.state, ticket.order) = (TicketState::NestedWaiting, order);
        order
    }

    /// Removes `id` from a group that has other members. If `id` held the group's exclusive grant,
    /// the next member receives it, with the next of the tokens that the store reserved.
    pub fn remove_member<H>(
        &mut self,
        key: TicketKey,
        id: RequestId,
        requests: &mut RequestTable<H>,
    ) {
        self.tickets[key].member_count -= 1;
        if self.tickets[key].first_member == id
            && let Some(next) = self.pop_other_member(key, requests)
        {
            let group = &mut self.tickets[key];
            group.first_member = next;
            if group.is_granted() && group.rule == AdmissionRule::EXCLUSIVE {
                group.token += 1;
                requests.mark_ready(next);
            }
        }
    }

    /// Moves all members but the first to a new ticket for the head of the wait queue, and returns
    /// it. Returns `None` if there are no other members.
    pub fn split_group<H>(
        &mut self,
        key: TicketKey,
        requests: &mut RequestTable<H>,
    ) -> Option<TicketKey> {
        let members: Vec<_> = std::iter::from_fn(|| self.pop_other_member(key, requests)).collect();
        let (&first, others) = members.split_first()?;
        let order = self.allocate_order(true);
        let group = &mut self.tickets[key];
        group.member_count = 1;
        let ticket = Ticket {
            member_count: members.len() as u32,
            other_members: Some(Box::new(others.iter().copied().collect())),
            order,
            ..Ticket::new(group.name.clone(), group.rule, first, TicketState::Unsent)
        };
        let new_key = self.tickets.insert(ticket);
        for member in members {
            requests[member].lock_mut(0).ticket = Some(new_key);
        }
        Some(new_key)
    }

    /// Returns the tickets that wait in the store, in queue order.
    pub fn collect_waiting(&self) -> Vec<TicketKey> {
        self.waiting.values().copied().collect()
    }

    /// Returns the waiting tickets that may be granted next: the first of each name, and all whose
    /// position in the store may differ from their `order`.
    pub fn collect_poll_targets<H>(&self, requests: &RequestTable<H>) -> Vec<TicketKey> {
        let mut names = BTreeSet::new();
        let targets = self.waiting.values().copied().filter(|key| {
            let ticket = &self.tickets[*key];
            let request = &requests[ticket.first_member];
            let may_overtake = request.parent().is_some() || request.locks().len() > 1;
            // If its fixed lease expired unobserved, the resend enqueued it again at the tail.
            let may_be_at_tail = ticket.was_resent() && request.fixed_lease().is_some();
            may_overtake || may_be_at_tail || ticket.is_at_head() || names.insert(&ticket.name)
        });
        targets.collect()
    }

    /// Returns every entry that the store may have. The granted ones come last, so that removing
    /// them in this order grants none of the others.
    pub fn collect_store_entries(&self) -> Vec<(Key, TicketId)> {
        let mut sent: Vec<_> = self.tickets.iter().filter(|it| it.1.is_sent()).collect();
        sent.sort_by_key(|(_, ticket)| ticket.is_granted());
        (sent.into_iter())
            .map(|(key, ticket)| (ticket.store_key(), key.id()))
            .collect()
    }

    fn pop_other_member<H>(
        &mut self,
        key: TicketKey,
        requests: &RequestTable<H>,
    ) -> Option<RequestId> {
        let others = self.tickets[key].other_members.as_mut()?;
        std::iter::from_fn(|| others.pop_front())
            .find(|id| (requests.get(*id)).is_some_and(|it| it.locks()[0].ticket == Some(key)))
    }

    fn allocate_order(&mut self, at_head: bool) -> i64 {
        self.last_order += 1;
        match at_head {
            true => -self.last_order,
            false => self.last_order,
        }
    }
}

impl Index<TicketKey> for TicketTable {
    type Output = Ticket;

    #[inline]
    fn index(&self, key: TicketKey) -> &Ticket {
        &self.tickets[key]
    }
}

impl IndexMut<TicketKey> for TicketTable {
    #[inline]
    fn index_mut(&mut self, key: TicketKey) -> &mut Ticket {
        &mut self.tickets[key]
    }
}
