//! Parsing a cron expression. Five fields follow Vixie cron. Six are accepted only if Spring and
//! Quartz cannot read them differently.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};

use super::weekdays::{self, Dialect};

/// croner recognizes these names only by their first three letters.
const FULL_NAMES: &str = "MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY SUNDAY \
    JANUARY FEBRUARY MARCH APRIL JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER";
const MONTH_NAMES: &str = "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC";
/// The minimum and maximum of the second, minute, hour, day of the month and month.
const FIELD_BOUNDS: [(usize, usize); 5] = [(0, 59), (0, 59), (0, 23), (1, 31), (1, 12)];

/// Parses `expression`. The error is the reason, with the spelling to use if there is one.
pub fn parse_expression(expression: &str) -> Result<Cron, String> {
    let shorten = |text: String, name: &str| text.replace(name, &name[..3]);
    let text = (FULL_NAMES.split(' ')).fold(expression.to_ascii_uppercase(), shorten);
    let fields: Vec<&str> = text.split_whitespace().collect();
    let parser = CronParser::builder().sloppy_ranges(true);
    let mut fixed_time_rule = FixedTimeRule::NoWildcard;
    let (pattern, requires_both_days) = match fields[..] {
        [name] if name.starts_with('@') => (name.into(), false),
        [minute, hour, day, _, weekday] => {
            check_ranges(&fields)?;
            // Vixie cron tests only the first character of a field for `*`.
            if !is_wildcard(minute) && !is_wildcard(hour) {
                fixed_time_rule = FixedTimeRule::All;
            }
            (fields.join(" "), is_wildcard(day) || is_wildcard(weekday))
        }
        [_, _, _, _, _, _] => {
            check_ranges(&fields)?;
            (resolve_six_fields(&fields)?, true)
        }
        [.., weekday, year] if fields.len() == 7 => {
            let names = weekdays::normalize_weekdays(weekday, Dialect::Quartz);
            let suggestion = replace_weekdays(&fields[..6], names.as_deref().unwrap_or(weekday));
            return Err(format!(
                "the year field {year:?} is not supported; to run every year, write {suggestion:?}"
            ));
        }
        _ => return Err("it needs five fields, or six with the seconds first".into()),
    };
    let parser = parser.fixed_time_rule(fixed_time_rule);
    let cron = parser
        .dom_and_dow(requires_both_days)
        .build()
        .parse(&pattern);
    cron.map_err(|error| error.to_string())
}

fn is_wildcard(field: &str) -> bool {
    field.starts_with(['*', '?'])
}

fn replace_weekdays(fields: &[&str], weekdays: &str) -> String {
    format!("{} {weekdays}", fields[..fields.len() - 1].join(" "))
}

/// Returns the expression with its weekdays as names, unless dialects disagree on its days.
fn resolve_six_fields(fields: &[&str]) -> Result<String, String> {
    let (second, day, weekday) = (fields[0], fields[3], fields[5]);
    let five_fields = fields[1..].join(" ");
    if (day.split(',')).any(|item| matches!(item, "28W" | "29W" | "30W" | "31W")) {
        return Err(format!(
            "Spring and Quartz read the day {day:?} differently at the end of a month; write LW \
             for the last weekday, or five fields to stay within the month"
        ));
    }
    if day.contains("L-") {
        return Err(format!(
            "the offset in the day {day:?} is not supported; write L for the last day, \
             or a day number"
        ));
    }
    // The prefix `+` requires both day fields to match. Neither Spring nor Quartz accepts it.
    if weekday.starts_with('+') {
        return Ok(fields.join(" "));
    }

    // Quartz rejects a weekday unless the day of the month is `?`.
    let dialects = [Dialect::Quartz, Dialect::Spring, Dialect::Crontab];
    let mut interpretations: Vec<_> = (dialects.into_iter())
        .filter(|&dialect| dialect != Dialect::Quartz || day == "?")
        .filter_map(|dialect| Some((dialect, weekdays::normalize_weekdays(weekday, dialect)?)))
        .collect();
    interpretations.dedup_by(|a, b| a.1 == b.1);
    let names = interpretations.first().map_or(weekday, |(_, names)| names);
    if interpretations.len() > 1 {
        let suggestions = interpretations.iter().map(|(dialect, names)| {
            format!("{:?} as in {dialect:?}", replace_weekdays(fields, names))
        });
        return Err(format!(
            "the weekdays {weekday:?} are ambiguous; write {}",
            Vec::from_iter(suggestions).join(", or ")
        ));
    }

    if !is_wildcard(day) && !is_wildcard(weekday) {
        let both = replace_weekdays(fields, &format!("+{names}"));
        let either = match second.parse() {
            Ok(0_u8) => format!("{five_fields:?}"),
            _ => format!("{five_fields:?}, without the seconds,"),
        };
        return Err(format!(
            "two day fields are ambiguous; write {both:?} if both must match, as in Spring, \
             or {either} if either may match, as in crontab"
        ));
    }
    Ok(replace_weekdays(fields, names))
}

/// Rejects a descending range: it wraps in Quartz, is an error in Spring and is empty in Vixie
/// cron.
fn check_ranges(fields: &[&str]) -> Result<(), String> {
    let bounds = &FIELD_BOUNDS[6 - fields.len()..];
    let mut suggestion: Vec<String> = Vec::new();
    for (field, &bounds) in fields.iter().zip(bounds) {
        let expand = |item: &str| expand_descending_range(item, bounds).unwrap_or(item.into());
        suggestion.push(Vec::from_iter(field.split(',').map(expand)).join(","));
    }
    let weekday = fields[fields.len() - 1];
    // Six fields get the weekday check of `resolve_six_fields`, which includes Quartz's ranges.
    let is_quartz = fields.len() == 6 && fields[3] == "?";
    let names = weekdays::normalize_descending_ranges(weekday).filter(|_| !is_quartz);
    suggestion.push(names.unwrap_or(weekday.into()));
    match suggestion == fields {
        true => Ok(()),
        false => Err(format!(
            "a range must ascend; to wrap around, write {:?}",
            suggestion.join(" ")
        )),
    }
}

/// Returns `None` unless `item` is a descending range within the bounds.
fn expand_descending_range(item: &str, (minimum, maximum): (usize, usize)) -> Option<String> {
    let parse_value = |text: &str| {
        let month = MONTH_NAMES.split(' ').position(|name| name == text);
        let value = month.map(|index| index + 1).or(text.parse().ok())?;
        (minimum..=maximum).contains(&value).then_some(value)
    };
    let (range, step) = item.split_once('/').unwrap_or((item, "1"));
    let (first, last) = range.split_once('-')?;
    let (first, last) = (parse_value(first)?, parse_value(last)?);
    match step.parse().ok().filter(|_| first > last)? {
        0 => None,
        1 => Some(format!("{first}-{maximum},{minimum}-{last}")),
        step => {
            let values = (first..=maximum).chain(minimum..=last).step_by(step);
            Some(Vec::from_iter(values.map(|value| value.to_string())).join(","))
        }
    }
}
