//! The metrics and the span of a hold, from its grant to its release or loss.

use std::time::Duration;

use hallpass_core::MonotonicTime;
use metrics::counter;
use tracing::Span;

use super::category::Category;
use super::{GaugeGuard, names, record_duration, to_millis};
use crate::error::{Error, Loss};

pub(crate) struct HoldMetrics {
    category: &'static Category,
    /// `None` if the span is disabled.
    span: Option<Box<Span>>,
    granted_at: MonotonicTime,
    holder: GaugeGuard,
}

/// A hold that is over. It is reported when this is dropped.
pub(crate) struct FinishedHold {
    category: &'static Category,
    span: Option<Box<Span>>,
    duration: Duration,
    end: HoldEnd,
}

#[derive(Clone, Copy)]
enum HoldEnd {
    Released,
    Panicked,
    Unconfirmed,
    Lost(Loss),
}

impl HoldMetrics {
    #[inline]
    pub(super) fn start(
        category: &'static Category,
        span: Option<Box<Span>>,
        now: MonotonicTime,
    ) -> Self {
        Self {
            category,
            span,
            granted_at: now,
            holder: GaugeGuard::new(&category.holders),
        }
    }

    /// Lowers the gauge of holders. `loss` is `None` for a release.
    #[inline]
    pub fn finish(self, now: MonotonicTime, loss: Option<Loss>) -> FinishedHold {
        drop(self.holder);
        FinishedHold {
            category: self.category,
            span: self.span,
            duration: now - self.granted_at,
            end: match loss {
                Some(loss) => HoldEnd::Lost(loss),
                None if std::thread::panicking() => HoldEnd::Panicked,
                None => HoldEnd::Released,
            },
        }
    }
}

impl FinishedHold {
    pub fn record_release_error(&mut self, error: &Error) {
        self.end = match error {
            Error::Lost(loss) => HoldEnd::Lost(*loss),
            _ => HoldEnd::Unconfirmed,
        };
    }

    #[cold]
    fn count_failure(&self) {
        let (category, reason) = (self.category.name, self.end.label());
        match self.end {
            HoldEnd::Lost(_) => counter!(names::LOST, "category" => category, "reason" => reason),
            _ => counter!(names::RELEASE_FAILURES, "category" => category),
        }
        .increment(1);
    }

    #[inline(never)]
    fn record_in_span(&self, span: &Span) {
        let (category, reason) = (self.category.name, self.end.label());
        let hold_ms = to_millis(self.duration);
        span.record("hold_ms", hold_ms);
        span.record("end", reason);
        match self.end {
            HoldEnd::Released | HoldEnd::Panicked => {
                tracing::debug!(parent: span, category, hold_ms, "lock released");
            }
            HoldEnd::Unconfirmed => {
                tracing::info!(parent: span, category, hold_ms, "lock release not confirmed");
            }
            HoldEnd::Lost(_) => {
                tracing::warn!(parent: span, category, reason, hold_ms, "lock lost")
            }
        }
    }
}

impl Drop for FinishedHold {
    #[inline]
    fn drop(&mut self) {
        record_duration(&self.category.hold, self.duration);
        if matches!(self.end, HoldEnd::Unconfirmed | HoldEnd::Lost(_)) {
            self.count_failure();
        }
        if let Some(span) = &self.span {
            self.record_in_span(span);
        }
    }
}

impl HoldEnd {
    fn label(self) -> &'static str {
        match self {
            Self::Released | Self::Lost(Loss::Released) => "released",
            Self::Panicked => "panicked",
            Self::Unconfirmed => "unconfirmed",
            Self::Lost(
                Loss::Unrenewed | Loss::AccessDenied | Loss::NotPrimary | Loss::RenewalRejected,
            ) => "unrenewed",
            Self::Lost(Loss::LeaseEnded) => "lease_ended",
            Self::Lost(Loss::DataLost) => "data_lost",
            Self::Lost(Loss::FixedLeaseEnded) => "fixed_lease_ended",
            Self::Lost(Loss::Revoked) => "revoked",
            Self::Lost(Loss::EntryRemoved) => "entry_removed",
            // A forked child reports nothing of its parent's holds.
            Self::Lost(Loss::Closed | Loss::Forked) => "closed",
        }
    }
}
