//! The latency of `is_held`, of re-entry and of `hallpass run`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hallpass::Locks;

use crate::cli::{Cli, run_to_success};
use crate::report::Row;
use crate::stores::{self, StartStore, measure_median};

const SAMPLES: usize = 201;
const CALLS_PER_SAMPLE: u32 = 1000;

pub async fn measure_library_calls() -> Result<Vec<Row>> {
    let store = stores::redis()?;
    let locks = Locks::connect(&store.url).await?;
    let guard = locks.lock("order:42").await?;
    let is_held = measure_nanos(async || {
        ensure!(black_box(&guard).is_held(), "the lock was lost");
        Ok(())
    })
    .await?;
    let through_guard =
        measure_nanos(async || Ok(guard.lock("order:42").await?.release().await?)).await?;
    guard.release().await?;
    let reenter = async || Ok(locks.lock("order:42").with(async |_| ()).await?);
    let inside_with = locks
        .lock("order:42")
        .with(|_| measure_nanos(reenter))
        .await??;
    locks.close().await?;
    Ok(vec![
        Row::at_most("`is_held()`", is_held, 50.0, "ns"),
        Row::at_most("Re-entry and release, by a guard", through_guard, 1e3, "ns"),
        Row::at_most("Re-entry and release, in `with`", inside_with, 1e3, "ns"),
    ])
}

async fn measure_nanos(call: impl AsyncFn() -> Result<()>) -> Result<f64> {
    let mut samples = [Duration::ZERO; SAMPLES];
    for sample in &mut samples {
        let start = Instant::now();
        for _ in 0..CALLS_PER_SAMPLE {
            call().await?;
        }
        *sample = start.elapsed();
    }
    samples.sort();
    Ok(samples[SAMPLES / 2].as_secs_f64() * 1e9 / f64::from(CALLS_PER_SAMPLE))
}

pub fn measure_command_line() -> Result<Vec<Row>> {
    let cli = Cli::get()?;
    let stores: [(_, StartStore); _] = [("Redis", stores::redis), ("`local`", stores::local)];
    let mut rows = Vec::new();
    for (name, start) in stores {
        let store = start()?;
        let mut command = cli.command(&store.url, &[vec!["deploy".into()]]);
        // The first run waits for the end of the quarantine.
        run_to_success(&mut command)?;
        let ms = measure_median(SAMPLES, || run_to_success(&mut command))?.as_secs_f64() * 1e3;
        let label = format!("`hallpass run NAME -- true`, {name}");
        rows.push(Row::at_most(label, ms, 10.0, "ms"));
    }
    Ok(rows)
}
