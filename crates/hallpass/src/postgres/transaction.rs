//! A transaction under a lock: acquire, begin, fence, run the work, commit or roll back, release.

use std::borrow::Cow;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use sqlx::postgres::PgConnectOptions;
use sqlx::{PgConnection, PgPool, PgTransaction};

use super::completion::{OpenTransaction, release};
use super::pool::{self, Checkout};
use super::{Error, Fence, Options};
use crate::scope::{SCOPES, Scopes};
use crate::{Guard, Held, Loss, Request};

tokio::task_local! {
    /// The fences of the transactions that the running code is in. The options identify the pool.
    static ENCLOSING: Vec<(Arc<PgConnectOptions>, Arc<Fence>)>;
}

/// An open transaction under a lock. Run statements on `&mut **tx`, as with sqlx's own.
pub struct Transaction(Option<OpenTransaction>);

const OPEN_INVARIANT: &str = "the transaction is open while the work runs";

impl Request {
    /// Acquires the lock, runs `work` in a fenced transaction, commits if `work` returns `Ok` or
    /// else rolls back, and releases the lock. `Ok` means that the transaction was committed.
    ///
    /// If the lock is lost before the commit is sent, the transaction is rolled back and the error
    /// is [`Lost`](crate::Error::Lost). Requests that `work` makes are nested in this one.
    ///
    /// PostgreSQL ends the transaction if `work` sends no statement for a whole lease; see
    /// [`Options::idle_limit`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a commit that has started runs to completion, and any other
    /// transaction is rolled back. The lock is released afterwards.
    pub async fn transaction<T, E: From<Error>>(
        self,
        pool: &PgPool,
        work: impl AsyncFnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.transaction_with(pool, Options::default(), work).await
    }

    /// As [`transaction`](Self::transaction), with options.
    pub async fn transaction_with<T, E: From<Error>>(
        self,
        pool: &PgPool,
        options: Options,
        work: impl AsyncFnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let guard = self.acquire().await.map_err(Error::from)?;
        let held = guard.held().clone();
        let open = begin_under_lock(guard, pool, options).await?;

        let mut enclosing = ENCLOSING.try_with(Clone::clone).unwrap_or_default();
        enclosing.extend((open.fence.clone()).map(|fence| (pool.connect_options(), fence)));
        let scope = open.checkout.create_scope();
        let mut tx = Transaction(Some(open));
        let working = ENCLOSING.scope(enclosing, async { work(&mut tx).await });
        let working = scope.enter(working);
        let working = SCOPES.scope(Scopes::entering(&held), working);
        let output = held.until_grace_ends(working).await;

        let (Some(output), true) = (output, held.is_held()) else {
            // The rollback may be queued behind a long statement, so `Drop` runs it in the
            // background.
            return Err(to_lost_error(&held).into());
        };
        let open = tx.0.take().expect(OPEN_INVARIANT);
        match output {
            Ok(_) => open.commit().finish().await?,
            Err(_) => open.roll_back().finish().await,
        }
        output
    }
}

async fn begin_under_lock(
    guard: Guard,
    pool: &PgPool,
    options: Options,
) -> Result<OpenTransaction, Error> {
    let held = guard.held();
    let idle_limit = options.resolve_idle_limit(held);
    let fence = options.build_fence(held)?;
    let beginning = begin_with_checkout(pool, options, fence.as_ref());
    match held.until_grace_ends(beginning).await {
        Some(Ok((tx, checkout))) if held.is_held() => Ok(OpenTransaction {
            tx,
            checkout,
            guard,
            pool: pool.clone(),
            fence: fence.map(Arc::new),
            idle_limit,
            wait: options.wait,
        }),
        Some(Err(error)) => {
            release(guard).await;
            Err(error)
        }
        _ => Err(to_lost_error(held)),
    }
}

/// Begins a transaction that the caller drives, so its later waits are not tracked.
pub(super) async fn begin(
    pool: &PgPool,
    options: Options,
    fence: Option<&Fence>,
) -> Result<PgTransaction<'static>, Error> {
    Ok(begin_with_checkout(pool, options, fence).await?.0)
}

/// The fence is sent with `BEGIN`, so it costs no round trip and precedes every read.
async fn begin_with_checkout(
    pool: &PgPool,
    options: Options,
    fence: Option<&Fence>,
) -> Result<(PgTransaction<'static>, Checkout), Error> {
    let Some(fence) = fence else {
        return pool::begin(pool, Vec::new(), options.format_begin()).await;
    };
    let mut fence = Cow::Borrowed(fence);
    let enclosing = ENCLOSING.try_with(Clone::clone).unwrap_or_default();
    let own_options = pool.connect_options();
    for (_, outer) in enclosing
        .iter()
        .filter(|it| Arc::ptr_eq(&it.0, &own_options))
    {
        if let Some(name) = fence.find_conflict(outer) {
            return Err(Error::Nested(name.clone()));
        }
        fence.to_mut().share_slots_with(outer);
    }
    let statements = options.format_begin() + &fence.format_calls();
    match pool::begin(pool, fence.get_names(), statements).await {
        Err(Error::Database(error)) => Err(fence.convert_error(error)),
        begun => begun,
    }
}

fn to_lost_error(held: &Held) -> Error {
    crate::Error::Lost(held.get_loss().unwrap_or(Loss::Unrenewed)).into()
}

impl Transaction {
    /// The hold that this transaction runs under.
    pub fn held(&self) -> &Held {
        self.0.as_ref().expect(OPEN_INVARIANT).guard.held()
    }

    /// See [`Held::token`].
    pub fn token(&self) -> u64 {
        self.held().token()
    }
}

impl Deref for Transaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0.as_ref().expect(OPEN_INVARIANT).tx
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0.as_mut().expect(OPEN_INVARIANT).tx
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        drop(self.0.take().map(OpenTransaction::roll_back));
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(self.held()).finish()
    }
}
