//! Many tasks, or many clients, that contend for one name.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hallpass::{Error, Locks, Mode};
use hallpass_test_support::RedisServer;
use tokio::task::{JoinSet, coop::consume_budget};
use tokio::time::sleep;

use super::redis_stats::RedisUsage;
use crate::report::Row;
use crate::stores::{self, StartStore};

const WARM_UP_STEP: Duration = Duration::from_millis(500);
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(60);
const TRIAL_DURATION: Duration = Duration::from_secs(2);

const STORES: &[(&str, StartStore)] = &[
    ("Redis", stores::redis),
    ("`local`", stores::local),
    ("`memory:`", stores::memory),
];

/// Adjacent requests of one mode are coalesced, so only mixed modes make the store's queue long.
const MIXES: &[(&str, &[Mode])] = &[
    ("waiters", &[Mode::Exclusive]),
    ("readers", &[Mode::Shared]),
    ("readers and writers", &[Mode::Shared, Mode::Exclusive]),
];

pub async fn measure_tasks() -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (store_name, start) in STORES {
        let store = start()?;
        for (mix, modes) in MIXES {
            let small = measure_micros_per_op(&store.url, modes, 100).await?;
            let large = measure_micros_per_op(&store.url, modes, 10_000).await?;
            let label = format!("10,000 {mix} against 100, {store_name}");
            rows.push(Row::within_twice(label, large, small, "µs an op"));
        }
    }
    Ok(rows)
}

async fn measure_micros_per_op(url: &str, modes: &[Mode], tasks: usize) -> Result<f64> {
    let locks = Locks::connect(url).await?;
    let members = modes.iter().cycle().map(|mode| (locks.clone(), *mode));
    let group = TaskGroup::start(members.take(tasks));
    group.warm_up().await?;
    let (start, before) = (Instant::now(), group.counts.ops.load(Relaxed));
    sleep(TRIAL_DURATION).await;
    let (time, ops) = (start.elapsed(), group.counts.ops.load(Relaxed) - before);
    group.stop().await?;
    locks.close().await?;
    ensure!(
        ops > 0,
        "{tasks} tasks completed no op in {TRIAL_DURATION:?}"
    );
    Ok(time.as_secs_f64() * 1e6 / ops as f64)
}

pub async fn measure_clients() -> Result<Vec<Row>> {
    let server = RedisServer::start();
    let (few_micros, few_calls) = measure_handoff_cost(&server, 5).await?;
    let (micros, calls) = measure_handoff_cost(&server, 500).await?;
    let label = |cost| format!("500 waiting clients against 5: {cost} per handoff");
    Ok(vec![
        Row::within_twice(label("Redis CPU"), micros, few_micros, "µs"),
        Row::within_twice(label("script calls"), calls, few_calls, "calls"),
    ])
}

/// Returns the CPU microseconds and script calls per handoff, including renewals and polls.
async fn measure_handoff_cost(server: &RedisServer, count: usize) -> Result<(f64, f64)> {
    let mut clients = Vec::new();
    for number in 1..=count {
        let client = Locks::connect(server.url()).await;
        clients.push(client.with_context(|| format!("connecting client {number}"))?);
    }
    let group = TaskGroup::start(clients.iter().map(|it| (it.clone(), Mode::Exclusive)));
    group.warm_up().await?;
    let (start, before) = (
        RedisUsage::read(server)?,
        group.counts.handoffs.load(Relaxed),
    );
    sleep(2 * TRIAL_DURATION).await;
    let usage = RedisUsage::read(server)?.since(&start);
    let handoffs = (group.counts.handoffs.load(Relaxed) - before) as f64;
    group.stop().await?;
    for client in clients {
        client.close().await.context("closing a client")?;
    }
    ensure!(handoffs > 0.0, "{count} clients made no handoff");
    Ok((usage.cpu_seconds * 1e6 / handoffs, usage.calls / handoffs))
}

/// Tasks that each acquire and release one name in a loop.
struct TaskGroup {
    tasks: JoinSet<Result<(), Error>>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    ops: AtomicU64,
    handoffs: AtomicU64,
    last_holder: AtomicUsize,
}

impl TaskGroup {
    fn start(members: impl Iterator<Item = (Locks, Mode)>) -> Self {
        let (mut tasks, counts) = (JoinSet::new(), Arc::<Counts>::default());
        for (member, (locks, mode)) in members.enumerate() {
            let counts = counts.clone();
            tasks.spawn(async move {
                loop {
                    let guard = locks.request([("contend", mode)]).wait_forever().await?;
                    if counts.last_holder.swap(member, Relaxed) != member {
                        counts.handoffs.fetch_add(1, Relaxed);
                    }
                    guard.release().await?;
                    counts.ops.fetch_add(1, Relaxed);
                    // Without this, a store that responds synchronously lets one task monopolize
                    // its thread.
                    consume_budget().await;
                }
            });
        }
        Self { tasks, counts }
    }

    /// Waits for about one op per task, so that filling the wait queue is not timed.
    async fn warm_up(&self) -> Result<()> {
        let start = Instant::now();
        while self.counts.ops.load(Relaxed) < self.tasks.len() as u64 {
            let is_within_limit = start.elapsed() < WARM_UP_TIMEOUT;
            ensure!(
                is_within_limit,
                "the first round took over {WARM_UP_TIMEOUT:?}"
            );
            sleep(WARM_UP_STEP).await;
        }
        Ok(())
    }

    async fn stop(mut self) -> Result<()> {
        while let Some(ended) = self.tasks.try_join_next() {
            ended?.context("acquiring and releasing")?;
        }
        self.tasks.shutdown().await;
        Ok(())
    }
}
