//! The worker protocol: one line of space-separated fields per job and per response.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use hdrhistogram::Histogram;

/// The operation that each task repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Pattern {
    /// Locks a name of its own.
    Distinct,
    /// Locks the name that all tasks lock.
    One,
    /// The same, with the fair lock of a library whose usual lock is unfair.
    Fair,
    /// Reads the name that all tasks read.
    Readers,
    /// Locks several names of its own in one request.
    Several,
    /// Locks its own names in rotation, and does not await the releases.
    Dropped,
}

const NAMES_PER_REQUEST: usize = 8;
/// Large enough that a name's release completes before its next acquire.
const ROTATING_NAME_COUNT: usize = 1024;

#[derive(Clone, Debug)]
pub struct Job {
    pub pattern: Pattern,
    pub tasks: usize,
    pub duration: Duration,
    /// How long each holder keeps the lock.
    pub work: Duration,
    /// Whether Redisson uses its blocking API.
    pub blocking: bool,
    /// The prefix of every name, which isolates the job from the keys of earlier jobs.
    pub prefix: String,
}

impl Job {
    /// The names of each request that `task` makes, in rotation.
    pub fn requests(&self, task: usize) -> Vec<Vec<String>> {
        let task_name = |index| format!("{}:{}:{task}:{index}", self.prefix, std::process::id());
        match self.pattern {
            Pattern::Distinct => vec![vec![task_name(0)]],
            Pattern::One | Pattern::Fair | Pattern::Readers => vec![vec![self.prefix.clone()]],
            Pattern::Several => vec![(0..NAMES_PER_REQUEST).map(task_name).collect()],
            Pattern::Dropped => (0..ROTATING_NAME_COUNT)
                .map(|index| vec![task_name(index)])
                .collect(),
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (millis, work) = (self.duration.as_millis(), self.work.as_micros());
        write!(
            f,
            "{:?} {} {millis} {work} {} {}",
            self.pattern, self.tasks, self.blocking, self.prefix
        )
    }
}

impl FromStr for Job {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> anyhow::Result<Self> {
        let mut fields = line.split_whitespace();
        let mut next_field = || fields.next().context("the job line has too few fields");
        Ok(Self {
            pattern: clap::ValueEnum::from_str(next_field()?, true).map_err(anyhow::Error::msg)?,
            tasks: next_field()?.parse()?,
            duration: Duration::from_millis(next_field()?.parse()?),
            work: Duration::from_micros(next_field()?.parse()?),
            blocking: next_field()?.parse()?,
            prefix: next_field()?.into(),
        })
    }
}

pub struct TrialStats {
    /// The ops that each task finished within the job's `duration`.
    pub ops: Vec<u64>,
    /// The latency of each op in microseconds, including the op that finished after the deadline.
    pub latency: Histogram<u64>,
    /// The time that holders spent working within the job's `duration`.
    pub held: Duration,
}

impl Default for TrialStats {
    fn default() -> Self {
        Self {
            ops: Vec::new(),
            latency: Histogram::new(2).expect("two digits is a valid precision"),
            held: Duration::ZERO,
        }
    }
}

impl TrialStats {
    pub fn add(&mut self, other: Self) {
        self.ops.extend(other.ops);
        self.latency += other.latency;
        self.held += other.held;
    }
}

impl fmt::Display for TrialStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ops.iter().try_for_each(|ops| write!(f, "{ops} "))?;
        write!(f, "held={} ", self.held.as_micros())?;
        self.latency.iter_recorded().try_for_each(|bucket| {
            write!(
                f,
                "{}x{} ",
                bucket.value_iterated_to(),
                bucket.count_at_value()
            )
        })
    }
}

impl FromStr for TrialStats {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> anyhow::Result<Self> {
        let mut stats = Self::default();
        for field in line.split_whitespace() {
            if let Some(micros) = field.strip_prefix("held=") {
                stats.held += Duration::from_micros(micros.parse()?);
            } else if let Some((micros, count)) = field.split_once('x') {
                stats.latency.record_n(micros.parse()?, count.parse()?)?;
            } else {
                stats.ops.push(field.parse()?);
            }
        }
        Ok(stats)
    }
}
