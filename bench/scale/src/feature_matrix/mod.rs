//! Every feature through every interface, on every store.

mod features;
mod interfaces;
mod tables;

use anyhow::{Result, ensure};
use hallpass::{Locks, blocking};
use tokio::runtime::Runtime;

use self::features::{FEATURES, Job, PLAIN};
use self::tables::Cell;
use crate::cli::Cli;
use crate::report::{Report, format_results, format_targets};
use crate::stores::{self, StartStore, Store};

const STORES: &[(&str, StartStore)] = &[
    ("memory", stores::memory),
    ("local", stores::local),
    ("Redis", stores::redis),
    ("Redis, TLS", stores::redis_with_tls),
    ("Redis, delayed", stores::delayed_redis),
    ("etcd", stores::etcd),
];
const INTERFACES: &[(&str, Open)] = &[
    ("async", open_async),
    ("blocking", open_blocking),
    ("command line", open_command_line),
];
const MAX_NAMES_ON_ETCD: usize = 120;
const CALLERS: [usize; 2] = [1, 64];

/// Returns ops per second, or `None` if the interface lacks the feature.
type RunTrial<'a> = Box<dyn Fn(Vec<Job>) -> Option<Result<f64>> + 'a>;
type Open = for<'a> fn(&'a Runtime, &'a Store) -> Result<RunTrial<'a>>;

fn open_async<'a>(runtime: &'a Runtime, store: &'a Store) -> Result<RunTrial<'a>> {
    let locks = runtime.block_on(Locks::connect(&store.url))?;
    Ok(Box::new(move |jobs| {
        Some(runtime.block_on(interfaces::run_on_tasks(&locks, jobs)))
    }))
}

fn open_blocking<'a>(_: &'a Runtime, store: &'a Store) -> Result<RunTrial<'a>> {
    let locks = blocking::Locks::connect(&store.url)?;
    Ok(Box::new(move |jobs| {
        Some(interfaces::run_on_threads(&locks, jobs))
    }))
}

fn open_command_line<'a>(_: &'a Runtime, store: &'a Store) -> Result<RunTrial<'a>> {
    if !store.spans_processes() {
        return Ok(Box::new(|_| None));
    }
    let cli = Cli::get()?;
    Ok(Box::new(move |jobs| {
        interfaces::run_in_processes(cli, &store.url, jobs)
    }))
}

pub fn run(runtime: &Runtime, only: &str) -> Result<Report> {
    let (stores, interfaces) = (
        filter_by_name(STORES, only),
        filter_by_name(INTERFACES, only),
    );
    let features = filter_by_name(FEATURES, only);
    let matches = stores.is_some() || interfaces.is_some() || features.is_some();
    ensure!(
        matches,
        "{only:?} is in the name of no feature, interface or store"
    );
    let selected = features.unwrap_or_else(|| FEATURES.into());
    let is_needed = |name| {
        selected
            .iter()
            .any(|(it, feature)| name == *it || name == feature.baseline())
    };
    let features: Vec<_> = FEATURES
        .iter()
        .filter(|(name, _)| is_needed(*name))
        .collect();
    let interfaces = interfaces.unwrap_or_else(|| INTERFACES.into());
    let stores = (stores.unwrap_or_else(|| STORES.into()).into_iter())
        .map(|(name, start)| Ok((name, start()?)))
        .collect::<Result<Vec<_>>>()?;
    wait_for_quarantines(runtime, &stores)?;

    let (mut cells, mut failures) = (Vec::new(), Vec::new());
    let mut trial_count = 0;
    for (interface, open) in interfaces {
        for (store_name, store) in &stores {
            eprintln!("measuring: {interface}, {store_name}");
            let trial = open(runtime, store)?;
            // The first trial is a warm-up.
            trial(vec![PLAIN.job(trial_count, 0)]).transpose()?;
            for ((name, feature), callers) in
                features.iter().flat_map(|it| CALLERS.map(|n| (it, n)))
            {
                if *store_name == "etcd" && feature.lock_count() > MAX_NAMES_ON_ETCD {
                    continue;
                }
                trial_count += 1;
                let jobs = (0..callers).map(|caller| feature.job(trial_count, caller));
                let Some(rate) = trial(jobs.collect()) else {
                    continue;
                };
                let cell = Cell {
                    interface,
                    store: store_name,
                    feature: name,
                    lock_count: feature.lock_count(),
                    callers,
                    rate: rate.as_ref().ok().copied(),
                };
                failures.extend(
                    rate.err()
                        .map(|error| format!("{name}, {}: {error:#}", cell.describe_setup())),
                );
                cells.push(cell);
            }
        }
    }
    let ratios = tables::find_max_cost_ratios(&cells);
    let mut markdown = tables::format_tables(&cells) + &format_results(&ratios);
    for footnote in stores
        .iter()
        .filter_map(|(_, store)| store.footnote.as_ref())
    {
        markdown += &format!("\n{footnote}\n");
    }
    Ok(Report {
        markdown,
        targets: format_targets(&ratios),
        failures,
    })
}

fn filter_by_name<T: Copy>(
    all: &[(&'static str, T)],
    only: &str,
) -> Option<Vec<(&'static str, T)>> {
    let found = all.iter().filter(|(name, _)| name.contains(only));
    Some(found.copied().collect::<Vec<_>>()).filter(|found| !found.is_empty())
}

/// Connects to all stores concurrently, so that their quarantines overlap.
fn wait_for_quarantines(runtime: &Runtime, stores: &[(&str, Store)]) -> Result<()> {
    let urls = stores.iter().map(|(_, store)| store.url.clone());
    let connections =
        urls.map(|url| runtime.spawn(async { Locks::connect(url).await?.close().await }));
    for connection in connections.collect::<Vec<_>>() {
        runtime.block_on(connection)??;
    }
    Ok(())
}
