//! Clients, a store and a clock that the test advances explicitly.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::FutureExt;
use hallpass::store::memory::MemoryStore;
use hallpass::store::{
    Epoch, InspectQuery, LeaseId, LeaseParams, PushEvent, Revocation, Store, StoreConnection,
};
use hallpass_core::protocol::{Batch, Op};
use hallpass_core::{Client, ClientEvent, LeaseTiming, MonotonicTime, Name, Owner};

const LEASE: Duration = Duration::from_secs(1);

pub struct TestClient {
    pub client: Client<String>,
    /// Whether it sends no batches.
    pub stalled: bool,
    pub drops_notifications: bool,
    pub crashed: bool,
    pub drops_response: bool,
    pub delays_move_to_head: bool,
    pub call_count: usize,
    /// A batch that was sent and has not arrived.
    pub in_flight_batch: Option<Batch>,
    connection: Arc<dyn StoreConnection>,
    push_events: mpsc::Receiver<PushEvent>,
    epoch: Epoch,
    lease: LeaseId,
}

pub struct TestContext {
    pub store: MemoryStore,
    pub events: Vec<(String, ClientEvent)>,
    clock_nanos: Arc<AtomicU64>,
    clients: BTreeMap<String, TestClient>,
}

fn poll_once<T>(call: impl Future<Output = T>) -> T {
    call.now_or_never().expect("the memory store never waits")
}

impl TestContext {
    pub fn new() -> Self {
        let clock_nanos = Arc::new(AtomicU64::new(0));
        let clock = clock_nanos.clone();
        Self {
            store: MemoryStore::new(move || Duration::from_nanos(clock.load(Relaxed))),
            events: Vec::new(),
            clock_nanos,
            clients: BTreeMap::new(),
        }
    }

    /// Returns the client with this `name`, and connects it on first use.
    pub fn get_client(&mut self, name: &str) -> &mut TestClient {
        let lease = LeaseId(self.clients.len() as u64 + 1);
        self.clients.entry(name.into()).or_insert_with(|| {
            let (sender, push_events) = mpsc::channel();
            let listener = Arc::new(move |event| _ = sender.send(event));
            let connection = poll_once(self.store.connect(Some(listener))).unwrap();
            let host = name.into();
            let lease_params = LeaseParams {
                lease,
                length: LEASE,
                max_lease: LEASE,
                token_floor: 0,
                owner: Owner { host, pid: 1 }.encode(),
            };
            let mut client = Client::default();
            client.tick(MonotonicTime(self.clock_nanos.load(Relaxed)));
            client.on_lease_opened(lease);
            TestClient {
                client,
                stalled: false,
                drops_notifications: false,
                crashed: false,
                drops_response: false,
                delays_move_to_head: false,
                call_count: 0,
                in_flight_batch: None,
                epoch: poll_once(connection.open(&lease_params)).unwrap(),
                connection,
                push_events,
                lease,
            }
        })
    }

    /// Sends batches round-robin until no client has any.
    pub fn run_until_idle(&mut self) {
        loop {
            let mut made_progress = false;
            for test_client in self
                .clients
                .values_mut()
                .filter(|test_client| !test_client.crashed)
            {
                made_progress |= test_client.run_step();
                self.events.extend(test_client.client.drain_events());
            }
            if !made_progress {
                return;
            }
        }
    }

    /// Revokes each granted ticket of `name`.
    pub fn revoke(&self, name: Name) {
        let connection = poll_once(self.store.connect(None)).unwrap();
        let result =
            poll_once(connection.inspect(&InspectQuery::Name { name, from: None })).unwrap();
        let tickets = result.segments.into_iter().flat_map(|it| it.tickets);
        for info in tickets.filter(|info| info.token != 0) {
            let (ticket, token) = (info.ticket.id, info.token);
            poll_once(connection.revoke(info.ticket.lease, Revocation { ticket, token })).unwrap();
        }
    }

    pub fn sleep(&mut self, duration: Duration) {
        for _ in 0..duration.as_millis() {
            let now = MonotonicTime(self.clock_nanos.fetch_add(1_000_000, Relaxed) + 1_000_000);
            for test_client in self
                .clients
                .values_mut()
                .filter(|test_client| !test_client.crashed)
            {
                test_client.client.tick(now);
                if now.0.is_multiple_of(200_000_000) {
                    let renewal = poll_once(test_client.connection.renew(
                        test_client.epoch,
                        test_client.lease,
                        LEASE,
                    ));
                    for revocation in renewal.unwrap().revocations {
                        test_client.client.revoke(
                            revocation,
                            LeaseTiming {
                                lease_length: LEASE,
                            },
                        );
                    }
                }
            }
            self.run_until_idle();
        }
    }
}

impl TestClient {
    fn run_step(&mut self) -> bool {
        let events: Vec<_> = self
            .push_events
            .try_iter()
            .filter(|_| !self.drops_notifications)
            .collect();
        for event in &events {
            if let PushEvent::Granted(notifications) = event {
                notifications
                    .iter()
                    .for_each(|notification| self.client.on_notification(*notification));
            }
        }
        let next = || {
            self.in_flight_batch
                .take()
                .or_else(|| self.client.next_batch())
        };
        let Some(batch) = (!self.stalled).then(next).flatten() else {
            return !events.is_empty();
        };
        if self.delays_move_to_head
            && batch
                .ops
                .iter()
                .any(|op| matches!(op, Op::MoveToHead { .. }))
        {
            (self.delays_move_to_head, self.stalled) = (false, true);
            self.in_flight_batch = Some(batch);
            return true;
        }
        self.call_count += 1;
        let outcomes = poll_once(self.connection.apply(self.epoch, &batch)).unwrap();
        match std::mem::take(&mut self.drops_response) {
            true => self.client.on_connection_lost(),
            false => self.client.on_response(outcomes),
        }
        true
    }
}
