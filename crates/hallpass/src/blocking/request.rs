use std::fmt;
use std::time::Duration;

use super::{FailOpen, Guard, Held, Locks, runtime};
use crate::{Error, Outcome};

/// A lock request that has not been sent. Call [`acquire`](Self::acquire) to get a [`Guard`], or
/// [`with`](Self::with) to run work under the lock. Timeouts are those of [`crate::Request`].
#[must_use = "a request does nothing until `acquire` or `with` is called"]
pub struct Request {
    inner: crate::Request,
    locks: Locks,
}

impl Request {
    pub(super) fn new(inner: crate::Request, locks: &Locks) -> Self {
        let locks = locks.clone();
        Self { inner, locks }
    }

    fn map(mut self, configure: impl FnOnce(crate::Request) -> crate::Request) -> Self {
        self.inner = configure(self.inner);
        self
    }

    /// See [`crate::Request::and_lock`].
    pub fn and_lock(self, name: impl AsRef<str>) -> Self {
        self.map(|request| request.and_lock(name))
    }

    /// See [`crate::Request::and_read`].
    pub fn and_read(self, name: impl AsRef<str>) -> Self {
        self.map(|request| request.and_read(name))
    }

    /// See [`crate::Request::and_permit`].
    pub fn and_permit(self, name: impl AsRef<str>, count: u32) -> Self {
        self.map(|request| request.and_permit(name, count))
    }

    /// See [`crate::Request::wait`].
    pub fn wait(self, wait: Duration) -> Self {
        self.map(|request| request.wait(wait))
    }

    /// See [`crate::Request::wait_forever`].
    pub fn wait_forever(self) -> Self {
        self.map(crate::Request::wait_forever)
    }

    /// See [`crate::Request::fixed_lease`].
    pub fn fixed_lease(self, lease: Duration) -> Self {
        self.map(|request| request.fixed_lease(lease))
    }

    /// See [`crate::Request::label`].
    pub fn label(self, label: impl AsRef<str>) -> Self {
        self.map(|request| request.label(label))
    }

    /// See [`crate::Request::category`].
    pub fn category(self, category: &'static str) -> Self {
        self.map(|request| request.category(category))
    }

    /// See [`crate::Request::fail_open`].
    pub fn fail_open(self) -> FailOpen {
        FailOpen {
            inner: self.inner.fail_open(),
            locks: self.locks,
        }
    }

    /// Blocks until the lock is granted, and returns its guard.
    ///
    /// # Errors
    ///
    /// - [`Error::Timeout`] if the lock is still busy when the wait ends (30 s by default).
    /// - [`Error::Unavailable`] if the store is unreachable, full or in quarantine.
    /// - [`Error::Deadlock`] if this nested request is the victim of a deadlock.
    /// - [`Error::Lost`] if the request is nested in a hold that was lost.
    /// - [`Error::Invalid`] if a name, label, permit count or fixed lease is invalid.
    /// - [`Error::Config`] if the store rejects the client's credentials or settings, or if the
    ///   caller is a hallpass background thread or the destructor of a thread-local value.
    /// - [`Error::Closed`] if the client is closed.
    ///
    /// # Examples
    ///
    /// ```
    /// let locks = hallpass::blocking::Locks::connect("memory:?namespace=blocking-acquire")?;
    ///
    /// let guard = locks.lock("order:42").acquire()?;
    /// assert!(locks.lock("order:42").try_acquire()?.is_none());
    /// guard.release()?;
    /// assert!(locks.lock("order:42").try_acquire()?.is_some());
    /// # Ok::<(), hallpass::Error>(())
    /// ```
    pub fn acquire(self) -> Result<Guard, Error> {
        let guard = runtime::block_on(self.inner.acquire())?;
        Ok(Guard::new(guard, self.locks))
    }

    /// Like [`acquire`](Self::acquire), but returns `None` without waiting if the lock is busy.
    ///
    /// # Errors
    ///
    /// Those of [`acquire`](Self::acquire), except [`Error::Timeout`].
    pub fn try_acquire(self) -> Result<Option<Guard>, Error> {
        let guard = runtime::block_on(self.inner.try_acquire())?;
        Ok(guard.map(|guard| Guard::new(guard, self.locks)))
    }

    /// Acquires the lock, runs `work` on this thread, and releases the lock on return or panic.
    ///
    /// `work` cannot be cancelled, so it should check [`Held::is_held`] between steps, and fence
    /// its writes with the token.
    ///
    /// Requests that `work` makes on this thread are nested in this one. An unrelated rayon job or
    /// tokio task that runs on this thread meanwhile cannot re-enter: it gets
    /// [`Invalid::UnrelatedReentry`](crate::Invalid::UnrelatedReentry).
    ///
    /// # Errors
    ///
    /// Those of [`acquire`](Self::acquire), in which case `work` did not run, and [`Error::Lost`]
    /// if the lock was lost while `work` ran.
    ///
    /// # Examples
    ///
    /// ```
    /// let locks = hallpass::blocking::Locks::connect("memory:?namespace=blocking-with")?;
    ///
    /// let imported_count = locks.lock("import").with(|held| {
    ///     let rows = ["a", "b", "c"].iter().take_while(|_| held.is_held());
    ///     rows.inspect(|row| println!("importing {row}, token {}", held.token())).count()
    /// })?;
    /// assert_eq!(imported_count, 3);
    /// # Ok::<(), hallpass::Error>(())
    /// ```
    pub fn with<T>(self, work: impl FnOnce(Held) -> T) -> Result<T, Error> {
        self.with_outcome(work)?.into_result()
    }

    /// Like [`with`](Self::with), but returns `None` without waiting if the lock is busy.
    ///
    /// # Errors
    ///
    /// Those of [`with`](Self::with), except [`Error::Timeout`].
    pub fn try_with<T>(self, work: impl FnOnce(Held) -> T) -> Result<Option<T>, Error> {
        let guard = self.try_acquire()?;
        (guard.map(|guard| guard.run(work).into_result())).transpose()
    }

    /// Like [`with`](Self::with), but keeps the result of work that finished after a loss, even
    /// after the grace period.
    ///
    /// # Errors
    ///
    /// Those of [`acquire`](Self::acquire). An error means that `work` did not run.
    pub fn with_outcome<T>(self, work: impl FnOnce(Held) -> T) -> Result<Outcome<T>, Error> {
        Ok(self.acquire()?.run(work))
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
