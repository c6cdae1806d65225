//! `hallpass runs`: list a job's runs.

use clap::Args;
use hallpass::postgres::job::{self, AttemptRecord, Run};
use serde_json::{Value, json};

use crate::database::DatabaseOption;
use crate::exit::{Exit, Failure};
use crate::stderr::log_line;
use crate::stdout;

const EXAMPLES: &str = "\
Examples:
  hallpass runs backup
  # The latest run, for a script
  hallpass runs backup --limit 1 --json";

/// List a job's runs and their attempts, the newest first
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Runs {
    /// The job's name
    job: String,

    #[command(flatten)]
    database: DatabaseOption,

    /// List only the runs of this namespace [default: all]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,

    /// List at most this many periods
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: u32,

    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Runs {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let pool = self.database.open().await?;
        let runs = match &self.namespace {
            Some(it) => job::list_runs_in_namespace(&pool, it, &self.job, self.limit).await?,
            None => job::runs(&pool, &self.job, self.limit).await?,
        };
        pool.close().await;
        if self.json {
            stdout::print(&format!(
                "{:#}\n",
                Value::from_iter(runs.iter().map(encode_run))
            ))
        } else if runs.is_empty() {
            log_line!("{:?} has no runs", self.job);
            Ok(Exit::Code(0))
        } else {
            stdout::print(&format_table(&runs))
        }
    }
}

fn encode_run(run: &Run) -> Value {
    json!({
        "period": run.period.to_string(),
        "status": run.status.to_string(),
        "attempts": run.attempts,
        "runner": run.runner,
        "token": run.token,
        "started_at": run.started_at.to_string(),
        "finished_at": run.finished_at.map(|time| time.to_string()),
        "error": run.error,
        "namespace": run.namespace,
        "history": Value::from_iter(run.history.iter().map(encode_attempt)),
    })
}

fn encode_attempt(attempt: &AttemptRecord) -> Value {
    json!({
        "attempt": attempt.number,
        "status": attempt.status.to_string(),
        "runner": attempt.runner,
        "token": attempt.token,
        "started_at": attempt.started_at.to_string(),
        "finished_at": attempt.finished_at.map(|time| time.to_string()),
        "error": attempt.error,
    })
}

fn format_cells(run: &Run, attempt: &AttemptRecord) -> [String; 8] {
    let duration = (attempt.finished_at).map(|end| end.duration_since(attempt.started_at));
    let namespace = run.namespace.as_deref().unwrap_or("*");
    [
        run.period.to_string(),
        attempt.status.to_string(),
        attempt.number.to_string(),
        format!("{:.0}", attempt.started_at),
        duration.map_or("-".into(), |it| format!("{:.1}s", it.as_secs_f64())),
        attempt.runner.escape_debug().to_string(),
        namespace.escape_debug().to_string(),
        (attempt.error.as_ref()).map_or(String::new(), |it| format!("{it:?}")),
    ]
}

/// One line for each attempt.
fn format_table(runs: &[Run]) -> String {
    let header = [
        "PERIOD",
        "STATUS",
        "ATTEMPT",
        "STARTED",
        "DURATION",
        "RUNNER",
        "NAMESPACE",
        "ERROR",
    ];
    let mut rows = vec![header.map(String::from)];
    for run in runs {
        rows.extend(run.history.iter().rev().map(|it| format_cells(run, it)));
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max();
    let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
    let line = |row: &[String; 8]| {
        let padded = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}  "));
        format!("{}\n", padded.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
