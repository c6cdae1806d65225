//! Metrics and spans, through the `metrics` and `tracing` facades.

mod category;
pub(crate) mod events;
mod hold;
mod names;
mod request;

use std::time::Duration;

use metrics::{Gauge, Key, Level, Metadata};

pub use self::category::declare_resource_types;
pub(crate) use self::hold::HoldMetrics;
pub(crate) use self::request::RequestMetrics;

static METADATA: Metadata<'static> = Metadata::new("hallpass", Level::INFO, None);

#[inline]
fn increment_counter(key: &Key) {
    metrics::with_recorder(|it| it.register_counter(key, &METADATA)).increment(1);
}

#[inline]
fn record_duration(key: &Key, duration: Duration) {
    metrics::with_recorder(|it| it.register_histogram(key, &METADATA)).record(duration);
}

/// Adds 1 to a gauge until it is dropped.
struct GaugeGuard(Gauge);

impl GaugeGuard {
    #[inline]
    fn new(key: &Key) -> Self {
        let gauge = metrics::with_recorder(|it| it.register_gauge(key, &METADATA));
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for GaugeGuard {
    #[inline]
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

fn to_millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
