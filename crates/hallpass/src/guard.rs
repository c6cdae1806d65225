//! A granted lock.

use std::time::Duration;

use crate::driver::to_error;
use crate::request::request_methods;
use crate::{Error, Held, Loss, Mode, Request};

/// A granted lock. Dropping it releases the lock in the background.
///
/// A guard can lose its lock, and cannot stop the code that relies on it: check
/// [`is_held`](Self::is_held), await [`lost`](Self::lost), or use [`Request::with`].
#[derive(Debug)]
#[must_use = "dropping the guard releases the lock"]
pub struct Guard(Held);

impl Guard {
    pub(crate) fn new(held: Held) -> Self {
        Self(held)
    }

    /// A view of this hold that can be cloned and passed around.
    pub fn held(&self) -> &Held {
        &self.0
    }

    /// See [`Held::token`].
    pub fn token(&self) -> u64 {
        self.0.token()
    }

    /// See [`Held::token_for`].
    pub fn token_for(&self, name: impl AsRef<str>) -> Option<u64> {
        self.0.token_for(name)
    }

    /// See [`Held::is_held`].
    #[inline]
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// See [`Held::lost`].
    pub async fn lost(&self) -> Loss {
        self.0.lost().await
    }

    /// See [`Held::time_left`].
    pub fn time_left(&self) -> Duration {
        self.0.time_left()
    }

    /// See [`Held::grace_left`].
    pub fn grace_left(&self) -> Duration {
        self.0.grace_left()
    }

    /// See [`Held::request`].
    #[track_caller]
    pub fn request(&self, locks: impl IntoIterator<Item = (impl AsRef<str>, Mode)>) -> Request {
        self.0.request(locks)
    }

    request_methods!(Request);

    /// See [`Held::upgrade`].
    #[track_caller]
    pub fn upgrade(&self) -> Request {
        self.0.upgrade()
    }

    /// Keeps the exclusive names as a reader, with no gap, and lets other readers in.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// let mut guard = locks.lock("prices").await?;
    /// guard.downgrade()?;
    /// assert!(locks.read("prices").try_acquire().await?.is_some());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lock was lost, and [`Error::Invalid`] while a request is nested in
    /// this guard.
    pub fn downgrade(&mut self) -> Result<(), Error> {
        let held = &self.0;
        if let Some(loss) = held.get_loss() {
            return Err(Error::Lost(loss));
        }
        let result = held.client.downgrade(held.id);
        result.map_err(|failure| to_error(failure, None, held.get_loss()))
    }

    /// Releases the lock, and waits for the store to confirm it. The names of a guard stay taken
    /// until the requests that are nested in it have ended too.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// let guard = locks.lock("order:42").await?;
    /// guard.release().await?;
    /// assert!(locks.holders("order:42").await?.is_empty());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Error::Lost`] if the lock was lost before.
    /// - [`Error::Unavailable`] if the store did not respond. The release then takes effect when the
    ///   store is back, or when the lease ends.
    ///
    /// # Cancel safety
    ///
    /// The release goes on if the future is dropped.
    pub async fn release(self) -> Result<(), Error> {
        let Held { client, slot, id } = &self.0;
        if client.is_inherited() {
            return Err(Error::Lost(Loss::Forked));
        }
        let now = client.now();
        if let Some(loss) = slot.get_loss(now) {
            return Err(Error::Lost(loss));
        }
        let metrics = slot.mark_released();
        // This starts the release, so a metrics recorder that panics cannot prevent it.
        let confirmation = client.release_and_confirm(*id, slot, now);
        let mut finished = metrics.map(|metrics| metrics.finish(now, None));
        let result = confirmation.await;
        if let (Err(error), Some(finished)) = (&result, &mut finished) {
            finished.record_release_error(error);
        }
        result
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let Held { client, slot, id } = &self.0;
        if slot.is_released() || client.is_inherited() {
            return;
        }
        let metrics = slot.mark_released();
        let now = client.release(*id, slot);
        // After the release, which a slow subscriber must not delay.
        drop(metrics.map(|metrics| metrics.finish(now, slot.get_loss(now))));
    }
}
