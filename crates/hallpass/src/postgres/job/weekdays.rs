//! The day-of-week field, as each cron dialect reads it.

use std::collections::BTreeSet;

const NAMES: [&str; 7] = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Sunday is 0 or 7, and `*` starts at Sunday.
    Crontab,
    /// Sunday is 0 or 7, and `*` starts at Monday.
    Spring,
    /// Sunday is 1, `L` is Saturday, and a descending range wraps around.
    Quartz,
}

/// Rewrites `field` with day names and no steps. Returns `None` if `dialect` rejects it.
pub fn normalize_weekdays(field: &str, dialect: Dialect) -> Option<String> {
    normalize_field(field, dialect, dialect == Dialect::Quartz)
}

/// Returns `None` unless `field` is valid in crontab except for a descending range.
pub fn normalize_descending_ranges(field: &str) -> Option<String> {
    match normalize_field(field, Dialect::Crontab, false) {
        Some(_) => None,
        None => normalize_field(field, Dialect::Crontab, true),
    }
}

fn normalize_field(field: &str, dialect: Dialect, may_wrap: bool) -> Option<String> {
    if matches!(field, "*" | "?") {
        return Some(field.into());
    }
    let (mut days, mut occurrences) = (BTreeSet::new(), Vec::new());
    for item in field.split(',') {
        match item.find(['#', 'L']) {
            Some(0) if item == "L" && dialect == Dialect::Quartz => days.extend([6]),
            Some(index) => {
                let (day, suffix) = item.split_at(index);
                let days = expand_item(day, dialect, may_wrap)?;
                occurrences.extend(days.iter().map(|&day| format!("{}{suffix}", NAMES[day])));
            }
            None => days.extend(expand_item(item, dialect, may_wrap)?),
        }
    }
    let days = Vec::from_iter(days);
    let ranges = days.chunk_by(|a, b| a + 1 == *b).map(|range| match *range {
        [first, .., last] => format!("{}-{}", NAMES[first], NAMES[last]),
        _ => NAMES[range[0]].into(),
    });
    Some(Vec::from_iter(ranges.chain(occurrences)).join(","))
}

/// Returns the days of a value, range or step, as indexes into `NAMES`.
fn expand_item(item: &str, dialect: Dialect, may_wrap: bool) -> Option<Vec<usize>> {
    let (range, step) = match item.split_once('/') {
        Some((range, step)) => (range, Some(step.parse().ok().filter(|&step| step > 0)?)),
        None => (item, None),
    };
    let (minimum, maximum) = match dialect {
        Dialect::Spring => (1, 7),
        Dialect::Crontab | Dialect::Quartz => (0, 6),
    };
    let (first, last) = match range.split_once('-') {
        None if matches!(range, "*" | "") && !item.is_empty() => (minimum, maximum),
        None => {
            let first = parse_day(range, dialect)?;
            (first, step.map_or(first, |_| maximum.max(first)))
        }
        Some((first, last)) => match (parse_day(first, dialect)?, parse_day(last, dialect)?) {
            (7, last) if dialect == Dialect::Spring => (0, last),
            (first @ 1.., 0) if last == "SUN" => (first, 7),
            (first, last) if first > last => may_wrap.then_some((first, last + 7))?,
            bounds => bounds,
        },
    };
    let days = (first..=last).step_by(step.unwrap_or(1));
    Some(days.map(|day| day % 7).collect())
}

/// Returns 0 or 7 for Sunday, 1 for Monday, and so on.
fn parse_day(text: &str, dialect: Dialect) -> Option<usize> {
    match NAMES.iter().position(|name| *name == text) {
        Some(0) if dialect == Dialect::Spring => Some(7),
        Some(index) => Some(index),
        None => {
            let number: usize = text.parse().ok().filter(|&number| number <= 7)?;
            number.checked_sub(usize::from(dialect == Dialect::Quartz))
        }
    }
}
