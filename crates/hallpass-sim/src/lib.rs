//! Runs real clients on virtual time over the memory store. One seed chooses the workload and the
//! faults, and replays them exactly.

mod check;
mod faults;
mod history;
mod network;
mod plan;
mod process;
mod simulation;
mod workload;

use std::fmt;

pub use history::Coverage;

/// The result of one seed.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// The seed.
    pub seed: u64,
    /// The first violated guarantee.
    pub violation: Option<String>,
    /// The event trace. Empty unless tracing was enabled.
    pub trace: Vec<String>,
    /// Event counts by kind.
    pub coverage: Coverage,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trace.iter().try_for_each(|it| writeln!(f, "{it}"))?;
        let (seed, result) = (self.seed, self.violation.as_deref().unwrap_or("passed"));
        write!(f, "seed {seed}: {result}")?;
        if self.violation.is_some() {
            write!(f, "\nreplay it with: cargo run -p hallpass-sim -- {seed}")?;
        }
        Ok(())
    }
}

/// Simulates one seed.
pub fn run(seed: u64, is_traced: bool) -> Report {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime with no I/O always starts");
    runtime.block_on(simulation::simulate_seed(seed, is_traced))
}
