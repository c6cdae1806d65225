//! A view of a hold.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::{Name, RequestId};

use crate::driver::{Handle, Lease, RequestSlot};
use crate::request::request_methods;
use crate::{Invalid, Loss, Mode, Request};

/// A view of a hold, which [`Request::with`] passes to the work. It does not keep the lock.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), hallpass::Error> {
/// # let locks = hallpass::Locks::connect("memory:").await?;
/// locks.lock("order:42").with(async |held| {
///     assert!(held.is_held());
///     // A spawned task nests its requests through a clone.
///     tokio::spawn(held.lock("invoice:7").with(async |_| ())).await.unwrap()
/// }).await??;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Held {
    pub(crate) client: Arc<Handle>,
    pub(crate) slot: Arc<RequestSlot>,
    pub(crate) id: RequestId,
}

impl Held {
    /// The fencing token of the name that was given first. It is above that of every earlier grant
    /// that conflicts with this one, and below 2^53.
    ///
    /// A reader takes over the higher token of an upgrade when that ends.
    pub fn token(&self) -> u64 {
        self.slot.token()
    }

    /// The fencing token of one of the names. `None` for any other name, or once the hold is over.
    pub fn token_for(&self, name: impl AsRef<str>) -> Option<u64> {
        let name = Name::new(name.as_ref()).ok()?;
        self.client.read_core(|core| core.get_token(self.id, &name))
    }

    /// Whether the lock is still held, with no round trip. It turns false permanently, a grace
    /// period before anyone else can be granted.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.get_loss().is_none()
    }

    /// Resolves with the cause when [`is_held`](Self::is_held) turns false.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn lost(&self) -> Loss {
        let clock = self.client.clock();
        loop {
            if let Some(loss) = self.get_loss() {
                return loss;
            }
            let has_changed =
                |it: &RequestSlot| it.is_released() || it.get_revoked_stop_at().is_some();
            tokio::select! {
                biased;
                () = self.slot.wait_until(has_changed) => {}
                () = self.lease().wait_until_ended(clock) => {}
                () = clock.sleep_until(self.slot.validity().fixed.held_until) => {}
            }
        }
    }

    /// The time until [`is_held`](Self::is_held) turns false, unless a renewal extends it.
    pub fn time_left(&self) -> Duration {
        let held_until = self
            .lease()
            .held_until()
            .min(self.slot.validity().fixed.held_until);
        match self.is_held() {
            true => held_until - self.client.now(),
            false => Duration::ZERO,
        }
    }

    /// The time until work under this hold must have stopped, unless a renewal extends it.
    /// After a loss, this is what is left of the grace period.
    pub fn grace_left(&self) -> Duration {
        match self.slot.is_released() || self.client.is_inherited() {
            true => Duration::ZERO,
            false => self.slot.get_stop_at() - self.client.now(),
        }
    }

    /// Requests several names, each in its own mode, nested in this hold.
    ///
    /// A nested request re-enters the names that its ancestors hold, with no store call, and
    /// takes part in deadlock detection.
    #[track_caller]
    pub fn request(&self, locks: impl IntoIterator<Item = (impl AsRef<str>, Mode)>) -> Request {
        Request::new(self.client.clone(), Some(self.clone()), locks)
    }

    request_methods!(Request);

    /// Requests exclusively the names that this hold reads. The hold keeps reading meanwhile, and
    /// after the new guard is released.
    ///
    /// The upgrade goes before all waiters. Of two readers that upgrade, one fails with
    /// [`Error::Deadlock`](crate::Error::Deadlock).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// let reader = locks.read("catalog").await?;
    /// let earlier_token = reader.token();
    /// let writer = reader.upgrade().await?;
    /// assert!(writer.token() > earlier_token);
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn upgrade(&self) -> Request {
        let locks = self.client.read_core(|core| core.get_locks(self.id));
        let mut request = self.lock_all([""; 0]);
        let upgraded = locks.into_iter().map(|(name, mode)| match mode {
            Mode::Shared => (name, Mode::Exclusive),
            _ => (name, mode),
        });
        // A hold that is over has no names left.
        request.locks = match upgraded.len() {
            0 => Err(Invalid::ParentReleased),
            _ => Ok(upgraded.collect()),
        };
        request
    }

    #[inline]
    pub(crate) fn get_loss(&self) -> Option<Loss> {
        if self.slot.is_released() {
            Some(Loss::Released)
        } else if self.client.is_inherited() {
            Some(Loss::Forked)
        } else {
            self.slot.get_loss(self.client.now())
        }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.slot.validity().lease
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Held")
            .field("token", &self.token())
            .field("is_held", &self.is_held())
            .finish()
    }
}
