//! What the driver needs from the server on which Redisson keeps its locks.
//!
//! An *entry* is the record by which hallpass keeps Redisson's clients out of one name.

#![cfg_attr(
    not(feature = "redis"),
    allow(dead_code, reason = "only Redis has entries")
)]

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hallpass_core::Name;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::watch;

use super::{Diagnostics, Epoch, Finding, StoreError};

/// The Redis Cluster hash slot of a name, or 0 outside a Cluster. One script call can change only
/// entries with the same value.
pub(crate) type HashSlot = u16;

/// Reads and writes Redisson entries.
#[async_trait]
pub(crate) trait EntryStore: Send + Sync + 'static {
    fn get_hash_slot(&self, name: &Name) -> Result<HashSlot, StoreError>;

    /// The connection opens on first use, on the calling runtime. Use it within one epoch: after a
    /// failover, the old primary may accept writes that no Redisson client sees.
    fn connect(&self) -> Arc<dyn EntryConnection>;

    fn release_signals(&self) -> &ReleaseSignals;

    /// Starts or stops notifying [`release_signals`](Self::release_signals) of releases of `name`.
    async fn set_subscribed(
        &self,
        epoch: Epoch,
        name: &Name,
        is_subscribed: bool,
    ) -> Result<(), StoreError>;

    /// Continues the store's diagnostics. An `Err` ends them.
    async fn diagnose(&self, diagnostics: &mut Diagnostics) -> Result<(), Finding>;
}

#[async_trait]
pub(crate) trait EntryConnection: Send + Sync + 'static {
    /// Returns one outcome for each operation. Entries that it takes or renews last for `lease`.
    async fn apply(
        &self,
        hash_slot: HashSlot,
        lease: Duration,
        operations: &[(EntryOp, &EntrySet)],
    ) -> Vec<EntryOutcome>;
}

/// The entries of one hold in one hash slot.
pub(crate) struct EntrySet {
    /// The set's id within its client. It is never reused, so that a delayed operation cannot
    /// change a later entry.
    pub number: u64,
    pub hash_slot: HashSlot,
    pub locks: SmallVec<EntryLock, 1>,
    /// Whether Redisson may have issued tokens since the store issued this hold's.
    pub has_waited: bool,
}

/// One name of an [`EntrySet`].
pub(crate) struct EntryLock {
    pub name: Name,
    pub is_exclusive: bool,
    /// The fencing token of the store's grant.
    pub token: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EntryOp {
    /// Takes all entries of a set or none, but lets Redisson's waiters go first.
    Take,
    /// As `Take`, without regard to Redisson's waiters.
    TryTake,
    Renew,
    /// Makes exclusive entries shared.
    Share,
    Release,
}

impl EntryOp {
    pub fn is_take(self) -> bool {
        matches!(self, Self::Take | Self::TryTake)
    }
}

pub(crate) enum EntryOutcome {
    /// For each lock, a token to use if it is above the store's.
    Taken(SmallVec<u64, 1>),
    /// Redisson holds `name` for another `ttl`, unless it renews the lock.
    Busy {
        name: Name,
        ttl: Duration,
    },
    Done,
    /// An entry did not exist.
    Missing,
    Failed(StoreError),
}

/// One watch channel for each awaited name. It is notified when that name's Redisson lock is
/// released.
#[derive(Default)]
pub(crate) struct ReleaseSignals(Mutex<HashMap<Box<str>, watch::Sender<()>>>);

impl ReleaseSignals {
    pub fn notify(&self, name: &str) {
        let signal = self.0.lock().get(name).cloned();
        signal.iter().for_each(|it| it.send_replace(()));
    }

    pub fn subscribe(&self, name: &Name) -> watch::Receiver<()> {
        let mut signals = self.0.lock();
        signals.entry(name.as_str().into()).or_default().subscribe()
    }

    /// Removes the signal of `name` if it has no receiver, and returns whether it did.
    pub fn remove_if_unused(&self, name: &Name) -> bool {
        let mut signals = self.0.lock();
        let is_unused = (signals.get(name.as_str())).is_some_and(watch::Sender::is_closed);
        is_unused && signals.remove(name.as_str()).is_some()
    }
}
