//! Throughput with no metrics recorder and with Prometheus's.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hallpass::Locks;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::report::{Report, format_number, format_table};
use crate::stores::{self, StartStore};

const STORES: [(&str, StartStore); 2] = [("memory", stores::memory), ("Redis", stores::redis)];
const TRIAL_DURATION: Duration = Duration::from_secs(1);
const ROUNDS: usize = 5;
const BUCKET_SECONDS: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];

pub fn run(_: &Runtime, only: &str) -> Result<Report> {
    let mut rows = Vec::new();
    for (name, start) in STORES.into_iter().filter(|(name, _)| name.contains(only)) {
        let store = start()?;
        for tasks in [1, 64] {
            let mut rates = [Vec::new(), Vec::new()];
            for _ in 0..ROUNDS {
                for (rates, record) in rates.iter_mut().zip([false, true]) {
                    rates.push(measure_rate(&store.url, tasks, record)?);
                }
            }
            let [plain, recorded] = rates.map(|mut rates| {
                rates.sort_by(f64::total_cmp);
                rates[ROUNDS / 2]
            });
            let cost = format!("{:.0}%", 100.0 * (1.0 - recorded / plain));
            let (store, tasks) = (name.into(), tasks.to_string());
            rows.push(vec![
                store,
                tasks,
                format_number(plain),
                format_number(recorded),
                cost,
            ]);
        }
    }
    let header = [
        "Store",
        "Tasks",
        "No recorder, ops/s",
        "Prometheus, ops/s",
        "Cost",
    ];
    Ok(Report {
        markdown: format_table(&header, rows.into_iter()),
        ..Report::default()
    })
}

/// A recorder cannot be uninstalled, so each trial is a process.
fn measure_rate(url: &str, tasks: usize, record: bool) -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["metrics-trial", url, &tasks.to_string()]);
    command.args(record.then_some("--record"));
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(
        output.status.success(),
        "a trial exited with {}",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

/// Prints the rate of one trial.
pub async fn run_trial(url: &str, tasks: usize, record: bool) -> Result<()> {
    hallpass::declare_resource_types(["order"]);
    let builder = PrometheusBuilder::new().set_buckets(BUCKET_SECONDS)?;
    let prometheus = record.then(|| builder.install_recorder()).transpose()?;
    let locks = Locks::connect(url).await?;
    let warm_up = count_lock_cycles(&locks, tasks, TRIAL_DURATION / 5).await?;
    prometheus.iter().for_each(|it| it.run_upkeep());

    let start = Instant::now();
    let count = count_lock_cycles(&locks, tasks, TRIAL_DURATION).await?;
    // Samples are put into their buckets here, which is part of the cost.
    if let Some(page) = prometheus.map(|it| it.render()) {
        let granted = format!("outcome=\"granted\"}} {}\n", warm_up + count);
        ensure!(page.contains(&granted), "the recorder missed grants");
    }
    println!("{}", count as f64 / start.elapsed().as_secs_f64());
    Ok(locks.close().await?)
}

async fn count_lock_cycles(locks: &Locks, tasks: usize, time: Duration) -> Result<u64> {
    let end = Instant::now() + time;
    let mut running = JoinSet::new();
    for id in 0..tasks {
        let (locks, name) = (locks.clone(), format!("order:{id}"));
        running.spawn(async move {
            let mut count = 0;
            while Instant::now() < end {
                locks.lock(&name).await?.release().await?;
                count += 1;
            }
            anyhow::Ok(count)
        });
    }
    running.join_all().await.into_iter().sum()
}
