//! A handle to one worker process of a contender.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, ensure};
use hallpass_test_support::Process;

use crate::job::{Job, TrialStats};

pub struct Worker {
    jobs: ChildStdin,
    responses: BufReader<ChildStdout>,
    pub process: Process,
    /// The line that the worker printed after it connected.
    pub ready_line: String,
}

impl Worker {
    /// Returns once the worker has connected.
    pub fn start(command: &mut Command) -> anyhow::Result<Self> {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let mut worker = Self {
            jobs: process.child().stdin.take().context("no stdin")?,
            responses: BufReader::new(process.child().stdout.take().context("no stdout")?),
            process,
            ready_line: String::new(),
        };
        worker.ready_line = worker.read_line()?.trim().into();
        Ok(worker)
    }

    pub fn send(&mut self, job: &Job) -> anyhow::Result<()> {
        Ok(self.jobs.write_all(format!("{job}\n").as_bytes())?)
    }

    fn read_line(&mut self) -> anyhow::Result<String> {
        let mut line = String::new();
        ensure!(
            self.responses.read_line(&mut line)? > 0,
            "a worker process exited"
        );
        Ok(line)
    }
}

/// Runs the job on all workers at once.
pub fn run(workers: &mut [Worker], job: &Job) -> anyhow::Result<TrialStats> {
    for worker in &mut *workers {
        worker.send(job)?;
    }
    let mut stats = TrialStats::default();
    for worker in workers {
        stats.add(worker.read_line()?.parse()?);
    }
    Ok(stats)
}
