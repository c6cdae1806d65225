//! Needs a process of its own: it installs a faulty log subscriber, and saturates a core.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use hallpass::store::{Batch, Epoch, InspectQuery, InspectResult, LeaseId, LeaseParams, Outcome};
use hallpass::store::{PushListener, Renewal, Revocation};
use hallpass::store::{Store, StoreConnection, StoreError, async_trait};
use hallpass::{Error, Locks, Loss};
use hallpass_conformance::support::with_timeout;
use hallpass_test_support::{Proxy, RedisServer, TEST_TIMEOUT, wait_until};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

static REPORT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// On the library's threads, panics in the first call and blocks forever in later ones.
fn create_faulty_writer() -> std::io::Sink {
    let thread = std::thread::current();
    if thread.name().is_some_and(|it| it.starts_with("hallpass")) {
        assert!(REPORT_COUNT.fetch_add(1, SeqCst) > 0, "injected panic");
        loop {
            std::thread::park();
        }
    }
    std::io::sink()
}

#[tokio::test]
async fn a_subscriber_that_panics_or_blocks_stops_no_timer() {
    let subscriber = tracing_subscriber::fmt().with_writer(create_faulty_writer);
    subscriber.with_max_level(tracing::Level::WARN).init();
    let server = RedisServer::start();
    for _ in 0..2 {
        let builder = Locks::builder(server.url()).max_lease(Duration::from_secs(3));
        let locks = builder.connect().await.unwrap();
        let guard = locks.lock("lost").await.unwrap();
        server.freeze();
        guard.lost().await;
        server.thaw();
    }
    wait_until("the subscriber blocks", || REPORT_COUNT.load(SeqCst) >= 2);

    let locks = Locks::connect(server.url() + "?max_lease=3s")
        .await
        .unwrap();
    let guard = locks.lock("busy").await.unwrap();
    let result = locks.lock("busy").wait(Duration::from_secs(4)).await;
    assert!(matches!(result, Err(Error::Timeout(_))), "{result:?}");
    assert!(guard.is_held());
}

#[tokio::test]
async fn a_delayed_renewal_does_not_keep_an_abandoned_lock() {
    let server = RedisServer::start();
    let locks = Locks::connect(server.url()).await.unwrap();
    let guard = locks.lock("job").await.unwrap();
    server.freeze();
    guard.lost().await;
    drop(guard);
    server.thaw();

    // The renewal that was buffered during the freeze extends the lease by 10 s.
    let other = Locks::connect(server.url()).await.unwrap();
    let result = other.lock("job").wait(Duration::from_secs(6)).await;
    assert!(result.is_ok(), "{result:?}");
}

#[tokio::test]
async fn waiters_that_time_out_together_all_get_a_timeout() {
    let server = RedisServer::start();
    let holder = Locks::connect(server.url()).await.unwrap();
    let _guard = holder.lock("busy").await.unwrap();
    let locks = Locks::connect(server.url()).await.unwrap();
    let create_request = || locks.lock("busy").wait(Duration::from_secs(8));
    let waiters = (0..30_000).map(|_| tokio::spawn(create_request().into_future()));
    for result in join_all(waiters).await {
        let result = result.unwrap();
        assert!(matches!(result, Err(Error::Timeout(_))), "{result:?}");
    }
}

/// Panics when a sender records the duration of a store call.
struct PanickingRecorder(AtomicUsize);

impl Recorder for PanickingRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata) -> Counter {
        Counter::noop()
    }

    fn register_gauge(&self, _: &Key, _: &Metadata) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        if key.name() == "hallpass_store_call_seconds" {
            self.0.fetch_add(1, SeqCst);
            std::panic::resume_unwind(Box::new("injected panic"));
        }
        Histogram::noop()
    }
}

#[tokio::test]
async fn a_recorder_that_panics_stops_no_sender() {
    let recorder = PanickingRecorder(AtomicUsize::new(0));
    let _installed = metrics::set_default_local_recorder(&recorder);
    let server = RedisServer::start();
    let locks = Locks::connect(server.url()).await.unwrap();
    for _ in 0..3 {
        locks.lock("job").await.unwrap().release().await.unwrap();
    }
    assert!(recorder.0.load(SeqCst) > 1);
    assert!(locks.holders("job").await.unwrap().is_empty());
}

/// A store, or one of its connections, that panics in `apply` once `is_faulty` is set.
struct PanickingStore<T> {
    inner: T,
    is_faulty: Arc<AtomicBool>,
}

#[async_trait]
impl Store for PanickingStore<Arc<dyn Store>> {
    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError> {
        let (inner, is_faulty) = (self.inner.connect(listener).await?, self.is_faulty.clone());
        Ok(Arc::new(PanickingStore { inner, is_faulty }))
    }
}

#[async_trait]
impl StoreConnection for PanickingStore<Arc<dyn StoreConnection>> {
    async fn open(&self, params: &LeaseParams) -> Result<Epoch, StoreError> {
        self.inner.open(params).await
    }

    async fn renew(
        &self,
        epoch: Epoch,
        lease: LeaseId,
        length: Duration,
    ) -> Result<Renewal, StoreError> {
        self.inner.renew(epoch, lease, length).await
    }

    async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        self.inner.revoke(lease, revocation).await
    }

    async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        self.inner.inspect(query).await
    }

    async fn end(&self, epoch: Epoch, lease: LeaseId) -> Result<(), StoreError> {
        self.inner.end(epoch, lease).await
    }

    async fn apply(&self, epoch: Epoch, batch: &Batch) -> Result<Vec<Outcome>, StoreError> {
        assert!(!self.is_faulty.load(SeqCst), "injected panic");
        self.inner.apply(epoch, batch).await
    }
}

#[tokio::test]
async fn a_panic_in_the_sender_fails_the_callers_and_frees_the_locks() {
    let server = RedisServer::start();
    let inner = Locks::builder(server.url()).store().unwrap();
    let is_faulty = Arc::<AtomicBool>::default();
    let store = PanickingStore {
        inner,
        is_faulty: is_faulty.clone(),
    };
    let locks = Locks::builder_with_store(store).connect().await.unwrap();
    let guard = locks.lock("held").await.unwrap();

    is_faulty.store(true, SeqCst);
    let waiter = locks.lock("other").wait_forever().into_future();
    let calls = async { tokio::join!(guard.lost(), waiter, locks.holders("held")) };
    let (loss, acquired, holders) = with_timeout(calls).await;
    assert_eq!(loss, Loss::Closed);
    assert!(matches!(acquired, Err(Error::Closed)), "{acquired:?}");
    assert!(holders.is_err());

    let other = Locks::connect(server.url()).await.unwrap();
    let result = other.lock("held").await;
    assert!(result.is_ok(), "{result:?}");
}

#[tokio::test]
async fn closing_fails_a_query_that_has_no_response() {
    let server = RedisServer::start();
    let locks = Locks::connect(server.url()).await.unwrap();
    server.freeze();
    let calls = async { tokio::join!(biased; locks.holders("job"), locks.close()) };
    let (holders, closed) = with_timeout(calls).await;
    assert!(holders.is_err() && closed.is_err());
}

#[tokio::test]
async fn closing_waits_for_releases_that_take_longer_than_a_call_timeout() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.port());
    let locks = Locks::connect(proxy.url()).await.unwrap();
    let requests = (0..6000).map(|index| locks.lock(index.to_string()).into_future());
    let guards = try_join_all(requests).await.unwrap();
    // At most 512 releases are in flight, so they take 12 round trips.
    proxy.delay_replies(Duration::from_millis(250));
    drop(guards);
    locks.close().await.unwrap();
}

/// The runtime runs just after the standby sender has taken over, and before it has connected.
#[test]
fn requests_complete_on_a_runtime_that_stalls_repeatedly() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.port());
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    let locks = runtime.block_on(Locks::connect(proxy.url())).unwrap();
    proxy.delay_replies(Duration::from_millis(15));
    let task = runtime.spawn(async move {
        for _ in 0..3 {
            locks.lock("job").await?.release().await?;
        }
        Ok::<_, Error>(())
    });
    let started_at = Instant::now();
    while !task.is_finished() {
        assert!(started_at.elapsed() < TEST_TIMEOUT);
        runtime.block_on(tokio::task::yield_now());
        std::thread::sleep(Duration::from_millis(230));
    }
    task.now_or_never().unwrap().unwrap().unwrap();
}
