//! The task that opens a client's lease, opens the next after a loss, and applies revocations.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use hallpass_core::Validity;

use super::backoff::Backoff;
use super::renewer::RenewalRequests;
use super::state::Phase;
use super::{Driver, Lease, QuarantineCallback, TaskGroup};
use crate::error::Loss;
use crate::store::timeout::{with_call_timeout, with_connect_timeout};
use crate::store::{LeaseId, LeaseParams, Quarantine};
use crate::store::{StoreConnection, StoreError, StoreErrorKind};
use crate::telemetry::events::{self, StoreCall};

/// The length of a lease that is never renewed.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

pub(super) struct LeaseKeeper {
    driver: Arc<Driver>,
    backoff: Backoff,
    /// The source of lease ids.
    rng: Rng,
    on_quarantine: Option<QuarantineCallback>,
    /// Whether the current quarantine has been counted in the metrics.
    is_quarantine_counted: bool,
    /// The first lease is opened on the caller's runtime, and later ones on the timer thread.
    task_group: TaskGroup,
}

impl LeaseKeeper {
    pub fn new(
        driver: Arc<Driver>,
        mut rng: Rng,
        on_quarantine: Option<QuarantineCallback>,
    ) -> Self {
        Self {
            driver,
            backoff: Backoff::for_reconnects(rng.fork()),
            rng,
            on_quarantine,
            is_quarantine_counted: false,
            task_group: TaskGroup::Caller,
        }
    }

    pub async fn run(mut self, renewer: RenewalRequests) {
        self.task_group = TaskGroup::Timers;
        loop {
            match (self.driver).update(|state| (state.phase(), state.lease().cloned())) {
                (Phase::Open, Some(lease)) => self.apply_renewals(&lease, &renewer).await,
                (Phase::Open, None) => self.reopen_lease().await,
                _ => return,
            }
        }
    }

    /// Has `lease` renewed, and applies what each renewal found, until the lease ends.
    async fn apply_renewals(&self, lease: &Arc<Lease>, renewer: &RenewalRequests) {
        let mut reports = renewer.start_renewing(lease.clone());
        while let Some(report) = reports.recv().await {
            self.driver.update(|state| {
                if state.lease().is_some_and(|it| it.id() == lease.id()) {
                    report.apply(state);
                }
            });
        }
        lease.wait_until_ended(&self.driver.clock).await;
    }

    /// Makes one attempt to open a lease. After a failure it sleeps until the next is due.
    async fn reopen_lease(&mut self) {
        let result = match connect(&self.driver).await {
            Ok(connection) => self.open_lease(&*connection).await,
            Err(error) => Err(error),
        };
        let Err(error) = result else {
            return self.backoff.reset();
        };
        self.driver
            .update(|state| state.on_store_error(error.clone()));
        let delay = match *error.kind() {
            StoreErrorKind::Quarantined(quarantine) => {
                self.announce_quarantine(quarantine);
                quarantine.left
            }
            _ => self.backoff.next_delay(),
        };
        tokio::time::sleep(delay).await;
    }

    pub async fn open_lease(&mut self, connection: &dyn StoreConnection) -> Result<(), StoreError> {
        let (driver, timing) = (&self.driver, self.driver.settings.timing);
        let (sent_at, token_floor) = driver.update(|state| (state.now(), state.highest_token()));
        let params = LeaseParams {
            lease: LeaseId(self.rng.u64(..)),
            length: if driver.renews_lease {
                timing.lease_length
            } else {
                CENTURY
            },
            max_lease: driver.settings.max_lease,
            token_floor,
            owner: driver.owner.encode(),
        };
        let call = StoreCall::start();
        let result = with_call_timeout(connection.open(&params)).await;
        if let Some(duration) = call.finish(&result) {
            (driver.reporter).report_from(self.task_group, move || events::record_open(duration));
        }
        if let Err(StoreErrorKind::Quarantined(quarantine)) =
            result.as_ref().map_err(|it| it.kind())
            && !std::mem::replace(&mut self.is_quarantine_counted, true)
        {
            let cause = quarantine.cause;
            (driver.reporter).report_from(self.task_group, move || events::count_quarantine(cause));
        }
        let validity = match driver.renews_lease {
            true => timing.renewal_validity(sent_at),
            false => Validity::UNLIMITED,
        };
        let lease = Arc::new(Lease::new(params.lease, result?, validity));
        self.is_quarantine_counted = false;
        driver.update(|state| {
            if state.now() >= validity.held_until {
                let (latency, lease) = (state.now() - sent_at, timing.lease_length);
                let message = format!("a call took {latency:.1?}, too long for lease={lease:?}");
                let error = StoreError::new(StoreErrorKind::Transient, "lease_too_short", message);
                return Err(error.with_remediation("raise the lease"));
            }
            if state.phase() == Phase::Open {
                state.on_lease_opened(lease);
            }
            Ok(())
        })
    }

    pub fn announce_quarantine(&self, quarantine: Quarantine) {
        self.driver.report(move || {
            tracing::warn!(cause = ?quarantine.cause, left = ?quarantine.left, "{quarantine}");
        });
        if let Some(callback) = self.on_quarantine.clone() {
            // The caller's code must not delay the timers of other clients.
            tokio::task::spawn_blocking(move || callback(quarantine));
        }
    }
}

/// Opens a connection that gets no notifications.
pub(super) async fn connect(driver: &Driver) -> Result<Arc<dyn StoreConnection>, StoreError> {
    let result = with_connect_timeout(driver.store.connect(None)).await;
    result.inspect_err(|_| driver.report(events::count_connect_failure))
}

/// Marks `lease` as ended if `error` says that it has, and returns the loss.
pub(super) fn end_lease_on_error(
    driver: &Driver,
    lease: &Lease,
    error: &StoreError,
) -> Option<Loss> {
    let (loss, grace) = match error.kind() {
        StoreErrorKind::EpochEnded => (Loss::DataLost, driver.settings.timing.grace()),
        StoreErrorKind::LeaseEnded => (Loss::LeaseEnded, Duration::ZERO),
        _ => return None,
    };
    lease.mark_ended(loss, driver.now() + grace);
    Some(loss)
}
