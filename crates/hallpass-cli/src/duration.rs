//! Parsing of durations on the command line.

use std::time::Duration;

/// Reads a bare number as seconds, as `flock` does, and anything else as `500ms` or `1h 30m`.
pub fn parse(text: &str) -> Result<Duration, String> {
    if text.contains('M') || text.contains("month") {
        return Err("months differ in length; write minutes as 1m, and days as 30d".into());
    }
    match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    }
    .ok_or_else(|| "expected seconds, such as 5 or 0.5, or a duration such as 500ms or 1h".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_seconds_and_units() {
        let cases = [("0", 0), ("5", 5000), (".25", 250), ("1m 30s", 90_000)];
        for (text, millis) in cases {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn rejects_invalid_durations() {
        for text in ["", "-1", "nan", "inf", "1e40", "soon", "1M", "1month"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
