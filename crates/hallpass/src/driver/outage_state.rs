//! What has been wrong with the store since its last successful response.

use std::time::Duration;

use hallpass_core::{MonotonicTime, WaitPolicy};

use crate::outage::MIN_OUTAGE_SILENCE;
use crate::store::timeout::CALL_TIMEOUT;
use crate::store::{StoreError, StoreErrorKind as Kind};

/// How long a request with the default wait tolerates an unavailable store.
pub(super) const SHORT_OUTAGE: Duration = Duration::from_secs(5);
/// How long the store may reject a connected client's credentials before every waiter fails.
const MAX_DENIAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct OutageState(Option<Outage>);

struct Outage {
    started_at: MonotonicTime,
    last_error: StoreError,
    last_error_at: MonotonicTime,
    /// When a renewal was last confirmed during the outage.
    renewed_at: Option<MonotonicTime>,
}

impl OutageState {
    pub fn is_active(&self) -> bool {
        self.0.is_some()
    }

    /// Returns whether there was an outage.
    #[inline]
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }

    pub fn record_error(&mut self, error: StoreError, now: MonotonicTime) {
        // A quarantine does not count toward the next outage, nor an outage toward a denial.
        let continued = self.0.take().filter(|it| match it.last_error.kind() {
            Kind::Quarantined(_) => false,
            Kind::Denied => true,
            _ => *error.kind() != Kind::Denied,
        });
        self.0 = Some(Outage {
            started_at: continued.as_ref().map_or(now, |it| it.started_at),
            renewed_at: continued.and_then(|it| it.renewed_at),
            last_error: error,
            last_error_at: now,
        });
    }

    pub fn record_renewal(&mut self, now: MonotonicTime) {
        if let Some(outage) = &mut self.0 {
            outage.renewed_at = Some(now);
        }
    }

    /// Requests with this wait policy, or a less tolerant one, fail now.
    pub fn get_failing_policy(&self, has_lease: bool, now: MonotonicTime) -> WaitPolicy {
        let Some(outage) = &self.0 else {
            return WaitPolicy::NoWait;
        };
        let (error, duration) = (&outage.last_error, now - outage.started_at);
        match error.kind() {
            Kind::Full if !has_lease => WaitPolicy::ThroughOutage,
            _ => get_failing_policy(error, duration),
        }
    }

    /// The last error, if it occurred at or after `since`.
    pub fn get_error_since(&self, since: MonotonicTime, now: MonotonicTime) -> Option<StoreError> {
        self.0.as_ref().filter(|it| it.last_error_at >= since)?;
        self.get_error(now)
    }

    /// The last error, with the kind that the outage's history gives it.
    pub fn get_error(&self, now: MonotonicTime) -> Option<StoreError> {
        let outage = self.0.as_ref()?;
        let (error, duration) = (outage.last_error.clone(), now - outage.started_at);
        let is_renewing = outage.renewed_at.is_some_and(|it| now - it < SHORT_OUTAGE);
        Some(match *error.kind() {
            Kind::Quarantined(mut quarantine) => {
                quarantine.left = quarantine.left.saturating_sub(now - outage.last_error_at);
                StoreError::quarantined(quarantine)
            }
            // These credentials worked before, so a rotation may be in progress.
            Kind::Denied if duration < SHORT_OUTAGE => error.with_kind(Kind::Transient),
            // The store serves established connections, so other clients may hold locks.
            Kind::Unreachable | Kind::ConnectTimedOut if is_renewing => {
                error.with_kind(Kind::Transient)
            }
            Kind::ConnectTimedOut if duration >= MIN_OUTAGE_SILENCE => {
                error.with_kind(Kind::Unreachable)
            }
            _ => error,
        })
    }
}

/// The most tolerant wait policy that fails once `error` has lasted for `duration`.
pub(super) fn get_failing_policy(error: &StoreError, duration: Duration) -> WaitPolicy {
    match error.kind() {
        Kind::Denied if duration >= MAX_DENIAL => WaitPolicy::ThroughOutage,
        Kind::Denied if duration >= SHORT_OUTAGE => WaitPolicy::UntilOutage,
        Kind::Denied => WaitPolicy::NoWait,
        _ if error.is_configuration_error() => WaitPolicy::ThroughOutage,
        // The next attempt can take a whole call timeout.
        _ if error.is_retryable() && duration + CALL_TIMEOUT >= SHORT_OUTAGE => {
            WaitPolicy::UntilOutage
        }
        _ => WaitPolicy::NoWait,
    }
}
