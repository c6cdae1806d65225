//! Checks out pooled connections so that locks and the pool cannot deadlock.
//!
//! A transaction keeps its connection while it waits for a nested lock or for a second connection.
//! If all of them do, the holder that they wait for gets none. [`OverflowArbiter`] detects that,
//! and lets a waiter use an overflow connection, which has the pool's options and callbacks.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use hallpass_core::Name;
use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, PgPool, PgTransaction, Postgres, SqlSafeStr};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::Error;
use super::overflow::{OverflowArbiter, OverflowDecision, POLL_INTERVAL, POOL_TIMEOUT};

const OVERFLOW_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The pools that have a waiter or an open transaction, by the address of their options.
static POOLS: LazyLock<Mutex<HashMap<usize, Weak<PoolState>>>> = LazyLock::new(Mutex::default);

tokio::task_local! {
    /// The connections of the transactions that the running code is in.
    static ENCLOSING: Vec<(Arc<PoolState>, u64)>;
}

struct PoolState {
    /// Keeps the key in [`POOLS`] from being reused.
    pool: PgPool,
    /// One fewer than `max_connections`, so that a holder's direct use of the pool always proceeds.
    pool_permits: Arc<Semaphore>,
    arbiter: Mutex<OverflowArbiter<Arc<Notify>>>,
    /// Pools of one connection each.
    idle_overflow: Mutex<Vec<PgPool>>,
}

fn get_pool_key(pool: &PgPool) -> usize {
    std::ptr::from_ref(pool.options()).addr()
}

impl PoolState {
    fn get_or_create(pool: &PgPool) -> Arc<Self> {
        let mut pools = POOLS.lock();
        let entry = pools.entry(get_pool_key(pool)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let max_connections = pool.options().get_max_connections() as usize;
            let state = Arc::new(Self {
                pool: pool.clone(),
                pool_permits: Arc::new(Semaphore::new(max_connections.max(2) - 1)),
                arbiter: Mutex::new(OverflowArbiter::new(max_connections)),
                idle_overflow: Mutex::default(),
            });
            *entry = Arc::downgrade(&state);
            state
        })
    }

    /// Applies `change`, and wakes the waiter that may then use an overflow connection or must
    /// fail.
    fn update<T>(&self, change: impl FnOnce(&mut OverflowArbiter<Arc<Notify>>) -> T) -> T {
        let max_connections = self.pool.options().get_max_connections();
        let is_exhausted = self.pool.size() >= max_connections && self.pool.num_idle() == 0;
        let mut arbiter = self.arbiter.lock();
        let output = change(&mut arbiter);
        let selected = arbiter.select_waiter(Instant::now(), is_exhausted);
        drop(arbiter);
        selected.inspect(|it| it.notify_one());
        output
    }

    fn take_overflow_pool(&self) -> PgPool {
        let connect_options = (*self.pool.connect_options()).clone();
        let Some(overflow) = self.idle_overflow.lock().pop() else {
            let options = self.pool.options().clone();
            let options = options.max_connections(1).min_connections(0);
            let options = options.idle_timeout(OVERFLOW_IDLE_TIMEOUT);
            return options.connect_lazy_with(connect_options);
        };
        overflow.set_connect_options(connect_options);
        overflow
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        let mut pools = POOLS.lock();
        let key = get_pool_key(&self.pool);
        if pools.get(&key).is_some_and(|it| it.strong_count() == 0) {
            pools.remove(&key);
        }
        drop(pools);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            for overflow in self.idle_overflow.get_mut().drain(..) {
                runtime.spawn(async move { overflow.close().await });
            }
        }
    }
}

/// Accounts for one connection, from the start of the wait for it until its transaction has ended.
pub(super) struct Checkout {
    state: Arc<PoolState>,
    id: u64,
    pool_permit: Option<OwnedSemaphorePermit>,
    overflow: Option<PgPool>,
}

impl Checkout {
    /// The scope for the work of this connection's transaction.
    pub fn create_scope(&self) -> CheckoutScope {
        let mut enclosing = ENCLOSING.try_with(Clone::clone).unwrap_or_default();
        enclosing.push((self.state.clone(), self.id));
        CheckoutScope(enclosing)
    }

    async fn acquire(
        &mut self,
        decision_signal: &Notify,
    ) -> Result<PoolConnection<Postgres>, Error> {
        let (state, id) = (self.state.clone(), self.id);
        let acquire_pooled = || async {
            let permit = state.pool_permits.clone().acquire_owned().await;
            let permit = permit.map_err(|_| sqlx::Error::PoolClosed)?;
            state.update(|arbiter| arbiter.mark_in_pool_queue(id));
            Ok::<_, sqlx::Error>((state.pool.acquire().await?, permit))
        };
        let wait_for_decision = async {
            loop {
                if let Some(decision) = state.update(|arbiter| arbiter.get_decision(id)) {
                    return decision;
                }
                let _ = timeout(POLL_INTERVAL, decision_signal.notified()).await;
            }
        };
        let pooled = tokio::select! {
            biased;
            pooled = acquire_pooled() => pooled,
            decision = wait_for_decision => {
                if let OverflowDecision::Reject { blocked_count } = decision {
                    let max_connections = state.pool.options().get_max_connections();
                    return Err(Error::PoolExhausted { max_connections, blocked_count });
                }
                if state.pool.is_closed() {
                    return Err(sqlx::Error::PoolClosed.into());
                }
                let overflow = self.overflow.insert(state.take_overflow_pool());
                // The server may be at its connection limit, which sqlx retries.
                tokio::select! {
                    biased;
                    connection = overflow.acquire() => return Ok(connection?),
                    pooled = async {
                        sleep(POOL_TIMEOUT).await;
                        acquire_pooled().await
                    } => pooled,
                }
            }
        };
        let (connection, permit) = pooled?;
        (self.pool_permit, self.overflow) = (Some(permit), None);
        state.update(|arbiter| arbiter.mark_pooled(id));
        Ok(connection)
    }
}

/// The connections that are blocked while some work waits for a lock or for another connection.
pub(super) struct CheckoutScope(Vec<(Arc<PoolState>, u64)>);

impl CheckoutScope {
    pub fn enter<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        ENCLOSING.scope(self.0, work)
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        self.state.idle_overflow.lock().extend(self.overflow.take());
        self.state.update(|arbiter| arbiter.remove(self.id));
    }
}

/// Checks out a connection for a caller that holds `held_names`, and begins a transaction with
/// `statements`.
pub(super) async fn begin(
    pool: &PgPool,
    held_names: Vec<Name>,
    statements: String,
) -> Result<(PgTransaction<'static>, Checkout), Error> {
    let state = PoolState::get_or_create(pool);
    let decision_signal = Arc::new(Notify::new());
    let blocked = BlockedGuard::new(Vec::new);
    let is_nested = (blocked.checkouts.iter()).any(|(it, _)| Arc::ptr_eq(it, &state));
    let now = Instant::now();
    let id = state.update(|it| it.add_waiter(decision_signal.clone(), held_names, is_nested, now));
    let mut checkout = Checkout {
        state,
        id,
        pool_permit: None,
        overflow: None,
    };
    let acquired = timeout(
        pool.options().get_acquire_timeout(),
        checkout.acquire(&decision_signal),
    );
    let connection = acquired.await.map_err(|_| sqlx::Error::PoolTimedOut)??;
    drop(blocked);
    let statements = AssertSqlSafe(statements).into_sql_str();
    let tx = PgTransaction::begin(connection, Some(statements)).await?;
    Ok((tx, checkout))
}

/// Marks the connections of the enclosing transactions as blocked until it is dropped.
pub(crate) struct BlockedGuard {
    checkouts: Vec<(Arc<PoolState>, u64)>,
    awaited_names: Vec<Name>,
}

impl BlockedGuard {
    /// `get_awaited_names` is called only inside a transaction.
    pub fn new(get_awaited_names: impl FnOnce() -> Vec<Name>) -> Self {
        let checkouts = ENCLOSING.try_with(Clone::clone).unwrap_or_default();
        let awaited_names = match checkouts.is_empty() {
            true => Vec::new(),
            false => get_awaited_names(),
        };
        for (state, id) in &checkouts {
            state.update(|arbiter| arbiter.begin_wait(*id, &awaited_names));
        }
        Self {
            checkouts,
            awaited_names,
        }
    }
}

impl Drop for BlockedGuard {
    fn drop(&mut self) {
        for (state, id) in &self.checkouts {
            state.update(|arbiter| arbiter.end_wait(*id, &self.awaited_names));
        }
    }
}
