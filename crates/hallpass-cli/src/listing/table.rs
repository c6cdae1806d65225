//! A row for each holder and waiter. Names, hosts and labels are escaped.

use std::time::Duration;

use hallpass::Mode;
use hallpass::inspect::{State, Status};
use unicode_width::UnicodeWidthStr;

use super::Listing;
use crate::redact::redact_value;

const HEADER: [&str; 9] = [
    "NAME", "STATE", "MODE", "TOKEN", "HOST", "PID", "AGE", "LEASE", "LABEL",
];
/// A wider cell shifts the rest of its own row, and does not widen the column.
const MAX_COLUMN_WIDTH: usize = 48;

type Row = [String; HEADER.len()];

/// Column widths never decrease, because earlier rows are already printed.
#[derive(Default)]
pub struct Table {
    widths: [usize; HEADER.len()],
    has_header: bool,
}

impl Listing for Table {
    fn begin(&mut self, _: &str, state: State, _: Option<u64>) -> String {
        match state {
            State::Open => String::new(),
            state => format!("{state}\n"),
        }
    }

    fn format_names(&mut self, names: &[Status]) -> String {
        let mut rows: Vec<_> = names.iter().flat_map(format_rows).collect();
        if !rows.is_empty() && !std::mem::replace(&mut self.has_header, true) {
            rows.insert(0, HEADER.map(String::from));
        }
        for row in &rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.width().min(MAX_COLUMN_WIDTH).max(*width);
            }
        }
        let mut text = String::new();
        for row in &rows {
            for (width, cell) in self.widths.iter().zip(row) {
                text += cell;
                text.extend(std::iter::repeat_n(
                    ' ',
                    width.saturating_sub(cell.width()) + 2,
                ));
            }
            text.truncate(text.trim_end().len());
            text.push('\n');
        }
        text
    }

    fn end(&mut self, _: bool) -> String {
        String::new()
    }
}

fn format_rows(status: &Status) -> Vec<Row> {
    let name = format!("{:?}", redact_value(status.name.as_str()));
    let holders = status.holders.iter().map(|it| {
        [
            name.clone(),
            format_state("holds", it.count),
            format_mode(it.mode),
            it.token.to_string(),
            it.owner.host.escape_debug().to_string(),
            it.owner.pid.to_string(),
            format_duration(it.age),
            format_duration(it.lease_left),
            format_label(&it.label),
        ]
    });
    let waiters = status.waiters.iter().map(|it| {
        [
            name.clone(),
            format_state("waits", it.count),
            format_mode(it.mode),
            "-".into(),
            it.owner.host.escape_debug().to_string(),
            it.owner.pid.to_string(),
            format_duration(it.age),
            format_duration(it.lease_left),
            format_label(&it.label),
        ]
    });
    let mut rows: Vec<_> = holders.chain(waiters).collect();
    if !status.complete {
        let mut more = Row::default();
        (more[0], more[1]) = (name, "...".into());
        rows.push(more);
    }
    rows
}

fn format_state(verb: &str, count: u32) -> String {
    match count {
        1 => verb.into(),
        _ => format!("{verb}({count})"),
    }
}

fn format_mode(mode: Mode) -> String {
    match mode {
        Mode::Permit(count) => format!("permit/{count}"),
        mode => mode.to_string(),
    }
}

fn format_label(label: &Option<String>) -> String {
    label
        .as_ref()
        .map_or("-".into(), |it| format!("{:?}", redact_value(it)))
}

fn format_duration(time: Duration) -> String {
    match time.as_secs() {
        ..60 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}
