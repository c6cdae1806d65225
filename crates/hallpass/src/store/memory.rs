//! The store in this process's memory.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime;

use super::engine::{Backend, EngineStore, ListenerRegistry, MemoryTables, Tables};
use super::{
    Diagnostics, Finding, GrantNotification, Level, PushListener, Store, StoreConnection,
    StoreError,
};
use crate::clock::Clock;

/// Returns the store that all `memory:` clients of `namespace` on this runtime share. Each test has
/// its own runtime and clock, so parallel tests are isolated.
pub(crate) fn get_or_create_for_runtime(namespace: &str) -> Arc<dyn Store> {
    type Stores = HashMap<(runtime::Id, String), Weak<MemoryBackend>>;
    static STORES: LazyLock<Mutex<Stores>> = LazyLock::new(Mutex::default);
    let mut stores = STORES.lock();
    stores.retain(|_, store| store.strong_count() > 0);
    let key = (runtime::Handle::current().id(), namespace.into());
    let registered = stores.entry(key).or_default();
    let store = registered.upgrade().map(MemoryStore).unwrap_or_else(|| {
        let clock = Clock::of_current_runtime();
        let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        MemoryStore::new(move || started_at + Duration::from_nanos(clock.now().0))
    });
    *registered = Arc::downgrade(&store.0);
    Arc::new(store)
}

/// One namespace in memory. Its clones share it.
#[derive(Clone)]
pub struct MemoryStore(Arc<MemoryBackend>);

struct MemoryBackend {
    clock: Box<dyn Fn() -> Duration + Send + Sync>,
    tables: Mutex<MemoryTables>,
    listeners: ListenerRegistry,
}

impl MemoryStore {
    /// `clock` returns the time since the Unix epoch, and must never decrease.
    pub fn new(clock: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self(Arc::new(MemoryBackend {
            clock: Box::new(clock),
            tables: Mutex::default(),
            listeners: ListenerRegistry::default(),
        }))
    }

    /// Deletes all data, as a flush does on a server.
    pub fn lose_data(&self) {
        *self.0.tables.lock() = MemoryTables::after_data_loss();
    }

    /// The number of stored queues and tickets.
    pub fn record_count(&self) -> usize {
        self.0.tables.lock().record_count()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn diagnose(&self, diagnostics: &mut Diagnostics) -> Result<(), Finding> {
        diagnostics.record(Finding::problem(
            "topology",
            Level::Warning,
            "these locks exist in one runtime of one process, and exclude nothing outside it",
            "outside tests, use local for one host or redis://HOST for many",
        ));
        if let Ok(Some(header)) = self.0.tables.lock().get_header() {
            diagnostics.check_namespace(header.max_lease, None);
        }
        Ok(())
    }

    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError> {
        EngineStore::from_shared(Arc::clone(&self.0))
            .connect(listener)
            .await
    }
}

impl Backend for MemoryBackend {
    type Tables<'a> = MemoryTables;

    async fn transact<R: Send>(
        &self,
        body: impl Fn(&mut Self::Tables<'_>, Duration) -> Result<R, StoreError> + Send + Sync,
    ) -> Result<R, StoreError> {
        let mut tables = self.tables.lock();
        body(&mut tables, (self.clock)())
    }

    async fn subscribe(&self, listener: Option<PushListener>) -> Result<u64, StoreError> {
        Ok(self.listeners.subscribe(listener))
    }

    fn unsubscribe(&self, address: u64) {
        self.listeners.unsubscribe(address);
    }

    fn notify(&self, address: u64, notifications: Vec<GrantNotification>) {
        self.listeners.notify(address, notifications);
    }
}
