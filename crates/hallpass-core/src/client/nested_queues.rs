//! The in-memory queues in which a request's children wait for a name that it holds. They apply the
//! same admission rules as the store's queues, without a store call.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use super::HashMap;
use super::requests::{RequestId, RequestTable, RequestedLock};
use super::tickets::{Ticket, TicketKey, TicketTable};
use crate::{AdmissionRule, GrantedSet, Name};

/// Invariants:
/// - A queue exists only while its granted set is non-empty.
/// - The granted set does not admit the first ticket of the wait queue.
/// - A nested ticket is in the granted set if it is granted, and in the wait queue otherwise.
#[derive(Default)]
pub struct NestedQueues {
    /// Keyed by the *queue owner*, which is the request that holds the name, and the name.
    queues: HashMap<(RequestId, Name), NestedQueue>,
}

#[derive(Default)]
struct NestedQueue {
    granted: GrantedSet,
    /// Keyed by `Ticket::order`.
    waiting: BTreeMap<i64, TicketKey>,
}

impl NestedQueues {
    /// Whether `lock` belongs to a nested queue in which it would have to wait.
    pub fn would_block(&self, lock: &RequestedLock) -> bool {
        let queue = (lock.queue_owner).and_then(|it| self.queues.get(&(it, lock.name.clone())));
        queue.is_some_and(|queue| {
            let is_first = lock.is_upgrade || queue.waiting.is_empty();
            !(is_first && lock.rule().admits(queue.granted))
        })
    }

    pub fn enqueue<H>(
        &mut self,
        queue_owner: RequestId,
        key: TicketKey,
        tickets: &mut TicketTable,
        requests: &mut RequestTable<H>,
    ) {
        self.update_queue(queue_owner, key, tickets, requests, |queue, tickets, _| {
            let rule = tickets[key].rule();
            if queue.waiting.is_empty() && rule.admits(queue.granted) {
                tickets.grant_nested(key);
                queue.granted.add(rule);
            } else {
                queue.waiting.insert(tickets[key].order(), key);
            }
        });
    }

    /// Removes `key` from its queue and from `tickets`.
    pub fn remove<H>(
        &mut self,
        queue_owner: RequestId,
        key: TicketKey,
        tickets: &mut TicketTable,
        requests: &mut RequestTable<H>,
    ) {
        self.update_queue(queue_owner, key, tickets, requests, |queue, tickets, _| {
            queue.remove(&tickets[key]);
            tickets.remove(key);
        });
    }

    /// Makes a granted ticket shared.
    pub fn downgrade<H>(
        &mut self,
        queue_owner: RequestId,
        key: TicketKey,
        tickets: &mut TicketTable,
        requests: &mut RequestTable<H>,
    ) {
        self.update_queue(queue_owner, key, tickets, requests, |queue, tickets, _| {
            queue.granted.remove(tickets[key].rule());
            tickets[key].downgrade();
            queue.granted.add(AdmissionRule::SHARED);
        });
    }

    /// Moves `key`, followed by `requeue`, to the head of the wait queue.
    pub fn move_to_head<H>(
        &mut self,
        queue_owner: RequestId,
        key: TicketKey,
        requeue: &[TicketKey],
        tickets: &mut TicketTable,
        requests: &mut RequestTable<H>,
    ) {
        self.update_queue(
            queue_owner,
            key,
            tickets,
            requests,
            |queue, tickets, requests| {
                for &key in requeue.iter().rev().chain([&key]) {
                    queue.remove(&tickets[key]);
                    queue.waiting.insert(tickets.requeue_nested(key), key);
                    requests.mark_ready(tickets[key].first_member());
                }
            },
        );
    }

    /// Returns the queue owner, the name and the first waiting ticket of each queue.
    pub fn first_waiters(&self) -> impl Iterator<Item = (RequestId, &Name, Option<TicketKey>)> {
        (self.queues.iter()).map(|((queue_owner, name), queue)| {
            (*queue_owner, name, queue.waiting.values().next().copied())
        })
    }

    pub fn clear(&mut self) {
        self.queues.clear();
    }

    /// Applies `update` to the queue of `key`, and then grants the tickets that became admissible.
    fn update_queue<H>(
        &mut self,
        queue_owner: RequestId,
        key: TicketKey,
        tickets: &mut TicketTable,
        requests: &mut RequestTable<H>,
        update: impl FnOnce(&mut NestedQueue, &mut TicketTable, &mut RequestTable<H>),
    ) {
        let queue_key = (queue_owner, tickets[key].name().clone());
        let mut entry = match self.queues.entry(queue_key) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry(NestedQueue::default()),
        };
        let queue = entry.get_mut();
        update(queue, tickets, requests);
        while let Some(first) = queue.waiting.first_entry()
            && tickets[*first.get()].rule().admits(queue.granted)
        {
            let key = first.remove();
            tickets.grant_nested(key);
            queue.granted.add(tickets[key].rule());
            requests.mark_ready(tickets[key].first_member());
        }
        if queue.granted.load == 0 {
            entry.remove();
        }
    }
}

impl NestedQueue {
    fn remove(&mut self, ticket: &Ticket) {
        if ticket.is_granted() {
            self.granted.remove(ticket.rule());
        } else {
            self.waiting.remove(&ticket.order());
        }
    }
}
