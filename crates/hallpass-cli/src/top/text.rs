//! Formatting of table cells.

use std::time::Duration;

use ratatui::text::Span;

use crate::redact::redact_value;

/// `text` with passwords masked and control characters escaped, truncated to `width` columns. The
/// middle is removed, because names often differ only in their suffix.
pub fn fit_to_width(text: &str, width: usize) -> String {
    // A cell has no quotes around it.
    let text = redact_value(text).escape_debug().to_string();
    let text = text.replace("\\'", "'").replace("\\\"", "\"");
    if Span::raw(&text).width() <= width {
        return text;
    }
    let available_width = width.saturating_sub(1);
    let head = take_columns(text.chars(), available_width.div_ceil(2));
    let tail = take_columns(text.chars().rev(), available_width / 2);
    let tail = tail.into_iter().rev();
    head.into_iter().chain(['…']).chain(tail).collect()
}

fn take_columns(chars: impl Iterator<Item = char>, columns: usize) -> Vec<char> {
    let mut used = 0;
    let fits = |char: &char| {
        used += Span::raw(char.to_string()).width();
        used <= columns
    };
    chars.take_while(fits).collect()
}

/// The two largest units, so that a column stays narrow.
pub fn format_age(age: Duration) -> String {
    match age.as_secs() {
        0..60 => format!("{}.{}s", age.as_secs(), age.subsec_millis() / 100),
        s @ 60..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ 3600..86_400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{:02}h", s / 86_400, s / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_escaped_and_truncated_in_the_middle() {
        assert_eq!(
            fit_to_width("a\x1b[2J\n\u{202e}", 30),
            r"a\u{1b}[2J\n\u{202e}"
        );
        assert_eq!(fit_to_width(r#"o'brien "a" \'"#, 30), r#"o'brien "a" \\'"#);
        assert_eq!(
            fit_to_width("redis://:secret@host", 30),
            "redis://:***@host"
        );
        assert_eq!(fit_to_width("order:123456", 12), "order:123456");
        assert_eq!(fit_to_width("order:123456", 8), "orde…456");
        assert_eq!(fit_to_width("注文注文注文", 9), "注文…注文");
    }

    #[test]
    fn ages_have_two_units() {
        let ages = [59_990, 60_000, 3_660_000, 90_000_000].map(Duration::from_millis);
        assert_eq!(ages.map(format_age), ["59.9s", "1m00s", "1h01m", "1d01h"]);
    }
}
