//! A holder as other clients see it.

use std::fmt;
use std::time::Duration;

use hallpass_core::protocol::TicketInfo;
use hallpass_core::{Mode, Owner};

/// A process that holds a name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// How it holds the name.
    pub mode: Mode,
    /// Its fencing token.
    pub token: u64,
    /// How many of its readers hold under this token; 1 in the other modes.
    pub count: u32,
    /// Its host and process id.
    pub owner: Owner,
    /// The request's [label](crate::Request::label).
    pub label: Option<String>,
    /// How long it has held the name.
    pub age: Duration,
    /// How long the store keeps the name for it if no renewal comes.
    pub lease_left: Duration,
}

impl Holder {
    /// `None` for a ticket that waits.
    pub(crate) fn of(ticket: TicketInfo) -> Option<Self> {
        let mode = ticket.rule.mode();
        (ticket.token != 0).then(|| Self {
            mode,
            token: ticket.token,
            count: if mode == Mode::Shared {
                ticket.request_count
            } else {
                1
            },
            owner: Owner::decode(&ticket.owner),
            label: (!ticket.payload.is_empty())
                .then(|| String::from_utf8_lossy(&ticket.payload).into()),
            age: ticket.age,
            lease_left: ticket.time_left,
        })
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "held by {}", self.owner)?;
        if let Some(label) = &self.label {
            write!(f, " as {label:?}")?;
        }
        let seconds = self.age.as_secs_f64();
        write!(
            f,
            " for {seconds:.1}s ({}, token {})",
            self.mode, self.token
        )
    }
}
