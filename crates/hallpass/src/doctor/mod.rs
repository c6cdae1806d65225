//! Checks a deployment: its problems, their remediations, and the guarantees that hold on it.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), hallpass::Error> {
//! use hallpass::doctor::{Guarantee, GuaranteeStatus};
//!
//! let report = hallpass::Locks::builder("memory:").check_up().await?;
//! for finding in report.findings() {
//!     println!("{}: {}", finding.check, finding.message);
//! }
//! assert_eq!(report.guarantee_status(Guarantee::MutualExclusion), GuaranteeStatus::Holds);
//! # Ok(())
//! # }
//! ```

mod report;

use std::time::Duration;

pub use self::report::{GuaranteeStatus, Report};
use crate::settings::Settings;
pub use crate::store::diagnostics::{Finding, Guarantee, Level};
use crate::store::redisson::EntryStore;
use crate::store::{Diagnostics, Store};

/// The timeout of all checks together.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(8);

/// Runs the store's checks, then those of the Redisson entries.
pub(crate) async fn run_checks(
    store: &dyn Store,
    redisson: Option<&dyn EntryStore>,
    settings: Settings,
) -> Report {
    let mut diagnostics = Diagnostics::new(settings);
    let checks = async {
        store.diagnose(&mut diagnostics).await?;
        match redisson {
            Some(entries) => entries.diagnose(&mut diagnostics).await,
            None => Ok(()),
        }
    };
    let result = tokio::time::timeout(TOTAL_TIMEOUT, checks).await;
    let result = result.unwrap_or_else(|_| {
        let message = format!("the checks did not end within {TOTAL_TIMEOUT:?}");
        let remediation = "check the store's load and the network latency";
        Err(Finding::problem(
            "latency",
            Level::Outage,
            &message,
            remediation,
        ))
    });
    let is_complete = result.is_ok();
    let mut findings = diagnostics.into_findings();
    findings.extend(result.err());
    Report {
        findings,
        is_complete,
    }
}
