//! The findings of `hallpass doctor`, and the checks that all stores share.

mod finding;
mod guarantee;

use std::time::Duration;

use humantime::format_duration;
use tokio::time::Instant;

pub use self::finding::{Finding, Level};
pub use self::guarantee::Guarantee;
use crate::settings::Settings;
use crate::store::timeout::with_call_timeout;
use crate::store::{Quarantine, StoreError};

const MAX_SAMPLES: usize = 15;
const SAMPLING_TIME: Duration = Duration::from_secs(1);

/// Collects findings, so that they survive a later check's failure or timeout.
#[derive(Debug)]
pub struct Diagnostics {
    pub(crate) settings: Settings,
    findings: Vec<Finding>,
}

impl Diagnostics {
    pub(crate) fn new(settings: Settings) -> Self {
        let findings = Vec::new();
        Self { settings, findings }
    }

    pub(crate) fn into_findings(self) -> Vec<Finding> {
        self.findings
    }

    /// The client's namespace.
    pub fn namespace(&self) -> &str {
        &self.settings.namespace
    }

    /// The client's `max_lease`.
    pub fn max_lease(&self) -> Duration {
        self.settings.max_lease
    }

    /// Adds `finding` to the report.
    pub fn record(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    /// Reports whether the namespace's stored `max_lease` is the client's, and any `quarantine`.
    pub fn check_namespace(&mut self, max_lease: Duration, quarantine: Option<Quarantine>) {
        let configured = self.settings.max_lease;
        self.record(if max_lease == configured {
            let (name, configured) = (&self.settings.namespace, format_duration(configured));
            Finding::ok("namespace", &format!("{name} has max_lease={configured}"))
        } else {
            // After a loss of data, the client with the lower value may set the quarantine.
            Finding::from_error(
                "namespace",
                &StoreError::max_lease_mismatch(max_lease, configured),
            )
            .with_risks(Guarantee::VIOLATED_BY_DOUBLE_GRANT)
        });
        if let Some(quarantine) = quarantine {
            let remediation = "wait; it ends by itself, and deleting the data would start it again";
            let message = quarantine.to_string();
            self.record(Finding::problem(
                "quarantine",
                Level::Outage,
                &message,
                remediation,
            ));
        }
    }

    /// Measures the latency of `call`, which must be read-only, and compares it with the lease.
    pub async fn check_latency<T, F: Future<Output = Result<T, StoreError>>>(
        &mut self,
        call: impl Fn() -> F,
    ) -> Result<(), Finding> {
        let (started_at, mut samples) = (Instant::now(), Vec::new());
        while samples.is_empty()
            || samples.len() < MAX_SAMPLES && started_at.elapsed() < SAMPLING_TIME
        {
            let sent_at = Instant::now();
            run_check("latency", call()).await?;
            samples.push(sent_at.elapsed());
        }
        samples.sort();
        let count = samples.len();
        let (median, worst) = (samples[count / 2], samples[count - 1]);
        let message = format!("median {median:.1?}, worst {worst:.1?}, of {count} calls");
        let timing = self.settings.timing;
        // A renewal is valid for the lease minus the grace period and the safety margin, which is
        // the time from the end of that period to the expiry. Two round trips must fit in it.
        let level = if median * 2 >= timing.lease_length - timing.safety_margin() - timing.grace() {
            Level::Outage
        } else if median > timing.safety_margin() {
            Level::Warning
        } else {
            self.record(Finding::ok("latency", &message));
            return Ok(());
        };
        let lease = format_duration(timing.lease_length);
        let message =
            format!("{message}: with lease={lease}, late renewals can cost holders their locks");
        let remediation = "reduce the network latency or the load, or raise lease and max_lease";
        self.record(Finding::problem("latency", level, &message, remediation));
        Ok(())
    }
}

/// Runs `call` with a client's timeout, and converts its error into a finding for `check`.
pub async fn run_check<T>(
    check: &'static str,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, Finding> {
    let result = with_call_timeout(call).await;
    result.map_err(|error| Finding::from_error(check, &error))
}
