//! What `once` and `cron` share: a job's options, and running its command for one attempt.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, value_parser};
use hallpass::Locks;
use hallpass::postgres::job::{Claim, Job, Schedule};
use sqlx::PgPool;
use tokio::time::timeout;

use crate::acquire::{RELEASE_TIMEOUT, WaitPolicy};
use crate::database::DatabaseOption;
use crate::exit::{self, Exit, Failure};
use crate::nest::NestingServer;
use crate::program::Program;
use crate::signals::Signals;
use crate::stderr::log_line;
use crate::store::{self, StoreOption};
use crate::supervise::Supervisor;

/// The timeout for recording an attempt's result after a signal.
const RECORD_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct JobOptions {
    /// The job's name, the same on every host
    #[arg(value_name = "JOB")]
    pub name: String,

    #[command(flatten)]
    store: StoreOption,

    #[command(flatten)]
    database: DatabaseOption,

    /// The time zone of a cron expression or of whole days, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE")]
    pub tz: Option<String>,

    /// How often a period may be started, crashes included; above 1, the command must be safe to
    /// repeat
    #[arg(long, value_name = "N", default_value_t = Job::MAX_ATTEMPTS)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub max_attempts: u32,
}

impl JobOptions {
    /// Applies `--tz` to `schedule`.
    pub fn apply_zone(&self, schedule: Schedule) -> Result<Schedule, Failure> {
        Ok(match &self.tz {
            Some(zone) => schedule.in_zone(zone)?,
            None => schedule,
        })
    }

    pub fn build_job(&self, schedule: Schedule) -> Result<Job, Failure> {
        Ok(Job::new(&self.name, schedule)?.max_attempts(self.max_attempts))
    }

    pub async fn connect<'a>(
        &'a self,
        command: &'a [OsString],
        wait_policy: WaitPolicy,
    ) -> Result<JobRunner<'a>, Failure> {
        let [program, args @ ..] = command else {
            let message = "no command to run: put it last, after `--`";
            return Err(Failure::new(exit::USAGE, message));
        };
        let program = Program::new(program, args, &self.store)?;
        let pool = self.database.open().await?;
        let locks = store::connect(program.url, wait_policy).await?;
        Ok(JobRunner {
            locks,
            pool,
            name: &self.name,
            store_id: store::get_store_id(program.url)?,
            program,
        })
    }
}

pub struct JobRunner<'a> {
    pub locks: Locks,
    pub pool: PgPool,
    name: &'a str,
    store_id: String,
    program: Program<'a>,
}

impl JobRunner<'_> {
    /// Runs the command and records how it ended.
    pub async fn run_attempt(&self, claim: Claim, signals: &mut Signals) -> Result<Exit, Failure> {
        let command_result = self.supervise(&claim, signals).await;
        let result = match &command_result {
            Ok(Exit::Code(0)) => Ok(()),
            Ok(Exit::Code(code)) => Err(format!("exit status {code}")),
            Ok(Exit::Signal(signal)) => Err(format!("ended by signal {signal}")),
            Ok(Exit::TerminalInterrupt) => Err("interrupted".into()),
            // Only a lost lock has no message, because the supervisor has printed it.
            Err(failure) if failure.message().is_empty() => Err("the lock was lost".into()),
            Err(failure) => Err(failure.message().into()),
        };
        let warn = |error: &_| {
            log_line!(
                "warning: cannot record the result of {:?} yet: {error}",
                self.name
            )
        };
        let mut finishing = std::pin::pin!(claim.finish_with_warnings(result, warn));
        let recorded = match signals.run_until_signal(&mut finishing).await {
            Ok(recorded) => recorded,
            Err(_) => timeout(RECORD_TIMEOUT, finishing).await.map_err(|_| {
                let message = "interrupted by a signal before the attempt's result was recorded";
                Failure::new(exit::UNAVAILABLE, message)
            })?,
        };
        let exit = command_result?;
        Ok(recorded.map(|_| exit)?)
    }

    async fn supervise(&self, claim: &Claim, signals: &mut Signals) -> Result<Exit, Failure> {
        let supervisor = Supervisor::start(&[self.name], None)?.accepting_late_success();
        let server = NestingServer::bind()?;
        let (attempt, held) = (claim.attempt(), claim.attempt().held());
        let run = server.as_parent();
        let mut command = self
            .program
            .build_locked_command(held.token(), run, &self.store_id);
        command
            .env("HALLPASS_JOB", self.name)
            .env("HALLPASS_PERIOD", attempt.period().start.to_string())
            .env("HALLPASS_ATTEMPT", attempt.number().to_string());
        let running = supervisor.run(command, held, self.locks.grace(), signals);
        server.serve(&self.locks, held, running).await
    }

    /// Closes the lock client, which sends pending releases, and the database pool.
    pub async fn close(self) {
        let closing = async { tokio::join!(self.locks.close(), self.pool.close()) };
        let _ = timeout(RELEASE_TIMEOUT, closing).await;
    }
}
