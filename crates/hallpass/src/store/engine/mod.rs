//! The queue engine: the store's side of the protocol, implemented on key-value [`Tables`].
//! [`EngineStore`] turns it into a store.

mod adapter;
mod in_memory;
mod inspect;
mod queue;
mod tables;

use std::time::Duration;

pub use adapter::{Backend, EngineStore, ListenerRegistry};
use hallpass_core::protocol::{Entry, Key, Op, TicketRef};
pub use in_memory::MemoryTables;
pub use tables::{
    HeaderRecord, LeaseRecord, Micros, QueueRecord, SweepTarget, Tables, TicketRecord,
};

use super::{Batch, Epoch, GrantNotification, LeaseId, LeaseParams, Outcome, StoreError};
use super::{Quarantine, QuarantineCause, Renewal, Revocation, Sweep};

const SWEEP_BATCH_SIZE: usize = 256;

/// Executes one store call on a namespace's tables.
///
/// Commit the tables after `Ok` and after [`StoreError::quarantined`], and only then send the
/// notifications.
pub struct QueueEngine<'a, T> {
    tables: &'a mut T,
    now: Micros,
    /// The next token is above this. It starts at the wall clock, so tokens outlive the data.
    last_token: u64,
    /// The notifications to send, each with the address of its connection.
    pub notifications: Vec<(u64, GrantNotification)>,
}

impl<'a, T: Tables> QueueEngine<'a, T> {
    /// `now` must never decrease within an epoch. `wall_clock` is in microseconds since the Unix
    /// epoch.
    pub fn new(tables: &'a mut T, now: Micros, wall_clock: u64) -> Self {
        Self {
            tables,
            now,
            last_token: wall_clock,
            notifications: Vec::new(),
        }
    }

    /// Executes [`StoreConnection::open`](super::StoreConnection::open).
    /// The lease's notifications go to `address` from now on.
    pub fn open(&mut self, params: &LeaseParams, address: u64) -> Result<Epoch, StoreError> {
        let header = match self.tables.get_header()? {
            Some(header) => header,
            None => self.begin_epoch(params)?,
        };
        if header.max_lease != params.max_lease {
            return Err(StoreError::max_lease_mismatch(
                header.max_lease,
                params.max_lease,
            ));
        }
        let (epoch, cause, left) = (header.epoch, header.cause, self.time_until(header.opens_at));
        self.last_token = self.last_token.max(params.token_floor);
        self.with_header(header, |engine| {
            if left.is_zero() && engine.tables.get_lease(params.lease)?.is_none() {
                let lease = LeaseRecord {
                    ends_at: engine.time_after(params.length),
                    last_batch: 0,
                    address,
                    owner: params.owner.as_slice().into(),
                    revocations: Vec::new(),
                };
                engine.tables.put_lease(params.lease, Some(lease))?;
                engine.sweep()?;
            }
            Ok(())
        })?;
        if left.is_zero() {
            Ok(epoch)
        } else {
            Err(StoreError::quarantined(Quarantine { cause, left }))
        }
    }

    /// Executes [`StoreConnection::renew`](super::StoreConnection::renew).
    pub fn renew(
        &mut self,
        epoch: Epoch,
        id: LeaseId,
        length: Duration,
    ) -> Result<Renewal, StoreError> {
        let (header, mut lease) = self.require_live_lease(epoch, id)?;
        lease.ends_at = lease.ends_at.max(self.time_after(length));
        let revocations = std::mem::take(&mut lease.revocations);
        self.tables.put_lease(id, Some(lease))?;
        let sweep = self.with_header(header, Self::sweep)?;
        Ok(Renewal { sweep, revocations })
    }

    /// Executes [`StoreConnection::revoke`](super::StoreConnection::revoke).
    pub fn revoke(&mut self, id: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        let Some(mut lease) = self.tables.get_lease(id)? else {
            return Ok(());
        };
        if !lease.revocations.contains(&revocation) {
            lease.revocations.push(revocation);
        }
        let ticket = TicketRef {
            lease: id,
            id: revocation.ticket,
        };
        self.notifications
            .push((lease.address, GrantNotification { ticket, token: 0 }));
        self.tables.put_lease(id, Some(lease))
    }

    /// Executes [`StoreConnection::end`](super::StoreConnection::end).
    pub fn end(&mut self, id: LeaseId) -> Result<(), StoreError> {
        self.tables.put_lease(id, None)
    }

    /// Executes [`StoreConnection::apply`](super::StoreConnection::apply).
    /// The lease's notifications go to `address` from now on.
    pub fn apply(
        &mut self,
        epoch: Epoch,
        batch: &Batch,
        address: u64,
    ) -> Result<Vec<Outcome>, StoreError> {
        let (header, mut lease) = self.require_live_lease(epoch, batch.lease)?;
        let gap = batch.chained && batch.number != lease.last_batch + 1;
        if batch.number <= lease.last_batch || gap {
            return Err(StoreError::out_of_order());
        }
        lease.last_batch = batch.number;
        lease.address = address;
        self.tables.put_lease(batch.lease, Some(lease))?;
        self.with_header(header, |engine| {
            let outcomes = batch
                .ops
                .iter()
                .map(|op| engine.apply_operation(batch.lease, op));
            outcomes.filter_map(Result::transpose).collect()
        })
    }

    fn apply_operation(&mut self, lease: LeaseId, op: &Op) -> Result<Option<Outcome>, StoreError> {
        let own = |id| TicketRef { lease, id };
        Ok(match op {
            Op::Enqueue { entry, fixed_lease } => {
                Some(self.enqueue(own(entry.id), entry, *fixed_lease)?)
            }
            Op::TryGrant {
                entries,
                fixed_lease,
            } => Some(self.try_grant(lease, entries, *fixed_lease)?),
            Op::Poll {
                key,
                id,
                fixed_lease,
            } => Some(self.poll(key, own(*id), *fixed_lease)?),
            Op::List { key, limit } => Some(Outcome::Snapshot(Box::new(self.list(key, *limit)?))),
            Op::CheckExists { preconditions } => {
                Some(Outcome::Exists(self.all_exist(preconditions)?))
            }
            Op::Remove { key, id } => {
                self.modify_queue(key, |engine, queue| engine.remove(queue, own(*id)))?;
                None
            }
            Op::Update {
                key,
                id,
                weight,
                request_count,
                token,
            } => {
                self.update(key, own(*id), *weight, *request_count, *token)?;
                None
            }
            Op::MoveToHead {
                preconditions,
                key,
                ticket,
                requeue,
            } => {
                if self.all_exist(preconditions)? {
                    self.move_to_head(key, *ticket, requeue)?;
                }
                None
            }
        })
    }

    fn try_grant(
        &mut self,
        lease: LeaseId,
        entries: &[Entry],
        fixed_lease: Option<Duration>,
    ) -> Result<Outcome, StoreError> {
        let own = |entry: &Entry| TicketRef {
            lease,
            id: entry.id,
        };
        for (index, entry) in entries.iter().enumerate() {
            if let Some(class) = self.find_blocking_class(own(entry), entry)? {
                return Ok(Outcome::Rejected { index, class });
            }
        }
        let token = self.allocate_tokens(1);
        for entry in entries {
            self.insert_granted(own(entry), entry, token, fixed_lease)?;
        }
        Ok(Outcome::Granted { token })
    }

    fn all_exist(&mut self, preconditions: &[(Key, TicketRef)]) -> Result<bool, StoreError> {
        for (_, id) in preconditions {
            if self.tables.get_ticket(*id)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn sweep(&mut self) -> Result<Sweep, StoreError> {
        let mut removed = false;
        for record in self.tables.next_to_sweep(SWEEP_BATCH_SIZE)? {
            removed |= match record {
                SweepTarget::Queue(key) => self.modify_queue(&key, Self::remove_expired)?.is_some(),
                SweepTarget::Lease(id) => {
                    let ended = self.get_lease_expiry(id)? <= self.now;
                    if ended {
                        self.tables.put_lease(id, None)?;
                    }
                    ended
                }
            };
        }
        Ok(if removed {
            Sweep::Incomplete
        } else {
            Sweep::Complete
        })
    }

    fn begin_epoch(&mut self, params: &LeaseParams) -> Result<HeaderRecord, StoreError> {
        let opens_at = match self.tables.may_have_lost_data()? {
            true => self.time_after(params.max_lease),
            false => 0,
        };
        Ok(HeaderRecord {
            epoch: Epoch(params.lease.0),
            max_lease: params.max_lease,
            opens_at,
            cause: QuarantineCause::Missing,
            last_token: 0,
        })
    }

    fn require_live_lease(
        &mut self,
        epoch: Epoch,
        id: LeaseId,
    ) -> Result<(HeaderRecord, LeaseRecord), StoreError> {
        let header = self
            .tables
            .get_header()?
            .filter(|header| header.epoch == epoch);
        let header = header.ok_or_else(StoreError::epoch_ended)?;
        let lease = self
            .tables
            .get_lease(id)?
            .filter(|it| it.ends_at > self.now);
        Ok((header, lease.ok_or_else(StoreError::lease_ended)?))
    }

    /// Runs `work` with the header's token counter, and saves it.
    fn with_header<R>(
        &mut self,
        mut header: HeaderRecord,
        work: impl FnOnce(&mut Self) -> Result<R, StoreError>,
    ) -> Result<R, StoreError> {
        self.last_token = self.last_token.max(header.last_token);
        let result = work(self)?;
        header.last_token = self.last_token;
        self.tables.put_header(header)?;
        Ok(result)
    }

    fn get_lease_expiry(&mut self, id: LeaseId) -> Result<Micros, StoreError> {
        Ok(self.tables.get_lease(id)?.map_or(0, |lease| lease.ends_at))
    }

    /// Allocates `count` consecutive tokens, and returns the first.
    fn allocate_tokens(&mut self, count: u32) -> u64 {
        let first = self.last_token + 1;
        self.last_token += u64::from(count);
        first
    }

    fn time_after(&self, duration: Duration) -> Micros {
        let micros = Micros::try_from(duration.as_micros()).unwrap_or(Micros::MAX);
        self.now.saturating_add(micros)
    }

    fn time_until(&self, then: Micros) -> Duration {
        Duration::from_micros(then.saturating_sub(self.now))
    }
}
