//! Implements [`Store`] for any [`Backend`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{QueueEngine, Tables};
use crate::store::{
    Batch, Epoch, GrantNotification, InspectQuery, InspectResult, LeaseId, LeaseParams, Outcome,
    PushEvent, PushListener, Renewal, Revocation, Store, StoreConnection, StoreError,
    StoreErrorKind,
};

/// The storage, clock and notification delivery of one namespace. The [`store`](crate::store)
/// module has the contract and an example.
pub trait Backend: Send + Sync + 'static {
    /// The namespace's records within one transaction.
    type Tables<'a>: Tables;

    /// Runs `body` in a serializable transaction, and commits if it returns `Ok`. After a conflict,
    /// the backend may run `body` again on fresh tables.
    ///
    /// On `Err`, the backend must roll back, unless its tables never fail: the engine rejects a
    /// call before its first write. The future may be dropped at any point.
    ///
    /// The second argument of `body` is the time since the Unix epoch, read inside the transaction
    /// from one clock for all clients. It must never decrease or jump forward.
    fn transact<R: Send>(
        &self,
        body: impl Fn(&mut Self::Tables<'_>, Duration) -> Result<R, StoreError> + Send + Sync,
    ) -> impl Future<Output = Result<R, StoreError>> + Send;

    /// Returns an *address*, which is an id that no other connection to the namespace has, and
    /// delivers the notifications for that address to `listener`.
    fn subscribe(
        &self,
        listener: Option<PushListener>,
    ) -> impl Future<Output = Result<u64, StoreError>> + Send;

    /// Drops the listener of `address`, whose connection has closed.
    fn unsubscribe(&self, address: u64);

    /// Sends `notifications` to the listener of `address`, which may be in another process. It must
    /// not block, and may drop them.
    fn notify(&self, address: u64, notifications: Vec<GrantNotification>);
}

/// A [`Store`] that runs each call as one [`QueueEngine`] transaction on a [`Backend`].
#[derive(Debug)]
pub struct EngineStore<B>(Arc<B>);

impl<B: Backend> EngineStore<B> {
    /// Creates a store on `backend`.
    pub fn new(backend: B) -> Self {
        Self(Arc::new(backend))
    }

    /// Creates a store on a backend that has other owners too.
    pub fn from_shared(backend: Arc<B>) -> Self {
        Self(backend)
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        &self.0
    }
}

impl<B> Clone for EngineStore<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

#[async_trait]
impl<B: Backend> Store for EngineStore<B> {
    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError> {
        Ok(Arc::new(EngineConnection {
            address: self.0.subscribe(listener).await?,
            backend: Arc::clone(&self.0),
            batch_order: tokio::sync::Mutex::default(),
        }))
    }
}

struct EngineConnection<B: Backend> {
    backend: Arc<B>,
    address: u64,
    /// Serializes `apply` and `end`. Renewals bypass it, so that a slow batch cannot delay them.
    batch_order: tokio::sync::Mutex<()>,
}

impl<B: Backend> EngineConnection<B> {
    /// Runs `call` in a transaction, then sends its notifications.
    async fn execute<R: Send>(
        &self,
        call: impl Fn(&mut QueueEngine<'_, B::Tables<'_>>) -> Result<R, StoreError> + Send + Sync,
    ) -> Result<R, StoreError> {
        let transaction = self.backend.transact(|tables, now| {
            let now = now.as_micros() as u64;
            let mut engine = QueueEngine::new(tables, now, now);
            match call(&mut engine) {
                Err(error) if !matches!(error.kind(), StoreErrorKind::Quarantined(_)) => Err(error),
                // The start of a quarantine is committed too.
                result => Ok((result, engine.notifications)),
            }
        });
        let (result, notifications) = transaction.await?;
        for group in notifications.chunk_by(|a, b| a.0 == b.0) {
            let address = group[0].0;
            self.backend
                .notify(address, group.iter().map(|it| it.1).collect());
        }
        result
    }

    /// Never yields when uncontended, so a call on a synchronous backend completes in one poll.
    async fn lock_batch_order(&self) -> tokio::sync::MutexGuard<'_, ()> {
        match self.batch_order.try_lock() {
            Ok(guard) => guard,
            Err(_) => self.batch_order.lock().await,
        }
    }
}

impl<B: Backend> Drop for EngineConnection<B> {
    fn drop(&mut self) {
        self.backend.unsubscribe(self.address);
    }
}

#[async_trait]
impl<B: Backend> StoreConnection for EngineConnection<B> {
    async fn ping(&self) -> Result<(), StoreError> {
        self.execute(|engine| engine.tables.get_header().map(drop))
            .await
    }

    async fn open(&self, params: &LeaseParams) -> Result<Epoch, StoreError> {
        self.execute(|engine| engine.open(params, self.address))
            .await
    }

    async fn renew(
        &self,
        epoch: Epoch,
        lease: LeaseId,
        length: Duration,
    ) -> Result<Renewal, StoreError> {
        self.execute(|engine| engine.renew(epoch, lease, length))
            .await
    }

    async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        self.execute(|engine| engine.revoke(lease, revocation))
            .await
    }

    async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        self.execute(|engine| engine.inspect(query)).await
    }

    async fn end(&self, _: Epoch, lease: LeaseId) -> Result<(), StoreError> {
        let _order = self.lock_batch_order().await;
        self.execute(|engine| engine.end(lease)).await
    }

    async fn apply(&self, epoch: Epoch, batch: &Batch) -> Result<Vec<Outcome>, StoreError> {
        let _order = self.lock_batch_order().await;
        self.execute(|engine| engine.apply(epoch, batch, self.address))
            .await
    }
}

/// Notification delivery for a [`Backend`] whose clients are all in this process.
#[derive(Default)]
pub struct ListenerRegistry(Mutex<Subscriptions>);

#[derive(Default)]
struct Subscriptions {
    last_address: u64,
    listeners: BTreeMap<u64, PushListener>,
}

impl ListenerRegistry {
    /// Allocates an address, and registers `listener` for it.
    pub fn subscribe(&self, listener: Option<PushListener>) -> u64 {
        let mut subscriptions = self.0.lock();
        subscriptions.last_address += 1;
        let address = subscriptions.last_address;
        subscriptions
            .listeners
            .extend(listener.map(|listener| (address, listener)));
        address
    }

    /// Drops the listener of `address`.
    pub fn unsubscribe(&self, address: u64) {
        let listener = self.0.lock().listeners.remove(&address);
        // Its destructor runs outside the mutex.
        drop(listener);
    }

    /// Calls the listener of `address`, if there is one.
    pub fn notify(&self, address: u64, notifications: Vec<GrantNotification>) {
        let listener = self.0.lock().listeners.get(&address).cloned();
        if let Some(listener) = listener {
            listener(PushEvent::Granted(notifications));
        }
    }
}
