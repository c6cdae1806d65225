//! The operations on one queue.

use std::time::Duration;

use hallpass_core::protocol::{Entry, Key, QueueSnapshot, TicketInfo, TicketRef};

use super::{Micros, QueueEngine, QueueRecord, Tables, TicketRecord};
use crate::store::{GrantNotification, Outcome, StoreError};

impl<T: Tables> QueueEngine<'_, T> {
    pub(super) fn enqueue(
        &mut self,
        id: TicketRef,
        entry: &Entry,
        fixed_lease: Option<Duration>,
    ) -> Result<Outcome, StoreError> {
        let earlier_count = self.notifications.len();
        if self.tables.get_ticket(id)?.is_none() {
            self.modify_queue(&entry.key, |engine, queue| {
                engine.insert_waiting(queue, id, engine.new_ticket(entry), entry.at_head)
            })?;
        }
        let outcome = self.poll(&entry.key, id, fixed_lease)?;
        // The outcome makes this ticket's notification redundant.
        let mut new_notifications = self.notifications.split_off(earlier_count);
        new_notifications.retain(|(_, notification)| notification.ticket != id);
        self.notifications.append(&mut new_notifications);
        Ok(outcome)
    }

    pub(super) fn poll(
        &mut self,
        key: &Key,
        id: TicketRef,
        fixed_lease: Option<Duration>,
    ) -> Result<Outcome, StoreError> {
        let mut queue = self.load_without_expired(key)?;
        Ok(match self.tables.get_ticket(id)? {
            None => Outcome::NotFound,
            Some(TicketRecord { token: 0, .. }) => Outcome::Waiting {
                class: queue.granted.class,
                blocker_expires_in: self.time_until(queue.alive_until),
            },
            Some(TicketRecord { token, .. }) => {
                if let Some(fixed_lease) = fixed_lease {
                    let ends_at = self.time_after(fixed_lease);
                    self.modify_ticket(id, |ticket| ticket.fixed_lease_ends_at = Some(ends_at))?;
                    queue.alive_until = queue.alive_until.min(ends_at);
                    self.tables.put_queue(key, Some(queue))?;
                }
                Outcome::Granted { token }
            }
        })
    }

    /// Returns the granted set's class if `entry` cannot be granted now.
    pub(super) fn find_blocking_class(
        &mut self,
        id: TicketRef,
        entry: &Entry,
    ) -> Result<Option<u32>, StoreError> {
        let queue = self.load_without_expired(&entry.key)?;
        let is_first = entry.at_head || queue.first_waiting.is_none();
        let is_admitted = is_first && entry.rule.admits(queue.granted);
        let is_resent = self.tables.get_ticket(id)?.is_some();
        Ok((!is_admitted && !is_resent).then_some(queue.granted.class))
    }

    pub(super) fn insert_granted(
        &mut self,
        id: TicketRef,
        entry: &Entry,
        token: u64,
        fixed_lease: Option<Duration>,
    ) -> Result<(), StoreError> {
        self.modify_queue(&entry.key, |engine, queue| {
            engine.remove(queue, id)?;
            let mut ticket = engine.new_ticket(entry);
            ticket.fixed_lease_ends_at =
                fixed_lease.map(|fixed_lease| engine.time_after(fixed_lease));
            engine.insert_waiting(queue, id, ticket, true)?;
            engine.grant_first(queue, id, token)
        })
    }

    pub(super) fn update(
        &mut self,
        key: &Key,
        id: TicketRef,
        weight: u32,
        request_count: u32,
        token: u64,
    ) -> Result<(), StoreError> {
        self.modify_queue(key, |engine, queue| {
            let Some(mut ticket) = engine.tables.get_ticket(id)? else {
                return Ok(());
            };
            let previous_rule = ticket.rule;
            (ticket.rule.weight, ticket.request_count) = (weight, request_count);
            if ticket.token != 0 {
                queue.granted.remove(previous_rule);
                queue.granted.add(ticket.rule);
                if token > ticket.token {
                    (ticket.token, ticket.since) = (token, engine.now);
                }
            }
            engine.tables.put_ticket(id, Some(ticket))
        })
    }

    pub(super) fn move_to_head(
        &mut self,
        key: &Key,
        id: TicketRef,
        requeue: &[TicketRef],
    ) -> Result<(), StoreError> {
        if self.tables.get_ticket(id)?.is_none_or(|it| it.token != 0) {
            return Ok(());
        }
        self.modify_queue(key, |engine, queue| {
            for &id in requeue.iter().rev().chain([&id]) {
                if let Some(mut ticket) = engine.remove(queue, id)? {
                    (ticket.token, ticket.fixed_lease_ends_at) = (0, None);
                    engine.insert_waiting(queue, id, ticket, true)?;
                }
            }
            Ok(())
        })
    }

    pub(super) fn list(&mut self, key: &Key, limit: u32) -> Result<QueueSnapshot, StoreError> {
        let queue = self.load_without_expired(key)?;
        let mut snapshot = QueueSnapshot::default();
        if let Some(id) = queue.first_waiting {
            snapshot.first_waiter_rule = Some(self.require_ticket(id)?.rule);
        }
        let mut cursor = queue.head;
        while let Some(id) = cursor
            && snapshot.tickets.len() < limit as usize
        {
            let ticket = self.require_ticket(id)?;
            cursor = ticket.next;
            snapshot.tickets.extend(self.get_ticket_info(id, &ticket)?);
        }
        Ok(snapshot)
    }

    /// `None` if the ticket has ended.
    pub(super) fn get_ticket_info(
        &mut self,
        id: TicketRef,
        ticket: &TicketRecord,
    ) -> Result<Option<TicketInfo>, StoreError> {
        let ends_at = self.get_ticket_expiry(id, ticket)?;
        let lease = self
            .tables
            .get_lease(id.lease)?
            .filter(|_| ends_at > self.now);
        Ok(lease.map(|lease| TicketInfo {
            ticket: id,
            rule: ticket.rule,
            request_count: ticket.request_count,
            payload: ticket.payload.as_deref().unwrap_or_default().to_vec(),
            token: ticket.token,
            age: Duration::from_micros(self.now.saturating_sub(ticket.since)),
            time_left: self.time_until(ends_at),
            owner: lease.owner.to_vec(),
        }))
    }

    /// Modifies a queue, grants the tickets that are then admitted, and saves it.
    pub(super) fn modify_queue<R>(
        &mut self,
        key: &Key,
        change: impl FnOnce(&mut Self, &mut QueueRecord) -> Result<R, StoreError>,
    ) -> Result<R, StoreError> {
        let mut queue = self.tables.get_queue(key)?.unwrap_or_default();
        let result = change(self, &mut queue)?;
        self.grant_admitted(&mut queue)?;
        self.tables.put_queue(key, queue.head.map(|_| queue))?;
        Ok(result)
    }

    /// Loads the queue, and removes its expired granted tickets.
    fn load_without_expired(&mut self, key: &Key) -> Result<QueueRecord, StoreError> {
        match self.tables.get_queue(key)? {
            Some(queue) if queue.alive_until <= self.now || queue.first_waiting.is_some() => {
                self.modify_queue(key, Self::remove_expired)?;
                Ok(self.tables.get_queue(key)?.unwrap_or_default())
            }
            queue => Ok(queue.unwrap_or_default()),
        }
    }

    /// Removes the expired granted tickets, and returns the last of them.
    pub(super) fn remove_expired(
        &mut self,
        queue: &mut QueueRecord,
    ) -> Result<Option<TicketRecord>, StoreError> {
        let mut removed = None;
        if queue.alive_until > self.now {
            return Ok(removed);
        }
        queue.alive_until = Micros::MAX;
        let mut cursor = queue.head;
        while let Some(id) = cursor
            && cursor != queue.first_waiting
        {
            let ticket = self.require_ticket(id)?;
            cursor = ticket.next;
            match self.get_ticket_expiry(id, &ticket)? {
                ends_at if ends_at <= self.now => removed = self.remove(queue, id)?,
                ends_at => queue.alive_until = queue.alive_until.min(ends_at),
            }
        }
        Ok(removed)
    }

    fn grant_admitted(&mut self, queue: &mut QueueRecord) -> Result<(), StoreError> {
        while let Some(id) = queue.first_waiting {
            let ticket = self.require_ticket(id)?;
            let lease = self.tables.get_lease(id.lease)?;
            let Some(lease) = lease.filter(|lease| lease.ends_at > self.now) else {
                self.remove(queue, id)?;
                continue;
            };
            if !ticket.rule.admits(queue.granted) {
                break;
            }
            let token = self.allocate_tokens(ticket.request_count);
            self.grant_first(queue, id, token)?;
            self.notifications
                .push((lease.address, GrantNotification { ticket: id, token }));
        }
        Ok(())
    }

    /// Moves `id`, the first waiting ticket, into the granted set.
    fn grant_first(
        &mut self,
        queue: &mut QueueRecord,
        id: TicketRef,
        token: u64,
    ) -> Result<(), StoreError> {
        let mut ticket = self.require_ticket(id)?;
        let ends_at = self.get_ticket_expiry(id, &ticket)?;
        queue.alive_until = match queue.granted.load {
            0 => ends_at,
            _ => ends_at.min(queue.alive_until),
        };
        queue.granted.add(ticket.rule);
        queue.first_waiting = ticket.next;
        (ticket.token, ticket.since) = (token, self.now);
        self.tables.put_ticket(id, Some(ticket))
    }

    fn insert_waiting(
        &mut self,
        queue: &mut QueueRecord,
        id: TicketRef,
        mut ticket: TicketRecord,
        at_head: bool,
    ) -> Result<(), StoreError> {
        ticket.next = queue.first_waiting.filter(|_| at_head);
        ticket.previous = match ticket.next {
            Some(next) => self.require_ticket(next)?.previous,
            None => queue.tail,
        };
        self.relink(queue, ticket.previous, Some(id), Some(id), ticket.next)?;
        if at_head || queue.first_waiting.is_none() {
            queue.first_waiting = Some(id);
        }
        self.tables.put_ticket(id, Some(ticket))
    }

    pub(super) fn remove(
        &mut self,
        queue: &mut QueueRecord,
        id: TicketRef,
    ) -> Result<Option<TicketRecord>, StoreError> {
        let Some(ticket) = self.tables.get_ticket(id)? else {
            return Ok(None);
        };
        let TicketRecord { previous, next, .. } = ticket;
        self.relink(queue, previous, next, previous, next)?;
        if queue.first_waiting == Some(id) {
            queue.first_waiting = next;
        }
        if ticket.token != 0 {
            queue.granted.remove(ticket.rule);
        }
        self.tables.put_ticket(id, None)?;
        Ok(Some(ticket))
    }

    /// Points `left` forward at `after_left`, and `right` back at `before_right`.
    fn relink(
        &mut self,
        queue: &mut QueueRecord,
        left: Option<TicketRef>,
        after_left: Option<TicketRef>,
        before_right: Option<TicketRef>,
        right: Option<TicketRef>,
    ) -> Result<(), StoreError> {
        match left {
            Some(left) => self.modify_ticket(left, |ticket| ticket.next = after_left)?,
            None => queue.head = after_left,
        }
        match right {
            Some(right) => self.modify_ticket(right, |ticket| ticket.previous = before_right)?,
            None => queue.tail = before_right,
        }
        Ok(())
    }

    fn new_ticket(&self, entry: &Entry) -> TicketRecord {
        TicketRecord {
            previous: None,
            next: None,
            rule: entry.rule,
            request_count: entry.request_count,
            token: 0,
            since: self.now,
            fixed_lease_ends_at: None,
            payload: entry.payload.clone(),
        }
    }

    fn get_ticket_expiry(
        &mut self,
        id: TicketRef,
        ticket: &TicketRecord,
    ) -> Result<Micros, StoreError> {
        let fixed_lease_ends_at = ticket.fixed_lease_ends_at.unwrap_or(Micros::MAX);
        Ok(self.get_lease_expiry(id.lease)?.min(fixed_lease_ends_at))
    }

    fn modify_ticket(
        &mut self,
        id: TicketRef,
        change: impl FnOnce(&mut TicketRecord),
    ) -> Result<(), StoreError> {
        let mut ticket = self.require_ticket(id)?;
        change(&mut ticket);
        self.tables.put_ticket(id, Some(ticket))
    }

    /// Reads a ticket that must exist, because a queue or another ticket refers to it.
    pub(super) fn require_ticket(&mut self, id: TicketRef) -> Result<TicketRecord, StoreError> {
        self.tables.get_ticket(id)?.ok_or_else(|| {
            StoreError::misconfigured(
                "damaged_data",
                "the store is damaged: a queue names a missing ticket",
            )
            .with_remediation("use another namespace")
        })
    }
}
