//! The events that the callers observed, and the times of renewals. They are the checker's only
//! input.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hallpass::{Held, Mode};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Report;
use crate::check::{Victim, WaitForGraph};
use crate::plan::{Plan, RunKind, Wait, WorkloadProfile};

pub type SharedHistory = Arc<Mutex<History>>;

/// Event counts by kind. They show that a passing run exercised each fault and outcome.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Coverage(BTreeMap<&'static str, u64>);

impl Coverage {
    pub(crate) fn increment(&mut self, kind: &'static str) {
        *self.0.entry(kind).or_default() += 1;
    }

    /// Adds the counts of another run.
    pub fn add(&mut self, other: &Self) {
        for (kind, count) in &other.0 {
            *self.0.entry(kind).or_default() += count;
        }
    }

    /// Whether an event of this `kind` occurred.
    pub fn contains(&self, kind: &str) -> bool {
        self.0.contains_key(kind)
    }
}

/// The requests of one run, and the checker's state.
pub struct History {
    pub run_kind: RunKind,
    pub lease_length: Duration,
    /// The maximum delay, without faults, until one caller's action affects another caller.
    pub max_propagation_delay: Duration,
    pub requests: Vec<RequestRecord>,
    pub victims: Vec<Victim>,
    pub graphs_before_grants: Vec<(Duration, WaitForGraph)>,
    pub coverage: Coverage,
    /// For each process index, when the store last executed its `open` or `renew`.
    pub lease_extension_times: BTreeMap<usize, Duration>,
    started_at: Instant,
    violation: Option<String>,
    trace: Option<Vec<String>>,
}

/// What the caller of one request observed. Times count from the start of the run.
pub struct RequestRecord {
    pub id: usize,
    pub process_index: usize,
    pub parent: Option<usize>,
    /// Each name, with the mode in which it is currently requested or held.
    pub requested_locks: BTreeMap<&'static str, Mode>,
    pub is_try: bool,
    pub fixed_lease: Option<Duration>,
    pub start_time: Duration,
    pub grant: Option<Grant>,
    /// The hold, until its caller releases it.
    pub held: Option<Held>,
    /// Whether it ended as busy or timed out.
    pub rejected: bool,
    pub end_time: Option<Duration>,
}

pub struct Grant {
    pub time: Duration,
    /// The index of this grant, in the order of observation.
    pub index: usize,
    pub tokens: BTreeMap<&'static str, (Mode, u64)>,
    pub last_seen_held: Duration,
    pub seen_lost: bool,
    /// Whether a conflicting request has been granted since.
    pub superseded: bool,
}

impl History {
    pub fn new(workload: &WorkloadProfile, latency_ms: u64, is_traced: bool) -> SharedHistory {
        Arc::new(Mutex::new(Self {
            run_kind: workload.run_kind,
            lease_length: workload.lease_length,
            max_propagation_delay: Duration::from_millis(6 * latency_ms + 3),
            requests: Vec::new(),
            victims: Vec::new(),
            graphs_before_grants: Vec::new(),
            coverage: Coverage::default(),
            lease_extension_times: BTreeMap::new(),
            started_at: Instant::now(),
            violation: None,
            trace: is_traced.then(Vec::new),
        }))
    }

    pub fn build_report(history: &SharedHistory, seed: u64) -> Report {
        let mut locked_history = history.lock();
        let holds: Vec<_> = locked_history
            .requests
            .iter_mut()
            .map(|it| it.held.take())
            .collect();
        let report = Report {
            seed,
            violation: locked_history.violation.take(),
            trace: locked_history.trace.take().unwrap_or_default(),
            coverage: std::mem::take(&mut locked_history.coverage),
        };
        drop(locked_history);
        drop(holds);
        report
    }

    pub fn now(&self) -> Duration {
        self.started_at.elapsed()
    }

    pub fn trace(&mut self, line: impl FnOnce() -> String) {
        if let (Some(trace), None) = (&mut self.trace, &self.violation) {
            trace.push(format!(
                "{:>6} {}",
                self.started_at.elapsed().as_millis(),
                line()
            ));
        }
    }

    pub fn record_violation(&mut self, message: String) {
        self.violation.get_or_insert(message);
    }

    pub fn record_request(
        &mut self,
        plan: &Plan,
        process_index: usize,
        parent: Option<usize>,
    ) -> usize {
        let mut requested_locks = BTreeMap::new();
        for &(name, mode) in &plan.requested_locks {
            if *requested_locks.entry(name).or_insert(mode) != mode {
                requested_locks.insert(name, Mode::Exclusive);
            }
        }
        let record = RequestRecord {
            id: self.requests.len(),
            process_index,
            parent,
            requested_locks,
            is_try: plan.wait == Wait::Try,
            fixed_lease: plan.fixed_lease,
            start_time: self.now(),
            grant: None,
            held: None,
            rejected: false,
            end_time: None,
        };
        self.trace(|| {
            format!(
                "{record} starts, {:?}, fixed {:?}",
                plan.wait, plan.fixed_lease
            )
        });
        self.requests.push(record);
        self.requests.len() - 1
    }

    /// Returns request `id` and its ancestors, nearest first.
    pub fn ancestors(&self, id: usize) -> impl Iterator<Item = &RequestRecord> {
        let parent = |record: &&RequestRecord| Some(&self.requests[record.parent?]);
        std::iter::successors(Some(&self.requests[id]), parent)
    }

    pub fn is_within(&self, id: usize, ancestor: usize) -> bool {
        self.ancestors(id).any(|record| record.id == ancestor)
    }

    /// Returns the time at which the last of request `id` and its descendants ended.
    pub fn subtree_end_time(&self, id: usize) -> Option<Duration> {
        let mut subtree = self.requests.iter().filter(|it| self.is_within(it.id, id));
        subtree.try_fold(Duration::ZERO, |last, it| Some(last.max(it.end_time?)))
    }
}

impl RequestRecord {
    pub fn is_waiting(&self) -> bool {
        self.grant.is_none() && self.end_time.is_none()
    }
}

impl fmt::Display for RequestRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "P{} r{} {:?}",
            self.process_index, self.id, self.requested_locks
        )?;
        self.parent.map_or(Ok(()), |it| write!(f, " in r{it}"))
    }
}
