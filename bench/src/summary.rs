//! Summary statistics over the trials of one variant.

use std::time::Duration;

use crate::job::TrialStats;
use crate::worker_group::Variant;
use crate::workload::Workload;

pub struct Row {
    pub workload: &'static Workload,
    pub summaries: Vec<Summary>,
}

/// Each metric is an independent median over the rounds, except `rate_range`.
pub struct Summary {
    pub variant: Variant,
    pub rate: f64,
    pub rate_range: (f64, f64),
    pub p99_micros: f64,
    pub max_latency_micros: f64,
    pub min_ops: f64,
    pub max_ops: f64,
    /// The fraction of time for which the lock was held, in the trials with a nonzero hold time.
    pub held: Option<f64>,
}

impl Summary {
    pub fn new(variant: Variant, trial: Duration, rounds: &[TrialStats], held: Vec<f64>) -> Self {
        let median_of = |metric: &dyn Fn(&TrialStats) -> u64| {
            median(rounds.iter().map(|it| metric(it) as f64).collect())
        };
        let rate = |it: &TrialStats| it.ops.iter().sum::<u64>() as f64 / trial.as_secs_f64();
        let rates = || rounds.iter().map(rate);
        Self {
            variant,
            rate: median(rates().collect()),
            rate_range: (
                rates().fold(f64::MAX, f64::min),
                rates().fold(0.0, f64::max),
            ),
            p99_micros: median_of(&|it| it.latency.value_at_quantile(0.99)),
            max_latency_micros: median_of(&|it| it.latency.max()),
            min_ops: median_of(&|it| it.ops.iter().copied().min().unwrap_or(0)),
            max_ops: median_of(&|it| it.ops.iter().copied().max().unwrap_or(0)),
            held: (!held.is_empty()).then(|| median(held)),
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

pub fn format_count(value: f64) -> String {
    match value {
        ..1e3 => format!("{value:.0}"),
        ..1e4 => format!("{:.2}k", value / 1e3),
        ..1e5 => format!("{:.1}k", value / 1e3),
        _ => format!("{:.0}k", value / 1e3),
    }
}

pub fn format_micros(micros: f64) -> String {
    match micros {
        ..1e3 => format!("{micros:.0} µs"),
        ..1e5 => format!("{:.1} ms", micros / 1e3),
        _ => format!("{:.0} ms", micros / 1e3),
    }
}
