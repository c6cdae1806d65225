//! `hallpass cron`: stay running, and run a command on a schedule.

use std::ffi::OsString;
use std::iter::successors;
use std::time::Duration;

use clap::Args;
use hallpass::postgres::job::{Job, Schedule, Timestamp};
use rustix::process::Signal;

use crate::acquire::WaitPolicy;
use crate::duration;
use crate::exit::{Exit, Failure};
use crate::job::{JobOptions, JobRunner};
use crate::signals::Signals;
use crate::stderr::log_line;

const NEXT_TIME_COUNT: usize = 3;

const EXAMPLES: &str = "\
Examples:
  # At 02:30 on working days, on one of the hosts that run this line
  hallpass cron report '30 2 * * mon-fri' --tz Europe/Berlin -- ./report.sh
  # Every ten minutes, with up to five attempts
  hallpass cron sync '*/10 * * * *' --max-attempts 5 -- ./sync.sh";

/// Stay running, and run a command on a schedule on one of many hosts
#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(override_usage = "hallpass cron [OPTIONS] JOB 'EXPR' -- COMMAND [ARG]...")]
pub struct Cron {
    #[command(flatten)]
    job: JobOptions,

    /// A crontab expression in quotes: '30 2 * * mon-fri', '*/10 * * * * *', @daily
    #[arg(value_name = "EXPR")]
    expression: String,

    /// How long after a failure the period is tried again, with --max-attempts [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    retry_delay: Option<Duration>,

    /// The program and its arguments, run without a shell
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Cron {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let schedule = self.job.apply_zone(Schedule::cron(&self.expression)?)?;
        let job = self.job.build_job(schedule.clone())?;
        if self.retry_delay.is_some() && self.job.max_attempts == 1 {
            log_line!("warning: --retry-delay has no effect unless --max-attempts is above 1");
        }
        let job = job.retry_delay(self.retry_delay.unwrap_or(Job::RETRY_DELAY));
        // A separate listener, because the supervisor consumes the signals that it forwards.
        let mut stop = Signals::catch([Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM])?;
        // Forwarded to a running command, and ignored between attempts.
        let _ignored_signals = Signals::catch([Signal::USR1, Signal::USR2])?;
        let connecting = self.job.connect(&self.command, WaitPolicy::Forever);
        let runner = match stop.run_until_signal(connecting).await {
            Ok(connected) => connected?,
            Err(interrupted) => return Ok(interrupted),
        };
        self.print_next_times(&schedule);
        let outcome = self.run_schedule(&job, &runner, &mut stop).await;
        runner.close().await;
        outcome
    }

    fn print_next_times(&self, schedule: &Schedule) {
        let get_next_time = |&time: &Timestamp| Some(schedule.period_at(time).ok()?.end);
        let times = successors(get_next_time(&Timestamp::now()), get_next_time);
        let times = times.take(NEXT_TIME_COUNT);
        let times = Vec::from_iter(times.map(|time| schedule.format_time(time)));
        log_line!("next runs of {:?}: {}", self.job.name, times.join(", "));
    }

    async fn run_schedule(
        &self,
        job: &Job,
        runner: &JobRunner<'_>,
        stop: &mut Signals,
    ) -> Result<Exit, Failure> {
        let name = &self.job.name;
        let mut scheduler = job.scheduler(&runner.locks, &runner.pool);
        loop {
            let next = scheduler.next(|error| log_line!("warning: {name:?} is delayed: {error}"));
            let claim = match stop.run_until_signal(next).await {
                Ok(claim) => claim?,
                Err(interrupted) => return Ok(interrupted),
            };
            let mut signals = Signals::for_command()?;
            let (period, number) = (claim.attempt().period().start, claim.attempt().number());
            let command_result = runner.run_attempt(claim, &mut signals).await;
            let status = match command_result.unwrap_or_else(Failure::report) {
                Exit::Code(0) => continue,
                Exit::Code(code) => code.into(),
                Exit::Signal(signal) => 128 + signal,
                interrupted @ Exit::TerminalInterrupt => return Ok(interrupted),
            };
            log_line!("attempt {number} of {name:?} for {period} failed with status {status}");
        }
    }
}
