use std::fmt;

use super::{Guard, Held, Locks, runtime};
use crate::fail_open::Admission;
use crate::{Error, Outcome, Unavailable};

/// A request whose work runs without the lock, and receives `None`, during a store outage. See
/// [`crate::FailOpen`].
#[must_use = "a request does nothing until `with` is called"]
pub struct FailOpen {
    pub(super) inner: crate::FailOpen,
    pub(super) locks: Locks,
}

impl FailOpen {
    /// Like [`Request::with`](super::Request::with), but passes `None` to `work` during an outage.
    ///
    /// # Errors
    ///
    /// Those of [`Request::with`](super::Request::with), except an [`Error::Unavailable`] that
    /// [allows failing open](super::allows_fail_open).
    pub fn with<T>(self, work: impl FnOnce(Option<Held>) -> T) -> Result<T, Error> {
        self.with_outcome(work)?.into_result()
    }

    /// Like [`Request::try_with`](super::Request::try_with): the result is `None` if the lock is busy.
    pub fn try_with<T>(self, work: impl FnOnce(Option<Held>) -> T) -> Result<Option<T>, Error> {
        let admission = runtime::block_on(self.inner.try_enter())?;
        (admission.map(|admission| run_work(admission, self.locks, work).into_result())).transpose()
    }

    /// Like [`Request::with_outcome`](super::Request::with_outcome). Work that ran without the lock
    /// is [`Outcome::Done`].
    pub fn with_outcome<T>(
        self,
        work: impl FnOnce(Option<Held>) -> T,
    ) -> Result<Outcome<T>, Error> {
        let admission = runtime::block_on(self.inner.enter())?;
        Ok(run_work(admission, self.locks, work))
    }
}

/// Returns whether a request for `names` that failed with `cause` may run without its lock. This is
/// the blocking form of [`Unavailable::allows_fail_open`], and may query the store.
///
/// # Errors
///
/// [`Error::Config`] if called on a hallpass background thread.
pub fn allows_fail_open(
    cause: &Unavailable,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<bool, Error> {
    let cause = cause.clone();
    let names = Vec::from_iter(names.into_iter().map(|name| name.as_ref().to_owned()));
    runtime::hand_over(async move { Ok(cause.allows_fail_open(names).await) })
}

fn run_work<T>(
    admission: Admission,
    locks: Locks,
    work: impl FnOnce(Option<Held>) -> T,
) -> Outcome<T> {
    match admission {
        Admission::Locked(guard) => Guard::new(guard, locks).run(|held| work(Some(held))),
        Admission::Unlocked => Outcome::Done(work(None)),
    }
}

impl fmt::Debug for FailOpen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
