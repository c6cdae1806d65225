//! The task that renews a client's lease and its Redisson entries.
//!
//! It never locks the client's state, so a thread that stalls with that lock delays no renewal.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hallpass_core::{MonotonicTime, RequestId};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::backoff::Backoff;
use super::lease_keeper::{connect, end_lease_on_error};
use super::redisson::RenewalRound;
use super::state::State;
use super::{Driver, Lease};
use crate::error::Loss;
use crate::store::timeout::with_call_timeout;
use crate::store::{Renewal, Revocation, StoreConnection, StoreError, Sweep};
use crate::telemetry::events::{self, StoreCall};

/// The delay between the steps of a sweep, which leaves the store most of its time.
const SWEEP_DELAY: Duration = Duration::from_millis(2);

/// What a renewal found, for the lease keeper to apply.
pub(super) enum RenewalReport {
    LeaseRenewed {
        revocations: Vec<Revocation>,
        /// Dropped when the revocations have been applied.
        _applied: oneshot::Sender<()>,
    },
    EntriesLost(Vec<RequestId>),
}

impl RenewalReport {
    pub fn apply(&self, state: &mut State) {
        match self {
            Self::LeaseRenewed { revocations, .. } => {
                state.on_lease_renewed();
                revocations.iter().for_each(|it| state.revoke(*it));
            }
            Self::EntriesLost(request_ids) => state.on_entries_lost(request_ids),
        }
    }
}

type ReportSender = UnboundedSender<RenewalReport>;

/// Passes leases to the [`Renewer`].
pub(super) struct RenewalRequests(UnboundedSender<(Arc<Lease>, ReportSender)>);

impl RenewalRequests {
    /// The returned channel closes when the lease ends.
    pub fn start_renewing(&self, lease: Arc<Lease>) -> UnboundedReceiver<RenewalReport> {
        let (sender, reports) = unbounded_channel();
        _ = self.0.send((lease, sender));
        reports
    }
}

pub(super) struct Renewer {
    driver: Arc<Driver>,
    leases: UnboundedReceiver<(Arc<Lease>, ReportSender)>,
    backoff: Backoff,
}

/// A renewal that the store confirmed.
struct Confirmation {
    connection: Arc<dyn StoreConnection>,
    sent_at: MonotonicTime,
    renewal: Renewal,
}

impl Renewer {
    pub fn new(driver: Arc<Driver>, rng: Rng) -> (Self, RenewalRequests) {
        let (requests, leases) = unbounded_channel();
        let backoff = Backoff::for_renewals(driver.settings.timing, rng);
        let renewer = Self {
            driver,
            leases,
            backoff,
        };
        (renewer, RenewalRequests(requests))
    }

    pub async fn run(mut self) {
        while let Some((lease, reports)) = self.leases.recv().await {
            self.backoff.reset();
            tokio::select! {
                biased;
                () = lease.wait_until_ended(&self.driver.clock) => {}
                () = renew_until_lost(&self.driver, &lease, &reports, &mut self.backoff) => {}
            }
            // The lease keeper wakes the holders too, but its thread may be stalled.
            lease.wake_waiters();
        }
    }
}

/// An attempt with no response is not cancelled. Later ones start beside it, on new connections.
async fn renew_until_lost(
    driver: &Driver,
    lease: &Lease,
    reports: &ReportSender,
    backoff: &mut Backoff,
) {
    let timing = driver.settings.timing;
    let get_due_time = |time, lease_age| match driver.renews_lease {
        true => time + timing.renewal_interval().saturating_sub(lease_age),
        false => MonotonicTime::NEVER,
    };
    let entry_renewer = (driver.redisson.as_ref()).map(|bridge| bridge.create_renewer(lease.id()));
    let (mut attempts, mut entry_round) = (FuturesUnordered::new(), FuturesUnordered::new());
    let mut idle_connection = None;
    let lease_age = timing.renewal_validity(driver.now()).held_until - lease.held_until();
    let mut due_at = get_due_time(driver.now(), lease_age);
    while lease.get_loss(driver.now()).is_none() {
        tokio::select! {
            biased;
            Some((reused_idle_connection, result)) = attempts.next() => match result {
                Ok(Confirmation { connection, sent_at, renewal }) => {
                    lease.extend(timing.renewal_validity(sent_at), driver.now());
                    lease.set_expiry_cause(Loss::Unrenewed);
                    attempts.clear();
                    backoff.reset();
                    report_renewal(driver, lease, renewal.revocations, reports).await;
                    idle_connection = Some(connection);
                    due_at = match renewal.sweep {
                        Sweep::Complete => get_due_time(sent_at, Duration::ZERO),
                        Sweep::Incomplete => driver.now() + SWEEP_DELAY,
                    };
                }
                Err(error) => {
                    record_failure(driver, lease, error);
                    // An idle connection may have been closed, which says nothing about the store.
                    if reused_idle_connection {
                        due_at = driver.now();
                    }
                }
            },
            Some(round) = entry_round.next() => {
                let RenewalRound { lost_request_ids, has_failures } = round;
                if !lost_request_ids.is_empty() {
                    _ = reports.send(RenewalReport::EntriesLost(lost_request_ids));
                }
                if has_failures {
                    due_at = due_at.min(driver.now() + timing.retry_interval());
                }
            }
            () = driver.signals.revocation_pending.notified(), if attempts.is_empty() => {
                due_at = driver.now();
            }
            () = driver.clock.sleep_until(due_at.min(lease.held_until())) => {
                let connection = idle_connection.take();
                attempts.push(async move {
                    (connection.is_some(), renew_once(driver, lease, connection).await)
                });
                if entry_round.is_empty() {
                    entry_round.extend(entry_renewer.as_ref().map(|it| it.renew_due(driver)));
                }
                // Retries get closer again near the deadline, so that backoff costs no lease.
                let half_time_left = (lease.held_until() - driver.now()) / 2;
                let max_delay = half_time_left.max(timing.retry_interval() / 2);
                due_at = driver.now() + backoff.next_delay().min(max_delay);
            }
        }
    }
}

async fn renew_once(
    driver: &Driver,
    lease: &Lease,
    connection: Option<Arc<dyn StoreConnection>>,
) -> Result<Confirmation, StoreError> {
    let connection = match connection {
        Some(connection) => connection,
        None => connect(driver).await?,
    };
    let (sent_at, call) = (driver.now(), StoreCall::start());
    let renewal = connection.renew(
        lease.epoch(),
        lease.id(),
        driver.settings.timing.lease_length,
    );
    let result = with_call_timeout(renewal).await;
    if let Some(duration) = call.finish(&result) {
        driver.report(move || events::record_renewal(duration));
    }
    Ok(Confirmation {
        renewal: result?,
        connection,
        sent_at,
    })
}

/// The next renewal waits until the revoked holders know. Otherwise one of them could pass its
/// work a later deadline than the time at which its names are granted to others.
async fn report_renewal(
    driver: &Driver,
    lease: &Lease,
    revocations: Vec<Revocation>,
    reports: &ReportSender,
) {
    let (has_revocations, (_applied, applied)) = (!revocations.is_empty(), oneshot::channel());
    _ = reports.send(RenewalReport::LeaseRenewed {
        revocations,
        _applied,
    });
    if has_revocations {
        tokio::select! {
            biased;
            _ = applied => {}
            () = driver.clock.sleep_until(lease.held_until()) => {}
        }
    }
}

fn record_failure(driver: &Driver, lease: &Lease, error: StoreError) {
    let has_ended = end_lease_on_error(driver, lease, &error).is_some();
    let cause = Loss::from_renewal_error(&error);
    let is_new_cause = !has_ended && lease.set_expiry_cause(cause) != cause;
    driver.report(move || {
        events::count_renewal_failure();
        match is_new_cause {
            true => tracing::warn!(%error, "a renewal failed"),
            false => tracing::debug!(%error, "a renewal failed"),
        }
    });
}
