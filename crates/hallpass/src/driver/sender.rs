//! The task that sends a client's batches over one connection, and reconnects.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use fastrand::Rng;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Notify;

use super::backoff::Backoff;
use super::in_flight::InFlightCalls;
use super::lease_keeper::end_lease_on_error;
use super::redisson::{EntryBatch, RedissonBridge};
use super::roles::Role;
use super::state::State;
use super::{Driver, Lease};
use crate::store::timeout::{KEEPALIVE_INTERVAL, MAX_IDLE_TIME};
use crate::store::timeout::{with_call_timeout, with_connect_timeout};
use crate::store::{Batch, GrantNotification, Outcome, PushEvent};
use crate::store::{StoreConnection, StoreError, StoreErrorKind as Kind};
use crate::telemetry::events::{self, StoreCall};

/// A store connection whose notifications go to the client.
pub(super) struct SenderConnection {
    inner: Arc<dyn StoreConnection>,
    disconnected: Arc<Notify>,
}

impl SenderConnection {
    pub async fn open(driver: &Arc<Driver>) -> Result<Self, StoreError> {
        let disconnected = Arc::new(Notify::new());
        let (weak_driver, signal) = (Arc::downgrade(driver), disconnected.clone());
        let listener = Arc::new(move |event| match (event, weak_driver.upgrade()) {
            (PushEvent::Granted(notifications), Some(driver)) => {
                apply_notifications(&driver, &notifications);
            }
            _ => signal.notify_one(),
        });
        let result = with_connect_timeout(driver.store.connect(Some(listener))).await;
        let inner = result.inspect_err(|_| driver.report(events::count_connect_failure))?;
        Ok(Self {
            inner,
            disconnected,
        })
    }

    pub fn store_connection(&self) -> &dyn StoreConnection {
        &*self.inner
    }
}

/// A notification with the token 0 announces a revocation.
fn apply_notifications(driver: &Driver, notifications: &[GrantNotification]) {
    if driver.is_inherited() {
        return;
    }
    if notifications.iter().any(|it| it.token == 0) {
        driver.signals.revocation_pending.notify_one();
    }
    let grants = notifications.iter().filter(|it| it.token != 0);
    driver.update(|state| grants.for_each(|it| state.core().on_notification(*it)));
}

/// One call to make.
enum Work {
    Batch {
        generation: u64,
        lease: Arc<Lease>,
        batch: Batch,
    },
    Entries(EntryBatch),
    EndLease(Arc<Lease>),
}

pub(super) struct Sender {
    driver: Arc<Driver>,
    role: Role,
    backoff: Backoff,
    /// Whether a call or a connection attempt has failed since the last successful batch.
    has_failed: bool,
}

impl Sender {
    pub fn new(driver: Arc<Driver>, role: Role, rng: Rng) -> Self {
        Self {
            driver,
            role,
            backoff: Backoff::for_reconnects(rng),
            has_failed: false,
        }
    }

    /// Never returns. Without `first_connection`, it connects when there is work.
    pub async fn run(mut self, mut first_connection: Option<SenderConnection>) {
        loop {
            let connection = match first_connection.take() {
                Some(connection) => Ok(connection),
                None => self.connect_when_needed().await,
            };
            match connection {
                Ok(connection) => {
                    let error = self.send_until_error(&connection).await;
                    self.on_call_error(error);
                }
                Err(error) => self.requeue_work(Some(error)),
            }
            if std::mem::replace(&mut self.has_failed, true) {
                tokio::time::sleep(self.backoff.next_delay()).await;
            }
        }
    }

    async fn connect_when_needed(&self) -> Result<SenderConnection, StoreError> {
        self.wait_for_work(|_| Some(())).await;
        SenderConnection::open(&self.driver).await
    }

    async fn send_until_error(&mut self, connection: &SenderConnection) -> StoreError {
        let (driver, store) = (self.driver.clone(), connection.store_connection());
        let entry_connection = driver.redisson.as_ref().map(RedissonBridge::connect);
        let (mut batches, mut batches_generation) = (InFlightCalls::new(), 0);
        let mut entry_calls = FuturesUnordered::new();
        let mut disconnected = pin!(connection.disconnected.notified());
        let mut keepalive = pin!(keep_alive(&driver, store));
        loop {
            tokio::select! {
                biased;
                // Sending comes first, so the store works while the next response is applied.
                work = self.wait_for_work(take_work) => match work {
                    Work::Batch { generation, lease, batch } => {
                        if std::mem::replace(&mut batches_generation, generation) != generation {
                            batches.clear();
                        }
                        batches.push(send_batch(&driver, self.role, store, lease, batch));
                    }
                    Work::Entries(batch) => {
                        let connection = entry_connection.as_deref();
                        entry_calls.extend(connection.map(|it| batch.send(&driver, it)));
                    }
                    Work::EndLease(lease) => {
                        match with_call_timeout(store.end(lease.epoch(), lease.id())).await {
                            Ok(()) => driver.finish_closing(Ok(())),
                            Err(error) => return error,
                        }
                    }
                },
                response = batches.next_response() => {
                    let apply = |(lease, result): (Arc<Lease>, _)| {
                        self.apply_response(batches_generation, &lease, result)
                    };
                    match response.and_then(apply) {
                        Err(error) => return error,
                        // Otherwise the first caller to run would get a batch of its own.
                        Ok(2..) => yield_to_callers().await,
                        Ok(_) => {}
                    }
                    // A store that responds at once would never make this task wait.
                    tokio::task::coop::consume_budget().await;
                }
                Some(caller_count) = entry_calls.next(), if !entry_calls.is_empty() => {
                    if caller_count >= 2 {
                        yield_to_callers().await;
                    }
                }
                () = &mut disconnected => {
                    let message = "the connection to the store was closed";
                    return StoreError::new(Kind::Disconnected, "connection_closed", message);
                }
                error = &mut keepalive => return error,
            }
        }
    }

    /// Returns the number of callers to wake, or the error that ends the connection.
    fn apply_response(
        &mut self,
        generation: u64,
        lease: &Lease,
        result: Result<Vec<Outcome>, StoreError>,
    ) -> Result<usize, StoreError> {
        self.driver.update(|state| {
            if state.senders().generation() != generation {
                return Ok(0);
            }
            state.senders().record_completed_call();
            match result {
                Ok(outcomes) => {
                    state.on_store_response();
                    state.core().on_response(outcomes);
                }
                Err(error) => apply_batch_error(&self.driver, state, lease, error)?,
            }
            if std::mem::take(&mut self.has_failed) {
                self.backoff.reset();
            }
            Ok(state.core().event_count())
        })
    }

    /// One broken connection fails no caller, because a new one may work at once. A timeout does,
    /// because the callers have already waited for it.
    fn on_call_error(&self, error: StoreError) {
        let error = match error.kind() {
            Kind::Unreachable => error.with_kind(Kind::Disconnected),
            _ => error,
        };
        if matches!(error.kind(), Kind::Disconnected | Kind::TimedOut) {
            self.driver.report(events::count_broken_connection);
        }
        let is_tolerated = match error.kind() {
            Kind::TimedOut => false,
            kind => !self.has_failed && (error.is_retryable() || *kind == Kind::OutOfOrder),
        };
        self.requeue_work((!is_tolerated).then_some(error));
    }

    fn requeue_work(&self, error: Option<StoreError>) {
        self.driver.update(|state| {
            if state.senders().active() == self.role {
                state.requeue_in_flight();
                if let Some(error) = error {
                    state.senders().record_completed_call();
                    state.on_store_error(error);
                }
            }
        });
    }

    /// Resolves once this sender is active, there is work, and `take` returns some.
    fn wait_for_work<T>(&self, take: impl Fn(&mut State) -> Option<T>) -> impl Future<Output = T> {
        std::future::poll_fn(move |cx| {
            let has_work =
                |state: &mut State| state.senders().may_send(self.role) && state.has_work();
            // Most polls find no work. They change nothing else, so they skip `update`.
            let mut state = self.driver.state.lock();
            if !has_work(&mut state) {
                state.senders().set_idle_waker(self.role, cx.waker());
                return Poll::Pending;
            }
            drop(state);
            self.driver.update(|state| {
                let work = has_work(state).then(|| take(state)).flatten();
                match work {
                    Some(_) => state.senders().clear_idle_waker(self.role),
                    None => state.senders().set_idle_waker(self.role, cx.waker()),
                }
                work.map_or(Poll::Pending, Poll::Ready)
            })
        })
    }
}

fn take_work(state: &mut State) -> Option<Work> {
    if let Some(batch) = state.take_entry_batch() {
        return Some(Work::Entries(batch));
    }
    match state.core().next_batch() {
        Some(batch) => Some(Work::Batch {
            generation: state.senders().generation(),
            lease: state.lease()?.clone(),
            batch,
        }),
        None if state.is_ready_to_end_lease() => Some(Work::EndLease(state.lease()?.clone())),
        None => None,
    }
}

async fn send_batch(
    driver: &Driver,
    role: Role,
    connection: &dyn StoreConnection,
    lease: Arc<Lease>,
    batch: Batch,
) -> (Arc<Lease>, Result<Vec<Outcome>, StoreError>) {
    let call = StoreCall::start();
    let result = connection.apply(lease.epoch(), &batch).await;
    if let Some(duration) = call.finish(&result) {
        (driver.reporter).report_from(role.task_group(), move || events::record_batch(duration));
    }
    (lease, result)
}

/// Returns `error` unless it concerns only some requests, or only the lease.
fn apply_batch_error(
    driver: &Driver,
    state: &mut State,
    lease: &Lease,
    error: StoreError,
) -> Result<(), StoreError> {
    if let Some(name) = error.rejected_name() {
        state.requeue_in_flight();
        state.on_name_rejected(name, error.clone());
    } else if *error.kind() == Kind::Full {
        state.requeue_in_flight();
        if !state.on_store_full(error.clone()) {
            return Err(error);
        }
    } else {
        let loss = end_lease_on_error(driver, lease, &error).ok_or(error)?;
        state.abandon_lease(loss);
    }
    Ok(())
}

/// Pings until that fails, or until a stall has left the connection idle for too long to be trusted.
async fn keep_alive(driver: &Driver, connection: &dyn StoreConnection) -> StoreError {
    if !driver.renews_lease {
        return std::future::pending().await;
    }
    loop {
        let idle_since = driver.now();
        tokio::time::sleep(KEEPALIVE_INTERVAL).await;
        let idle_time = driver.now() - idle_since;
        if idle_time > MAX_IDLE_TIME {
            let message = format!("the connection was idle for {idle_time:.1?}");
            return StoreError::new(Kind::Transient, "connection_idle", message);
        }
        if let Err(error) = with_call_timeout(connection.ping()).await {
            return error;
        }
    }
}

/// Moves this task to the back of the runtime's queue, without the system call of `yield_now`.
async fn yield_to_callers() {
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
