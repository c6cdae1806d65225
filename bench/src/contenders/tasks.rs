//! The measurement loop of a Rust worker process. `Task.java` counts in the same way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::Contender;
use crate::job::{Job, TrialStats};

static WORKING: AtomicBool = AtomicBool::new(false);

/// What one task does while it holds the lock.
pub struct CriticalSection {
    duration: Duration,
    end: Instant,
    elapsed: Duration,
}

impl CriticalSection {
    /// Busy-waits, because a sleep's duration depends on the timer resolution.
    pub fn run(&mut self) -> anyhow::Result<()> {
        if self.duration.is_zero() {
            return Ok(());
        }
        ensure!(
            !WORKING.swap(true, Ordering::SeqCst),
            "two tasks hold one lock"
        );
        let start = Instant::now();
        while start.elapsed() < self.duration {
            std::hint::spin_loop();
        }
        self.elapsed += Instant::now()
            .min(self.end)
            .saturating_duration_since(start);
        WORKING.store(false, Ordering::SeqCst);
        Ok(())
    }
}

pub(super) fn serve<C: Contender>(url: &str) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let contender = Arc::new(runtime.block_on(C::connect(url))?);
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", runtime.block_on(run(&contender, line?.parse()?))?);
    }
    Ok(())
}

async fn run<C: Contender>(contender: &Arc<C>, job: Job) -> anyhow::Result<TrialStats> {
    let mut locks_by_task = Vec::new();
    for task in 0..job.tasks {
        let requests = job.requests(task).into_iter();
        let locks = requests.map(|names| contender.prepare(job.pattern, names));
        locks_by_task.push(locks.collect::<anyhow::Result<Vec<_>>>()?);
    }
    let end = Instant::now() + job.duration;
    let tasks = locks_by_task.into_iter().map(|locks| {
        let contender = contender.clone();
        let mut work = CriticalSection {
            duration: job.work,
            end,
            elapsed: Duration::ZERO,
        };
        tokio::spawn(async move {
            let (mut stats, mut ops, mut started_at) = (TrialStats::default(), 0, Instant::now());
            while started_at < end {
                let lock = &locks[ops as usize % locks.len()];
                contender.run_op(job.pattern, lock, &mut work).await?;
                let now = Instant::now();
                stats
                    .latency
                    .record((now - started_at).as_micros() as u64)?;
                ops += u64::from(now <= end);
                started_at = now;
            }
            stats.ops.push(ops);
            stats.held = work.elapsed;
            anyhow::Ok(stats)
        })
    });
    let mut stats = TrialStats::default();
    for task in futures_util::future::try_join_all(tasks).await? {
        stats.add(task?);
    }
    Ok(stats)
}
