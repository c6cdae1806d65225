//! Delays between retries. Jitter adds up to 100% to each, so that clients do not retry in step.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use fastrand::Rng;
use hallpass_core::LeaseTiming;

const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(25);
const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(250);

pub(super) struct Backoff {
    builder: ExponentialBuilder,
    rng: Rng,
    /// `None` until the first failure after a success.
    delays: Option<ExponentialBackoff>,
}

impl Backoff {
    pub fn for_reconnects(rng: Rng) -> Self {
        Self::new(MIN_RECONNECT_DELAY, MAX_RECONNECT_DELAY, rng)
    }

    pub fn for_renewals(timing: LeaseTiming, rng: Rng) -> Self {
        let retry_interval = timing.retry_interval();
        Self::new(retry_interval / 2, retry_interval, rng)
    }

    fn new(min_delay: Duration, max_delay: Duration, rng: Rng) -> Self {
        let builder = ExponentialBuilder::new()
            .with_min_delay(min_delay)
            .with_max_delay(max_delay)
            .with_jitter()
            .without_max_times();
        Self {
            builder,
            rng,
            delays: None,
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        let create_delays = || self.builder.with_jitter_seed(self.rng.u64(..)).build();
        let delay = self.delays.get_or_insert_with(create_delays).next();
        delay.expect("the backoff has no limit on attempts")
    }

    /// Call it after a success.
    pub fn reset(&mut self) {
        self.delays = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_maximum_and_differ_between_clients() {
        let collect_delays = |seed| {
            let mut backoff = Backoff::for_reconnects(Rng::with_seed(seed));
            [(); 6].map(|()| backoff.next_delay().as_millis())
        };
        for (delay, base) in collect_delays(1)
            .into_iter()
            .zip([25, 50, 100, 200, 250, 250])
        {
            assert!((base - 1..=2 * base).contains(&delay), "{delay} for {base}");
        }
        assert_ne!(collect_delays(1), collect_delays(2));
    }
}
