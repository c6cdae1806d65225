//! The interface between a client and a lock store.
//!
//! A program selects a built-in store with a URL, and needs nothing from this module. Use it to add
//! a store, or to wrap one. There are two ways to add one:
//!
//! - Implement [`engine::Backend`]: transactions over a few tables, a clock, and the delivery of
//!   notifications. [`engine::EngineStore`] supplies the queue logic, as in the example below.
//! - Implement [`Store`] and [`StoreConnection`], if the queue logic has to run on the server.
//!   [`protocol`] defines each operation, and [`engine::QueueEngine`] is the reference.
//!
//! # Contract
//!
//! A violation of rules 1 to 5 can grant one lock to two holders.
//!
//! 1. **Atomic calls.** All calls on a namespace, from every client, take effect in one total
//!    order. A call responds only after its effect is committed. A failed call may have been
//!    applied.
//! 2. **Leases never end early.** A lease lasts for at least `length`, counted from when the store
//!    executes `open` or `renew`, unless its owner ends it. An ended lease is never renewed, and
//!    its tickets end with it.
//! 3. **Data loss ends the epoch.** If a committed write may have been lost (a restart, a failover,
//!    a restored backup), calls with the old [`Epoch`] fail with [`StoreError::epoch_ended`]. The
//!    next `open` starts a new epoch, and a [`Quarantine`] of `max_lease` in which no lease starts.
//!    All clients of a namespace must have the same `max_lease`.
//! 4. **Tokens increase.** A grant's fencing token is above that of every earlier conflicting
//!    grant, in earlier epochs too, and above [`LeaseParams::token_floor`].
//! 5. **Batches apply once, in order.** A batch whose number is not above the lease's last one, or
//!    a [chained](Batch::chained) batch that skips a number, fails with
//!    [`StoreError::out_of_order`].
//! 6. **Queues are FIFO.** The first waiting ticket is granted as soon as its [`AdmissionRule`]
//!    admits it to the [`GrantedSet`].
//! 7. **Notifications are best effort.** They are sent after the commit. A lost one delays a waiter
//!    until its next poll.
//! 8. **Errors are classified.** [`StoreErrorKind::Unreachable`] lets `fail_open` run without the
//!    lock, so it must not describe a store that may be serving other clients.
//!
//! # Example
//!
//! ```
//! use std::sync::Mutex;
//! use std::time::{Duration, Instant, SystemTime};
//!
//! use hallpass::store::engine::{Backend, EngineStore, ListenerRegistry, MemoryTables};
//! use hallpass::store::{GrantNotification, PushListener, StoreError};
//!
//! struct ExampleBackend {
//!     tables: Mutex<MemoryTables>,
//!     listeners: ListenerRegistry,
//!     started_at: Instant,
//!     unix_time_at_start: Duration,
//! }
//!
//! impl Backend for ExampleBackend {
//!     type Tables<'a> = MemoryTables;
//!
//!     async fn transact<R: Send>(
//!         &self,
//!         body: impl Fn(&mut Self::Tables<'_>, Duration) -> Result<R, StoreError> + Send + Sync,
//!     ) -> Result<R, StoreError> {
//!         let mut tables = self.tables.lock().unwrap();
//!         body(&mut tables, self.unix_time_at_start + self.started_at.elapsed())
//!     }
//!
//!     async fn subscribe(&self, listener: Option<PushListener>) -> Result<u64, StoreError> {
//!         Ok(self.listeners.subscribe(listener))
//!     }
//!
//!     fn unsubscribe(&self, address: u64) {
//!         self.listeners.unsubscribe(address);
//!     }
//!
//!     fn notify(&self, address: u64, notifications: Vec<GrantNotification>) {
//!         self.listeners.notify(address, notifications);
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), hallpass::Error> {
//! let store = EngineStore::new(ExampleBackend {
//!     tables: Mutex::default(),
//!     listeners: ListenerRegistry::default(),
//!     started_at: Instant::now(),
//!     unix_time_at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap(),
//! });
//! let locks = hallpass::Locks::builder_with_store(store).connect().await?;
//! let guard = locks.lock("order:42").await?;
//! assert!(guard.is_held());
//! # Ok(())
//! # }
//! ```

pub mod diagnostics;
pub mod engine;
mod error;
#[cfg(feature = "etcd")]
pub(crate) mod etcd;
pub(crate) mod host_list;
pub mod inspect;
#[cfg(feature = "local")]
pub(crate) mod local;
pub mod memory;
#[cfg(feature = "redis")]
pub(crate) mod redis;
pub(crate) mod redisson;
pub(crate) mod timeout;
#[cfg(any(feature = "etcd", feature = "tls"))]
mod tls;

use std::sync::Arc;
use std::time::Duration;

/// The attribute that implementations of [`Store`] and [`StoreConnection`] need.
pub use async_trait::async_trait;
pub use diagnostics::{Diagnostics, Finding, Guarantee, Level};
pub use error::{Quarantine, QuarantineCause, StoreError, StoreErrorKind};
pub use hallpass_core::protocol::{Batch, GrantNotification, LeaseId, Outcome, Revocation};
pub use hallpass_core::{AdmissionRule, GrantedSet, protocol};
pub use inspect::{Filter, InspectQuery, InspectResult, QueueSegment, State};

/// The version of the stored format.
pub const FORMAT_VERSION: u32 = 1;

/// One namespace of a store.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Opens a connection. A lease's grant notifications go to the `listener` of the connection
    /// that opened it or sent its last batch.
    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError>;

    /// Checks the deployment for `hallpass doctor`, without changing locks, leases or the epoch.
    /// `Err` is a finding that prevents the remaining checks. The default connects and measures the
    /// latency.
    async fn diagnose(&self, diagnostics: &mut Diagnostics) -> Result<(), Finding> {
        let connection = diagnostics::run_check("connection", self.connect(None)).await?;
        diagnostics
            .check_latency(|| connection.inspect(&InspectQuery::State))
            .await
    }

    /// The maximum number of names in one request.
    fn max_names(&self) -> usize {
        hallpass_core::limits::MAX_NAMES
    }
}

/// A connection to a store. The caller applies the timeouts, and drops it after a call fails.
///
/// Calls should reach the store in the order in which they are first polled.
#[async_trait]
pub trait StoreConnection: Send + Sync + 'static {
    /// Makes one read-only round trip, so that no proxy closes the connection as idle. A store
    /// without a network connection keeps this default.
    async fn ping(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Starts a lease, and a new epoch first if the store may have lost data.
    async fn open(&self, params: &LeaseParams) -> Result<Epoch, StoreError>;

    /// Extends the lease to `length` from now, runs one sweep increment, and returns the lease's
    /// pending revocations.
    async fn renew(
        &self,
        epoch: Epoch,
        lease: LeaseId,
        length: Duration,
    ) -> Result<Renewal, StoreError>;

    /// Records `revocation` on `lease`, if that exists, and notifies its owner with the token 0.
    /// The caller needs no lease. A revocation is lost if the response of the renewal that returns
    /// it is lost.
    async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError>;

    /// Reads a bounded part of the namespace. The caller needs no lease, and no epoch is started.
    async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError>;

    /// Ends the lease now. It is not an error if the lease has already ended.
    async fn end(&self, epoch: Epoch, lease: LeaseId) -> Result<(), StoreError>;

    /// Applies a batch, and returns the outcomes of the operations that have one, in order.
    async fn apply(&self, epoch: Epoch, batch: &Batch) -> Result<Vec<Outcome>, StoreError>;
}

/// Receives a connection's push events. It must not block.
pub type PushListener = Arc<dyn Fn(PushEvent) + Send + Sync>;

/// An event that the store sends without a request.
#[derive(Clone, Debug)]
pub enum PushEvent {
    /// Tickets were granted.
    Granted(Vec<GrantNotification>),
    /// The connection failed, and notifications may have been lost.
    Disconnected,
}

/// Identifies a period in which a namespace lost no data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Epoch(pub u64);

/// The parameters of a new lease.
#[derive(Clone, Debug)]
pub struct LeaseParams {
    /// The new lease's random id. If the call starts an epoch, this is its id too.
    pub lease: LeaseId,
    /// The lease's duration.
    pub length: Duration,
    /// The longest lease of any client, and so the length of a quarantine.
    pub max_lease: Duration,
    /// The highest token that this client has seen. Later tokens must be above it.
    pub token_floor: u64,
    /// The encoded [`Owner`](hallpass_core::Owner): the host and process id of the client.
    pub owner: Vec<u8>,
}

/// The response to a renewal.
#[derive(Clone, Debug)]
pub struct Renewal {
    /// The result of the renewal's sweep increment.
    pub sweep: Sweep,
    /// The revocations recorded since the previous renewal.
    pub revocations: Vec<Revocation>,
}

/// The result of one increment of the sweep, which deletes expired leases and tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep {
    /// It found nothing that had expired.
    Complete,
    /// It deleted something, so more may remain. The client renews again soon.
    Incomplete,
}
