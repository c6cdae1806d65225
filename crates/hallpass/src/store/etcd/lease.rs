//! This client's lease, and the epoch that it belongs to.

use std::time::Duration;

use hallpass_core::{LeaseTiming, MonotonicTime};

use super::Session;
use super::api::messages::{Compare, KeyValue, LeaseGrant, LeaseKeepAlive, LeaseRevoke, Status};
use super::api::{delete, get, put, run_if};
use super::batch::WriteSequence;
use super::liveness::CheckPurpose;
use super::records::{
    QUARANTINE_LEASE, StoredHeader, StoredLease, decode, encode, encode_u64, read_wall_clock,
};
use crate::clock::system_now;
use crate::store::{
    Epoch, FORMAT_VERSION, GrantNotification, LeaseId, LeaseParams, Revocation, StoreError,
};
use crate::store::{Quarantine, QuarantineCause};

/// How long a client waits for a quarantine beyond its wall-clock end, if its monotonic clock can
/// then prove the expiry without waiting for etcd's timer.
const QUARANTINE_SLACK: Duration = Duration::from_millis(500);

/// The state of this client's lease that etcd has confirmed. If the store shows an older state, it
/// has lost data.
#[derive(Clone)]
pub struct OwnLease {
    id: LeaseId,
    header: Vec<u8>,
    stored: StoredLease,
    /// No other client can have ended the lease before this time.
    held_until: MonotonicTime,
    renewal_revision: i64,
    pub sequence_revision: i64,
    pub token_floor: u64,
}

impl Session {
    pub async fn open_lease(&self, params: &LeaseParams) -> Result<Epoch, StoreError> {
        let (keys, id, sent_at) = (self.keys(), params.lease, system_now());
        let (epoch, header) = self.enter_epoch(params).await?;
        let stored = self.start_timer(params, params.length).await?;
        let operations = [
            put(keys.lease(id), encode(&stored)),
            put(keys.sequence(id), WriteSequence::default().to_bytes()),
            keys.raise_floor(params.token_floor),
        ];
        let same_epoch = Compare::value_equals(keys.header(), header.clone());
        let response = self.etcd.commit([same_epoch], operations).await?;
        if !response.succeeded {
            return Err(StoreError::transient(
                "data_lost",
                "the namespace lost its data while this client connected",
            )
            .with_remediation("try again"));
        }
        *self.namespace.own_lease.lock() = Some(OwnLease {
            id,
            header,
            held_until: compute_held_until(sent_at, params.length),
            stored,
            renewal_revision: response.header.revision,
            sequence_revision: response.header.revision,
            token_floor: params.token_floor,
        });
        Ok(epoch)
    }

    /// Renews with a write. A keepalive is not enough: a leader that lost its quorum still confirms
    /// it.
    pub async fn renew_lease(&self, id: LeaseId) -> Result<Vec<Revocation>, StoreError> {
        let (keys, sent_at) = (self.keys(), system_now());
        let own = self.with_own_lease(id, |own| {
            own.stored.renewal_count =
                (u64::from_be_bytes(own.stored.renewal_count) + 1).to_be_bytes();
            own.stored.renewed_at = read_wall_clock();
            own.clone()
        })?;
        let StoredLease {
            timer_id, length, ..
        } = own.stored;
        if self.etcd.call(&LeaseKeepAlive { id: timer_id }).await?.ttl <= 0 {
            self.grant_timer(timer_id, length).await?;
        }
        let conditions = [
            Compare::value_equals(keys.header(), own.header),
            Compare::written_since(keys.lease(id), own.renewal_revision),
            Compare::written_since(keys.sequence(id), own.sequence_revision),
            Compare::value_below(keys.lease(id), own.stored.renewal_count.into()),
        ];
        let operations = [
            put(keys.lease(id), encode(&own.stored)),
            get(keys.revocations(id)),
            delete(keys.revocations(id)),
        ];
        let mut response = self.etcd.commit(conditions, operations).await?;
        if !response.succeeded {
            return Err(self.diagnose_rejection(id).await?);
        }
        self.with_own_lease(id, |own| {
            own.held_until = own.held_until.max(compute_held_until(sent_at, length));
            own.renewal_revision = own.renewal_revision.max(response.header.revision);
        })?;
        response.take_range().kvs.iter().map(decode).collect()
    }

    pub async fn end_lease(&self, id: LeaseId) -> Result<(), StoreError> {
        self.namespace.own_lease.lock().take_if(|own| own.id == id);
        let operations = self.keys().end_lease(id);
        let revoke = LeaseRevoke {
            id: to_timer_id(id),
        };
        // If the revoke fails, the timer expires by itself.
        let (ended, _) = tokio::join!(self.etcd.commit([], operations), self.etcd.call(&revoke));
        ended.map(drop)
    }

    pub async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        let (keys, id) = (self.keys(), revocation.ticket);
        let ticket = hallpass_core::protocol::TicketRef { lease, id };
        let operations = [
            put(keys.revocation(lease, revocation), encode(&revocation)),
            put(
                keys.notifications(lease),
                encode(&vec![GrantNotification { ticket, token: 0 }]),
            ),
        ];
        let exists = keys.lease_exists(lease);
        self.etcd.commit([exists], operations).await.map(drop)
    }

    /// Calls `access` on this client's lease. Fails with `LeaseEnded` unless that lease is `id`.
    pub fn with_own_lease<R>(
        &self,
        id: LeaseId,
        access: impl FnOnce(&mut OwnLease) -> R,
    ) -> Result<R, StoreError> {
        let mut own = self.namespace.own_lease.lock();
        let own = own.as_mut().filter(|own| own.id == id);
        own.map(access).ok_or_else(StoreError::lease_ended)
    }

    /// Returns the reason why a write under this client's lease was rejected. Ends the epoch if the
    /// store has lost data.
    pub async fn diagnose_rejection(&self, id: LeaseId) -> Result<StoreError, StoreError> {
        let (keys, own) = (self.keys(), self.with_own_lease(id, |own| own.clone())?);
        let reads = [
            keys.header(),
            keys.floor(),
            keys.lease(id),
            keys.sequence(id),
        ]
        .map(get);
        let mut response = self.etcd.read(reads).await?;
        if response.take_key().is_none_or(|it| it.value != own.header) {
            return Ok(StoreError::epoch_ended());
        }
        let [floor, lease, sequence] =
            [(); 3].map(|()| response.take_key().map_or(0, |it| it.mod_revision));
        if floor > 0 && lease >= own.renewal_revision && sequence >= own.sequence_revision {
            return Ok(StoreError::out_of_order());
        }
        if lease == 0 && self.with_own_lease(id, |own| own.held_until <= system_now())? {
            return Ok(StoreError::lease_ended());
        }
        self.end_epoch(own.header).await
    }

    /// Deletes a header whose namespace has lost data, so that the next client starts a quarantine.
    pub async fn end_epoch(&self, header: Vec<u8>) -> Result<StoreError, StoreError> {
        let key = self.keys().header();
        let same_epoch = Compare::value_equals(key.clone(), header);
        self.etcd.commit([same_epoch], [delete(key)]).await?;
        Ok(StoreError::epoch_ended())
    }

    /// Returns the quarantine whose record was just read, unless it has ended.
    pub async fn check_quarantine(
        &self,
        header: &StoredHeader,
        record: Option<KeyValue>,
        purpose: CheckPurpose,
    ) -> Result<Option<Quarantine>, StoreError> {
        let countdown =
            (self.check_lease(QUARANTINE_LEASE, record, purpose).await?).map(|it| it.countdown());
        Ok(countdown.map(|it| Quarantine {
            cause: header.cause,
            left: it
                .max_remaining()
                .min(it.estimate_remaining() + QUARANTINE_SLACK),
        }))
    }

    /// Returns the current epoch and its encoded header. Begins an epoch if there is no valid one.
    async fn enter_epoch(&self, params: &LeaseParams) -> Result<(Epoch, Vec<u8>), StoreError> {
        let keys = self.keys();
        // The quarantine's timer ID must differ from the one that the lease will use.
        let quarantine = LeaseParams {
            lease: LeaseId(!params.lease.0),
            ..params.clone()
        };
        let mut cause = QuarantineCause::Missing;
        loop {
            let reads = [keys.header(), keys.floor(), keys.lease(QUARANTINE_LEASE)].map(get);
            let mut response = self.etcd.read(reads).await?;
            let Some(record) = response.take_key() else {
                self.begin_epoch(&quarantine, cause).await?;
                continue;
            };
            let header = StoredHeader::decode(&record)?;
            if response.take_key().is_none() {
                self.end_epoch(record.value).await?;
                continue;
            }
            if header.max_lease != params.max_lease {
                return Err(StoreError::max_lease_mismatch(
                    header.max_lease,
                    params.max_lease,
                ));
            }
            if self.is_restored(&record, &response.header).await? {
                self.end_epoch(record.value).await?;
                cause = QuarantineCause::Restarted;
                continue;
            }
            return match self
                .check_quarantine(&header, response.take_key(), CheckPurpose::Apply)
                .await?
            {
                Some(quarantine) => Err(StoreError::quarantined(quarantine)),
                None => Ok((header.epoch, record.value)),
            };
        }
    }

    /// Begins an epoch in quarantine, and ends every lease. Their tickets and tokens stay until a
    /// request or the sweep removes them.
    ///
    /// The old header must be gone first, or a lease could be renewed after the quarantine's
    /// timer has started, and outlast it.
    async fn begin_epoch(
        &self,
        params: &LeaseParams,
        cause: QuarantineCause,
    ) -> Result<(), StoreError> {
        let keys = self.keys();
        let header = StoredHeader {
            format: FORMAT_VERSION,
            epoch: Epoch(params.lease.0),
            max_lease: params.max_lease,
            cause,
            raft_index: (self.etcd.call_if_permitted(&Status {}).await?).map(|it| it.raft_index),
        };
        let quarantine = self.start_timer(params, params.max_lease).await?;
        let no_floor = Compare::at_revision(keys.floor(), 0);
        let operations = [
            put(keys.header(), encode(&header)),
            run_if(no_floor, put(keys.floor(), encode_u64(0))),
            delete(keys.leases().after(&keys.lease(QUARANTINE_LEASE))),
            delete(keys.clients()),
            delete(keys.reservations()),
            put(keys.lease(QUARANTINE_LEASE), encode(&quarantine)),
            put(keys.sweep_due(), Vec::new()),
        ];
        let no_header = Compare::at_revision(keys.header(), 0);
        self.etcd.commit([no_header], operations).await.map(drop)
    }

    /// Grants a *timer*, an etcd lease of `length` with no keys, and returns a record that refers
    /// to it.
    async fn start_timer(
        &self,
        params: &LeaseParams,
        length: Duration,
    ) -> Result<StoredLease, StoreError> {
        let timer_id = to_timer_id(params.lease);
        self.grant_timer(timer_id, length).await?;
        Ok(StoredLease {
            renewal_count: [0; 8],
            renewed_at: read_wall_clock(),
            length,
            timer_id,
            owner: params.owner.as_slice().into(),
        })
    }

    async fn grant_timer(&self, id: i64, length: Duration) -> Result<(), StoreError> {
        let ttl = length.as_millis().div_ceil(1000) as i64;
        self.etcd.call(&LeaseGrant { ttl, id }).await.map(drop)
    }
}

/// Returns the ID of the etcd lease that times `lease`. etcd's IDs are positive.
fn to_timer_id(lease: LeaseId) -> i64 {
    (lease.0 >> 1).max(1) as i64
}

fn compute_held_until(sent_at: MonotonicTime, lease: Duration) -> MonotonicTime {
    LeaseTiming {
        lease_length: lease,
    }
    .renewal_validity(sent_at)
    .held_until
}
