//! Replicated stores under faults. Clients record what they hold, and a checker verifies the
//! history.

mod checker;
mod etcd;
mod recorder;
mod redis;
mod redis_faults;
mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::support::LEASE;

fn read_env_number(name: &str) -> Option<u32> {
    let value = std::env::var(name).ok()?;
    let number = value.trim().parse().ok().filter(|&number| number > 0);
    Some(number.unwrap_or_else(|| panic!("{name}={value:?} is not a whole number above 0")))
}

/// The number of faults that a test injects.
fn get_round_count(default_count: u32) -> u32 {
    read_env_number("HALLPASS_FAILOVER_ROUNDS").unwrap_or(default_count)
}

/// The clients' `max_lease`.
fn get_lease() -> Duration {
    let seconds = read_env_number("HALLPASS_FAILOVER_LEASE_SECONDS");
    seconds.map_or(LEASE, |seconds| Duration::from_secs(seconds.into()))
}

/// The time for which each fault made locking unavailable. `--nocapture` shows it.
#[derive(Default)]
struct Downtimes(BTreeMap<&'static str, Vec<Duration>>);

impl Downtimes {
    fn add(&mut self, fault: &'static str, pause: Duration) {
        self.0.entry(fault).or_default().push(pause);
    }

    fn print(self, store: &str) {
        for (fault, mut downtimes) in self.0 {
            downtimes.sort();
            let rounds = downtimes.len();
            let [median, max] = [rounds / 2, rounds - 1].map(|at| downtimes[at].as_secs_f64());
            println!("{store}, {fault}: {rounds} times, median {median:.1} s, max {max:.1} s");
        }
    }
}
