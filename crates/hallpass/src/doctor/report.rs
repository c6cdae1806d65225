use super::{Finding, Guarantee, Level};

/// The findings of [`Builder::check_up`](crate::Builder::check_up).
#[derive(Clone, Debug)]
pub struct Report {
    pub(super) findings: Vec<Finding>,
    /// Whether every check ran.
    pub(super) is_complete: bool,
}

/// Whether a [`Guarantee`] holds on the checked deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuaranteeStatus {
    /// Every check ran, and no finding puts it at risk.
    Holds,
    /// A finding names it in its [`risks`](Finding::risks).
    AtRisk,
    /// Not every check ran, or clients are rejected.
    Unknown,
}

impl Report {
    /// The results, in the order of the checks.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The level of the worst finding.
    pub fn level(&self) -> Level {
        let levels = self.findings.iter().map(|finding| finding.level);
        levels.max().unwrap_or(Level::Ok)
    }

    /// Returns whether `guarantee` holds, according to the findings.
    pub fn guarantee_status(&self, guarantee: Guarantee) -> GuaranteeStatus {
        if self.findings.iter().any(|it| it.risks.contains(&guarantee)) {
            GuaranteeStatus::AtRisk
        } else if self.is_complete && self.level() < Level::Fault {
            GuaranteeStatus::Holds
        } else {
            GuaranteeStatus::Unknown
        }
    }
}
