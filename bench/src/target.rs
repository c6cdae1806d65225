//! Performance targets, as ratios between contenders in one benchmark run.

use std::fmt;

use crate::contenders::Kind;
use crate::job::Pattern;
use crate::summary::{Row, Summary};
use crate::worker_group::Variant;

#[derive(Clone, Copy)]
pub enum Reference {
    BestPeer,
    Redisson,
    FairRedisson,
    Baseline,
}

impl Reference {
    fn includes(self, variant: Variant) -> bool {
        match self {
            Self::BestPeer => variant.kind.is_peer(),
            Self::Redisson => variant.kind == Kind::Redisson,
            Self::FairRedisson => {
                variant.kind == Kind::Redisson && variant.pattern == Pattern::Fair
            }
            Self::Baseline => variant.kind == Kind::Baseline,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The minimum throughput ratio to the fastest variant that matches the reference.
    Rate(f64, Reference),
    /// The minimum ratio of the lowest peer p99 latency to that of hallpass.
    TailLatency(f64),
    /// The minimum throughput ratio to Redisson, with `redisson=true`.
    Bridged(f64),
}

pub struct Comparison {
    pub reference: Variant,
    pub ratio: f64,
    pub met: bool,
}

impl Target {
    /// Describes the ratio that [`Self::evaluate`] computes.
    pub fn metric_name(self) -> &'static str {
        match self {
            Self::Rate(..) => "throughput",
            Self::TailLatency(_) => "p99 latency, times shorter",
            Self::Bridged(_) => "throughput, bridged",
        }
    }

    /// Compares hallpass with the best matching variant. Returns `None` if either did not run.
    pub fn evaluate(self, row: &Row) -> Option<Comparison> {
        let (subject_kind, min_ratio, references) = match self {
            Self::Rate(min_ratio, references) => (Kind::Hallpass, min_ratio, references),
            Self::TailLatency(min_ratio) => (Kind::Hallpass, min_ratio, Reference::BestPeer),
            Self::Bridged(min_ratio) => (Kind::Bridged, min_ratio, Reference::Redisson),
        };
        let subject = row
            .summaries
            .iter()
            .find(|it| it.variant.kind == subject_kind)?;
        let compare = |other: &Summary| {
            let ratio = match self {
                Self::Rate(..) | Self::Bridged(_) => subject.rate / other.rate,
                Self::TailLatency(_) => other.p99_micros / subject.p99_micros,
            };
            Comparison {
                reference: other.variant,
                ratio,
                met: ratio >= min_ratio,
            }
        };
        let references = row
            .summaries
            .iter()
            .filter(|it| references.includes(it.variant));
        references
            .map(compare)
            .min_by(|a, b| a.ratio.total_cmp(&b.ratio))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate(min_ratio, Reference::BestPeer) => write!(f, "{min_ratio}x the best peer"),
            Self::Rate(min_ratio, Reference::Redisson) => write!(f, "{min_ratio}x Redisson"),
            Self::Rate(min_ratio, Reference::FairRedisson) => {
                write!(f, "{min_ratio}x Redisson's fair lock")
            }
            Self::Rate(min_ratio, Reference::Baseline) => write!(f, "{min_ratio}x the baseline"),
            Self::Bridged(min_ratio) => write!(f, "{min_ratio}x Redisson, when bridged"),
            Self::TailLatency(min_ratio) => write!(f, "p99 {min_ratio}x shorter than any peer's"),
        }
    }
}
