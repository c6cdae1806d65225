//! Whether time and memory grow no faster than the workload.

mod calls;
mod contention;
mod deadlock;
mod held;
mod inspection;
mod redis_stats;
mod stall;

use anyhow::{Result, ensure};
use tokio::runtime::Runtime;

pub use self::held::hold_locks;
use crate::report::{Report, Row, format_results, format_targets};

type Part = fn(&Runtime) -> Result<Vec<Row>>;

const PARTS: &[(&str, Part)] = &[
    ("held locks", |it| it.block_on(held::measure_held_locks())),
    ("crash", |it| it.block_on(held::measure_crash_cleanup())),
    ("waiters and readers", |it| {
        it.block_on(contention::measure_tasks())
    }),
    ("clients", |it| it.block_on(contention::measure_clients())),
    ("is_held and re-entry", |it| {
        it.block_on(calls::measure_library_calls())
    }),
    ("hallpass run", |_| calls::measure_command_line()),
    ("deadlock", |it| it.block_on(deadlock::measure_detection())),
    ("inspection", |it| {
        it.block_on(inspection::measure_inspection())
    }),
    ("stall", |it| it.block_on(stall::measure_heap())),
];

pub fn run(runtime: &Runtime, only: &str) -> Result<Report> {
    let names: Vec<_> = PARTS.iter().map(|(name, _)| name).collect();
    let matches = names.iter().any(|name| name.contains(only));
    ensure!(matches, "{only:?} is in none of {names:?}");
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for (name, part) in PARTS.iter().filter(|(name, _)| name.contains(only)) {
        eprintln!("measuring: {name}");
        match part(runtime) {
            Ok(measured) => rows.extend(measured),
            Err(error) => failures.push(format!("{name}: {error:#}")),
        }
    }
    Ok(Report {
        markdown: format_results(&rows),
        targets: format_targets(&rows),
        failures,
    })
}
