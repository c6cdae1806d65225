//! Measures hallpass at large sizes, and across all its features, interfaces and stores.

mod cli;
mod feature_matrix;
mod fenced;
mod metrics;
mod replicated;
mod report;
mod scale;
mod stores;

use std::alloc::System;

use anyhow::{Result, ensure};
use cap::Cap;
use clap::{Args, Parser};
use tokio::runtime::Runtime;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// Measures hallpass at large sizes, and across all its features, interfaces and stores.
#[derive(Parser)]
enum Action {
    /// Many locks, waiters and clients, call latency, deadlocks, inspection and a stalled store.
    Scale(Options),
    /// Every feature through every interface, on every store.
    FeatureMatrix(Options),
    /// A fenced PostgreSQL transaction compared with the same one with no lock.
    Fenced {
        /// Write the results to docs/benchmarks.md.
        #[arg(long)]
        write: bool,
    },
    /// Throughput with no metrics recorder and with Prometheus's.
    Metrics(Options),
    /// Sentinel and Cluster compared with a plain URL, and etcd with its own lock service.
    Replicated(Options),
    /// One trial of `metrics`.
    #[command(hide = true)]
    MetricsTrial {
        url: String,
        tasks: usize,
        #[arg(long)]
        record: bool,
    },
    /// Holds 1,000,000 locks until it is killed.
    #[command(hide = true)]
    HoldLocks { url: String },
}

#[derive(Args)]
struct Options {
    /// Run only the parts, features, interfaces or stores whose name contains this.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Write the results to docs/benchmarks.md.
    #[arg(long, conflicts_with = "only")]
    write: bool,
}

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    let (region, options, run): (_, _, fn(&Runtime, &str) -> _) = match Action::parse() {
        Action::Scale(options) => ("scale", options, scale::run),
        Action::FeatureMatrix(options) => ("feature-matrix", options, feature_matrix::run),
        Action::Fenced { write } => ("fenced", Options { only: None, write }, fenced::run),
        Action::Metrics(options) => ("metrics", options, metrics::run),
        Action::Replicated(options) => ("replicated", options, replicated::run),
        Action::MetricsTrial { url, tasks, record } => {
            return runtime.block_on(metrics::run_trial(&url, tasks, record));
        }
        Action::HoldLocks { url } => return runtime.block_on(scale::hold_locks(&url)),
    };
    let report = run(&runtime, options.only.as_deref().unwrap_or_default())?;
    print!("{}\n{}", report.markdown, report.targets);
    ensure!(report.failures.is_empty(), report.failures.join("\n"));
    if options.write {
        report::write(region, &report.markdown)?;
    }
    Ok(())
}
