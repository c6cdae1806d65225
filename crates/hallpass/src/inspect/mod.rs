//! Lists holders and waiters, revokes holds, and checks the store's health.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), hallpass::Error> {
//! let locks = hallpass::Locks::connect("memory:").await?;
//! let guard = locks.lock("order:42").await?;
//!
//! let status = locks.inspector().status("order:42").await?;
//! assert_eq!(status.holders[0].token, guard.token());
//! # Ok(())
//! # }
//! ```

mod health;
mod identity;
mod page;
mod revoke;
mod status;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::MonotonicTime;
pub use health::Health;
#[doc(hidden)]
pub use identity::HoldIdentity;
pub use page::{Cursor, Page};
use parking_lot::Mutex;
pub use revoke::Revoked;
pub use status::{Status, Waiter};

use crate::clock::system_now;
use crate::fork::ForkDepth;
use crate::settings::Settings;
use crate::store::timeout::{MAX_IDLE_TIME, with_call_timeout};
pub use crate::store::{Filter, State};
use crate::store::{InspectQuery, InspectResult, Store, StoreConnection, StoreError};

/// Inspects a namespace. It comes from [`Locks::inspector`](crate::Locks::inspector) or
/// [`Builder::inspector`](crate::Builder::inspector).
///
/// It is cheap to clone. It has no lease, and one connection of its own, which it opens on first
/// use and again after a failure. Its futures are cancel safe. In a forked child, an inherited
/// inspector opens a connection for each call.
#[derive(Clone)]
pub struct Inspector(Arc<InspectorState>);

struct InspectorState {
    store: Arc<dyn Store>,
    namespace: String,
    /// Used while the namespace has no stored `max_lease`.
    max_lease: Duration,
    /// The cached connection, and when it was last used.
    connection: Mutex<Option<(Arc<dyn StoreConnection>, MonotonicTime)>>,
    /// The process that created the inspector. A forked child must not use its connection.
    fork_depth: ForkDepth,
}

impl Drop for InspectorState {
    fn drop(&mut self) {
        if self.fork_depth.is_inherited() {
            // Their sockets and tasks belong to the parent process.
            std::mem::forget((self.connection.get_mut().take(), Arc::clone(&self.store)));
        }
    }
}

impl Inspector {
    pub(crate) fn new(store: Arc<dyn Store>, settings: &Settings) -> Self {
        Self(Arc::new(InspectorState {
            store,
            namespace: settings.namespace.clone(),
            max_lease: settings.max_lease,
            connection: Mutex::default(),
            fork_depth: ForkDepth::current(),
        }))
    }

    /// The namespace that it inspects.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    async fn inspect(&self, query: InspectQuery) -> Result<InspectResult, StoreError> {
        // An in-process store never yields, and a long scan must not block the thread.
        tokio::task::yield_now().await;
        let query = &query;
        self.call(|connection| async move { connection.inspect(query).await })
            .await
    }

    /// Makes an idempotent call, and retries once if the cached connection fails.
    async fn call<T, F>(
        &self,
        call: impl Fn(Arc<dyn StoreConnection>) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        if self.0.fork_depth.is_inherited() {
            // The cached connection is the parent's, and its mutex may have been locked at the
            // fork.
            return with_call_timeout(async { call(self.0.store.connect(None).await?).await })
                .await;
        }
        let cached = self.0.connection.lock().take();
        let cached = cached.filter(|(_, used_at)| system_now() - *used_at < MAX_IDLE_TIME);
        let call_and_cache = |connection: Arc<dyn StoreConnection>| {
            *self.0.connection.lock() = Some((connection.clone(), system_now()));
            call(connection)
        };
        let result = with_call_timeout(async {
            if let Some((connection, _)) = cached {
                match call_and_cache(connection).await {
                    // The server may have closed the connection while it was idle.
                    Err(error) if error.is_retryable() => {}
                    result => return result,
                }
            }
            call_and_cache(self.0.store.connect(None).await?).await
        });
        result
            .await
            .inspect_err(|_| *self.0.connection.lock() = None)
    }
}

impl fmt::Debug for Inspector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Inspector").field(&self.0.namespace).finish()
    }
}
