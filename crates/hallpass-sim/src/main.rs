//! `hallpass-sim SEED` traces one seed. `hallpass-sim FROM TO` runs a range on all cores, up to
//! the first violation.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hallpass_sim::{Coverage, Report, run};

fn main() -> ExitCode {
    let seeds: Result<Vec<u64>, _> = std::env::args().skip(1).map(|it| it.parse()).collect();
    let report = match seeds.as_deref() {
        Ok(&[seed]) => run(seed, true),
        Ok(&[from, to]) => match run_range(from, to) {
            Err(report) => report,
            Ok(coverage) => {
                println!("seeds {from} to {to} passed: {coverage:?}");
                return ExitCode::SUCCESS;
            }
        },
        _ => {
            eprintln!("usage: hallpass-sim SEED | hallpass-sim FROM TO");
            return ExitCode::from(64);
        }
    };
    println!("{report}");
    ExitCode::from(u8::from(report.violation.is_some()))
}

fn run_range(from: u64, to: u64) -> Result<Coverage, Report> {
    let next_seed = AtomicU64::new(from);
    let run_seeds = || {
        let mut reports = Vec::new();
        let mut coverage = Coverage::default();
        for seed in
            std::iter::repeat_with(|| next_seed.fetch_add(1, Relaxed)).take_while(|it| *it < to)
        {
            let report = run(seed, false);
            coverage.add(&report.coverage);
            if report.violation.is_some() {
                next_seed.store(to, Relaxed);
                reports.push(report);
            }
        }
        reports.pop().map_or(Ok(coverage), Err)
    };
    std::thread::scope(|scope| {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..core_count).map(|_| scope.spawn(run_seeds)).collect();
        let mut total = Coverage::default();
        for worker in workers {
            total.add(&worker.join().expect("the simulation catches panics")?);
        }
        Ok(total)
    })
}
