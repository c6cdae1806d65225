//! The intervals and deadlines that derive from a lease's length.

use std::time::Duration;

use crate::MonotonicTime;

/// The timing that follows from the length of a client's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseTiming {
    /// How long the store keeps the lease after each renewal.
    pub lease_length: Duration,
}

/// The two deadlines of a hold. Both precede the lease's expiry in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    /// From this time on, `is_held()` is false.
    pub held_until: MonotonicTime,
    /// Work that still runs at this time is stopped.
    pub stop_at: MonotonicTime,
}

impl LeaseTiming {
    /// The time between a confirmed renewal and the next.
    pub fn renewal_interval(self) -> Duration {
        self.lease_length / 5
    }

    /// The time between attempts while a renewal is unconfirmed.
    pub fn retry_interval(self) -> Duration {
        (self.lease_length / 10).min(Duration::from_millis(500))
    }

    /// The grace period: the time that a holder has to stop its work, from `held_until` to
    /// `stop_at`.
    pub fn grace(self) -> Duration {
        self.lease_length / 5
    }

    /// The safety margin: the time between the end of the grace period and the lease's expiry in
    /// the store. It allows for clock drift, and for the time that stopping the work takes.
    pub fn safety_margin(self) -> Duration {
        self.lease_length / 20
    }

    /// The validity that a confirmed renewal proves. It counts from `sent_at`, because the store
    /// restarted the lease at an unknown time between `sent_at` and the response.
    pub fn renewal_validity(self, sent_at: MonotonicTime) -> Validity {
        self.compute_validity(sent_at, self.lease_length)
    }

    /// The validity of a fixed lease of length `fixed_lease` that the store started after
    /// `sent_at`.
    pub fn fixed_lease_validity(self, sent_at: MonotonicTime, fixed_lease: Duration) -> Validity {
        let lease_length = self.lease_length.min(fixed_lease);
        Self { lease_length }.compute_validity(sent_at, fixed_lease)
    }

    fn compute_validity(self, sent_at: MonotonicTime, length: Duration) -> Validity {
        // The first operand allows for stopping the work, and the second for clock drift.
        let margin = self.safety_margin().max(length / 200);
        Validity {
            held_until: sent_at + (length - margin - self.grace()),
            stop_at: sent_at + (length - margin),
        }
    }
}

impl Validity {
    /// A validity without deadlines.
    pub const UNLIMITED: Self = Self {
        held_until: MonotonicTime::NEVER,
        stop_at: MonotonicTime::NEVER,
    };

    /// The validity of a hold that depends on `self` and `other`: the earlier of each deadline.
    #[must_use]
    pub fn intersect(self, other: Self) -> Self {
        Self {
            held_until: self.held_until.min(other.held_until),
            stop_at: self.stop_at.min(other.stop_at),
        }
    }
}
