//! Choosing the store and connecting to it.

use std::time::Duration;

use clap::Args;
use hallpass::Locks;
use tokio::time::{Instant, timeout_at};

use crate::acquire::WaitPolicy;
use crate::exit::{self, Failure};
use crate::stderr::log_line;

pub const ENV_VAR: &str = "HALLPASS_STORE";

#[derive(Args)]
pub struct StoreOption {
    /// The lock store, such as `local` or `redis://HOST`
    // The value stays out of --help, as it may hold a password.
    #[arg(long, value_name = "URL", env = ENV_VAR, hide_env_values = true, value_parser = make_path_absolute)]
    store: Option<String>,
}

/// Makes a local store's path absolute, so that it stays valid if the command changes directory.
fn make_path_absolute(url: &str) -> Result<String, String> {
    let Some((scheme, rest)) = url.trim().split_once(':') else {
        return Ok(url.into());
    };
    let rest = rest.strip_prefix("//").unwrap_or(rest);
    let is_relative = !rest.is_empty() && !rest.starts_with(['/', '?', '~']);
    if !is_relative || !scheme.eq_ignore_ascii_case("local") {
        return Ok(url.into());
    }
    let current_directory = std::env::current_dir().map_err(|cause| cause.to_string())?;
    match current_directory.to_str().filter(|it| !it.contains('?')) {
        Some(current_directory) => Ok(format!("local:{current_directory}/{rest}")),
        None => Err(format!(
            "the working directory {current_directory:?} contains `?` or is not UTF-8; give an absolute path"
        )),
    }
}

impl StoreOption {
    /// There is no default, so that a job with a missing variable does not silently lock on one
    /// host only.
    pub fn url(&self) -> Result<&str, Failure> {
        let url = self.store.as_deref().filter(|url| !url.is_empty());
        url.ok_or_else(|| {
            let message = format!(
                "no store given: pass --store or set {ENV_VAR}, \
                 to `local` for this host alone or `redis://HOST` for many"
            );
            Failure::new(exit::USAGE, message)
        })
    }
}

/// A normalized identifier of the store and namespace at `url`.
pub fn get_store_id(url: &str) -> Result<String, Failure> {
    Ok(Locks::builder(url).canonical_address()?)
}

/// Like [`connect`], but the deadline applies only to a quarantine, so that a short `--wait` is not
/// mistaken for an outage.
pub async fn connect_for_fail_open(url: &str, wait_policy: WaitPolicy) -> Result<Locks, Failure> {
    let WaitPolicy::Until(deadline) = wait_policy else {
        return connect(url, wait_policy).await;
    };
    let builder = Locks::builder(url).on_quarantine(|reason| log_line!("{reason}"));
    let builder = builder.quarantine_wait(deadline - Instant::now());
    Ok(builder.connect().await?)
}

/// Connects, and waits for a quarantine to end for as long as `wait_policy` allows.
pub async fn connect(url: &str, wait_policy: WaitPolicy) -> Result<Locks, Failure> {
    let builder = Locks::builder(url);
    let with_quarantine_message =
        |builder: hallpass::Builder| builder.on_quarantine(|reason| log_line!("{reason}"));
    let connected = match wait_policy {
        // The error itself explains a quarantine.
        WaitPolicy::NoWait => builder.quarantine_wait(Duration::ZERO).connect().await,
        WaitPolicy::Forever => with_quarantine_message(builder).connect().await,
        WaitPolicy::Until(deadline) => {
            timeout_at(deadline, with_quarantine_message(builder).connect())
                .await
                .map_err(|_| {
                    let message = "the store is unavailable: it was not ready when --wait expired";
                    Failure::new(exit::UNAVAILABLE, message)
                })?
        }
    };
    Ok(connected?)
}
