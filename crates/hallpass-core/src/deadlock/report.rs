use std::fmt;

use crate::{Mode, Name, Owner};

/// A cycle of nested requests. Only the one that gets this error fails.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deadlock {
    /// The edges of the cycle, starting with that of the request that failed.
    pub edges: Vec<Edge>,
}

/// One edge of a cycle: a request that waits for a name, and a request that holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edge {
    /// The name that is waited for.
    pub name: Name,
    /// The mode that the waiter requested.
    pub mode: Mode,
    /// The process that waits.
    pub waiter: Owner,
    /// The source location of the waiting request, as `file:line:column`.
    pub waiter_site: String,
    /// The label of the waiting request.
    pub waiter_label: Option<String>,
    /// The mode in which the name is held.
    pub held_mode: Mode,
    /// The process that holds it.
    pub holder: Owner,
    /// The source location of the holding request, as `file:line:column`.
    pub holder_site: String,
    /// The label of the holding request.
    pub holder_label: Option<String>,
}

impl fmt::Display for Deadlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("deadlock; take these names in one request, or always in the same order:")?;
        self.edges
            .iter()
            .try_for_each(|edge| write!(f, "\n  {edge}"))
    }
}

impl fmt::Display for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_label = |label: &Option<String>| {
            label
                .as_ref()
                .map_or_else(String::new, |it| format!(" as {it:?}"))
        };
        write!(
            f,
            "{}{} waits for {} ({}) at {}; {}{} took it ({}) at {}",
            self.waiter,
            format_label(&self.waiter_label),
            self.name,
            self.mode,
            self.waiter_site.escape_debug(),
            self.holder,
            format_label(&self.holder_label),
            self.held_mode,
            self.holder_site.escape_debug(),
        )
    }
}
