//! `hallpass run`: acquire the locks, supervise the command, release.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use clap::Args;
use hallpass::Locks;
use tokio::time::{Instant, timeout, timeout_at};

use crate::acquire::{self, LockOptions, WaitPolicy};
use crate::exit::{self, Exit, Failure};
use crate::nest::{NestedClient, NestedGrant, NestingServer, Parent, ParentSearch};
use crate::program::Program;
use crate::redact::redact_value;
use crate::signals::Signals;
use crate::stderr::log_line;
use crate::store::{self, StoreOption};
use crate::supervise::{Supervisor, to_spawn_failure};

pub const SEPARATOR_TIP: &str = "put `--` between the lock names and the command, as in `hallpass run backup -- tar -cf a.tar .`";

/// The timeout for closing the client, short because the store may be down or `--wait` expired.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Any text of this many characters fits in a label.
const DEFAULT_LABEL_CHARS: usize = hallpass::limits::MAX_LABEL_BYTES / char::MAX.len_utf8();

const AFTER_HELP: &str = "\
Examples:
  # Wait until the lock is free
  hallpass run deploy -- ./deploy.sh
  # From cron: skip quietly if it is still running
  hallpass run -n -q -E 0 backup -- ./backup.sh
  # Share with other readers, and wait at most 30 seconds
  hallpass run -s -w 30 catalog -- ./export.sh
  # At most four at once
  hallpass run --permits 4 encode -- ./encode.sh

The command sees HALLPASS_TOKEN (the first name's fencing token) and HALLPASS_STORE.
A `hallpass run` that it starts is nested: it can take the same names again, or upgrade them.

Exit status: the command's own, or 128 + its signal, or
   64  bad usage or configuration     74  lock lost; the command was stopped
   69  store unavailable              75  busy, or --wait expired
   70  deadlock                      126  command not executable
   71  operating system error        127  command not found";

/// Run a command while holding one or more locks
#[derive(Args)]
#[command(
    override_usage = "hallpass run [OPTIONS] NAME... -- COMMAND [ARG]...",
    after_help = AFTER_HELP
)]
pub struct Run {
    #[command(flatten)]
    store: StoreOption,

    #[command(flatten)]
    lock: LockOptions,

    /// The label that waiters and `status` show [default: the program's name]
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,

    /// If the store is down, run the command with no lock and no HALLPASS_TOKEN
    #[arg(long)]
    fail_open: bool,

    /// The program and its arguments, run without a shell
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Run {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let [program, args @ ..] = self.command.as_slice() else {
            let message = format!("no command to run: {SEPARATOR_TIP}");
            return Err(Failure::new(exit::USAGE, message));
        };
        let plan = RunPlan {
            program: Program::new(program, args, &self.store)?,
            lock: &self.lock,
            label: self.label.unwrap_or_else(|| get_default_label(program)),
            wait_policy: self.lock.wait_policy(Instant::now()),
            fail_open: self.fail_open,
        };
        let mut signals = Signals::for_command()?;
        let failure = match plan.run_locked(&mut signals).await {
            Ok(exit) => return Ok(exit),
            Err(failure) => failure,
        };
        if !plan.fail_open || !failure.is_store_unavailable() {
            return Err(failure);
        }
        let deciding = async {
            let may_run = failure.allows_fail_open(&self.lock.names).await;
            plan.check_request().await.map(|()| may_run)
        };
        // Checks for a pending signal, which `exec` would discard with this process's handlers.
        match signals.run_until_signal(deciding).await {
            Ok(Ok(true)) => Err(plan.run_unlocked(failure.message())),
            Ok(Ok(false)) => Err(failure),
            Ok(Err(invalid)) => Err(invalid),
            Err(interrupted) => Ok(interrupted),
        }
    }
}

struct RunPlan<'a> {
    program: Program<'a>,
    lock: &'a LockOptions,
    label: String,
    wait_policy: WaitPolicy,
    fail_open: bool,
}

impl RunPlan<'_> {
    /// An error with the code `UNAVAILABLE` means that the command was not started.
    async fn run_locked(&self, signals: &mut Signals) -> Result<Exit, Failure> {
        let store_id = store::get_store_id(self.program.url)?;
        let mut search = ParentSearch::new(&self.program.ancestry, self.program.url)?;
        loop {
            let parent = match signals
                .run_until_signal(self.find_parent(&mut search))
                .await
            {
                Ok(parent) => parent?,
                Err(interrupted) => return Ok(interrupted),
            };
            let Some(parent) = parent else {
                return self.run_outermost(signals).await;
            };
            if let Some(exit) = self.run_nested(parent, &store_id, signals).await? {
                return Ok(exit);
            }
        }
    }

    /// The search counts as connection time, to which `--wait` does not apply with `--fail-open`.
    async fn find_parent(&self, search: &mut ParentSearch<'_>) -> Result<Option<Parent>, Failure> {
        match self.wait_policy {
            WaitPolicy::Until(deadline) if !self.fail_open => {
                let found = timeout_at(deadline, search.find_next()).await;
                found.map_err(|_| {
                    let message = "no response from the store or the outer run within --wait";
                    Failure::new(exit::UNAVAILABLE, message)
                })?
            }
            _ => search.find_next().await,
        }
    }

    /// Validates the request on an in-memory store, because an outage can precede the validation.
    async fn check_request(&self) -> Result<(), Failure> {
        let locks = Locks::connect("memory:").await?;
        let tried = (self.lock).acquire(&locks, None, &self.label, WaitPolicy::NoWait, drop);
        drop(tried.await?);
        // Lets the runtime deliver a pending signal.
        tokio::task::yield_now().await;
        Ok(())
    }

    /// Replaces this process with the command, as there is no lock to supervise. The command stays
    /// in the process group of any enclosing run, and is stopped with that group.
    fn run_unlocked(&self, cause: &str) -> Failure {
        log_line!("warning: running the command without the lock: {cause}");
        let mut command = self.program.build_unlocked_command();
        let error = command.exec();
        to_spawn_failure(&command, &error)
    }

    async fn run_outermost(&self, signals: &mut Signals) -> Result<Exit, Failure> {
        // First, so that the helper processes start while the connection is established.
        let supervisor = Supervisor::start(&self.lock.names, None)?;
        let server = NestingServer::bind()?;

        let connecting = async {
            match self.fail_open {
                true => store::connect_for_fail_open(self.program.url, self.wait_policy).await,
                false => store::connect(self.program.url, self.wait_policy).await,
            }
        };
        let locks = match signals.run_until_signal(connecting).await {
            Ok(connected) => connected?,
            Err(interrupted) => return Ok(interrupted),
        };
        // A local store's directory may not exist before the connection.
        let store_id = store::get_store_id(self.program.url)?;
        let on_wait = |line| log_line!("{line}");
        let acquiring = (self.lock).acquire(&locks, None, &self.label, self.wait_policy, on_wait);
        let guard = match signals.run_until_signal(acquiring).await {
            Ok(Ok(guard)) => guard,
            Ok(Err(failure)) if self.fail_open && failure.is_store_unavailable() => {
                return Err(close_client(&locks, failure).await);
            }
            Ok(Err(failure)) => return Ok(close_client(&locks, failure.report()).await),
            Err(interrupted) => return Ok(close_client(&locks, interrupted).await),
        };

        let command =
            self.program
                .build_locked_command(guard.token(), server.as_parent(), &store_id);
        let running = supervisor.run(command, guard.held(), locks.grace(), signals);
        match server.serve(&locks, guard.held(), running).await {
            Ok(exit) => {
                let releasing = async {
                    acquire::release(guard).await?;
                    // The lock is released. If closing fails, the empty lease expires.
                    close_client(&locks, exit).await;
                    Ok(())
                };
                Ok(release_and_exit(releasing, exit, signals).await)
            }
            Err(failure) => {
                drop(guard);
                Ok(close_client(&locks, failure.report()).await)
            }
        }
    }

    /// `None` if `parent` ended before it could grant the locks.
    async fn run_nested(
        &self,
        parent: Parent,
        store_id: &str,
        signals: &mut Signals,
    ) -> Result<Option<Exit>, Failure> {
        let Some(mut client) = NestedClient::open(parent).await? else {
            return Ok(None);
        };
        let supervisor = Supervisor::start(&self.lock.names, Some(client.clone_keepalive_fd()?))?;
        let acquiring = client.acquire(self.lock, &self.label, self.wait_policy);
        let exit = match signals.run_until_signal(acquiring).await {
            Ok(Ok(None)) => return Ok(None),
            Ok(Ok(Some(grant))) => {
                let NestedGrant { token, grace, .. } = grant;
                let command = self
                    .program
                    .build_locked_command(token, grant.as_parent, store_id);
                let command_result = tokio::select! {
                    biased;
                    never = client.maintain(&grant) => match never {},
                    command_result = supervisor.run(command, &grant, grace, signals) => command_result,
                };
                match command_result {
                    Ok(exit) => {
                        return Ok(Some(
                            release_and_exit(client.release(), exit, signals).await,
                        ));
                    }
                    Err(failure) => failure.report(),
                }
            }
            // The outermost run has already cancelled the request.
            Ok(Err(failure)) if self.fail_open && failure.is_store_unavailable() => {
                return Err(failure);
            }
            Ok(Err(failure)) => failure.report(),
            Err(interrupted) => interrupted,
        };
        let _ = timeout(CLOSE_TIMEOUT, client.release()).await;
        Ok(Some(exit))
    }
}

/// The program's base name. Arguments are omitted because they may contain secrets.
fn get_default_label(program: &OsStr) -> String {
    let program = redact_value(&program.to_string_lossy());
    let name = Path::new(&program).file_name().unwrap_or(program.as_ref());
    let name = name.to_string_lossy();
    name.chars().take(DEFAULT_LABEL_CHARS).collect()
}

/// Awaits `releasing` and returns `exit`, even if the release fails or a signal interrupts it.
async fn release_and_exit(
    releasing: impl Future<Output = Result<(), String>>,
    exit: Exit,
    signals: &mut Signals,
) -> Exit {
    if let Ok(Err(cause)) = signals.run_until_signal(releasing).await {
        log_line!(
            "warning: the release was not confirmed, so the lock is held until its lease expires: {cause}"
        );
    }
    exit
}

/// Closes `locks`, which removes its remaining tickets from the store, and returns `outcome`.
async fn close_client<T>(locks: &Locks, outcome: T) -> T {
    let _ = timeout(CLOSE_TIMEOUT, locks.close()).await;
    outcome
}
