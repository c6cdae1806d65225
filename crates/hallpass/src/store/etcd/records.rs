//! The keys of a namespace, and the formats of their values.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::{HashSet, HashSetExt};
use hallpass_core::limits::MAX_FIXED_LEASE;
use hallpass_core::protocol::{Key, TicketRef};
use hallpass_core::{AdmissionRule, Name};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::api::messages::{Compare, KeyValue, RequestOp};
use super::api::{KeyRange, delete, put, run_if};
use crate::store::engine::Micros;
use crate::store::{Epoch, FORMAT_VERSION, LeaseId, QuarantineCause, Revocation, StoreError};

/// A quarantine is stored as a lease that is never renewed.
pub const QUARANTINE_LEASE: LeaseId = LeaseId(0);

/// Builds and parses the etcd keys of one namespace.
pub struct KeyLayout {
    pub prefix: String,
}

impl KeyLayout {
    pub fn new(namespace: &str) -> Self {
        let prefix = format!("hallpass/{namespace}/");
        Self { prefix }
    }

    fn key(&self, suffix: &str) -> Vec<u8> {
        [self.prefix.as_bytes(), suffix.as_bytes()].concat()
    }

    fn subtree(&self, suffix: &str) -> KeyRange {
        KeyRange::with_prefix(self.key(suffix))
    }

    fn strip_prefix<'a>(&self, key: &'a [u8]) -> Option<&'a str> {
        str::from_utf8(key).ok()?.strip_prefix(&self.prefix)
    }

    pub fn all(&self) -> KeyRange {
        self.subtree("")
    }

    /// Holds the [`StoredHeader`].
    pub fn header(&self) -> Vec<u8> {
        self.key("header")
    }

    /// Holds the token floor: the highest token of any queue that was deleted.
    pub fn floor(&self) -> Vec<u8> {
        self.key("floor")
    }

    pub fn raise_floor(&self, token: u64) -> RequestOp {
        let lower = Compare::value_below(self.floor(), encode_u64(token));
        run_if(lower, put(self.floor(), encode_u64(token)))
    }

    /// Exists if a lease has expired, or an epoch has begun, since the last sweep began.
    pub fn sweep_due(&self) -> Vec<u8> {
        self.key("sweep/due")
    }

    /// Holds the last queue key that the current sweep has processed.
    pub fn sweep_cursor(&self) -> Vec<u8> {
        self.key("sweep/at")
    }

    pub fn leases(&self) -> KeyRange {
        self.subtree("leases/")
    }

    /// Holds a [`StoredLease`].
    pub fn lease(&self, id: LeaseId) -> Vec<u8> {
        self.key(&format!("leases/{:016x}", id.0))
    }

    pub fn lease_exists(&self, id: LeaseId) -> Compare {
        Compare::written_since(self.lease(id), 0)
    }

    /// Returns the operations that delete a lease and all its keys. Its tickets stay in their
    /// queues.
    pub fn end_lease(&self, id: LeaseId) -> Vec<RequestOp> {
        let client = KeyRange::with_prefix(self.client_key(id, ""));
        vec![
            delete(self.lease(id)),
            delete(client),
            delete(self.reservation(id)),
        ]
    }

    pub fn parse_lease_key(&self, key: &[u8]) -> Option<LeaseId> {
        let id = self.strip_prefix(key)?.strip_prefix("leases/")?;
        u64::from_str_radix(id, 16).ok().map(LeaseId)
    }

    pub fn clients(&self) -> KeyRange {
        self.subtree("clients/")
    }

    fn client_key(&self, id: LeaseId, suffix: &str) -> Vec<u8> {
        self.key(&format!("clients/{:016x}/{suffix}", id.0))
    }

    /// Holds the lease's last write sequence: the batch number, and the write number within the
    /// batch.
    pub fn sequence(&self, id: LeaseId) -> Vec<u8> {
        self.client_key(id, "step")
    }

    /// Holds the latest grant notifications. The client's watch receives every version.
    pub fn notifications(&self, id: LeaseId) -> Vec<u8> {
        self.client_key(id, "hints")
    }

    pub fn revocations(&self, id: LeaseId) -> KeyRange {
        KeyRange::with_prefix(self.client_key(id, "revoked/"))
    }

    pub fn revocation(&self, id: LeaseId, Revocation { ticket, token }: Revocation) -> Vec<u8> {
        self.client_key(id, &format!("revoked/{}-{token}", ticket.0))
    }

    pub fn reservations(&self) -> KeyRange {
        self.subtree("reservations/")
    }

    /// Holds the queues that the lease has reserved for its next write.
    pub fn reservation(&self, id: LeaseId) -> Vec<u8> {
        self.key(&format!("reservations/{:016x}", id.0))
    }

    pub fn queues(&self) -> KeyRange {
        self.subtree("queues/")
    }

    pub fn locks(&self) -> KeyRange {
        self.subtree("queues/lock/")
    }

    /// Holds a [`StoredQueue`].
    pub fn queue(&self, key: &Key) -> Vec<u8> {
        let (kind, name) = match key {
            Key::Lock(name) => ("queues/lock/", name),
            Key::WaitForEdges(name) => ("queues/notes/", name),
        };
        [&self.prefix, kind, name.as_str()].concat().into_bytes()
    }

    pub fn parse_queue_key(&self, key: &[u8]) -> Option<Key> {
        match self
            .strip_prefix(key)?
            .strip_prefix("queues/")?
            .split_once('/')?
        {
            ("lock", name) => Name::new(name).ok().map(Key::Lock),
            ("notes", name) => Name::new(name).ok().map(Key::WaitForEdges),
            _ => None,
        }
    }
}

/// The namespace's format version, epoch and `max_lease`.
#[derive(Serialize, Deserialize)]
pub struct StoredHeader {
    pub format: u32,
    pub epoch: Epoch,
    pub max_lease: Duration,
    pub cause: QuarantineCause,
    /// The cluster's Raft index before this was written, if the writer was permitted to read it.
    pub raft_index: Option<u64>,
}

impl StoredHeader {
    pub fn decode(record: &KeyValue) -> Result<Self, StoreError> {
        match decode(record)? {
            FORMAT_VERSION => decode(record),
            other => Err(StoreError::unknown_format(other)),
        }
    }
}

/// A lease as of its last renewal.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredLease {
    /// The renewal count. It is big-endian and first, so that a byte comparison in etcd can reject
    /// a renewal that arrives after a later one.
    pub renewal_count: [u8; 8],
    /// The time of the renewal, on the client's wall clock.
    pub renewed_at: Micros,
    pub length: Duration,
    /// The ID of the etcd lease that times this lease. It has no keys, so its expiry deletes
    /// nothing.
    pub timer_id: i64,
    pub owner: Arc<[u8]>,
}

/// A whole queue: the granted set, followed by the waiters.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredQueue {
    pub last_token: u64,
    pub tickets: Vec<StoredTicket>,
}

impl StoredQueue {
    /// Decodes a queue. Rejects a duplicate ticket, which would make the engine's linked list
    /// cyclic, and tokens or durations that could overflow.
    pub fn decode(record: &KeyValue) -> Result<Self, StoreError> {
        const MAX_TOKEN: u64 = 1 << 53;
        let contents: Self = decode(record)?;
        let mut seen = HashSet::with_capacity(contents.tickets.len());
        let is_valid = |stored_ticket: &StoredTicket| {
            let length = stored_ticket
                .fixed_lease
                .map_or(Duration::ZERO, |fixed_lease| fixed_lease.length);
            seen.insert(stored_ticket.ticket)
                && stored_ticket.token < MAX_TOKEN
                && length <= 2 * MAX_FIXED_LEASE
        };
        match contents.last_token < MAX_TOKEN && contents.tickets.iter().all(is_valid) {
            true => Ok(contents),
            false => Err(build_damaged_error(record)),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredTicket {
    pub ticket: TicketRef,
    pub rule: AdmissionRule,
    pub request_count: u32,
    /// The fencing token, or 0 while the ticket waits.
    pub token: u64,
    /// A time on the writer's wall clock. It is used only for display.
    pub since: Micros,
    pub fixed_lease: Option<StoredFixedLease>,
    pub payload: Option<Arc<[u8]>>,
}

/// The start and length of a granted ticket's fixed lease.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoredFixedLease {
    /// The start time, on the holder's wall clock.
    pub started_at: Micros,
    pub length: Duration,
}

pub fn read_wall_clock() -> Micros {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_1970.as_micros() as Micros
}

pub fn encode_u64(value: u64) -> Vec<u8> {
    value.to_be_bytes().into()
}

pub fn decode_u64(record: &KeyValue) -> Result<u64, StoreError> {
    decode(record).map(u64::from_be_bytes)
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("plain data can be encoded")
}

pub fn decode<T: DeserializeOwned>(record: &KeyValue) -> Result<T, StoreError> {
    postcard::from_bytes(&record.value).map_err(|_| build_damaged_error(record))
}

fn build_damaged_error(record: &KeyValue) -> StoreError {
    StoreError::misconfigured(
        "damaged_data",
        format!(
            "the store is damaged: hallpass did not write the key {:?}",
            String::from_utf8_lossy(&record.key)
        ),
    )
    .with_remediation("use another namespace")
}

#[test]
fn a_queue_with_a_duplicate_ticket_is_rejected() {
    let stored_ticket = StoredTicket {
        ticket: TicketRef {
            lease: LeaseId(1),
            id: hallpass_core::protocol::TicketId(1),
        },
        rule: AdmissionRule {
            class: 0,
            weight: 1,
            limit: 1,
        },
        request_count: 1,
        token: 0,
        since: 0,
        fixed_lease: None,
        payload: None,
    };
    let read = |count| {
        let tickets = vec![stored_ticket.clone(); count];
        let value = encode(&StoredQueue {
            last_token: 1,
            tickets,
        });
        StoredQueue::decode(&KeyValue {
            value,
            ..KeyValue::default()
        })
    };
    assert!(read(1).is_ok() && read(2).is_err());
}
