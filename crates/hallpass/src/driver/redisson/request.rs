//! Takes a granted request's Redisson entries, and waits while a Redisson client holds a name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use hallpass_core::{Mode, MonotonicTime, Name, RequestId, WaitPolicy};
use smallvec::SmallVec;
use tokio::time::{sleep, timeout};

use super::subscriptions::Subscription;
use super::{HeldEntries, RedissonBridge};
use crate::driver::backoff::Backoff;
use crate::driver::outage_state::get_failing_policy;
use crate::driver::state::State;
use crate::driver::{Driver, HoldValidity, Lease, PendingRequest};
use crate::error::Error;
use crate::store::redisson::{EntryLock, EntryOp, EntryOutcome, EntrySet};
use crate::store::{Epoch, StoreError, StoreErrorKind};

/// The longest that a lost notification delays a waiter. An upgrade never gets one.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A shorter wait is not worth a subscription.
const MIN_SUBSCRIBED_WAIT: Duration = Duration::from_millis(10);

/// Takes the entries of one request. It outlives a grant that the request releases in order to wait.
pub(crate) struct EntryAcquisition<'a> {
    driver: &'a Driver,
    bridge: &'a RedissonBridge,
    wait_policy: WaitPolicy,
    /// The parent's lease, which covers the entries of all ancestors.
    parent_lease: Option<Arc<Lease>>,
    subscription: Option<Subscription>,
    /// Whether a Redisson client has held one of the names.
    was_blocked: bool,
}

pub(crate) enum EntryAcquisitionOutcome<'a> {
    /// The request has its entries, unless its hold has ended meanwhile.
    Taken(PendingRequest<'a>, HoldValidity),
    /// The grant was released, and the name may be free by now.
    Retry,
    /// A Redisson client held this name until the deadline.
    Busy(Name),
}

enum TakeError {
    Busy { name: Name, ttl: Duration },
    Failed(StoreError),
}

type Sets = SmallVec<Arc<HeldEntries>, 1>;

impl<'a> EntryAcquisition<'a> {
    pub(in crate::driver) fn new(
        driver: &'a Driver,
        bridge: &'a RedissonBridge,
        wait_policy: WaitPolicy,
        parent_lease: Option<Arc<Lease>>,
    ) -> Self {
        Self {
            driver,
            bridge,
            wait_policy,
            parent_lease,
            subscription: None,
            was_blocked: false,
        }
    }

    /// With `keeps_grant`, the request waits for Redisson ahead of hallpass's other waiters.
    pub async fn run(
        &mut self,
        request: PendingRequest<'a>,
        mut validity: HoldValidity,
        keeps_grant: bool,
        deadline: MonotonicTime,
    ) -> Result<EntryAcquisitionOutcome<'a>, Error> {
        let (driver, epoch) = (self.driver, validity.lease.epoch());
        let mut failures = None;
        while request
            .slot()
            .get_loss_under(&validity, driver.now())
            .is_none()
        {
            match self.take_entries(request.id(), &validity.lease).await {
                Ok(lease) => {
                    validity.lease = lease;
                    break;
                }
                Err(TakeError::Busy { name, ttl }) => {
                    (self.was_blocked, failures) = (true, None);
                    let time_left = deadline - driver.now();
                    if self.wait_policy == WaitPolicy::NoWait || time_left.is_zero() {
                        return Ok(EntryAcquisitionOutcome::Busy(name));
                    }
                    if !keeps_grant {
                        drop(request);
                        self.wait_for_release(epoch, name, ttl, time_left).await;
                        return Ok(EntryAcquisitionOutcome::Retry);
                    }
                    self.wait_for_release(epoch, name, ttl, time_left).await;
                }
                // The loop ends, because the hold has.
                Err(TakeError::Failed(_)) if validity.lease.get_loss(driver.now()).is_some() => {}
                Err(TakeError::Failed(error)) => {
                    let now = driver.now();
                    let create_backoff = || (now, Backoff::for_reconnects(Rng::new()));
                    let (failing_since, backoff) = failures.get_or_insert_with(create_backoff);
                    if now >= deadline || !self.can_retry(&error, now - *failing_since) {
                        // The store has granted the request, so it is not down.
                        return Err(Error::from(error).forbid_fail_open());
                    }
                    sleep(backoff.next_delay().min(deadline - now)).await;
                }
            }
        }
        Ok(EntryAcquisitionOutcome::Taken(request, validity))
    }

    fn can_retry(&self, error: &StoreError, duration: Duration) -> bool {
        error.is_retryable() && self.wait_policy > get_failing_policy(error, duration)
    }

    /// Takes the entries of all names that no ancestor holds, or of none. Returns a lease that is
    /// valid while those and the ancestors' entries are.
    async fn take_entries(
        &self,
        id: RequestId,
        lease: &Arc<Lease>,
    ) -> Result<Arc<Lease>, TakeError> {
        let op = match self.wait_policy {
            WaitPolicy::NoWait => EntryOp::TryTake,
            _ => EntryOp::Take,
        };
        let started = self.driver.update(|state| {
            let sets = self.create_sets(state, id, lease)?;
            if sets.is_empty() {
                return Ok((sets, SmallVec::new()));
            }
            state.core().report_end(id);
            let outcome_receivers = state.entry_outbox().enqueue_takes(id, op, &sets);
            Ok((sets, outcome_receivers))
        });
        let (sets, outcome_receivers) = started.map_err(TakeError::Failed)?;
        let mut raised_tokens = Vec::new();
        for (entries, outcome_receiver) in sets.iter().zip(outcome_receivers) {
            let error = match outcome_receiver.await {
                Ok(EntryOutcome::Taken(tokens)) => {
                    let tokens = entries.set.locks.iter().zip(tokens);
                    raised_tokens.extend(tokens.filter(|(lock, token)| *token > lock.token));
                    continue;
                }
                Ok(EntryOutcome::Busy { name, ttl }) => TakeError::Busy { name, ttl },
                Ok(EntryOutcome::Failed(error)) => TakeError::Failed(error),
                _ => TakeError::Failed(StoreError::no_response()),
            };
            self.driver.update(|state| state.entry_outbox().release(id));
            return Err(error);
        }
        for (lock, token) in raised_tokens {
            (self.driver).update(|state| state.core().raise_token(id, &lock.name, token));
        }
        let base_lease = self.parent_lease.as_ref().unwrap_or(lease);
        Ok(base_lease.intersect(sets.iter().map(|it| it.lease.clone())))
    }

    fn create_sets(
        &self,
        state: &mut State,
        id: RequestId,
        lease: &Lease,
    ) -> Result<Sets, StoreError> {
        if !state.core().contains(id) {
            let message = "the grant ended before its Redisson entries were taken";
            return Err(StoreError::new(
                StoreErrorKind::Transient,
                "grant_ended",
                message,
            ));
        }
        let mut locks_by_hash_slot = BTreeMap::<_, SmallVec<_, _>>::new();
        for (name, mode, token) in state.core().get_store_locks(id) {
            let hash_slot = locks_by_hash_slot.entry(self.bridge.store.get_hash_slot(&name)?);
            hash_slot.or_default().push(EntryLock {
                name,
                is_exclusive: mode == Mode::Exclusive,
                token,
            });
        }
        let has_waited = self.was_blocked || state.core().was_blocked(id);
        let validity = self.driver.settings.timing.renewal_validity(state.now());
        let create_set = |(hash_slot, locks)| HeldEntries {
            set: EntrySet {
                number: self.bridge.next_set_number.fetch_add(1, Relaxed),
                hash_slot,
                locks,
                has_waited,
            },
            lease: Arc::new(Lease::new(lease.id(), lease.epoch(), validity)),
            is_taken: AtomicBool::new(false),
            is_released: AtomicBool::new(false),
        };
        Ok(locks_by_hash_slot
            .into_iter()
            .map(create_set)
            .map(Arc::new)
            .collect())
    }

    /// Returns when it is worth trying to take `name` again.
    async fn wait_for_release(
        &mut self,
        epoch: Epoch,
        name: Name,
        ttl: Duration,
        time_left: Duration,
    ) {
        let delay = (ttl + Duration::from_millis(1))
            .min(POLL_INTERVAL)
            .min(time_left);
        let is_brief = ttl < MIN_SUBSCRIBED_WAIT;
        let subscription = match &mut self.subscription {
            Some(subscription) if subscription.is_for(epoch, &name) => {
                if timeout(delay, subscription.wait_for_release())
                    .await
                    .is_ok()
                    || is_brief
                {
                    return;
                }
                // The subscription may have been lost with its connection.
                subscription
            }
            _ if is_brief => return sleep(delay).await,
            other => other.insert(self.bridge.subscriptions.create(epoch, name)),
        };
        _ = timeout(POLL_INTERVAL.min(time_left), subscription.activate()).await;
    }
}
