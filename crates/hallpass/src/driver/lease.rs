//! The client's view of a lease.
//!
//! | Kind | Expires in the store with | Renewed by |
//! |---|---|---|
//! | Client lease | The client's lease record | The renewer |
//! | Entry lease, with `redisson=true` | The TTL of one set of Redisson entries | The renewer |
//! | Intersection | The first of its components | Nobody: it has no deadline of its own |

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_all};
use hallpass_core::{MonotonicTime, Validity};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::Clock;
use crate::error::Loss;
use crate::store::{Epoch, LeaseId};

/// The `held_until` of a lease that has ended. Nothing replaces it, so a loss is permanent.
const ENDED: u64 = 0;

/// The deadlines of a lease, which any thread can read without locking.
///
/// Invariants: `held_until` only rises until it becomes [`ENDED`], and `stop_at` never rises after
/// that. Only [`wake_waiters`](Self::wake_waiters) runs wakers, so the other methods may be called
/// while the client's state is locked.
pub(crate) struct Lease {
    id: LeaseId,
    epoch: Epoch,
    held_until: AtomicU64,
    stop_at: AtomicU64,
    /// Serializes `extend` and `mark_ended`, which each write both deadlines.
    write_lock: Mutex<()>,
    loss: OnceLock<Loss>,
    /// The loss to report if it expires, which follows from the last renewal's error.
    expiry_cause: Mutex<Loss>,
    ended: Notify,
    /// For an intersection: the leases that must all be valid.
    components: Box<[Arc<Lease>]>,
}

impl Lease {
    pub(super) fn new(id: LeaseId, epoch: Epoch, validity: Validity) -> Self {
        Self {
            id,
            epoch,
            held_until: validity.held_until.0.into(),
            stop_at: validity.stop_at.0.into(),
            write_lock: Mutex::new(()),
            loss: OnceLock::new(),
            expiry_cause: Mutex::new(Loss::Unrenewed),
            ended: Notify::new(),
            components: Box::default(),
        }
    }

    /// A lease that is valid while this one and all `others` are.
    pub(super) fn intersect(
        self: &Arc<Self>,
        others: impl ExactSizeIterator<Item = Arc<Self>>,
    ) -> Arc<Self> {
        if others.len() == 0 {
            return self.clone();
        }
        let own_components = match &*self.components {
            [] => std::slice::from_ref(self),
            components => components,
        };
        Arc::new(Self {
            components: own_components.iter().cloned().chain(others).collect(),
            ..Self::new(self.id, self.epoch, Validity::UNLIMITED)
        })
    }

    pub fn id(&self) -> LeaseId {
        self.id
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Why it is not valid at `now`. The first caller that finds it expired marks it as ended.
    #[inline]
    pub fn get_loss(&self, now: MonotonicTime) -> Option<Loss> {
        let held_until = self.held_until.load(SeqCst);
        match now.0 < held_until {
            true if self.components.is_empty() => None,
            true => self.get_loss_of_components(now),
            false => self.mark_expired(held_until, now),
        }
    }

    fn get_loss_of_components(&self, now: MonotonicTime) -> Option<Loss> {
        self.components
            .iter()
            .find_map(|component| component.get_loss(now))
    }

    #[cold]
    fn mark_expired(&self, held_until: u64, now: MonotonicTime) -> Option<Loss> {
        match (self.held_until).compare_exchange(held_until, ENDED, SeqCst, SeqCst) {
            // A renewal has extended it meanwhile.
            Err(_) => self.get_loss(now),
            Ok(_) => Some(*self.loss.get_or_init(|| *self.expiry_cause.lock())),
        }
    }

    pub fn held_until(&self) -> MonotonicTime {
        let own = MonotonicTime(self.held_until.load(SeqCst));
        let components = self
            .components
            .iter()
            .map(|component| component.held_until());
        components.fold(own, Ord::min)
    }

    pub fn stop_at(&self) -> MonotonicTime {
        let own = MonotonicTime(self.stop_at.load(SeqCst));
        let components = self.components.iter().map(|component| component.stop_at());
        components.fold(own, Ord::min)
    }

    /// Applies a confirmed renewal, unless the lease has ended by `now`.
    pub(super) fn extend(&self, validity: Validity, now: MonotonicTime) {
        let _write_lock = self.write_lock.lock();
        let extended = self.held_until.try_update(SeqCst, SeqCst, |held_until| {
            (now.0 < held_until).then_some(held_until.max(validity.held_until.0))
        });
        if extended.is_ok() {
            self.stop_at.fetch_max(validity.stop_at.0, SeqCst);
        }
    }

    /// Returns the previous cause.
    pub(super) fn set_expiry_cause(&self, cause: Loss) -> Loss {
        std::mem::replace(&mut self.expiry_cause.lock(), cause)
    }

    /// Ends it early. Work may go on until `stop_at`, but not past the lease's own `stop_at`.
    pub(super) fn mark_ended(&self, loss: Loss, stop_at: MonotonicTime) {
        let _write_lock = self.write_lock.lock();
        self.loss.get_or_init(|| loss);
        self.held_until.store(ENDED, SeqCst);
        self.stop_at.fetch_min(stop_at.0, SeqCst);
    }

    /// Call it after the lease has ended.
    pub(super) fn wake_waiters(&self) {
        super::catch_panic(|| self.ended.notify_waiters());
    }

    pub async fn wait_until_ended(&self, clock: &Clock) {
        match self.components.is_empty() {
            true => self.wait_until_woken().await,
            false => self.wait_until_any_component_ended(clock).await,
        }
    }

    /// No task watches the expiry of a Redisson entry, so the waiter sets a timer itself.
    fn wait_until_any_component_ended<'a>(&'a self, clock: &'a Clock) -> BoxFuture<'a, ()> {
        let components = self
            .components
            .iter()
            .map(|it| it.wait_until_woken().boxed());
        let expiry = async {
            while self.get_loss(clock.now()).is_none() {
                clock.sleep_until(self.held_until()).await;
            }
        };
        select_all(components.chain([expiry.boxed()]))
            .map(drop)
            .boxed()
    }

    async fn wait_until_woken(&self) {
        let ended = self.ended.notified();
        if self.held_until.load(SeqCst) != ENDED {
            ended.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn create_validity(held_until: u64) -> Validity {
        Validity {
            held_until: MonotonicTime(held_until),
            stop_at: MonotonicTime(held_until + 10),
        }
    }

    #[test]
    fn a_renewal_that_races_a_close_does_not_postpone_the_stop_deadline() {
        let create_lease = |_| Lease::new(LeaseId(1), Epoch(1), create_validity(100));
        let leases: Vec<_> = (0..20_000).map(create_lease).collect();
        let (now, stop_at) = (MonotonicTime(1), MonotonicTime(5));
        thread::scope(|scope| {
            scope.spawn(|| {
                for lease in &leases {
                    while lease.get_loss(now).is_none() {
                        lease.extend(create_validity(lease.held_until().0 + 1), now);
                    }
                }
            });
            for (index, lease) in leases.iter().enumerate() {
                // Waits a bounded time for the other thread, which may not have a core.
                let mut spins = 0..if index == 0 { 1 << 20 } else { 200 };
                while lease.held_until().0 == 100 && spins.next().is_some() {}
                lease.mark_ended(Loss::Closed, stop_at);
            }
        });
        for lease in &leases {
            lease.extend(create_validity(1000), now);
            assert_eq!(lease.stop_at(), stop_at);
            assert_eq!(lease.get_loss(now), Some(Loss::Closed));
        }
    }
}
