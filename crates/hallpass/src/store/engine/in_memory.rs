//! In-memory tables: the data of a `memory:` store, or a working copy of some etcd queues.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;

use foldhash::fast::FixedState;
use hallpass_core::Name;
use hallpass_core::protocol::{Key, TicketRef};

use super::{HeaderRecord, LeaseRecord, QueueRecord, SweepTarget, Tables, TicketRecord};
use crate::store::{LeaseId, StoreError};

/// [`Tables`] in memory. No method fails, and there is no rollback.
#[derive(Default)]
pub struct MemoryTables {
    header: Option<HeaderRecord>,
    leases: BTreeMap<LeaseId, LeaseRecord>,
    queues: BTreeMap<Key, QueueRecord>,
    tickets: HashMap<TicketRef, TicketRecord, FixedState>,
    name_count: u64,
    sweep_cursor: Option<Key>,
    lost_data: bool,
}

impl MemoryTables {
    /// Empty tables whose next epoch starts with a quarantine.
    pub fn after_data_loss() -> Self {
        Self {
            lost_data: true,
            ..Self::default()
        }
    }

    /// The number of stored queues and tickets.
    pub fn record_count(&self) -> usize {
        self.queues.len() + self.tickets.len()
    }
}

fn put<K: Ord, V>(table: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Result<(), StoreError> {
    match value {
        Some(value) => table.insert(key, value),
        None => table.remove(&key),
    };
    Ok(())
}

impl Tables for MemoryTables {
    fn get_header(&mut self) -> Result<Option<HeaderRecord>, StoreError> {
        Ok(self.header.clone())
    }

    fn put_header(&mut self, header: HeaderRecord) -> Result<(), StoreError> {
        self.header = Some(header);
        Ok(())
    }

    fn get_lease(&mut self, id: LeaseId) -> Result<Option<LeaseRecord>, StoreError> {
        Ok(self.leases.get(&id).cloned())
    }

    fn put_lease(&mut self, id: LeaseId, lease: Option<LeaseRecord>) -> Result<(), StoreError> {
        put(&mut self.leases, id, lease)
    }

    fn get_queue(&mut self, key: &Key) -> Result<Option<QueueRecord>, StoreError> {
        Ok(self.queues.get(key).cloned())
    }

    fn put_queue(&mut self, key: &Key, queue: Option<QueueRecord>) -> Result<(), StoreError> {
        let previous_count = self.queues.len() as u64;
        put(&mut self.queues, key.clone(), queue)?;
        if matches!(key, Key::Lock(_)) {
            self.name_count = self.name_count + self.queues.len() as u64 - previous_count;
        }
        Ok(())
    }

    fn name_count(&mut self) -> Result<u64, StoreError> {
        Ok(self.name_count)
    }

    fn queues_after(
        &mut self,
        name: Option<&Name>,
        count: usize,
    ) -> Result<Vec<(Name, QueueRecord)>, StoreError> {
        let from = name.map_or(Bound::Unbounded, |it| {
            Bound::Excluded(Key::Lock(it.clone()))
        });
        let queues = self.queues.range((from, Bound::Unbounded));
        let locks = queues.map_while(|(key, queue)| match key {
            Key::Lock(name) => Some((name.clone(), queue.clone())),
            Key::WaitForEdges(_) => None,
        });
        Ok(locks.take(count).collect())
    }

    fn get_ticket(&mut self, id: TicketRef) -> Result<Option<TicketRecord>, StoreError> {
        Ok(self.tickets.get(&id).cloned())
    }

    fn put_ticket(
        &mut self,
        id: TicketRef,
        ticket: Option<TicketRecord>,
    ) -> Result<(), StoreError> {
        match ticket {
            Some(ticket) => self.tickets.insert(id, ticket),
            None => self.tickets.remove(&id),
        };
        Ok(())
    }

    fn next_to_sweep(&mut self, count: usize) -> Result<Vec<SweepTarget>, StoreError> {
        let from = self
            .sweep_cursor
            .take()
            .map_or(Bound::Unbounded, Bound::Excluded);
        let keys = self.queues.range((from, Bound::Unbounded)).take(count);
        let keys: Vec<_> = keys.map(|(key, _)| key.clone()).collect();
        self.sweep_cursor = keys.get(count - 1).cloned();
        let leases = self.leases.keys().copied().map(SweepTarget::Lease);
        Ok(keys
            .into_iter()
            .map(SweepTarget::Queue)
            .chain(leases)
            .collect())
    }

    fn may_have_lost_data(&mut self) -> Result<bool, StoreError> {
        Ok(self.lost_data)
    }
}
