//! Runs one trial per contender and workload in each round, and reports the medians.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::ValueEnum;
use humantime::{format_duration, parse_duration};

use crate::contenders::{Kind, redisson};
use crate::report::DOCS;
use crate::server::Server;
use crate::summary::{Row, Summary};
use crate::worker_group::WorkerGroup;
use crate::workload::{WORKLOADS, Workload};
use crate::{chart, report};

const HOLD_TIME: Duration = Duration::from_millis(1);
/// Enough for a Rust worker to load its scripts and grow its buffers.
const WARM_UP_TRIAL: Duration = Duration::from_millis(100);
const NO_HOLD_TIME: Duration = Duration::ZERO;

#[derive(clap::Args)]
pub struct Options {
    /// The number of trials per contender and workload.
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// The duration of one trial.
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    trial: Duration,
    /// How long each JVM runs the workloads before it is measured.
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    warm_up: Duration,
    /// Only the workloads whose title contains this. It can be repeated.
    #[arg(long)]
    only: Vec<String>,
    /// Only these contenders, separated by commas.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    contenders: Vec<Kind>,
    /// Only hallpass and these contenders.
    #[arg(
        long,
        value_delimiter = ',',
        ignore_case = true,
        conflicts_with = "contenders"
    )]
    peers: Vec<Kind>,
    /// Another build of this program, whose hallpass is measured beside the current one.
    #[arg(long, value_name = "PROGRAM", conflicts_with_all = ["chart", "write"])]
    previous: Option<PathBuf>,
    /// Draws the chart into this SVG file.
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Updates docs/benchmarks.md and docs/benchmarks.svg. It needs all workloads and contenders.
    #[arg(long, conflicts_with_all = ["only", "contenders", "peers"])]
    write: bool,
}

impl Options {
    fn includes(&self, kind: Kind) -> bool {
        if self.peers.is_empty() {
            self.contenders.is_empty() || self.contenders.contains(&kind)
        } else {
            kind == Kind::Hallpass || self.peers.contains(&kind)
        }
    }

    fn select_workloads(&self) -> anyhow::Result<Vec<&'static Workload>> {
        let titles: Vec<_> = WORKLOADS.iter().map(|it| it.title).collect();
        for part in &self.only {
            let is_known = titles.iter().any(|title| title.contains(part));
            ensure!(
                is_known,
                "no workload has {part:?} in its title: {titles:#?}"
            );
        }
        let is_selected = |it: &&Workload| {
            self.only.is_empty() || self.only.iter().any(|part| it.title.contains(part))
        };
        Ok(WORKLOADS.iter().filter(is_selected).collect())
    }
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    ensure!(
        options.trial >= 10 * HOLD_TIME,
        "--trial must be at least 10ms"
    );
    let workloads = options.select_workloads()?;
    let processes = workloads.iter().map(|it| it.processes).max().unwrap_or(0);
    let server = Server::start()?;
    let mut groups = Vec::new();
    for &kind in Kind::value_variants()
        .iter()
        .filter(|&&it| options.includes(it))
    {
        if kind == Kind::Redisson {
            redisson::build()?;
        }
        groups.push(WorkerGroup::start(kind, processes, &server.url)?);
        if let (Some(program), Kind::Hallpass | Kind::Bridged) = (&options.previous, kind) {
            let group = WorkerGroup::start_previous(program, kind, processes, &server.url);
            groups.push(group?);
        }
    }
    let mut method = format!(
        "Medians of {} rounds of {}",
        options.rounds,
        format_duration(options.trial)
    );
    if let Some(jvms) = groups.iter_mut().find(|it| it.kind == Kind::Redisson) {
        warm_up(jvms, &workloads, options.warm_up)?;
        method += &format!(
            ", after a warm-up of at least {} for each JVM",
            format_duration(options.warm_up)
        );
    }
    let rows = workloads
        .iter()
        .map(|it| measure_workload(&mut groups, it, options));
    let rows = rows.collect::<anyhow::Result<Vec<_>>>()?;

    let versions: Vec<_> = groups.iter().filter_map(report::format_version).collect();
    let report = format!(
        "- {}, {} on loopback.\n- {}.\n- {method}.\n\n{}",
        report::describe_hardware()?,
        server.version,
        versions.join(", "),
        report::format_tables(&rows)?
    );
    print!("{report}\n{}", report::format_targets(&rows)?);
    if let Some(path) = &options.chart {
        chart::draw_chart(path, &rows)?;
    }
    if options.write {
        chart::draw_chart(&Path::new(DOCS).join("benchmarks.svg"), &rows)?;
        let region = format!("![Ops per second of each contender](benchmarks.svg)\n\n{report}");
        report::write_section(&Path::new(DOCS).join("benchmarks.md"), "compare", &region)?;
    }
    Ok(())
}

/// The JVMs that are measured together warm up together, in one stage for each number of processes.
fn warm_up(
    jvms: &mut WorkerGroup,
    workloads: &[&Workload],
    duration: Duration,
) -> anyhow::Result<()> {
    let mut workloads = workloads.to_vec();
    workloads.sort_by_key(|it| it.processes);
    for stage in workloads.chunk_by(|a, b| a.processes == b.processes) {
        eprintln!("Warming up Redisson, {} at once", stage[0].processes);
        let mut trials = Vec::new();
        for workload in stage {
            trials.extend(jvms.variants(workload).into_iter().map(|it| (workload, it)));
        }
        // Two passes, because each new workload deoptimizes some JIT-compiled code.
        let trial = duration / (2 * trials.len() as u32) + Duration::from_millis(1);
        for &(workload, variant) in trials.iter().chain(&trials) {
            jvms.run_trial(workload, variant, trial, NO_HOLD_TIME)?;
        }
    }
    Ok(())
}

fn measure_workload(
    groups: &mut [WorkerGroup],
    workload: &'static Workload,
    options: &Options,
) -> anyhow::Result<Row> {
    eprintln!("Measuring {}", workload.title);
    let mut entries = Vec::new();
    for (index, group) in groups.iter_mut().enumerate() {
        for variant in group.variants(workload) {
            group.run_trial(workload, variant, WARM_UP_TRIAL, NO_HOLD_TIME)?;
            entries.push((index, variant, Vec::new(), Vec::new()));
        }
    }
    for round in 0..options.rounds.get() {
        for offset in 0..entries.len() {
            // Each round begins with a different variant.
            let next = (offset + round) % entries.len();
            let (group, variant, trials, held) = &mut entries[next];
            let group = &mut groups[*group];
            trials.push(group.run_trial(workload, *variant, options.trial, NO_HOLD_TIME)?);
            if workload.is_contended() {
                let duration = options.trial / 2;
                let stats = group.run_trial(workload, *variant, duration, HOLD_TIME)?;
                held.push(stats.held.div_duration_f64(duration));
            }
        }
    }
    let summaries = entries
        .into_iter()
        .map(|(_, variant, trials, held)| Summary::new(variant, options.trial, &trials, held));
    Ok(Row {
        workload,
        summaries: summaries.collect(),
    })
}
