//! Decides whether a lease has expired, without a clock that clients share.
//!
//! A lease lasts until a client deletes its record, on the condition that it was not renewed since
//! it was read. The client needs one of two conditions: it has observed the same renewal for a
//! whole lease on its own monotonic clock, or both etcd's timer and the wall clocks show that the
//! lease has expired. etcd's timer alone is not enough, because etcd has had bugs that end a lease
//! early.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::try_join_all;
use hallpass_core::MonotonicTime;

use super::api::messages::{Compare, KeyValue, LeaseTimeToLive, Txn};
use super::api::{get, put};
use super::records::{QUARANTINE_LEASE, StoredLease, decode, read_wall_clock};
use super::{MAX_QUEUES_PER_TXN, Session};
use crate::clock::system_now;
use crate::store::engine::Micros;
use crate::store::{LeaseId, StoreError};

/// How long an observation of a live lease is reused. It is below a waiter's poll interval.
const OBSERVATION_TTL: Duration = Duration::from_millis(200);
/// The estimated remaining time of a lease that is overdue by the wall clock, but not proved
/// expired.
const OVERDUE_ESTIMATE: Duration = Duration::from_millis(100);
/// How long past the lease's length an unused observation is kept.
const OBSERVATION_RETENTION: Duration = Duration::from_secs(60);

/// Why leases are checked. A lease's record must be deleted before its tickets are removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckPurpose {
    /// Deletes expired leases.
    Apply,
    /// Deletes expired leases, and bypasses cached observations, because a ticket that the sweep
    /// skips may never be removed.
    Sweep,
    /// Reports expired leases, and writes nothing.
    Inspect,
}

/// The timing of a lease or fixed lease that another client started, as this client observes it.
#[derive(Clone, Copy)]
pub struct Countdown {
    pub length: Duration,
    /// The start time, on the other client's wall clock.
    pub started_at: Micros,
    /// When this client first observed it, which is no earlier than its start.
    pub first_seen: MonotonicTime,
}

impl Countdown {
    /// An upper bound on the remaining time, from this client's monotonic clock.
    pub fn max_remaining(self) -> Duration {
        (self.length).saturating_sub(system_now() - self.first_seen)
    }

    pub fn wall_clock_remaining(self) -> Duration {
        let elapsed = Duration::from_micros(read_wall_clock().saturating_sub(self.started_at));
        self.length.saturating_sub(elapsed)
    }

    /// An estimate of the remaining time, which is zero only if expiry is certain.
    pub fn estimate_remaining(self) -> Duration {
        match self.wall_clock_remaining() {
            Duration::ZERO => OVERDUE_ESTIMATE,
            left => left,
        }
        .min(self.max_remaining())
    }
}

/// A lease record, and when this client first and last read that renewal.
#[derive(Clone)]
pub struct LeaseObservation {
    pub stored: StoredLease,
    first_seen: MonotonicTime,
    last_seen: MonotonicTime,
}

impl LeaseObservation {
    pub fn countdown(&self) -> Countdown {
        Countdown {
            length: self.stored.length,
            started_at: self.stored.renewed_at,
            first_seen: self.first_seen,
        }
    }

    fn is_recent(&self) -> bool {
        system_now() - self.last_seen < OBSERVATION_TTL
            && !self.countdown().max_remaining().is_zero()
    }
}

/// The leases that were checked. `None` means that the lease has ended.
pub type LeaseStates = HashMap<LeaseId, Option<LeaseObservation>>;

impl Session {
    /// Adds the state of each of `leases` to `lease_states`. Their tickets must be read before this
    /// call.
    pub async fn check_leases(
        &self,
        leases: impl IntoIterator<Item = LeaseId>,
        purpose: CheckPurpose,
        lease_states: &mut LeaseStates,
    ) -> Result<(), StoreError> {
        let mut unknown = Vec::new();
        for id in leases {
            lease_states.entry(id).or_insert_with(|| {
                let observation = self.namespace.observations.lock().get(&id).cloned();
                let recent =
                    observation.filter(|it| purpose != CheckPurpose::Sweep && it.is_recent());
                unknown.extend(recent.is_none().then_some(id));
                recent
            });
        }
        for ids in unknown.chunks(MAX_QUEUES_PER_TXN) {
            let reads = ids.iter().map(|id| get(self.keys().lease(*id)));
            let mut response = self.etcd.read(Vec::from_iter(reads)).await?;
            let states = ids
                .iter()
                .map(|id| self.check_lease(*id, response.take_key(), purpose));
            let states = try_join_all(Vec::from_iter(states)).await?;
            lease_states.extend(ids.iter().copied().zip(states));
            self.prune_observations();
        }
        Ok(())
    }

    /// Returns the state of the lease whose record was just read, and `None` if it has ended.
    pub async fn check_lease(
        &self,
        id: LeaseId,
        record: Option<KeyValue>,
        purpose: CheckPurpose,
    ) -> Result<Option<LeaseObservation>, StoreError> {
        if let Some(record) = record {
            let observation = self.record_observation(id, decode(&record)?);
            match self.is_expired(&observation).await? {
                true if purpose == CheckPurpose::Inspect => return Ok(None),
                true if self.delete_lease(id, &record).await? => {}
                _ => return Ok(Some(observation)),
            }
        }
        self.namespace.observations.lock().remove(&id);
        Ok(None)
    }

    pub fn prune_observations(&self) {
        let (now, mut observations) = (system_now(), self.namespace.observations.lock());
        observations.retain(|_, it| now - it.last_seen < it.stored.length + OBSERVATION_RETENTION);
    }

    fn record_observation(&self, id: LeaseId, stored: StoredLease) -> LeaseObservation {
        let mut observations = self.namespace.observations.lock();
        let last_seen = system_now();
        let same_renewal = observations.get(&id).filter(|it| it.stored == stored);
        let observation = LeaseObservation {
            first_seen: same_renewal.map_or(last_seen, |it| it.first_seen),
            last_seen,
            stored,
        };
        observations.insert(id, observation.clone());
        observation
    }

    async fn is_expired(&self, observation: &LeaseObservation) -> Result<bool, StoreError> {
        let (countdown, id) = (observation.countdown(), observation.stored.timer_id);
        Ok(countdown.max_remaining().is_zero()
            || countdown.wall_clock_remaining().is_zero()
                && self.etcd.call(&LeaseTimeToLive { id }).await?.ttl < 0)
    }

    /// Deletes the lease unless it was renewed since `record` was read. Returns whether it is gone.
    async fn delete_lease(&self, id: LeaseId, record: &KeyValue) -> Result<bool, StoreError> {
        let keys = self.keys();
        let mut operations = keys.end_lease(id);
        operations.extend((id != QUARANTINE_LEASE).then(|| put(keys.sweep_due(), Vec::new())));
        let txn = Txn {
            compare: vec![Compare::value_equals(keys.lease(id), record.value.clone())],
            success: operations,
            failure: vec![get(keys.lease(id))],
        };
        let mut response = self.etcd.run_txn(&txn).await?;
        Ok(response.succeeded || response.take_key().is_none())
    }
}
