use std::fmt;
use std::time::Duration;

use super::{Locks, Request, runtime};
use crate::request::request_methods;
use crate::{Loss, Mode};

/// A cloneable handle to a hold, which [`Request::with`] passes to the work. It does not keep the
/// lock held.
#[derive(Clone)]
pub struct Held {
    inner: crate::Held,
    locks: Locks,
}

impl Held {
    pub(super) fn new(inner: crate::Held, locks: Locks) -> Self {
        Self { inner, locks }
    }

    /// See [`crate::Held::token`].
    pub fn token(&self) -> u64 {
        self.inner.token()
    }

    /// See [`crate::Held::token_for`].
    pub fn token_for(&self, name: impl AsRef<str>) -> Option<u64> {
        self.inner.token_for(name)
    }

    /// See [`crate::Held::is_held`].
    #[inline]
    pub fn is_held(&self) -> bool {
        self.inner.is_held()
    }

    /// Blocks until [`is_held`](Self::is_held) becomes false, and returns the cause.
    ///
    /// # Panics
    ///
    /// Panics on a hallpass background thread, for example in an `on_quarantine` callback, and in
    /// the destructor of a thread-local value.
    #[track_caller]
    pub fn lost(&self) -> Loss {
        block_on_or_panic(self.inner.lost())
    }

    /// Like [`lost`](Self::lost), but returns `None` if the lock is still held after `timeout`.
    /// Use it as a sleep that ends early when the lock is lost.
    ///
    /// # Panics
    ///
    /// Panics in the same cases as [`lost`](Self::lost).
    #[track_caller]
    pub fn lost_within(&self, timeout: Duration) -> Option<Loss> {
        block_on_or_panic(async { tokio::time::timeout(timeout, self.inner.lost()).await.ok() })
    }

    /// See [`crate::Held::time_left`].
    pub fn time_left(&self) -> Duration {
        self.inner.time_left()
    }

    /// See [`crate::Held::grace_left`].
    pub fn grace_left(&self) -> Duration {
        self.inner.grace_left()
    }

    /// See [`crate::Held::request`].
    #[track_caller]
    pub fn request(&self, names: impl IntoIterator<Item = (impl AsRef<str>, Mode)>) -> Request {
        Request::new(self.inner.request(names), &self.locks)
    }

    request_methods!(Request);

    /// See [`crate::Held::upgrade`].
    #[track_caller]
    pub fn upgrade(&self) -> Request {
        Request::new(self.inner.upgrade(), &self.locks)
    }
}

#[track_caller]
fn block_on_or_panic<T>(future: impl Future<Output = T>) -> T {
    match runtime::block_on(async { Ok(future.await) }) {
        Ok(output) => output,
        Err(error) => panic!("{error}"),
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
