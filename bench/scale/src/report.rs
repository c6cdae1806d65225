//! Markdown tables, and the sections of docs/benchmarks.md that hold them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cli::REPOSITORY;

#[derive(Default)]
pub struct Report {
    /// The text for docs/benchmarks.md, which contains no targets.
    pub markdown: String,
    /// The table of targets, which only the console shows.
    pub targets: String,
    /// The errors of measurements that failed. A missed target is not a failure.
    pub failures: Vec<String>,
}

pub struct Row {
    label: String,
    value: String,
    target: Option<(String, bool)>,
}

impl Row {
    pub fn new(label: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            label: label.into(),
            value: value.into(),
            target: None,
        }
    }

    pub fn target(mut self, target: impl Into<String>, met: bool) -> Self {
        self.target = Some((target.into(), met));
        self
    }

    pub fn at_most(label: impl Into<String>, value: f64, max: f64, unit: &str) -> Self {
        Self::new(label, format!("{} {unit}", format_number(value)))
            .target(format!("{max} {unit}"), value <= max)
    }

    /// Compares the per-op cost at a large size with that at a small size. The target is 2x.
    pub fn within_twice(label: impl Into<String>, large: f64, small: f64, unit: &str) -> Self {
        let [a, b, ratio] = [large, small, large / small].map(format_number);
        Self::new(label, format!("{a} against {b} {unit}: {ratio}x"))
            .target("2x", large <= 2.0 * small)
    }
}

pub fn format_results(rows: &[Row]) -> String {
    let lines = rows
        .iter()
        .map(|row| vec![row.label.clone(), row.value.clone()]);
    format_table(&["Measurement", "Value"], lines)
}

/// Formats the rows that have a target, and whether each target was met.
pub fn format_targets(rows: &[Row]) -> String {
    let lines = rows.iter().filter_map(|row| {
        let (target, is_met) = row.target.clone()?;
        let result = if is_met { "met" } else { "**missed**" };
        Some(vec![row.label.clone(), target, result.into()])
    });
    format_table(&["Measurement", "Target", "Result"], lines)
}

pub fn format_table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rule = "---|".repeat(header.len());
    let head = format!("| {} |\n|{rule}\n", header.join(" | "));
    rows.fold(head, |text, row| text + "| " + &row.join(" | ") + " |\n")
}

/// Two or three significant digits.
pub fn format_number(number: f64) -> String {
    match number.abs() {
        999_500.0.. => format!("{:.1}M", number / 1e6),
        9_950.0.. => format!("{:.0}k", number / 1e3),
        999.5.. => format!("{:.1}k", number / 1e3),
        9.95.. => format!("{number:.0}"),
        1.0.. => format!("{number:.1}"),
        _ => format!("{number:.2}"),
    }
}

pub fn write(region: &str, markdown: &str) -> Result<()> {
    let path = Path::new(REPOSITORY).join("docs/benchmarks.md");
    let page = fs::read_to_string(&path)?;
    let (open, close) = (format!("<!-- {region} -->"), format!("<!-- /{region} -->"));
    let missing = || format!("docs/benchmarks.md lacks {open} followed by {close}");
    let (before, rest) = page.split_once(&open).with_context(missing)?;
    let (_, after) = rest.split_once(&close).with_context(missing)?;
    let page = format!("{before}{open}\n\n{markdown}\n{close}{after}");
    Ok(fs::write(path, page)?)
}
