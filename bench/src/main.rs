//! Compares hallpass with its peers in interleaved trials on one temporary Redis server.

mod chart;
mod compare;
mod contenders;
mod job;
mod report;
mod restart;
mod server;
mod summary;
mod target;
mod worker;
mod worker_group;
mod workload;

use clap::{Parser, Subcommand};

#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    compare: compare::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Restarts Redis while a lock is held, and checks whether a second client acquires it.
    Restart {
        /// Updates docs/benchmarks.md.
        #[arg(long)]
        write: bool,
    },
    /// Runs the jobs that arrive on stdin, as one process of one contender.
    #[command(hide = true)]
    Worker {
        contender: contenders::Kind,
        url: String,
    },
}

fn main() -> anyhow::Result<()> {
    let cli = Cli::parse();
    match cli.command {
        None => compare::run(&cli.compare),
        Some(Command::Restart { write }) => restart::run(write),
        Some(Command::Worker { contender, url }) => contender.serve(&url),
    }
}
