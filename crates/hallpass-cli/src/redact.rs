//! Masking the passwords of URLs in output, wherever a user has put such a URL.

use std::env;
use std::ops::Range;
use std::sync::LazyLock;

const MASK: &str = "***";
/// The ends of parameter names whose value is a password, such as `sentinel_pass` or `sslpassword`.
const PASSWORD_PARAMETERS: [&str; 2] = ["pass=", "password="];
/// The starts of the schemes of stores and databases.
const OWN_SCHEMES: [&str; 4] = ["redis", "valkey", "etcd", "postgres"];
/// How error messages show the syntax of a URL.
const PLACEHOLDER: &str = "USER:PASSWORD@";

/// Each password in this process's arguments and URL variables with the delimiters around it, and
/// its replacement. These are matched literally, as a password may contain spaces or quotes.
static OWN_PASSWORDS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let variables =
        env::vars_os().filter(|(name, _)| name == "HALLPASS_STORE" || name == "HALLPASS_DB");
    let mut replacements = Vec::new();
    for value in env::args_os().chain(variables.map(|(_, value)| value)) {
        let value = value.to_string_lossy();
        for Range { start, end } in find_passwords(&value) {
            let (before, password) = (&value[start - 1..start], &value[start..end]);
            let after = if end < value.len() { "@" } else { "" };
            let quoted = format!("{password:?}");
            for spelling in [password, &quoted[1..quoted.len() - 1]] {
                let replacement = format!("{before}{MASK}{after}");
                replacements.push((format!("{before}{spelling}{after}"), replacement));
            }
        }
    }
    replacements.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.len()));
    replacements
});

/// Masks the passwords in one value, such as a lock name or a label.
pub fn redact_value(value: &str) -> String {
    let mut redacted = value.to_owned();
    for range in find_passwords(value).into_iter().rev() {
        redacted.replace_range(range, MASK);
    }
    redacted
}

/// Masks the passwords in a message, a table or JSON. A value in it is a double-quoted string with
/// backslash escapes, or a word.
pub fn redact_text(text: &str) -> String {
    let mut text = text.to_owned();
    for (pattern, replacement) in OWN_PASSWORDS.iter() {
        text = text.replace(pattern, replacement);
    }
    let (mut redacted, mut value_start) = (String::new(), 0);
    let (mut is_quoted, mut is_escaped) = (false, false);
    for (index, character) in text.char_indices().chain([(text.len(), '\n')]) {
        let is_quote = character == '"' && !is_escaped;
        if is_quote || character == '\n' || character.is_whitespace() && !is_quoted {
            let value = &text[value_start..index];
            match value.contains(PLACEHOLDER) || is_masked(value) {
                true => redacted += value,
                false => redacted += &redact_value(value),
            }
            redacted.extend((index < text.len()).then_some(character));
            value_start = index + character.len_utf8();
            is_quoted = is_quote && !is_quoted;
        }
        is_escaped = character == '\\' && !is_escaped;
    }
    redacted
}

/// Whether only the mask and closing punctuation are left of each password in `value`.
fn is_masked(value: &str) -> bool {
    let mut passwords = find_passwords(value).into_iter();
    passwords.all(|range| value[range].trim_end_matches(['\'', ',', ':', ';']) == MASK)
}

/// The byte ranges of the passwords in `value`: in order, disjoint and not empty. Each follows an
/// ASCII delimiter, and ends before `@` or at the end of `value`.
fn find_passwords(value: &str) -> Vec<Range<usize>> {
    let lowercase = value.to_ascii_lowercase();
    let in_authorities = (lowercase.match_indices("://"))
        .filter_map(|(index, _)| find_userinfo_password(&lowercase, index));
    // To the end of the value, as the password may contain a bare `&`.
    let in_parameters = PASSWORD_PARAMETERS.iter().filter_map(|parameter| {
        let mut indexes = lowercase.match_indices(parameter).map(|(index, _)| index);
        let index = indexes.find(|&index| is_password_parameter(&lowercase, index))?;
        Some(index + parameter.len()..value.len())
    });
    let mut ranges = Vec::from_iter(in_authorities.chain(in_parameters));
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, previous| {
        let overlaps = next.start <= previous.end;
        if overlaps {
            previous.end = previous.end.max(next.end);
        }
        overlaps
    });
    ranges
}

/// Whether the match at `index` is in a URL's query, or is libpq's `password=` keyword.
fn is_password_parameter(value: &str, index: usize) -> bool {
    let before = &value[..index];
    match before
        .trim_end_matches(|it: char| it.is_ascii_alphabetic() || it == '_')
        .chars()
        .last()
    {
        Some('?' | '&') => true,
        _ => value[index..].starts_with("password=") && (index == 0 || before.ends_with(' ')),
    }
}

/// The password of the URL whose `://` is at `separator_index`.
fn find_userinfo_password(value: &str, separator_index: usize) -> Option<Range<usize>> {
    let is_scheme_character = |it: char| it.is_ascii_alphanumeric() || it == '+';
    let scheme = value[..separator_index]
        .rsplit(|it| !is_scheme_character(it))
        .next()?;
    let start = separator_index + "://".len();
    let rest = &value[start..];
    // A password may contain a bare `/`, `?`, `#` or `@`, so it ends at the last `@`.
    let userinfo = &rest[..rest.rfind('@')?];
    let is_own_scheme = OWN_SCHEMES.iter().any(|own| scheme.contains(own));
    let offset = match userinfo.split_once(':') {
        // As in `https://host:8080/@page` and `https://host/a:b@c`.
        Some((user, password))
            if !is_own_scheme && (user.contains('/') || starts_with_port(password)) =>
        {
            return None;
        }
        Some((user, _)) => user.len() + 1,
        // redis-cli reads `redis://PASSWORD@HOST`.
        None if (scheme.contains("redis") || scheme.contains("valkey"))
            && !userinfo.starts_with('/') =>
        {
            0
        }
        None => return None,
    };
    Some(start + offset..start + userinfo.len())
}

fn starts_with_port(text: &str) -> bool {
    text.split_once('/')
        .is_some_and(|(port, _)| port.parse::<u16>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_passwords_in_values() {
        let cases = [
            ("redis://:secret@host", "redis://:***@host"),
            ("REDISS://me:a/b?c#d@e f@host/0", "REDISS://me:***@host/0"),
            ("redis://secret@host", "redis://***@host"),
            ("reddis://me:sécret@host", "reddis://me:***@host"),
            ("redis+unix:///s?pass=a&b", "redis+unix:///s?pass=***"),
            (
                "redis+sentinel://:a@h/m?sentinel_pass=b",
                "redis+sentinel://:***@h/m?sentinel_pass=***",
            ),
            ("postgres://h:1/d?password=a@b", "postgres://h:***"),
            ("host=h password='a b'", "host=h password=***"),
        ];
        for (value, expected) in cases {
            assert_eq!(redact_value(value), expected);
        }
    }

    #[test]
    fn keeps_values_without_a_password() {
        let values = [
            "order:42@eu",
            "bypass=1",
            "postgres://me@host:1",
            "https://host:8080/@page",
            "redis://:@h",
        ];
        for value in values {
            assert_eq!(redact_value(value), value);
        }
    }

    #[test]
    fn keeps_json_valid_and_placeholders_readable() {
        let json = r#"{"name":"redis://h?pass=a\"b","label":"me@host"}"#;
        assert_eq!(
            redact_text(json),
            r#"{"name":"redis://h?pass=***","label":"me@host"}"#
        );
        let message = "write it as redis://[USER:PASSWORD@]HOST";
        assert_eq!(redact_text(message), message);
    }
}
