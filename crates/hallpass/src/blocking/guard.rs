use std::fmt;
use std::time::Duration;

use super::{Held, Locks, Request, runtime};
use crate::reentry::run_scope_frame;
use crate::request::request_methods;
use crate::scope::{SCOPES, Scopes};
use crate::{Error, Loss, Mode, Outcome};

/// A granted lock, which can be sent to other threads. Dropping it releases the lock in the
/// background.
///
/// A guard can lose its lock, and cannot stop the code that relies on it: check
/// [`is_held`](Self::is_held), or wait for [`lost`](Self::lost) on another thread.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    /// Declared first so that it is dropped first. `held` may own the last reference to the client,
    /// and closing the client waits for this guard.
    inner: crate::Guard,
    held: Held,
}

impl Guard {
    pub(super) fn new(inner: crate::Guard, locks: Locks) -> Self {
        let held = Held::new(inner.held().clone(), locks);
        Self { inner, held }
    }

    /// Returns a cloneable handle to this hold.
    pub fn held(&self) -> &Held {
        &self.held
    }

    /// See [`Held::token`].
    pub fn token(&self) -> u64 {
        self.held.token()
    }

    /// See [`Held::token_for`].
    pub fn token_for(&self, name: impl AsRef<str>) -> Option<u64> {
        self.held.token_for(name)
    }

    /// See [`Held::is_held`].
    #[inline]
    pub fn is_held(&self) -> bool {
        self.held.is_held()
    }

    /// See [`Held::lost`].
    #[track_caller]
    pub fn lost(&self) -> Loss {
        self.held.lost()
    }

    /// See [`Held::lost_within`].
    #[track_caller]
    pub fn lost_within(&self, timeout: Duration) -> Option<Loss> {
        self.held.lost_within(timeout)
    }

    /// See [`Held::time_left`].
    pub fn time_left(&self) -> Duration {
        self.held.time_left()
    }

    /// See [`Held::grace_left`].
    pub fn grace_left(&self) -> Duration {
        self.held.grace_left()
    }

    /// See [`Held::request`].
    #[track_caller]
    pub fn request(&self, names: impl IntoIterator<Item = (impl AsRef<str>, Mode)>) -> Request {
        self.held.request(names)
    }

    request_methods!(Request);

    /// See [`Held::upgrade`].
    #[track_caller]
    pub fn upgrade(&self) -> Request {
        self.held.upgrade()
    }

    /// See [`crate::Guard::downgrade`].
    pub fn downgrade(&mut self) -> Result<(), Error> {
        self.inner.downgrade()
    }

    /// Releases the lock and blocks until the store confirms it. See [`crate::Guard::release`].
    ///
    /// # Errors
    ///
    /// - [`Error::Lost`] if the lock was lost before the release.
    /// - [`Error::Unavailable`] if the store did not confirm the release. The lock is freed when
    ///   the store is reachable again, or when the lease expires.
    pub fn release(self) -> Result<(), Error> {
        runtime::wait_for(self.inner.release())
    }

    pub(super) fn run<T>(self, work: impl FnOnce(Held) -> T) -> Outcome<T> {
        let scopes = Scopes::entering(self.inner.held());
        let work = || run_scope_frame(self.inner.held(), || work(self.held.clone()));
        let output = SCOPES.sync_scope(scopes, work);
        // This thread has just waited for the grant, so it may block.
        runtime::park_on(self.inner.finish(Some(output)))
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
