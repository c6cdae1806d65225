//! `hallpass doctor`: check a deployment.

use clap::Args;
use hallpass::Locks;
use hallpass::doctor::{Finding, Guarantee, GuaranteeStatus, Level, Report};
use serde_json::{Value, json};

use crate::exit::{self, Exit, Failure};
use crate::stdout;
use crate::store::StoreOption;

const AFTER_HELP: &str = "\
Examples:
  hallpass doctor --store redis://127.0.0.1
  hallpass doctor --json | jq '.findings[] | select(.mend)'

Exit codes:
  0   locks work, though there may be warnings
  64  the options or the URL are not valid
  69  no lock can be taken now: the store is unreachable, full, too slow or in quarantine
  78  clients are rejected until the settings or the deployment change";

/// Check the store, and report its guarantees and a remediation for each fault
///
/// It takes no lock and starts no quarantine. Give it the URL that your clients use.
#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Doctor {
    #[command(flatten)]
    store: StoreOption,

    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let report = Locks::builder(self.store.url()?).check_up().await?;
        stdout::print(&match self.json {
            true => format!("{:#}\n", encode_report(&report)),
            false => format_report(&report),
        })?;
        Ok(Exit::Code(match report.level() {
            Level::Ok | Level::Warning => 0,
            Level::Outage => exit::UNAVAILABLE,
            Level::Fault => exit::MISCONFIGURED,
        }))
    }
}

fn format_level(level: Level) -> &'static str {
    match level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Outage => "outage",
        Level::Fault => "fault",
    }
}

fn format_guarantee_status(status: GuaranteeStatus) -> &'static str {
    match status {
        GuaranteeStatus::Holds => "holds",
        GuaranteeStatus::AtRisk => "at risk",
        GuaranteeStatus::Unknown => "unknown",
    }
}

fn encode_report(report: &Report) -> Value {
    let finding = |it: &Finding| {
        json!({
            "check": it.check,
            "level": format_level(it.level),
            "found": it.message,
            "mend": it.remediation,
            "risks": Value::from_iter(it.risks.iter().map(|guarantee| guarantee.name())),
        })
    };
    let guarantee = |&it: &Guarantee| {
        (
            it.name(),
            format_guarantee_status(report.guarantee_status(it)),
        )
    };
    json!({
        "level": format_level(report.level()),
        "findings": Value::from_iter(report.findings().iter().map(finding)),
        "promises": Value::from_iter(Guarantee::ALL.iter().map(guarantee)),
    })
}

fn format_report(report: &Report) -> String {
    let mut text = String::new();
    for it in report.findings() {
        text += &format!(
            "{:9}{:14}{}\n",
            format_level(it.level),
            it.check,
            it.message
        );
        if let Some(remediation) = &it.remediation {
            text += &format!("{:23}remediation: {remediation}\n", "");
        }
    }
    text += "\nGuarantees\n";
    for &it in Guarantee::ALL {
        text += &format!(
            "{:9}{}\n",
            format_guarantee_status(report.guarantee_status(it)),
            it.name()
        );
    }
    text + match report.level() {
        Level::Ok => "\nLocks work here.\n",
        Level::Warning => "\nLocks work here, but see the warnings.\n",
        Level::Outage => "\nLocks do not work now.\n",
        Level::Fault => "\nClients are rejected until the faults are fixed.\n",
    }
}
