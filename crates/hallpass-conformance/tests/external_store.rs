//! A store that uses only hallpass's public API passes the suite and the differential test.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use hallpass::store::engine::{Backend, EngineStore, ListenerRegistry};
use hallpass::store::engine::{
    HeaderRecord, LeaseRecord, QueueRecord, SweepTarget, Tables, TicketRecord,
};
use hallpass::store::memory::MemoryStore;
use hallpass::store::protocol::{Key, TicketRef};
use hallpass::store::{GrantNotification, LeaseId, PushListener, StoreError};
use hallpass::{Builder, Locks, Name};
use hallpass_conformance::Fixture;
use hallpass_conformance::differential::{Config, compare_stores};

#[derive(Default)]
struct MapTables {
    header: Option<HeaderRecord>,
    leases: BTreeMap<LeaseId, LeaseRecord>,
    queues: BTreeMap<Key, QueueRecord>,
    tickets: BTreeMap<TicketRef, TicketRecord>,
    sweep_cursor: Option<Key>,
}

fn put_row<K: Ord, V>(
    table: &mut BTreeMap<K, V>,
    key: K,
    row: Option<V>,
) -> Result<(), StoreError> {
    match row {
        Some(row) => table.insert(key, row),
        None => table.remove(&key),
    };
    Ok(())
}

impl Tables for MapTables {
    fn get_header(&mut self) -> Result<Option<HeaderRecord>, StoreError> {
        Ok(self.header.clone())
    }

    fn put_header(&mut self, header: HeaderRecord) -> Result<(), StoreError> {
        self.header = Some(header);
        Ok(())
    }

    fn get_lease(&mut self, id: LeaseId) -> Result<Option<LeaseRecord>, StoreError> {
        Ok(self.leases.get(&id).cloned())
    }

    fn put_lease(&mut self, id: LeaseId, lease: Option<LeaseRecord>) -> Result<(), StoreError> {
        put_row(&mut self.leases, id, lease)
    }

    fn get_queue(&mut self, key: &Key) -> Result<Option<QueueRecord>, StoreError> {
        Ok(self.queues.get(key).cloned())
    }

    fn put_queue(&mut self, key: &Key, queue: Option<QueueRecord>) -> Result<(), StoreError> {
        put_row(&mut self.queues, key.clone(), queue)
    }

    fn name_count(&mut self) -> Result<u64, StoreError> {
        Ok(self
            .queues
            .keys()
            .filter(|key| matches!(key, Key::Lock(_)))
            .count() as u64)
    }

    fn queues_after(
        &mut self,
        name: Option<&Name>,
        count: usize,
    ) -> Result<Vec<(Name, QueueRecord)>, StoreError> {
        let start = name.cloned().map(Key::Lock).map_or(Unbounded, Excluded);
        let locks = self
            .queues
            .range((start, Unbounded))
            .filter_map(|(key, queue)| match key {
                Key::Lock(name) => Some((name.clone(), queue.clone())),
                Key::WaitForEdges(_) => None,
            });
        Ok(locks.take(count).collect())
    }

    fn get_ticket(&mut self, id: TicketRef) -> Result<Option<TicketRecord>, StoreError> {
        Ok(self.tickets.get(&id).cloned())
    }

    fn put_ticket(
        &mut self,
        id: TicketRef,
        ticket: Option<TicketRecord>,
    ) -> Result<(), StoreError> {
        put_row(&mut self.tickets, id, ticket)
    }

    fn next_to_sweep(&mut self, count: usize) -> Result<Vec<SweepTarget>, StoreError> {
        let start = self.sweep_cursor.take().map_or(Unbounded, Excluded);
        let queues = self.queues.range((start, Unbounded)).take(count);
        let keys: Vec<_> = queues.map(|(key, _)| key.clone()).collect();
        self.sweep_cursor = keys.last().filter(|_| keys.len() == count).cloned();
        let leases = self.leases.keys().copied().map(SweepTarget::Lease);
        Ok(keys
            .into_iter()
            .map(SweepTarget::Queue)
            .chain(leases)
            .collect())
    }

    /// The tables and all their clients are in one process, so no holder outlives the data.
    fn may_have_lost_data(&mut self) -> Result<bool, StoreError> {
        Ok(false)
    }
}

/// Unlike `memory:`, it suspends in every transaction, as a backend with I/O does.
struct MapBackend {
    tables: Mutex<MapTables>,
    listeners: ListenerRegistry,
    started_at: Instant,
    unix_time_at_start: Duration,
}

impl Backend for MapBackend {
    type Tables<'a> = MapTables;

    async fn transact<R: Send>(
        &self,
        body: impl Fn(&mut Self::Tables<'_>, Duration) -> Result<R, StoreError> + Send + Sync,
    ) -> Result<R, StoreError> {
        tokio::task::yield_now().await;
        let mut tables = self.tables.lock().unwrap();
        body(
            &mut tables,
            self.unix_time_at_start + self.started_at.elapsed(),
        )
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

fn create_store() -> EngineStore<MapBackend> {
    EngineStore::new(MapBackend {
        tables: Mutex::default(),
        listeners: ListenerRegistry::default(),
        started_at: Instant::now(),
        unix_time_at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap(),
    })
}

/// One store for each namespace.
#[derive(Default)]
struct MapFixture(Mutex<HashMap<String, EngineStore<MapBackend>>>);

impl Fixture for MapFixture {
    fn builder(&self) -> Builder {
        self.builder_for_namespace("default")
    }

    fn builder_for_namespace(&self, namespace: &str) -> Builder {
        let mut stores = self.0.lock().unwrap();
        let store = stores.entry(namespace.into()).or_insert_with(create_store);
        Locks::builder_with_store(store.clone())
    }
}

hallpass_conformance::test_stores! {
    single_process: [external: MapFixture::default],
    multi_process: [],
}

#[tokio::test]
async fn external_store_matches_the_memory_store() {
    let start = Instant::now();
    let reference = MemoryStore::new(move || start.elapsed());
    let config = Config {
        seed: 0,
        step_count: 400,
        max_lease: Duration::from_secs(600),
    };
    compare_stores(&reference, &create_store(), config).await;
}
