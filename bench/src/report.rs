//! Formats the results as Markdown.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Context;

use crate::contenders::{Kind, redisson};
use crate::summary::{Row, format_count, format_micros};
use crate::worker_group::WorkerGroup;

pub const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");

pub fn describe_hardware() -> anyhow::Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cores = std::thread::available_parallelism()?;
    Ok(format!("{cores} cores of {model}, Linux {}", kernel.trim()))
}

pub fn format_version(group: &WorkerGroup) -> Option<String> {
    let name = match group.kind {
        Kind::Redisson => {
            let java = &group.workers.first()?.ready_line;
            return Some(format!("Redisson {} on {java}", redisson::version()?));
        }
        Kind::Baseline => "redis".into(),
        kind => kind.name(),
    };
    let entry = format!("name = \"{name}\"\nversion = \"");
    let (_, rest) = include_str!("../Cargo.lock").split_once(&entry)?;
    let role = if group.kind == Kind::Baseline {
        "the baseline on the crate "
    } else {
        ""
    };
    Some(format!("{role}{name} {}", rest.split('"').next()?))
}

/// Formats each workload's targets and whether they were met. Only the console shows this table.
pub fn format_targets(rows: &[Row]) -> anyhow::Result<String> {
    let mut out = String::from("| Workload | Target | Result |\n|---|---|---|\n");
    for row in rows {
        for target in row.workload.targets {
            let result = match target.evaluate(row) {
                Some(comparison) if comparison.met => "met",
                Some(_) => "**missed**",
                None => "not run",
            };
            writeln!(out, "| {} | {target} | {result} |", row.workload.title)?;
        }
    }
    Ok(out)
}

/// Formats the ratios to other contenders, followed by one table per workload.
pub fn format_tables(rows: &[Row]) -> anyhow::Result<String> {
    let mut out =
        String::from("| Workload | Metric | Compared with | Ratio |\n|---|---|---|--:|\n");
    for row in rows {
        let mut lines = Vec::new();
        for target in row.workload.targets {
            if let Some(comparison) = target.evaluate(row) {
                let (title, metric) = (row.workload.title, target.metric_name());
                let (reference, ratio) = (comparison.reference.label(), comparison.ratio);
                lines.push(format!(
                    "| {title} | {metric} | {reference} | {ratio:.2}x |\n"
                ));
            }
        }
        // Two targets give the same line when Redisson is the best peer.
        lines.dedup();
        out.extend(lines);
    }
    for row in rows {
        let (extra_headers, extra_alignments) = if row.workload.is_contended() {
            (
                " Max latency | Min ops | Max ops | Held |",
                "--:|--:|--:|--:|",
            )
        } else {
            ("", "")
        };
        writeln!(
            out,
            "\n| {} | Ops/s | Range | p99 |{extra_headers}",
            row.workload.title
        )?;
        writeln!(out, "|---|--:|--:|--:|{extra_alignments}")?;
        for it in &row.summaries {
            let range = format!(
                "{} to {}",
                format_count(it.rate_range.0),
                format_count(it.rate_range.1)
            );
            let mut cells = vec![
                it.variant.label(),
                format_count(it.rate),
                range,
                format_micros(it.p99_micros),
            ];
            if let Some(held) = it.held {
                cells.extend([
                    format_micros(it.max_latency_micros),
                    format_count(it.min_ops),
                    format_count(it.max_ops),
                ]);
                cells.push(format!("{:.0}%", held * 100.0));
            }
            writeln!(out, "| {} |", cells.join(" | "))?;
        }
    }
    Ok(out)
}

/// Replaces the text between the markers of `region` in `page` with `report`.
pub fn write_section(page: &Path, region: &str, report: &str) -> anyhow::Result<()> {
    let (begin, end) = (format!("<!-- {region} -->"), format!("<!-- /{region} -->"));
    let text = fs::read_to_string(page)?;
    let describe_missing = |marker| format!("{} lacks {marker}", page.display());
    let (before, rest) = text
        .split_once(&begin)
        .with_context(|| describe_missing(&begin))?;
    let (_, after) = rest
        .split_once(&end)
        .with_context(|| describe_missing(&end))?;
    Ok(fs::write(
        page,
        format!("{before}{begin}\n{report}{end}{after}"),
    )?)
}
