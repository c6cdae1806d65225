//! Waits for a request to reach a wait queue, as observed through an inspector.

use std::collections::BTreeMap;

use hallpass::{Locks, Name};
use tokio::task::JoinHandle;

use super::{poll_once, wait_until};

/// The requests that the store has for one name.
#[derive(Clone, Copy, Default)]
pub(crate) struct RequestCounts {
    pub waiting: u64,
    pub total: u64,
}

/// Counts the requests for every name in the namespace of `locks`.
pub(crate) async fn count_requests(locks: &Locks) -> BTreeMap<Name, RequestCounts> {
    let inspector = locks.inspector();
    let (mut counts, mut cursor) = (BTreeMap::new(), None);
    loop {
        let page = inspector.page(cursor).await.unwrap();
        for mut status in page.names {
            if !status.complete {
                status = inspector.status(status.name.as_str()).await.unwrap();
            }
            let granted: u64 = status.holders.iter().map(|it| u64::from(it.count)).sum();
            let waiting = status.waiting();
            let total = granted + waiting;
            counts.insert(status.name, RequestCounts { waiting, total });
        }
        cursor = page.next;
        if cursor.is_none() {
            return counts;
        }
    }
}

/// Spawns a request of `locks` that has to wait, and returns when the store shows one more request
/// for some name, or when the request has finished. The caller must start no other request in the
/// namespace concurrently.
///
/// A request that waits for a sibling does not reach the store: use [`spawn_pending`] for it.
pub async fn enqueue<F>(locks: &Locks, request: F) -> JoinHandle<F::Output>
where
    F: IntoFuture<IntoFuture: Send + 'static, Output: Send + 'static>,
{
    // A client's calls are applied in order, so this round trip flushes its pending releases.
    locks.holders("round trip").await.unwrap();
    let counts_before = count_requests(locks).await;
    let task = spawn_pending(request).await;
    // The total covers a ticket that the store grants while the request waits for a Redisson lock.
    let has_grown = |(name, after): (Name, RequestCounts)| {
        let before = counts_before.get(&name).copied().unwrap_or_default();
        after.waiting > before.waiting || after.total > before.total
    };
    wait_until(async || {
        task.is_finished() || count_requests(locks).await.into_iter().any(has_grown)
    })
    .await;
    task
}

/// Polls `request` once, which registers it with its client, asserts that it is pending, and
/// spawns it.
pub async fn spawn_pending<F>(request: F) -> JoinHandle<F::Output>
where
    F: IntoFuture<IntoFuture: Send + 'static, Output: Send + 'static>,
{
    let mut request = Box::pin(request.into_future());
    assert!(poll_once(request.as_mut()).await.is_pending());
    tokio::spawn(request)
}

/// Waits until the store shows exactly `waiter_count` waiting requests for `name`.
pub async fn wait_for_waiters(locks: &Locks, name: &str, waiter_count: u64) {
    let inspector = locks.inspector();
    wait_until(async || inspector.status(name).await.unwrap().waiting() == waiter_count).await;
}
