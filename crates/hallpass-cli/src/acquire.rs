//! Lock options, acquisition with a wait policy, and messages that name the current holders.

use std::future::pending;
use std::time::Duration;

use clap::{Args, value_parser};
use hallpass::{Deadlock, Error, Guard, Held, Locks, Mode, Owner};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use crate::duration;
use crate::exit::{self, Failure};

/// The wait after which the holders are printed.
const WAIT_MESSAGE_DELAY: Duration = Duration::from_secs(1);
/// The timeout for listing the holders of one name. On expiry the message omits them.
const HOLDERS_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for the release after the command has exited.
pub const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long to wait in total for the connection, a quarantine and the locks.
#[derive(Clone, Copy)]
pub enum WaitPolicy {
    NoWait,
    Until(Instant),
    Forever,
}

impl WaitPolicy {
    /// Converts `--no-wait` and `--wait`, counting from `start`.
    pub fn from_options(no_wait: bool, wait: Option<Duration>, start: Instant) -> Self {
        if no_wait || wait == Some(Duration::ZERO) {
            return Self::NoWait;
        }
        let deadline = wait.and_then(|wait| start.checked_add(wait));
        deadline.map_or(Self::Forever, Self::Until)
    }

    /// The time until the deadline, or `None` if there is no deadline.
    pub fn remaining_time(self) -> Option<Duration> {
        match self {
            Self::NoWait => Some(Duration::ZERO),
            Self::Until(deadline) => Some(deadline - Instant::now()),
            Self::Forever => None,
        }
    }
}

#[derive(Args, Clone, Serialize, Deserialize)]
pub struct LockOptions {
    /// The locks to take, all or none
    #[arg(value_name = "NAME", required = true, value_parser = parse_name)]
    pub names: Vec<String>,

    /// Take the locks in shared mode
    #[arg(short, long, group = "mode")]
    shared: bool,

    /// Take the locks in exclusive mode (the default)
    #[arg(short = 'x', long, group = "mode")]
    exclusive: bool,

    /// Take one of N permits, so that at most N commands run at once
    #[arg(long, value_name = "N", group = "mode", value_parser = value_parser!(u32).range(1..))]
    permits: Option<u32>,

    /// Hold the locks for at most this long, and stop the command before they expire
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    fixed_lease: Option<Duration>,

    /// Fail immediately if a lock is busy
    #[arg(short, long, conflicts_with = "wait")]
    no_wait: bool,

    /// Time out after this long: 5, 0.5, 500ms, 1h [default: no timeout]
    #[arg(short, long, value_name = "DURATION", value_parser = duration::parse)]
    #[arg(allow_negative_numbers = true)]
    wait: Option<Duration>,

    /// The exit status if a lock is busy or --wait expires
    #[arg(short = 'E', long, value_name = "N", default_value_t = exit::BUSY)]
    busy_exit_code: u8,

    /// Print no messages about busy locks
    #[arg(short, long)]
    quiet: bool,
}

/// Validates a name before connecting, which may have to wait for a quarantine to end.
fn parse_name(text: &str) -> Result<String, hallpass::Invalid> {
    hallpass::Name::new(text).map(|_| text.to_owned())
}

impl LockOptions {
    pub fn wait_policy(&self, start: Instant) -> WaitPolicy {
        WaitPolicy::from_options(self.no_wait, self.wait, start)
    }

    /// A copy whose `wait` is the time remaining in `wait_policy`, to send to another process.
    pub fn with_wait_policy(&self, wait_policy: WaitPolicy) -> Self {
        Self {
            wait: wait_policy.remaining_time(),
            ..self.clone()
        }
    }

    /// Acquires the locks, and calls `on_wait` with a message if the wait exceeds
    /// `WAIT_MESSAGE_DELAY`. Dropping the future removes the request from the wait queue.
    pub async fn acquire(
        &self,
        locks: &Locks,
        parent: Option<&Held>,
        label: &str,
        wait_policy: WaitPolicy,
        on_wait: impl FnOnce(String),
    ) -> Result<Guard, Failure> {
        let requested_locks = self.names.iter().map(|name| (name, self.mode()));
        let request = match parent {
            Some(parent) => parent.request(requested_locks),
            None => locks.request(requested_locks),
        };
        let mut request = request.label(label);
        if let Some(fixed_lease) = self.fixed_lease {
            request = request.fixed_lease(fixed_lease);
        }
        let waiting = match wait_policy {
            WaitPolicy::NoWait => {
                return match request
                    .try_acquire()
                    .await
                    .map_err(|it| self.to_failure(it))?
                {
                    Some(guard) => Ok(guard),
                    None => Err(self.describe_busy_failure(locks).await),
                };
            }
            WaitPolicy::Until(deadline) => request.wait(deadline - Instant::now()),
            WaitPolicy::Forever => request.wait_forever(),
        };
        tokio::select! {
            biased;
            granted = waiting.into_future() => granted.map_err(|error| self.to_failure(error)),
            never = self.report_wait(locks, on_wait) => match never {},
        }
    }

    fn mode(&self) -> Mode {
        match self.permits {
            Some(permits) => Mode::Permit(permits),
            None if self.shared => Mode::Shared,
            None => Mode::Exclusive,
        }
    }

    fn to_failure(&self, error: Error) -> Failure {
        match error {
            Error::Timeout(_) => self.to_busy_failure(error.to_string()),
            Error::Deadlock(deadlock) => Failure::new(exit::DEADLOCK, describe_cycle(&deadlock)),
            _ => error.into(),
        }
    }

    fn to_busy_failure(&self, message: String) -> Failure {
        if self.quiet {
            return Failure::silent(self.busy_exit_code);
        }
        Failure::new(self.busy_exit_code, message)
    }

    async fn describe_busy_failure(&self, locks: &Locks) -> Failure {
        let holders = self.describe_holders(locks).await;
        let holders = holders.unwrap_or_else(|| format!("{:?}", self.names));
        self.to_busy_failure(format!("busy: {holders}"))
    }

    async fn report_wait(&self, locks: &Locks, on_wait: impl FnOnce(String)) -> ! {
        // There are no holders during a quarantine or an outage, so poll until there is one.
        let holders = loop {
            sleep(WAIT_MESSAGE_DELAY).await;
            if let Some(holders) = self.describe_holders(locks).await {
                break holders;
            }
        };
        on_wait(format!("waiting: {holders}"));
        pending().await
    }

    /// Describes the holders of `names`. `None` with `--quiet`, with no holder, or on a store
    /// error.
    async fn describe_holders(&self, locks: &Locks) -> Option<String> {
        if self.quiet {
            return None;
        }
        let mut clauses = Vec::new();
        for name in &self.names {
            let holders = timeout(HOLDERS_TIMEOUT, locks.holders(name)).await;
            let holders: Vec<_> = holders.ok()?.ok()?.iter().map(<_>::to_string).collect();
            if !holders.is_empty() {
                clauses.push(format!("{name:?} is {}", holders.join(" and ")));
            }
        }
        (!clauses.is_empty()).then(|| clauses.join("; "))
    }
}

/// Releases `guard`. The error is the reason that the store did not confirm the release.
pub async fn release(guard: Guard) -> Result<(), String> {
    match timeout(RELEASE_TIMEOUT, guard.release()).await {
        Ok(released) => released.map_err(|error| error.to_string()),
        Err(_) => Err(format!(
            "no response from the store within {RELEASE_TIMEOUT:?}"
        )),
    }
}

fn describe_cycle(deadlock: &Deadlock) -> String {
    let mut text =
        String::from("deadlock; acquire these names in one run, or always in the same order:");
    for edge in &deadlock.edges {
        let waiter = describe_participant(&edge.waiter, &edge.waiter_label, &edge.waiter_site);
        let holder = describe_participant(&edge.holder, &edge.holder_label, &edge.holder_site);
        text += &format!(
            "\n  {waiter} waits for {} ({}), which {holder} holds ({})",
            edge.name, edge.mode, edge.held_mode
        );
    }
    text
}

/// Omits `site` if it is in this file, because that is the same for every `hallpass run`.
fn describe_participant(owner: &Owner, label: &Option<String>, site: &str) -> String {
    let mut text = match label {
        Some(label) => format!("{label:?} under {owner}"),
        None => owner.to_string(),
    };
    if !site.starts_with(file!()) {
        text += &format!(" at {}", site.escape_debug());
    }
    text
}
