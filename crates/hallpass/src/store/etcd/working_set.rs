//! Converts between the queues that etcd stores and the tables of a [`QueueEngine`].

use std::collections::HashMap;
use std::time::Duration;

use hallpass_core::MonotonicTime;
use hallpass_core::protocol::{Key, Op, TicketRef};

use super::api::messages::KeyValue;
use super::liveness::{CheckPurpose, Countdown, LeaseStates};
use super::records::{StoredFixedLease, StoredQueue, StoredTicket, read_wall_clock};
use crate::clock::system_now;
use crate::store::engine::{
    HeaderRecord, LeaseRecord, MemoryTables, Micros, QueueEngine, QueueRecord, Tables, TicketRecord,
};
use crate::store::{Batch, Epoch, GrantNotification, InspectResult, LeaseId, Outcome, StoreError};
use crate::store::{InspectQuery, QuarantineCause};

/// A queue as last read or written. The default value is a queue that does not exist in etcd.
#[derive(Default)]
pub struct CachedQueue {
    pub revision: i64,
    pub contents: StoredQueue,
    /// When this client first observed each fixed lease.
    first_seen: HashMap<(TicketRef, StoredFixedLease), MonotonicTime>,
}

impl CachedQueue {
    pub fn refresh(&mut self, record: Option<&KeyValue>) -> Result<(), StoreError> {
        let contents = record
            .map(StoredQueue::decode)
            .transpose()?
            .unwrap_or_default();
        self.replace(record.map_or(0, |it| it.mod_revision), contents);
        Ok(())
    }

    pub fn replace(&mut self, revision: i64, contents: StoredQueue) {
        let fixed_leases =
            (contents.tickets.iter()).filter_map(|it| Some((it.ticket, it.fixed_lease?)));
        let first_seen = |fixed_lease| {
            self.first_seen
                .get(&fixed_lease)
                .copied()
                .unwrap_or_else(system_now)
        };
        self.first_seen = fixed_leases
            .map(|fixed_lease| (fixed_lease, first_seen(fixed_lease)))
            .collect();
        (self.revision, self.contents) = (revision, contents);
    }
}

/// In-memory tables for one run of the queue engine: load queues, apply operations, and export.
pub struct WorkingSet<'a> {
    tables: MemoryTables,
    now: Micros,
    lease_states: &'a LeaseStates,
    purpose: CheckPurpose,
    /// Each stored fixed lease, and the expiry time that the engine was given for it.
    fixed_leases: HashMap<TicketRef, (StoredFixedLease, Micros)>,
}

/// The result of applying operations to a [`WorkingSet`].
pub struct EngineOutput {
    pub outcomes: Vec<Outcome>,
    pub notifications: Vec<GrantNotification>,
    /// The issued tokens are above this.
    pub token_floor: u64,
    /// The last issued token, or `token_floor` if none was issued.
    pub last_token: u64,
}

impl<'a> WorkingSet<'a> {
    /// A lease that is not in `lease_states` counts as alive, which can only delay grants.
    pub fn new(lease_states: &'a LeaseStates, purpose: CheckPurpose) -> Self {
        Self {
            tables: MemoryTables::default(),
            now: read_wall_clock(),
            lease_states,
            purpose,
            fixed_leases: HashMap::new(),
        }
    }

    pub fn load_queue(&mut self, key: &Key, cached: &CachedQueue) -> Result<(), StoreError> {
        let stored_tickets = &cached.contents.tickets;
        let id = |index: usize| {
            stored_tickets
                .get(index)
                .map(|stored_ticket| stored_ticket.ticket)
        };
        let mut queue = QueueRecord {
            head: id(0),
            tail: stored_tickets
                .last()
                .map(|stored_ticket| stored_ticket.ticket),
            ..QueueRecord::default()
        };
        for (index, stored_ticket) in stored_tickets.iter().enumerate() {
            match stored_ticket.token {
                0 => _ = queue.first_waiting.get_or_insert(stored_ticket.ticket),
                _ => queue.granted.add(stored_ticket.rule),
            }
            let ticket = TicketRecord {
                previous: index.checked_sub(1).and_then(id),
                next: id(index + 1),
                rule: stored_ticket.rule,
                request_count: stored_ticket.request_count,
                token: stored_ticket.token,
                since: stored_ticket.since,
                fixed_lease_ends_at: (stored_ticket.fixed_lease).map(|fixed_lease| {
                    self.compute_expiry(stored_ticket.ticket, fixed_lease, cached)
                }),
                payload: stored_ticket.payload.clone(),
            };
            self.tables.put_ticket(stored_ticket.ticket, Some(ticket))?;
            self.add_lease(stored_ticket.ticket.lease)?;
        }
        self.tables.put_queue(key, queue.head.map(|_| queue))
    }

    /// Applies `ops`, with tokens above `floor` and the wall clock.
    pub fn apply(
        &mut self,
        lease: LeaseId,
        ops: &[Op],
        floor: u64,
    ) -> Result<EngineOutput, StoreError> {
        let floor = floor.max(self.now);
        self.add_header(floor)?;
        self.add_lease(lease)?;
        let batch = Batch {
            lease,
            number: 1,
            chained: false,
            ops: ops.to_vec(),
        };
        let mut engine = QueueEngine::new(&mut self.tables, self.now, self.now);
        let outcomes = engine.apply(Epoch(0), &batch, 0)?;
        let notifications = engine
            .notifications
            .into_iter()
            .map(|(_, notification)| notification)
            .collect();
        let last_token = self.tables.get_header()?.map_or(floor, |it| it.last_token);
        Ok(EngineOutput {
            outcomes,
            notifications,
            token_floor: floor,
            last_token,
        })
    }

    pub fn inspect(&mut self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        self.add_header(0)?;
        QueueEngine::new(&mut self.tables, self.now, self.now).inspect(query)
    }

    /// Returns the current tickets of the queue `key`, in order.
    pub fn export_tickets(&mut self, key: &Key) -> Result<Vec<StoredTicket>, StoreError> {
        let mut stored_tickets = Vec::new();
        let mut next_id = self.tables.get_queue(key)?.and_then(|queue| queue.head);
        while let Some(id) = next_id
            && let Some(ticket) = self.tables.get_ticket(id)?
        {
            let fixed_lease = |ends_at| match self.fixed_leases.get(&id) {
                Some(&(stored, expiry)) if expiry == ends_at => stored,
                _ => StoredFixedLease {
                    started_at: self.now,
                    length: Duration::from_micros(ends_at - self.now),
                },
            };
            stored_tickets.push(StoredTicket {
                ticket: id,
                rule: ticket.rule,
                request_count: ticket.request_count,
                token: ticket.token,
                since: ticket.since,
                fixed_lease: ticket.fixed_lease_ends_at.map(fixed_lease),
                payload: ticket.payload,
            });
            next_id = ticket.next;
        }
        Ok(stored_tickets)
    }

    fn compute_expiry(
        &mut self,
        ticket: TicketRef,
        fixed_lease: StoredFixedLease,
        cached: &CachedQueue,
    ) -> Micros {
        let countdown = Countdown {
            length: fixed_lease.length,
            started_at: fixed_lease.started_at,
            first_seen: cached.first_seen[&(ticket, fixed_lease)],
        };
        let left = match self.purpose {
            CheckPurpose::Apply | CheckPurpose::Sweep => countdown.estimate_remaining(),
            CheckPurpose::Inspect => countdown.wall_clock_remaining(),
        };
        // Below the full length, so that a restarted fixed lease gets a different expiry time.
        let ends_at =
            self.now + to_micros(left).min(to_micros(fixed_lease.length).saturating_sub(1));
        self.fixed_leases.insert(ticket, (fixed_lease, ends_at));
        ends_at
    }

    fn add_lease(&mut self, id: LeaseId) -> Result<(), StoreError> {
        let (ends_at, owner) = match self.lease_states.get(&id) {
            Some(None) => return Ok(()),
            // Only a liveness check ends a lease, so at least 1 microsecond remains.
            Some(Some(it)) => {
                let left = to_micros(it.countdown().estimate_remaining()).max(1);
                (self.now + left, it.stored.owner.clone())
            }
            None => (Micros::MAX, Default::default()),
        };
        let lease = LeaseRecord {
            ends_at,
            last_batch: 0,
            address: 0,
            owner,
            revocations: Vec::new(),
        };
        self.tables.put_lease(id, Some(lease))
    }

    /// etcd checks the epoch and the batch order, so the engine gets values that always pass.
    fn add_header(&mut self, last_token: u64) -> Result<(), StoreError> {
        self.tables.put_header(HeaderRecord {
            epoch: Epoch(0),
            max_lease: Duration::ZERO,
            opens_at: 0,
            cause: QuarantineCause::Missing,
            last_token,
        })
    }
}

fn to_micros(duration: Duration) -> Micros {
    duration.as_nanos().div_ceil(1000) as Micros
}
