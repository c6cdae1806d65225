//! The bridge that shares locks with Redisson, if the URL has `redisson=true`.
//!
//! After the store's grant, a request also takes an entry for each name, where Redisson looks for
//! one. Order, nesting and deadlocks stay with the core. The client's sender sends the entry
//! operations, its renewer renews the entries, and they are released when the core ends the request.

mod outbox;
mod renewal;
mod request;
mod subscriptions;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use hallpass_core::RequestId;
use parking_lot::Mutex;
use smallvec::SmallVec;

pub(super) use self::outbox::{EntryBatch, EntryOutbox, PendingEntryReleases};
use self::renewal::EntryRenewer;
pub(super) use self::renewal::RenewalRound;
pub(crate) use self::request::{EntryAcquisition, EntryAcquisitionOutcome};
use self::subscriptions::Subscriptions;
use super::Lease;
use crate::store::LeaseId;
use crate::store::redisson::{EntryConnection, EntrySet, EntryStore};

/// Keeps one call to a few milliseconds.
const MAX_OPERATIONS_PER_CALL: usize = 256;

/// The entries of each request that has requested them and has not ended. It has a lock of its
/// own, because the renewer does not lock the client's state.
type EntryTable =
    Mutex<HashMap<RequestId, SmallVec<Arc<HeldEntries>, 1>, foldhash::fast::FixedState>>;

/// An [`EntrySet`] with what the client knows of it.
struct HeldEntries {
    set: EntrySet,
    /// The entry lease: the entries have a TTL of their own. It has the id and the epoch of the
    /// client's lease.
    lease: Arc<Lease>,
    /// Whether the server has confirmed taking them. Cleared when their loss is reported.
    is_taken: AtomicBool,
    /// Whether they were released, or found busy, so that only a release may still be sent.
    is_released: AtomicBool,
}

pub(super) struct RedissonBridge {
    store: Arc<dyn EntryStore>,
    table: Arc<EntryTable>,
    subscriptions: Subscriptions,
    next_set_number: AtomicU64,
}

impl RedissonBridge {
    pub fn new(store: Arc<dyn EntryStore>) -> Self {
        Self {
            subscriptions: Subscriptions::new(store.clone()),
            store,
            table: Arc::default(),
            next_set_number: AtomicU64::new(0),
        }
    }

    pub fn connect(&self) -> Arc<dyn EntryConnection> {
        self.store.connect()
    }

    pub fn create_outbox(&self) -> EntryOutbox {
        EntryOutbox::new(self.table.clone())
    }

    pub fn create_renewer(&self, lease_id: LeaseId) -> EntryRenewer<'_> {
        EntryRenewer::new(&self.table, self.connect(), lease_id)
    }

    /// The task that subscribes to Redisson's releases. Call this once.
    pub fn run_subscriptions(&self) -> impl Future<Output = ()> + use<> {
        self.subscriptions.run()
    }
}
