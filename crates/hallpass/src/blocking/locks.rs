use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Builder, Inspector, Request, runtime};
use crate::inspect::Health;
use crate::request::request_methods;
use crate::{Error, Holder, Mode};

/// A client of one lock store. It is cheap to clone, and one serves all threads of a process.
///
/// Dropping its last clone, guard and [`Held`](super::Held) closes it and waits up to 2 s for the
/// store, so a program that then exits leaves no lock held. A client in a `static` is never
/// dropped, so call [`close`](Self::close) on it.
#[derive(Clone)]
pub struct Locks(Arc<CloseOnDrop>);

struct CloseOnDrop(crate::Locks);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        if let Err(error) = close(&self.0) {
            tracing::warn!(%error, "the client is dropped, but its closing is not confirmed");
        }
    }
}

/// Closes `locks` on the sender thread, because the caller may be the destructor of a thread-local
/// value, which cannot enter a runtime.
fn close(locks: &crate::Locks) -> Result<(), Error> {
    let locks = locks.clone();
    runtime::hand_over(async move { locks.close().await })
}

impl Locks {
    pub(super) fn new(inner: crate::Locks) -> Self {
        Self(Arc::new(CloseOnDrop(inner)))
    }

    fn inner(&self) -> &crate::Locks {
        &self.0.0
    }

    /// Connects to the store at `url` with default settings. See [`crate::Locks::connect`].
    ///
    /// All blocking clients of a process share one `memory:` store.
    ///
    /// # Errors
    ///
    /// Those of [`Builder::connect`].
    pub fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(url).connect()
    }

    /// Returns a builder for a client with custom settings.
    pub fn builder(url: impl AsRef<str>) -> Builder {
        Builder(crate::Locks::builder(url))
    }

    /// See [`crate::Locks::builder_with_store`].
    pub fn builder_with_store(store: impl crate::store::Store) -> Builder {
        crate::Locks::builder_with_store(store).into()
    }

    /// Creates a request for several names, each in its own mode. It acquires all of them or none.
    #[track_caller]
    pub fn request(&self, names: impl IntoIterator<Item = (impl AsRef<str>, Mode)>) -> Request {
        Request::new(self.inner().request(names), self)
    }

    request_methods!(Request);

    /// See [`crate::Locks::holders`].
    pub fn holders(&self, name: impl AsRef<str>) -> Result<Vec<Holder>, Error> {
        runtime::wait_for(self.inner().holders(name.as_ref()))
    }

    /// See [`crate::Locks::inspector`].
    pub fn inspector(&self) -> Inspector {
        Inspector(self.inner().inspector())
    }

    /// See [`crate::Locks::health`].
    pub fn health(&self) -> Result<Health, Error> {
        let locks = self.inner().clone();
        runtime::hand_over(async move { locks.health().await })
    }

    /// See [`crate::Locks::grace`].
    pub fn grace(&self) -> Duration {
        self.inner().grace()
    }

    /// Fails all waiting requests, ends all holds after their grace period, and ends the lease.
    /// See [`crate::Locks::close`].
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the store did not confirm the end of the lease. The client is
    /// closed anyway, and its locks are freed when the lease expires.
    pub fn close(&self) -> Result<(), Error> {
        close(self.inner())
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner().fmt(f)
    }
}
