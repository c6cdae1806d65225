//! The guarantees that a finding can put at risk.

/// One of hallpass's guarantees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guarantee {
    /// Two conflicting guards are never both held.
    MutualExclusion,
    /// A grant's token is above those of earlier conflicting grants.
    IncreasingTokens,
    /// A hold ends a grace period before anyone else is granted.
    TimelyLossDetection,
    /// A lock whose holder is gone is released.
    NoLeaks,
    /// Requests are served in the order of their arrival.
    Fairness,
    /// A request for several names holds none until it holds all.
    AllOrNone,
    /// Exactly one request in each deadlock cycle fails.
    DeadlockResolution,
    /// A busy name and a failing store are different outcomes.
    BusyDistinctFromUnavailable,
}

impl Guarantee {
    /// All guarantees, in the manual's order.
    pub const ALL: &[Self] = &[
        Self::MutualExclusion,
        Self::IncreasingTokens,
        Self::TimelyLossDetection,
        Self::NoLeaks,
        Self::Fairness,
        Self::AllOrNone,
        Self::DeadlockResolution,
        Self::BusyDistinctFromUnavailable,
    ];

    /// The guarantees that a double grant violates.
    pub(crate) const VIOLATED_BY_DOUBLE_GRANT: &[Self] = &[
        Self::MutualExclusion,
        Self::IncreasingTokens,
        Self::TimelyLossDetection,
    ];

    /// The stable identifier that `hallpass doctor` prints, and uses as a JSON key.
    pub fn name(self) -> &'static str {
        match self {
            Self::MutualExclusion => "exclusion",
            Self::IncreasingTokens => "tokens rise",
            Self::TimelyLossDetection => "a holder knows in time",
            Self::NoLeaks => "nothing leaks",
            Self::Fairness => "everyone gets a turn",
            Self::AllOrNone => "all or none",
            Self::DeadlockResolution => "deadlocks end",
            Self::BusyDistinctFromUnavailable => "busy is not broken",
        }
    }
}
