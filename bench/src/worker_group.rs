//! All the processes of one contender.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;

use crate::contenders::Kind;
use crate::job::{Job, Pattern, TrialStats};
use crate::worker::{self, Worker};
use crate::workload::Workload;

/// Lets background releases and unsubscriptions end before the next trial.
const COOLDOWN: Duration = Duration::from_millis(20);

/// One way in which a contender runs a workload.
#[derive(Clone, Copy)]
pub struct Variant {
    pub kind: Kind,
    pub pattern: Pattern,
    pub blocking: bool,
    /// Whether it runs in the build that `--previous` names.
    pub is_previous: bool,
}

impl Variant {
    pub fn label(self) -> String {
        let fair = if self.pattern == Pattern::Fair {
            " fair"
        } else {
            ""
        };
        let label = match (self.kind, self.blocking) {
            (Kind::Redisson, true) => format!("Redisson{fair}, blocking"),
            (Kind::Redisson, false) => format!("Redisson{fair}, async"),
            (Kind::Bridged, _) => "hallpass, bridged".into(),
            (kind, _) => kind.name() + fair,
        };
        label + if self.is_previous { ", previous" } else { "" }
    }
}

pub struct WorkerGroup {
    pub kind: Kind,
    pub workers: Vec<Worker>,
    is_previous: bool,
    trial_count: usize,
}

impl WorkerGroup {
    pub fn start(kind: Kind, processes: usize, url: &str) -> anyhow::Result<Self> {
        Self::spawn(kind, processes, kind.command(url)?, false)
    }

    /// Runs the workers of `program`, another build of this benchmark, on a database of their own.
    pub fn start_previous(
        program: &Path,
        kind: Kind,
        processes: usize,
        url: &str,
    ) -> anyhow::Result<Self> {
        let mut command = Command::new(program);
        command.args(kind.command(&format!("{url}/1"))?.get_args());
        Self::spawn(kind, processes, command, true)
    }

    fn spawn(
        kind: Kind,
        processes: usize,
        mut command: Command,
        is_previous: bool,
    ) -> anyhow::Result<Self> {
        let mut workers = Vec::new();
        for _ in 0..processes {
            let worker = Worker::start(&mut command);
            workers.push(worker.with_context(|| format!("cannot start {}", kind.name()))?);
        }
        let group = Self {
            kind,
            workers,
            is_previous,
            trial_count: 0,
        };
        group.jvms(processes).for_each(|jvm| jvm.process.freeze());
        Ok(group)
    }

    pub fn variants(&self, workload: &Workload) -> Vec<Variant> {
        let (kind, is_previous) = (self.kind, self.is_previous);
        let apis: &[bool] = if kind == Kind::Redisson {
            &[true, false]
        } else {
            &[false]
        };
        let patterns = workload.patterns.iter().filter(|&&it| kind.supports(it));
        let variants = patterns.flat_map(|&pattern| {
            apis.iter().map(move |&blocking| Variant {
                kind,
                pattern,
                blocking,
                is_previous,
            })
        });
        variants.collect()
    }

    pub fn run_trial(
        &mut self,
        workload: &Workload,
        variant: Variant,
        duration: Duration,
        work: Duration,
    ) -> anyhow::Result<TrialStats> {
        self.trial_count += 1;
        let job = Job {
            pattern: variant.pattern,
            tasks: workload.tasks,
            duration,
            work,
            blocking: variant.blocking,
            prefix: format!("{}:{:03}", self.kind as u8, self.trial_count),
        };
        self.jvms(workload.processes)
            .for_each(|jvm| jvm.process.thaw());
        let stats = worker::run(&mut self.workers[..workload.processes], &job)
            .with_context(|| format!("{} failed at {}", variant.label(), workload.title))?;
        std::thread::sleep(COOLDOWN);
        self.jvms(workload.processes)
            .for_each(|jvm| jvm.process.freeze());
        Ok(stats)
    }

    /// The workers to suspend between trials: an idle JVM uses CPU for JIT compilation, garbage
    /// collection and timers. Idle Rust workers use none.
    fn jvms(&self, processes: usize) -> impl Iterator<Item = &Worker> {
        self.workers[..processes]
            .iter()
            .filter(|_| self.kind == Kind::Redisson)
    }
}
