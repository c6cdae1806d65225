//! The workloads of the comparison.

use crate::job::Pattern::{self, Distinct, Dropped, Fair, One, Readers, Several};
use crate::target::Reference::{Baseline, BestPeer, FairRedisson, Redisson};
use crate::target::Target::{self, Bridged, Rate, TailLatency};

pub struct Workload {
    pub title: &'static str,
    pub patterns: &'static [Pattern],
    pub processes: usize,
    pub tasks: usize,
    pub targets: &'static [Target],
}

impl Workload {
    pub fn is_contended(&self) -> bool {
        self.patterns.contains(&One)
    }
}

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    define_workload("64 tasks, distinct names", &[Distinct], 1, 64, &[Rate(2.0, BestPeer), Rate(12.0, Redisson), Bridged(3.0)]),
    define_workload("256 tasks, distinct names", &[Distinct], 1, 256, &[Rate(2.0, BestPeer), Rate(12.0, Redisson)]),
    define_workload("64 tasks, one name", &[One], 1, 64, &[Rate(5.0, BestPeer), TailLatency(50.0)]),
    define_workload("4 processes x 16 tasks, one name", &[One], 4, 16, &[Rate(2.0, BestPeer), TailLatency(20.0)]),
    define_workload("64 readers, one name", &[Readers], 1, 64, &[Rate(4.0, BestPeer)]),
    define_workload("64 tasks, 8 names each", &[Several], 1, 64, &[Rate(8.0, BestPeer)]),
    define_workload("1 task", &[Distinct], 1, 1, &[Rate(1.5, Redisson), Rate(0.8, Baseline)]),
    define_workload("1 task, guard dropped", &[Dropped], 1, 1, &[Rate(2.0, Redisson), Rate(1.2, BestPeer)]),
    define_workload("8 processes x 1 task, one name", &[One, Fair], 8, 1, &[Rate(2.0, FairRedisson)]),
];

const fn define_workload(
    title: &'static str,
    patterns: &'static [Pattern],
    processes: usize,
    tasks: usize,
    targets: &'static [Target],
) -> Workload {
    Workload {
        title,
        patterns,
        processes,
        tasks,
        targets,
    }
}
