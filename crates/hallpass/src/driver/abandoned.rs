//! Removes what a lost lease left in the store.
//!
//! A renewal that was delayed on its way can extend a lease after the client has given it up.
//! Without this cleanup, its names would then stay taken for another lease.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use futures_util::StreamExt;
use tokio::sync::mpsc;

use super::backoff::Backoff;
use super::state::State;
use super::{Driver, Lease, RequestSlot};
use crate::error::Loss;
use crate::store::timeout::{with_call_timeout, with_connect_timeout};
use crate::store::{Batch, StoreError, StoreErrorKind};

pub(super) struct AbandonedLease {
    lease: Arc<Lease>,
    holders: Vec<Arc<RequestSlot>>,
    /// The batches that remove its tickets and are not yet confirmed.
    batches: VecDeque<Batch>,
}

pub(super) async fn run(
    driver: Arc<Driver>,
    mut leases: mpsc::UnboundedReceiver<AbandonedLease>,
    mut rng: Rng,
) {
    let leases = futures_util::stream::poll_fn(|cx| leases.poll_recv(cx));
    let clean_up = |lease: AbandonedLease| lease.clean_up(&driver, rng.fork());
    leases.for_each_concurrent(None, clean_up).await;
}

impl AbandonedLease {
    pub fn new(
        lease: Arc<Lease>,
        abandoned_state: hallpass_core::AbandonedLease<Arc<RequestSlot>>,
    ) -> Self {
        Self {
            lease,
            holders: abandoned_state.holders,
            batches: abandoned_state.batches.into(),
        }
    }

    async fn clean_up(mut self, driver: &Driver, rng: Rng) {
        self.wait_for_holders(driver).await;
        if driver.redisson.is_some() {
            driver.update(|state| state.entry_outbox().release_all_of(self.lease.id()));
        }
        // After any other loss, the store no longer has the lease.
        let is_expired = self
            .lease
            .get_loss(driver.now())
            .is_some_and(Loss::is_expiry);
        let mut backoff = Backoff::for_reconnects(rng);
        while is_expired && !self.has_epoch_ended(driver) {
            match self.remove_from_store(driver).await {
                Err(error) if error.is_retryable() => {
                    tokio::time::sleep(backoff.next_delay()).await;
                }
                _ => break,
            }
        }
        driver.update(State::on_abandoned_lease_removed);
    }

    /// Waits until every guard is dropped, or until the store would have ended the lease anyway.
    async fn wait_for_holders(&mut self, driver: &Driver) {
        let holders = std::mem::take(&mut self.holders);
        let all_released = async {
            for slot in holders {
                slot.wait_until(RequestSlot::is_released).await;
            }
        };
        let lease_end = self.lease.stop_at() + driver.settings.timing.safety_margin();
        tokio::select! {
            biased;
            () = all_released => {}
            () = driver.clock.sleep_until(lease_end) => {}
        }
    }

    fn has_epoch_ended(&self, driver: &Driver) -> bool {
        driver.update(|state| {
            state
                .lease()
                .is_some_and(|it| it.epoch() != self.lease.epoch())
        })
    }

    /// Ending the lease is not enough, because a queue remembers how long its holders' leases last.
    async fn remove_from_store(&mut self, driver: &Driver) -> Result<(), StoreError> {
        let (epoch, id) = (self.lease.epoch(), self.lease.id());
        let connection = with_connect_timeout(driver.store.connect(None)).await?;
        while let Some(batch) = self.batches.front() {
            match with_call_timeout(connection.apply(epoch, batch)).await {
                Err(error) if error.is_retryable() => return Err(error),
                // OutOfOrder means that an earlier attempt was applied.
                Err(error) if *error.kind() != StoreErrorKind::OutOfOrder => self.batches.clear(),
                _ => drop(self.batches.pop_front()),
            }
        }
        with_call_timeout(connection.end(epoch, id)).await
    }
}
