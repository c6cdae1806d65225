//! The metrics and the span of a request, until it is granted or fails.

use hallpass_core::{Mode, MonotonicTime, Name, Owner};
use metrics::counter;
use tracing::Span;
use tracing::field::Empty;

use super::category::{Category, find_resource_type};
use super::{GaugeGuard, HoldMetrics, increment_counter, names, record_duration, to_millis};
use crate::clock::Clock;
use crate::error::Error;

/// Dropping it before an outcome is recorded reports a cancellation.
pub(crate) struct RequestMetrics<'a> {
    clock: &'a Clock,
    category: &'static Category,
    /// `None` if the span is disabled.
    span: Option<Box<Span>>,
    /// `None` until the request has reached the core.
    started_at: Option<MonotonicTime>,
    /// `None` once the outcome is recorded.
    waiter: Option<GaugeGuard>,
}

impl<'a> RequestMetrics<'a> {
    #[inline]
    pub fn start(
        clock: &'a Clock,
        owner: &Owner,
        locks: &[(Name, Mode)],
        category: Option<&'static str>,
    ) -> Self {
        let resource_type = locks.first().and_then(|(name, _)| find_resource_type(name));
        let category = Category::get(category.or(resource_type));
        let span = tracing::info_span!(
            "lock",
            category = category.name,
            resource_type = resource_type.unwrap_or(Category::DEFAULT_NAME),
            mode = describe_modes(locks),
            names = locks.len(),
            instance = format!("{}:{}", owner.host, owner.pid),
            outcome = Empty,
            contended = Empty,
            wait_ms = Empty,
            token = Empty,
            hold_ms = Empty,
            end = Empty,
        );
        Self {
            clock,
            category,
            span: (!span.is_disabled()).then(|| Box::new(span)),
            started_at: None,
            waiter: Some(GaugeGuard::new(&category.waiters)),
        }
    }

    pub fn set_started_at(&mut self, started_at: MonotonicTime) {
        self.started_at = Some(started_at);
    }

    #[inline]
    pub fn record_grant(
        &mut self,
        token: u64,
        was_blocked: bool,
        now: MonotonicTime,
    ) -> HoldMetrics {
        self.record_outcome("granted", was_blocked, now);
        increment_counter(&self.category.granted);
        if let Some(span) = self.span.as_deref() {
            let (category, wait_ms) = (self.category.name, self.get_wait_millis(now));
            span.record("token", token);
            tracing::debug!(parent: span, category, wait_ms, "lock granted");
        }
        HoldMetrics::start(self.category, self.span.take(), now)
    }

    pub fn record_busy(&mut self) {
        self.record_failure("busy", true);
    }

    pub fn record_error(&mut self, error: &Error) {
        let (outcome, is_contended) = match error {
            Error::Timeout(_) => ("timeout", true),
            Error::Deadlock(_) => ("deadlock", true),
            Error::Lost(_) => ("parent_lost", false),
            Error::Unavailable(it) if it.quarantine().is_some() => ("quarantined", false),
            Error::Unavailable(_) => ("unavailable", false),
            Error::Config(_) => ("misconfigured", false),
            Error::Invalid(_) => ("invalid", false),
            Error::Closed => ("closed", false),
        };
        self.record_failure(outcome, is_contended);
    }

    fn record_failure(&mut self, outcome: &'static str, is_contended: bool) {
        let (category, now) = (self.category.name, self.clock.now());
        self.record_outcome(outcome, is_contended, now);
        counter!(names::ATTEMPTS, "category" => category, "outcome" => outcome).increment(1);
        let Some(span) = self.span.as_deref() else {
            return;
        };
        let wait_ms = self.get_wait_millis(now);
        match outcome {
            "busy" | "cancelled" => {
                tracing::debug!(parent: span, category, outcome, wait_ms, "lock not taken");
            }
            _ => tracing::info!(parent: span, category, outcome, wait_ms, "lock not taken"),
        }
    }

    #[inline]
    fn record_outcome(&mut self, outcome: &'static str, is_contended: bool, now: MonotonicTime) {
        self.waiter = None;
        record_duration(&self.category.wait, now - self.started_at.unwrap_or(now));
        if is_contended {
            increment_counter(&self.category.contended);
        }
        if let Some(span) = &self.span {
            span.record("outcome", outcome);
            span.record("contended", is_contended);
            span.record("wait_ms", self.get_wait_millis(now));
        }
    }

    fn get_wait_millis(&self, now: MonotonicTime) -> f64 {
        to_millis(now - self.started_at.unwrap_or(now))
    }
}

impl Drop for RequestMetrics<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.is_some() {
            self.record_failure("cancelled", false);
        }
    }
}

fn describe_modes(locks: &[(Name, Mode)]) -> &'static str {
    let labels = locks.iter().map(|(_, mode)| match mode {
        Mode::Exclusive => "exclusive",
        Mode::Shared => "shared",
        Mode::Permit(_) => "permit",
    });
    let common = labels.reduce(|all, next| if all == next { all } else { "mixed" });
    common.unwrap_or("none")
}
