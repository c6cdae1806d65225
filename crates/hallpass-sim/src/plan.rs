//! Generates the requests of a seed.

use std::time::Duration;

use fastrand::Rng;
use hallpass::Mode;

pub const NAMES: [&str; 5] = ["a", "b", "c", "d", "p"];
const PERMIT_NAME: &str = "p";

/// The kind of run. Some guarantees can be checked only if no other cause may explain an outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunKind {
    /// Every feature and every fault.
    Faulty,
    /// Every feature, over a network that only delays.
    FaultFree,
    /// No faults, one name per request and no nesting, so that grants must be in FIFO order.
    Fifo,
    /// No faults, timeouts or cancellations, so that only a deadlock error resolves a cycle.
    NoTimeouts,
}

/// How long a request waits for its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Try,
    For(Duration),
    Forever,
}

/// How the caller ends a hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReleaseMethod {
    /// Runs the children under `with`.
    Scoped,
    /// Calls `release` on the guard.
    Released,
    /// Drops the guard.
    Dropped,
    /// Releases the guard while its children may still run.
    ReleasedEarly,
}

/// One request, and the work and nested requests that run under it.
#[derive(Debug)]
pub struct Plan {
    pub start_delay: Duration,
    pub requested_locks: Vec<(&'static str, Mode)>,
    pub wait: Wait,
    pub fixed_lease: Option<Duration>,
    /// The poll count at which the future is dropped, including its nested requests.
    pub cancel_at_poll: Option<u32>,
    pub release_method: ReleaseMethod,
    pub work_duration: Duration,
    pub downgrades: bool,
    /// The nested requests. Those of one round run concurrently.
    pub child_rounds: Vec<Vec<Plan>>,
}

/// The workload parameters of one seed. They vary by seed, so that each feature is also tested in
/// isolation.
#[derive(Debug)]
pub struct WorkloadProfile {
    pub run_kind: RunKind,
    pub lease_length: Duration,
    /// Whether most requests have several names, so that some fall back to enqueueing on all of
    /// them.
    pub high_contention: bool,
    name_count: usize,
    permit_count: u32,
    percent_shared: u8,
    percent_permit: u8,
    percent_multi_name: u8,
    percent_nested: u8,
    percent_bounded_wait: u8,
    percent_fixed_lease: u8,
    percent_long_duration: u8,
}

impl WorkloadProfile {
    pub fn new(rng: &mut Rng) -> Self {
        use RunKind::*;
        let run_kinds = [
            Faulty, Faulty, Faulty, Faulty, FaultFree, Fifo, NoTimeouts, NoTimeouts,
        ];
        let run_kind = run_kinds[rng.usize(..run_kinds.len())];
        let mut pick = |allowed, choices: [u8; 3]| match allowed {
            true => choices[rng.usize(..3)],
            false => 0,
        };
        let workload = Self {
            run_kind,
            high_contention: false,
            lease_length: Duration::from_millis(100 * u64::from(pick(true, [5, 10, 40]))),
            name_count: pick(true, [2, 3, 4])
                .saturating_sub(pick(true, [0, 0, 1]))
                .into(),
            permit_count: pick(true, [1, 2, 3]).into(),
            percent_shared: pick(true, [0, 30, 70]),
            percent_permit: pick(true, [0, 0, 35]),
            percent_multi_name: pick(run_kind != Fifo, [0, 20, 60]),
            percent_nested: pick(run_kind != Fifo, [10, 40, 70]),
            percent_bounded_wait: pick(run_kind != NoTimeouts, [0, 20, 50]),
            percent_fixed_lease: pick(run_kind != NoTimeouts, [0, 0, 25]),
            percent_long_duration: pick(run_kind != NoTimeouts, [0, 5, 20]),
        };
        if run_kind != Faulty || rng.u8(..8) > 0 {
            return workload;
        }
        Self {
            high_contention: true,
            name_count: 3,
            percent_shared: 40,
            percent_permit: 0,
            percent_multi_name: 70,
            percent_nested: 40,
            percent_bounded_wait: 30,
            percent_fixed_lease: 0,
            percent_long_duration: 0,
            ..workload
        }
    }

    pub fn generate_plan(&self, rng: &mut Rng, depth: u8) -> Plan {
        let sample_chance = |rng: &mut Rng, percent| rng.u8(..100) < percent;
        let name_count = match sample_chance(rng, self.percent_multi_name) {
            true => rng.usize(2..=3),
            false => 1,
        };
        let mut child_rounds = Vec::new();
        while depth < 3
            && child_rounds.len() < 2
            && sample_chance(rng, self.percent_nested >> child_rounds.len())
        {
            let child_count = if sample_chance(rng, 30) { 2 } else { 1 };
            child_rounds.push(
                (0..child_count)
                    .map(|_| self.generate_plan(rng, depth + 1))
                    .collect(),
            );
        }
        Plan {
            start_delay: self.generate_duration(rng),
            requested_locks: (0..name_count).map(|_| self.generate_lock(rng)).collect(),
            wait: match rng.bool() {
                _ if !sample_chance(rng, self.percent_bounded_wait) => Wait::Forever,
                true => Wait::Try,
                false => Wait::For(Duration::from_millis(1) + 3 * self.generate_duration(rng)),
            },
            fixed_lease: sample_chance(rng, self.percent_fixed_lease)
                .then(|| self.lease_length.mul_f64(0.4 + 1.6 * rng.f64())),
            cancel_at_poll: sample_chance(rng, self.percent_bounded_wait / 2)
                .then(|| rng.u32(1..8)),
            release_method: match rng.u8(..10) {
                0..4 => ReleaseMethod::Scoped,
                4..7 => ReleaseMethod::Released,
                7..9 => ReleaseMethod::Dropped,
                _ => ReleaseMethod::ReleasedEarly,
            },
            work_duration: self.generate_duration(rng)
                + Duration::from_millis(40 * u64::from(self.high_contention && name_count > 1)),
            downgrades: sample_chance(rng, self.percent_shared / 3),
            child_rounds,
        }
    }

    fn generate_lock(&self, rng: &mut Rng) -> (&'static str, Mode) {
        let name = NAMES[rng.usize(..self.name_count)];
        let mode = match rng.u8(..100) < self.percent_shared {
            true => Mode::Shared,
            false => Mode::Exclusive,
        };
        match rng.u8(..100) < self.percent_permit {
            true if rng.u8(..10) == 0 => (PERMIT_NAME, mode),
            true => (PERMIT_NAME, Mode::Permit(self.permit_count)),
            false => (name, mode),
        }
    }

    fn generate_duration(&self, rng: &mut Rng) -> Duration {
        match rng.u8(..100) {
            sample if sample < self.percent_long_duration => {
                self.lease_length.mul_f64(2.0 * rng.f64())
            }
            ..55 => Duration::ZERO,
            _ => Duration::from_millis(rng.u64(1..20)),
        }
    }
}

impl Plan {
    /// Returns an upper bound on the plan's duration without contention.
    pub fn max_duration(&self) -> Duration {
        let children = self.child_rounds.iter().flatten().map(Self::max_duration);
        self.start_delay + 2 * self.work_duration + children.sum::<Duration>()
    }
}
