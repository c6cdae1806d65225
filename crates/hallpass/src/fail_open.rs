//! Work that may run without its lock while the store is down.

use std::panic::Location;

use smallvec::SmallVec;

use crate::telemetry::events;
use crate::{Error, Guard, Held, Name, Outcome, Request};

/// A request whose work runs without the lock in an [outage](crate::Unavailable::allows_fail_open), from
/// [`Request::fail_open`].
///
/// Such work is given `None` in place of a [`Held`]. It has no token, may overlap with any other
/// work, and is never stopped. Every other failure is an error, as for any request.
#[derive(Debug)]
#[must_use = "a request does nothing until `with` is awaited"]
pub struct FailOpen(Request);

/// How work may start.
pub(crate) enum Admission {
    Locked(Guard),
    Unlocked,
}

impl Request {
    /// Lets the work run without the lock if the request ends in an outage of the store. Use it
    /// where the lock only saves effort, or the database holds the invariant anyway.
    ///
    /// The request first waits as configured, so give it a short [`wait`](Self::wait).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// let request = locks.lock("cache").wait(std::time::Duration::from_secs(1));
    /// let had_lock = request.fail_open().with(async |held| held.is_some()).await?;
    /// assert!(had_lock);
    /// # Ok(())
    /// # }
    /// ```
    pub fn fail_open(self) -> FailOpen {
        FailOpen(self)
    }
}

impl FailOpen {
    /// As [`Request::with`].
    pub async fn with<F: Future>(
        self,
        work: impl FnOnce(Option<Held>) -> F,
    ) -> Result<F::Output, Error> {
        self.with_outcome(work).await?.into_result()
    }

    /// As [`Request::try_with`]: the result is `None` if the lock is busy.
    pub async fn try_with<F: Future>(
        self,
        work: impl FnOnce(Option<Held>) -> F,
    ) -> Result<Option<F::Output>, Error> {
        match self.try_enter().await? {
            Some(admission) => admission.run(work).await.into_result().map(Some),
            None => Ok(None),
        }
    }

    /// As [`Request::with_outcome`]. Work that ran without the lock is [`Outcome::Done`].
    pub async fn with_outcome<F: Future>(
        self,
        work: impl FnOnce(Option<Held>) -> F,
    ) -> Result<Outcome<F::Output>, Error> {
        Ok(self.enter().await?.run(work).await)
    }

    pub(crate) async fn enter(self) -> Result<Admission, Error> {
        let fallback = Fallback::of(&self.0);
        match self.0.acquire().await {
            Ok(guard) => Ok(Admission::Locked(guard)),
            Err(error) => fallback.decide(error).await,
        }
    }

    pub(crate) async fn try_enter(self) -> Result<Option<Admission>, Error> {
        let fallback = Fallback::of(&self.0);
        match self.0.try_acquire().await {
            Ok(guard) => Ok(guard.map(Admission::Locked)),
            Err(error) => fallback.decide(error).await.map(Some),
        }
    }
}

/// The parts of a request that are needed after it has failed.
struct Fallback {
    names: SmallVec<Name, 1>,
    site: &'static Location<'static>,
    category: Option<&'static str>,
}

impl Fallback {
    fn of(request: &Request) -> Self {
        let locks = request.locks.iter().flatten();
        Self {
            names: locks.map(|(name, _)| name.clone()).collect(),
            site: request.site,
            category: request.options.category,
        }
    }

    /// Decides whether `error` lets the work start, and logs it if so.
    async fn decide(self, error: Error) -> Result<Admission, Error> {
        let (Error::Unavailable(cause), Some(name)) = (&error, self.names.first()) else {
            return Err(error);
        };
        let names: Vec<_> = self.names.iter().map(Name::as_str).collect();
        if !Box::pin(cause.allows_fail_open(names)).await {
            return Err(error);
        }
        let site = self.site;
        tracing::warn!(%name, %site, %cause, "failing open: the work runs without its lock");
        events::count_fail_open(self.category, name);
        Ok(Admission::Unlocked)
    }
}

impl Admission {
    async fn run<F: Future>(self, work: impl FnOnce(Option<Held>) -> F) -> Outcome<F::Output> {
        match self {
            Self::Locked(guard) => guard.run(|held| work(Some(held))).await,
            Self::Unlocked => Outcome::Done(work(None).await),
        }
    }
}
