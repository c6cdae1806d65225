//! Fairness for a client whose writes to a queue keep conflicting, as those of a high-latency
//! client do with low-latency ones.
//!
//! The failure branch of its next transaction stores a *reservation* of its queues. A write fails
//! if there is a reservation that its client has not read, and waits for reservations that are
//! older than its own. Reservations only order writes, so ignoring or losing one affects only
//! fairness.

use std::time::Duration;

use hallpass_core::MonotonicTime;
use hallpass_core::protocol::Key;

use super::Session;
use super::api::messages::{Compare, RangeResponse, RequestOp, Txn};
use super::api::{delete, get, put, run_if};
use super::records::{decode, encode};
use crate::clock::system_now;
use crate::store::{LeaseId, StoreError};

/// How long a transaction retries without reserving, which is faster for low-latency clients.
pub const RESERVE_AFTER: Duration = Duration::from_millis(50);
/// A reservation that stays the oldest for this long counts as abandoned. It is well below a
/// batch's timeout.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Reservation {
    key: Vec<u8>,
    revision: i64,
    queues: Vec<Key>,
}

/// The namespace's reservations as a client last read them.
pub struct Reservations {
    lease: LeaseId,
    cached: Vec<Reservation>,
}

impl Reservations {
    pub fn new(lease: LeaseId) -> Self {
        let cached = Vec::new();
        Self { lease, cached }
    }

    /// Replaces the cached reservations with the response to [`Self::build_reads`].
    pub fn refresh(&mut self, response: RangeResponse) -> Result<(), StoreError> {
        let read = response.kvs.into_iter().map(|record| {
            Ok(Reservation {
                queues: decode(&record)?,
                revision: record.mod_revision,
                key: record.key,
            })
        });
        self.cached = read.collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Returns the revision of this client's reservation, if it is for exactly `queues`.
    pub fn find_own_revision<'a>(
        &self,
        session: &Session,
        queues: impl Iterator<Item = &'a Key>,
    ) -> Option<i64> {
        let key = session.keys().reservation(self.lease);
        let own = self.cached.iter().find(|it| it.key == key)?;
        own.queues.iter().eq(queues).then_some(own.revision)
    }

    /// Removes this client's reservation from the cache, after a write has used it.
    pub fn forget(&mut self, revision: i64) {
        self.cached.retain(|it| it.revision != revision);
    }

    /// Makes a write fail if there is an unread reservation. Its failure branch reserves
    /// `to_reserve`, and reads all reservations.
    pub fn add_to_txn(
        &self,
        session: &Session,
        txn: &mut Txn,
        has_own: bool,
        to_reserve: Option<Vec<&Key>>,
    ) {
        // A client that has a reservation has read all older ones.
        let must_check = !has_own && !txn.success.is_empty();
        if must_check {
            let latest = self.cached.iter().map(|it| it.revision).max().unwrap_or(0);
            let all = session.keys().reservations();
            txn.compare.push(Compare::none_written_after(all, latest));
        }
        (txn.failure).extend(self.build_reads(session, to_reserve.filter(|_| must_check)));
    }

    /// Returns the operations that reserve `to_reserve`, and then read all reservations.
    pub fn build_reads(&self, session: &Session, to_reserve: Option<Vec<&Key>>) -> Vec<RequestOp> {
        let keys = session.keys();
        let reserve = to_reserve.map(|queues| {
            let reserve = put(keys.reservation(self.lease), encode(&queues));
            run_if(keys.lease_exists(self.lease), reserve)
        });
        reserve
            .into_iter()
            .chain([get(keys.reservations())])
            .collect()
    }

    /// Returns other clients' reservations that are older than `own_revision`, and include a queue
    /// for which `is_written` is true.
    pub fn list_earlier(
        &self,
        session: &Session,
        own_revision: Option<i64>,
        is_written: impl Fn(&Key) -> bool,
    ) -> Vec<Reservation> {
        let own_key = session.keys().reservation(self.lease);
        let is_earlier = |it: &&Reservation| {
            own_revision.is_none_or(|own| it.revision < own)
                && it.queues.iter().any(&is_written)
                && it.key != own_key
        };
        self.cached.iter().filter(is_earlier).cloned().collect()
    }
}

/// The state of one transaction's wait for earlier reservations.
#[derive(Default)]
pub struct ReservationWait {
    /// The revision of the oldest reservation, and since when it has been the oldest.
    oldest: Option<(i64, MonotonicTime)>,
    /// The duration of the last read of the reservations.
    pub round_trip: Duration,
}

impl ReservationWait {
    /// Sleeps until the next poll, or deletes abandoned reservations. Each earlier client needs a
    /// round trip, so polling more often would only slow them down.
    pub async fn wait_for_earlier(
        &mut self,
        session: &Session,
        earlier: Vec<Reservation>,
    ) -> Result<(), StoreError> {
        let revision = earlier.iter().map(|it| it.revision).min().unwrap_or(0);
        let unchanged = self.oldest.filter(|it| it.0 == revision);
        let (_, since) = *self
            .oldest
            .insert(unchanged.unwrap_or((revision, system_now())));
        if system_now() - since < ABANDON_TIMEOUT {
            let interval = self.round_trip * (earlier.len() as u32 - 1) / 2;
            tokio::time::sleep(interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
            return Ok(());
        }
        // Clients often fail together, so delete all. A live client reserves again.
        for it in earlier {
            let unchanged = Compare::at_revision(it.key.clone(), it.revision);
            session.etcd.commit([unchanged], [delete(it.key)]).await?;
        }
        Ok(())
    }
}
