//! Work that runs under a lock, and the nesting of the requests that it makes.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use hallpass_core::LockSet;

use crate::driver::{Handle, RequestSlot};
use crate::reentry::run_scope_frame;
use crate::{Error, Guard, Held, Loss, Request};

/// How work under a lock ended, from [`Request::with_outcome`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the lock may have been lost"]
pub enum Outcome<T> {
    /// The lock was held throughout, or the request [failed open](Request::fail_open).
    Done(T),
    /// The lock was lost meanwhile.
    Lost {
        /// The cause.
        loss: Loss,
        /// The work's result, unless it was stopped at the end of the grace period.
        output: Option<T>,
    },
}

impl<T> Outcome<T> {
    /// The result, or [`Error::Lost`].
    pub fn into_result(self) -> Result<T, Error> {
        match self {
            Self::Done(output) => Ok(output),
            Self::Lost { loss, .. } => Err(Error::Lost(loss)),
        }
    }
}

tokio::task_local! {
    /// The innermost `with` of each client that the running code is in.
    pub(crate) static SCOPES: Scopes;
}

#[derive(Clone, Default)]
pub(crate) struct Scopes(smallvec::SmallVec<Held, 1>);

impl Scopes {
    /// The scopes of the running code, with `held` as the innermost of its client.
    pub fn entering(held: &Held) -> Self {
        let mut scopes = SCOPES.try_with(Clone::clone).unwrap_or_default();
        (scopes.0).retain(|outer| !Arc::ptr_eq(&outer.client, &held.client));
        scopes.0.push(held.clone());
        scopes
    }
}

/// The hold that a request is nested in: `explicit_parent`, or else the enclosing `with`.
pub(crate) fn find_parent(
    client: &Arc<Handle>,
    explicit_parent: Option<Held>,
    locks: Option<&LockSet>,
) -> Option<Held> {
    let enclosing = SCOPES.try_with(|scopes| {
        let mut scopes = scopes.0.iter();
        scopes.find(|it| Arc::ptr_eq(&it.client, client)).cloned()
    });
    match (explicit_parent, enclosing.ok().flatten()) {
        (Some(explicit), Some(enclosing)) if explicit.id != enclosing.id => {
            // Outside the `with` that awaits it, the request could wait for itself.
            let belongs_to_enclosing = client.read_core(|core| {
                let covers = |id| locks.is_some_and(|it| core.covers_any(id, it));
                core.is_within(enclosing.id, explicit.id)
                    || covers(enclosing.id) && !covers(explicit.id) && explicit.is_held()
            });
            Some(if belongs_to_enclosing {
                enclosing
            } else {
                explicit
            })
        }
        (explicit, enclosing) => explicit.or(enclosing),
    }
}

impl Request {
    /// Takes the lock, runs `work`, and releases the lock on return, panic or cancellation.
    ///
    /// If the lock is lost, work that is still running when the grace period ends is dropped.
    /// Requests that `work` makes are nested in this one; those of tasks that it spawns are not.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// let token = locks.lock("order:42").with(async |held| held.token()).await?;
    /// assert!(token > 0);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of a [`Request`], in which case `work` did not start, and [`Error::Lost`] if the lock
    /// was lost while it ran.
    pub async fn with<F: Future>(self, work: impl FnOnce(Held) -> F) -> Result<F::Output, Error> {
        self.with_outcome(work).await?.into_result()
    }

    /// As [`with`](Self::with), but returns `None` at once if the lock is busy.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// match locks.lock("report").try_with(async |_| "sent").await? {
    ///     Some(result) => assert_eq!(result, "sent"),
    ///     None => println!("another worker has the lock"),
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`with`](Self::with), except `Timeout`.
    pub async fn try_with<F: Future>(
        self,
        work: impl FnOnce(Held) -> F,
    ) -> Result<Option<F::Output>, Error> {
        match self.try_acquire().await? {
            Some(guard) => guard.run(work).await.into_result().map(Some),
            None => Ok(None),
        }
    }

    /// As [`with`](Self::with), but keeps the result of work that finished after a loss.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// use hallpass::Outcome;
    ///
    /// match locks.lock("import").with_outcome(async |_| 42).await? {
    ///     Outcome::Done(row_count) => assert_eq!(row_count, 42),
    ///     Outcome::Lost { loss, output } => println!("{loss}, with the result {output:?}"),
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of a [`Request`]. An error means that `work` did not start.
    pub async fn with_outcome<F: Future>(
        self,
        work: impl FnOnce(Held) -> F,
    ) -> Result<Outcome<F::Output>, Error> {
        Ok(self.acquire().await?.run(work).await)
    }
}

impl Guard {
    pub(crate) async fn run<F: Future>(self, work: impl FnOnce(Held) -> F) -> Outcome<F::Output> {
        let held = self.held();
        let work = SCOPES.scope(Scopes::entering(held), async { work(held.clone()).await });
        let output = held.until_grace_ends(work).await;
        self.finish(output).await
    }

    /// Releases after work that returned `output`, or was stopped.
    pub(crate) async fn finish<T>(self, output: Option<T>) -> Outcome<T> {
        match (self.release().await, output) {
            (Err(Error::Lost(loss)), output) => Outcome::Lost { loss, output },
            (released, Some(output)) => {
                if let Err(error) = released {
                    tracing::warn!(%error, "the work is done, but its release is not confirmed");
                }
                Outcome::Done(output)
            }
            (_, None) => Outcome::Lost {
                loss: Loss::Unrenewed,
                output: None,
            },
        }
    }
}

impl Held {
    /// Runs `work`. Returns `None` if the hold is lost, and its grace period ends first.
    pub(crate) async fn until_grace_ends<F: Future>(&self, work: F) -> Option<F::Output> {
        let (clock, slot) = (self.client.clock(), &*self.slot);
        let is_revoked = |slot: &RequestSlot| slot.get_revoked_stop_at().is_some();
        let mut work = pin!(work);
        let mut grace_ended = pin!(async {
            tokio::select! {
                biased;
                () = clock.sleep_until(slot.validity().fixed.stop_at) => {}
                () = async {
                    slot.wait_until(is_revoked).await;
                    clock.sleep_until(slot.get_stop_at()).await;
                } => {}
                () = async {
                    self.lease().wait_until_ended(clock).await;
                    clock.sleep_until(slot.get_stop_at()).await;
                } => {}
            }
        });
        std::future::poll_fn(|cx| {
            // After a pause, the work may be woken before any timer is.
            if clock.now() >= slot.get_stop_at() && !self.is_held() {
                return Poll::Ready(None);
            }
            if let Poll::Ready(output) = run_scope_frame(self, || work.as_mut().poll(cx)) {
                return Poll::Ready(Some(output));
            }
            grace_ended.as_mut().poll(cx).map(|()| None)
        })
        .await
    }
}
