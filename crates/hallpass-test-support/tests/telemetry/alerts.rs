use std::process::Command;

use crate::support::{scrape_metrics, sum_metric};
use crate::{outages, postgres};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/prometheus");

#[test]
fn promtool_accepts_the_rules_and_their_tests() {
    for arguments in [
        ["check", "rules", "alerts.yml"],
        ["test", "rules", "alerts.test.yml"],
    ] {
        let mut command = Command::new("promtool");
        let output = command.current_dir(DIRECTORY).args(arguments).output();
        let output = output.expect("promtool, from Debian's prometheus package");
        assert!(output.status.success(), "{output:?}");
    }
}

/// The metrics that the alert rules use, without the `hallpass_` prefix.
fn list_rule_metrics() -> Vec<String> {
    let rules = std::fs::read_to_string(format!("{DIRECTORY}/alerts.yml")).unwrap();
    let words = rules.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let named = words.filter_map(|word| word.strip_prefix("hallpass_"));
    named.map(String::from).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_metric_that_the_rules_name_is_emitted() {
    tokio::join!(
        outages::run_outage_scenario(),
        postgres::run_fence_and_job_scenario()
    );
    let (named, page) = (list_rule_metrics(), scrape_metrics());
    assert!(!named.is_empty());
    for metric in named {
        assert!(sum_metric(&metric, &[]) > 0.0, "no {metric} in\n{page}");
        let family = metric.trim_end_matches("_bucket");
        assert!(page.contains(&format!("# HELP hallpass_{family} ")));
    }
}
