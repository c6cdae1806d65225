use super::Guarantee;
use crate::store::StoreError;

/// The severity of a [`Finding`], in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Nothing to do.
    Ok,
    /// Locks work, but may be lost or become unavailable later.
    Warning,
    /// No lock can be acquired now. The condition may end without intervention.
    Outage,
    /// Clients are rejected until the settings or the deployment change.
    Fault,
}

/// The result of one check. Its strings contain no password and no control character.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The check's stable identifier, such as `latency`, or `rights` for the permission check.
    pub check: &'static str,
    /// The severity.
    pub level: Level,
    /// What the check observed. Its key in `hallpass doctor --json` is `"found"`.
    pub message: String,
    /// The action that fixes the problem, or `None` for [`Level::Ok`]. Its JSON key is `"mend"`.
    pub remediation: Option<String>,
    /// The guarantees that it puts at risk.
    pub risks: &'static [Guarantee],
}

impl Finding {
    /// A check that passed.
    pub fn ok(check: &'static str, message: &str) -> Self {
        Self {
            check,
            level: Level::Ok,
            message: escape_controls(message),
            remediation: None,
            risks: &[],
        }
    }

    /// A check that found a problem.
    pub fn problem(check: &'static str, level: Level, message: &str, remediation: &str) -> Self {
        Self {
            level,
            remediation: Some(escape_controls(remediation)),
            ..Self::ok(check, message)
        }
    }

    /// A finding with the message and the remediation of `error`.
    pub fn from_error(check: &'static str, error: &StoreError) -> Self {
        let level = match error.is_configuration_error() {
            true => Level::Fault,
            false => Level::Outage,
        };
        let remediation = error.remediation().unwrap_or("wait, and check again");
        Self::problem(check, level, error.message(), remediation)
    }

    /// Sets the guarantees that the finding puts at risk.
    #[must_use]
    pub fn with_risks(self, risks: &'static [Guarantee]) -> Self {
        Self { risks, ..self }
    }
}

/// Escapes control characters, because parts of `text` come from servers and paths.
fn escape_controls(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\'' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        let error = StoreError::misconfigured("damaged_data", "é \"a\"\x1b[2J\n")
            .with_remediation("\u{9b}\u{202e}");
        let finding = Finding::from_error("any", &error);
        assert_eq!(finding.message, r#"é "a"\u{1b}[2J\n"#);
        assert_eq!(finding.remediation.unwrap(), r"\u{9b}\u{202e}");
    }
}
