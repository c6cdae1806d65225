//! The parameters that every store takes.

use std::time::Duration;

use hallpass_core::LeaseTiming;
use hallpass_core::limits::{MAX_LEASE, MIN_LEASE};
use humantime::format_duration;

use crate::error::Error;

const DEFAULT_NAMESPACE: &str = "hallpass";
const DEFAULT_MAX_LEASE: Duration = Duration::from_secs(10);
const MAX_NAMESPACE_BYTES: usize = 64;

/// The parameters as given, by a URL or on the builder.
#[derive(Clone, Debug, Default)]
pub(crate) struct PartialSettings {
    pub namespace: Option<String>,
    pub max_lease: Option<Duration>,
    pub lease: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub namespace: String,
    pub max_lease: Duration,
    pub timing: LeaseTiming,
}

impl PartialSettings {
    pub const NAMES: [&str; 3] = ["namespace", "max_lease", "lease"];

    /// Takes one of [`NAMES`](Self::NAMES) from a URL.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let parse_duration = || {
            humantime::parse_duration(value.trim()).map_err(|cause| {
                Error::Config(format!(
                    "{name}={value:?} is not a duration ({cause}); write it like 500ms, 2s or 1h 30m"
                ))
            })
        };
        match name {
            "namespace" => self.namespace = Some(value.into()),
            "max_lease" => self.max_lease = Some(parse_duration()?),
            _ => self.lease = Some(parse_duration()?),
        }
        Ok(())
    }

    /// Takes unset values from `url` and then the defaults, and checks the result.
    pub fn resolve(self, url: PartialSettings) -> Result<Settings, Error> {
        let namespace = self.namespace.or(url.namespace);
        let namespace = namespace.unwrap_or_else(|| DEFAULT_NAMESPACE.into());
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte);
        if !(1..=MAX_NAMESPACE_BYTES).contains(&namespace.len())
            || !namespace.bytes().all(is_allowed)
        {
            return Err(Error::Config(format!(
                "the namespace {namespace:?} is not valid; use 1 to {MAX_NAMESPACE_BYTES} ASCII \
                 letters, digits, '.', '_', '-' or ':'"
            )));
        }
        let max_lease = self.max_lease.or(url.max_lease);
        let max_lease = check_lease_range("max_lease", max_lease.unwrap_or(DEFAULT_MAX_LEASE))?;
        let lease = check_lease_range("lease", self.lease.or(url.lease).unwrap_or(max_lease))?;
        if lease > max_lease {
            return Err(Error::Config(format!(
                "lease={} is above max_lease={}; lower it, or raise max_lease on every client",
                format_duration(lease),
                format_duration(max_lease)
            )));
        }
        Ok(Settings {
            namespace,
            max_lease,
            timing: LeaseTiming {
                lease_length: lease,
            },
        })
    }
}

/// Also rounds down to the millisecond, so that clients and stores agree exactly.
fn check_lease_range(name: &str, duration: Duration) -> Result<Duration, Error> {
    if (MIN_LEASE..=MAX_LEASE).contains(&duration) {
        return Ok(Duration::from_millis(duration.as_millis() as u64));
    }
    let [given, min, max] = [duration, MIN_LEASE, MAX_LEASE].map(format_duration);
    Err(Error::Config(format!(
        "{name}={given} is out of range; use {min} to {max}"
    )))
}
