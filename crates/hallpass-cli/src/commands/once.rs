//! `hallpass once`: run a command unless it has already run in this period.

use std::ffi::OsString;
use std::time::Duration;

use clap::Args;
use hallpass::Error;
use hallpass::postgres::job::{self, ClaimOutcome, Schedule, Skip, Timestamp};
use tokio::time::Instant;

use crate::acquire::WaitPolicy;
use crate::duration;
use crate::exit::{self, Exit, Failure};
use crate::job::JobOptions;
use crate::signals::Signals;
use crate::stderr::log_line;

const EXAMPLES: &str = "\
Examples:
  # In the crontab of every host: one of them runs it each hour
  hallpass once backup --every 1h -- ./backup.sh
  # Days begin at midnight in Berlin; do not wait for a run elsewhere
  hallpass once report --every 1d --tz Europe/Berlin --no-wait -- ./report.sh";

/// Run a command once per period, when cron starts it on many hosts
#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(override_usage = "hallpass once [OPTIONS] JOB --every DURATION -- COMMAND [ARG]...")]
pub struct Once {
    #[command(flatten)]
    job: JobOptions,

    /// The length of a period: 5m, 1h, 1d
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    every: Duration,

    /// Fail immediately if the job is running elsewhere
    #[arg(short, long, conflicts_with = "wait")]
    no_wait: bool,

    /// Wait this long for a run elsewhere [default: until the period ends]
    #[arg(short, long, value_name = "DURATION", value_parser = duration::parse)]
    wait: Option<Duration>,

    /// Print no message when the period is complete or the job is running elsewhere
    #[arg(short, long)]
    quiet: bool,

    /// The program and its arguments, run without a shell
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Once {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let schedule = self.job.apply_zone(Schedule::every(self.every)?)?;
        if self.job.tz.is_none() && schedule.depends_on_host_offset(Timestamp::now()) {
            log_line!(
                "warning: periods of {:?} begin at midnight UTC, and this local time crosses it \
                 when the host's UTC offset changes, so a run can be skipped; set --tz to the zone \
                 of the hosts' cron, or to UTC if the trigger does not follow local time",
                self.job.name
            );
        }
        let job = self.job.build_job(schedule)?;
        let wait_policy = WaitPolicy::from_options(self.no_wait, self.wait, Instant::now());
        let mut signals = Signals::for_command()?;
        let runner = match signals
            .run_until_signal(self.job.connect(&self.command, wait_policy))
            .await
        {
            Ok(connected) => connected?,
            Err(interrupted) => return Ok(interrupted),
        };
        let job = job.wait(wait_policy.remaining_time().unwrap_or(Duration::MAX));
        let outcome = match signals
            .run_until_signal(job.claim_due(&runner.locks, &runner.pool))
            .await
        {
            Ok(Ok(ClaimOutcome::Started(claim))) => runner.run_attempt(claim, &mut signals).await,
            Ok(Ok(ClaimOutcome::Skipped(period, reason))) => {
                let exhausted = matches!(reason, Skip::Exhausted | Skip::OtherStore);
                if exhausted || !self.quiet {
                    log_line!("skipped {:?} for {}: {reason}", self.job.name, period.start);
                }
                Ok(Exit::Code(if exhausted { exit::EXHAUSTED } else { 0 }))
            }
            Ok(Err(job::Error::Lock(Error::Timeout(_)))) if self.quiet => {
                Err(Failure::silent(exit::BUSY))
            }
            Ok(Err(error)) => Err(error.into()),
            Err(interrupted) => Ok(interrupted),
        };
        runner.close().await;
        outcome
    }
}
