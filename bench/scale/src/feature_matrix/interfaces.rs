//! One trial through each interface.

use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hallpass::{Locks, Mode, blocking};
use tokio::task::JoinSet;

use super::features::{Flow, Job};
use crate::cli::{Cli, run_to_success};

const TRIAL_DURATION: Duration = Duration::from_millis(80);

/// One caller's op count and time span. The trial ends when the last caller finishes its op.
struct Sample {
    ops: u64,
    start: Instant,
    end: Instant,
}

impl Sample {
    fn new(start: Instant) -> Self {
        Self {
            ops: 0,
            start,
            end: start,
        }
    }

    /// Counts an op, and returns whether the trial has time left.
    fn record_op(&mut self) -> bool {
        self.ops += 1;
        self.end = Instant::now();
        self.end - self.start < TRIAL_DURATION
    }
}

fn ops_per_second(samples: Vec<Result<Sample>>) -> Result<f64> {
    let samples = samples.into_iter().collect::<Result<Vec<_>>>()?;
    let start = samples
        .iter()
        .map(|it| it.start)
        .min()
        .context("no caller")?;
    let end = samples.iter().map(|it| it.end).max().context("no caller")?;
    Ok(samples.iter().map(|it| it.ops).sum::<u64>() as f64 / (end - start).as_secs_f64())
}

/// The async and the blocking requests have the same methods and no trait in common.
macro_rules! request {
    ($locks:expr, $job:expr) => {{
        let mut request = $locks.request($job.names.iter().map(|name| (name, $job.feature.mode)));
        if let Some(label) = &$job.label {
            request = request.label(label);
        }
        if let Some(lease) = $job.feature.fixed_lease {
            request = request.fixed_lease(lease);
        }
        request
    }};
}

pub async fn run_on_tasks(locks: &Locks, jobs: Vec<Job>) -> Result<f64> {
    let mut tasks = JoinSet::new();
    let start = Instant::now();
    for job in jobs {
        let locks = locks.clone();
        tasks.spawn(async move {
            let mut sample = Sample::new(start);
            loop {
                async_op(&locks, &job).await?;
                if !sample.record_op() {
                    return Ok(sample);
                }
            }
        });
    }
    ops_per_second(tasks.join_all().await)
}

async fn async_op(locks: &Locks, job: &Job) -> Result<()> {
    let request = request!(locks, job);
    let mut guard = match job.feature.flow {
        Flow::With => return Ok(request.with(async |_| ()).await?),
        Flow::Try => request
            .try_acquire()
            .await?
            .context("a free name was busy")?,
        _ => request.await?,
    };
    match job.feature.flow {
        Flow::Drop => return Ok(()),
        Flow::Reenter | Flow::Nest => guard.lock(&job.child).await?.release().await?,
        Flow::Upgrade => guard.upgrade().await?.release().await?,
        Flow::Downgrade => guard.downgrade()?,
        Flow::Release | Flow::Try | Flow::With => {}
    }
    Ok(guard.release().await?)
}

pub fn run_on_threads(locks: &blocking::Locks, jobs: Vec<Job>) -> Result<f64> {
    repeat_on_threads(jobs, |job| blocking_op(locks, job))
}

fn blocking_op(locks: &blocking::Locks, job: &Job) -> Result<()> {
    let request = request!(locks, job);
    let mut guard = match job.feature.flow {
        Flow::With => return Ok(request.with(|_| ())?),
        Flow::Try => request.try_acquire()?.context("a free name was busy")?,
        _ => request.acquire()?,
    };
    match job.feature.flow {
        Flow::Drop => return Ok(()),
        Flow::Reenter | Flow::Nest => guard.lock(&job.child).acquire()?.release()?,
        Flow::Upgrade => guard.upgrade().acquire()?.release()?,
        Flow::Downgrade => guard.downgrade()?,
        Flow::Release | Flow::Try | Flow::With => {}
    }
    Ok(guard.release()?)
}

/// `None` if the command line has no such feature.
pub fn run_in_processes(cli: &Cli, url: &str, jobs: Vec<Job>) -> Option<Result<f64>> {
    let commands = jobs
        .iter()
        .map(|job| Some(cli.command(url, &build_run_arguments(job)?)));
    Some(repeat_on_threads(
        commands.collect::<Option<_>>()?,
        run_to_success,
    ))
}

fn build_run_arguments(job: &Job) -> Option<Vec<Vec<String>>> {
    let mut arguments = vec![match job.feature.mode {
        Mode::Exclusive => "--exclusive".into(),
        Mode::Shared => "--shared".into(),
        Mode::Permit(count) => format!("--permits={count}"),
    }];
    let lease = job.feature.fixed_lease;
    arguments.extend(lease.map(|it| format!("--fixed-lease={}", it.as_secs_f64())));
    arguments.extend(job.label.iter().map(|it| format!("--label={it}")));
    arguments.extend(job.names.iter().cloned());
    match job.feature.flow {
        Flow::Release => Some(vec![arguments]),
        Flow::Try => Some(vec![[vec!["--no-wait".into()], arguments].concat()]),
        Flow::Reenter | Flow::Nest | Flow::Upgrade => {
            Some(vec![arguments, vec![job.child.clone()]])
        }
        Flow::Drop | Flow::With | Flow::Downgrade => None,
    }
}

fn repeat_on_threads<J: Send>(
    jobs: Vec<J>,
    op: impl Fn(&mut J) -> Result<()> + Sync,
) -> Result<f64> {
    let (ready, start) = (Barrier::new(jobs.len()), OnceLock::new());
    let repeat = |mut job| {
        ready.wait();
        let mut sample = Sample::new(*start.get_or_init(Instant::now));
        loop {
            op(&mut job)?;
            if !sample.record_op() {
                return Ok(sample);
            }
        }
    };
    ops_per_second(thread::scope(|scope| {
        let threads: Vec<_> = jobs
            .into_iter()
            .map(|job| scope.spawn(|| repeat(job)))
            .collect();
        threads
            .into_iter()
            .map(|it| it.join().expect("a caller panicked"))
            .collect()
    }))
}
