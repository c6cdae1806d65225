//! Queries that need no lease. A query changes nothing, and does a bounded amount of work.

use std::fmt;
use std::time::Duration;

use hallpass_core::Name;
use hallpass_core::protocol::{TicketInfo, TicketRef};

use super::{Quarantine, QuarantineCause};

/// The ticket count after which a query reads no further queue, and its limit for one queue.
pub const TICKETS_PER_QUERY: u32 = 128;
/// The maximum number of tickets that a page reads from each queue.
pub const TICKETS_PER_NAME: u32 = 32;
/// The record count at which a page ends, however few records matched the filter.
pub const RECORDS_PER_QUERY: u32 = 1024;

/// A read-only query.
#[derive(Clone, Debug)]
pub enum InspectQuery {
    /// Only the state of the namespace.
    State,
    /// One queue. The result omits it if the queue, or the ticket `from`, no longer exists.
    Name {
        /// The lock's name.
        name: Name,
        /// The first ticket to read. `None` starts at the head.
        from: Option<TicketRef>,
    },
    /// The first tickets of several queues.
    Page {
        /// The store may also return queues that do not match.
        filter: Filter,
        /// The previous page's `cursor`. It is empty for the first page.
        cursor: Vec<u8>,
    },
}

/// The response to an [`InspectQuery`].
#[derive(Clone, Debug)]
pub struct InspectResult {
    /// Whether the namespace is granting locks.
    pub state: State,
    /// The namespace's `max_lease`, if a client has set it.
    pub max_lease: Option<Duration>,
    /// The queues that were read.
    pub segments: Vec<QueueSegment>,
    /// Where the next page starts, if there is one.
    pub cursor: Option<Vec<u8>>,
    /// For a page query, the approximate number of names that have a queue.
    pub names: u64,
}

/// Consecutive tickets of one queue.
#[derive(Clone, Debug)]
pub struct QueueSegment {
    /// The lock's name.
    pub name: Name,
    /// The tickets that were read, without the expired ones.
    pub tickets: Vec<TicketInfo>,
    /// The first ticket that was not read.
    pub rest: Option<TicketRef>,
    /// Whether the queue has a waiting ticket, even one that was not read.
    pub has_waiters: bool,
}

impl InspectResult {
    /// A result with no queues.
    pub fn new(state: State, max_lease: Option<Duration>) -> Self {
        Self {
            state,
            max_lease,
            segments: Vec::new(),
            cursor: None,
            names: 0,
        }
    }

    /// The result for a missing namespace. `may_have_lost_data` means that its next client starts a
    /// quarantine.
    pub fn for_missing_namespace(may_have_lost_data: bool) -> Self {
        let state = match may_have_lost_data {
            true => State::Unopened(QuarantineCause::Missing),
            false => State::Open,
        };
        Self::new(state, None)
    }
}

/// Whether a namespace is granting locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It is granting locks.
    Open,
    /// It grants nothing until the quarantine ends.
    Quarantined(Quarantine),
    /// It is new or may have lost data, and no client has connected since. The first client starts
    /// a quarantine.
    Unopened(QuarantineCause),
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self {
            Self::Open => return f.write_str("the namespace is open"),
            Self::Quarantined(quarantine) => return quarantine.fmt(f),
            Self::Unopened(QuarantineCause::Missing) => "is new or lost its data",
            Self::Unopened(QuarantineCause::Restarted) => "comes from before a restart or failover",
            Self::Unopened(QuarantineCause::ReplicaReturned) => "has a replica that resynchronized",
        };
        write!(
            f,
            "the namespace {cause}, so its next client starts a quarantine"
        )
    }
}

/// Selects the names of a page. The store applies it, so skipped names cost little.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub(crate) contended: bool,
    pub(crate) min_age: Duration,
}

impl Filter {
    /// Every name that is held or waited for.
    pub const ALL: Self = Self::held_for(Duration::ZERO);
    /// The names that someone waits for.
    pub const CONTENDED: Self = Self::held_for(Duration::MAX).or_contended();

    /// The names that someone has held for at least `age`.
    pub const fn held_for(age: Duration) -> Self {
        Self {
            contended: false,
            min_age: age,
        }
    }

    /// Extends the filter to the names that have waiters.
    #[must_use]
    pub const fn or_contended(mut self) -> Self {
        self.contended = true;
        self
    }

    /// Whether a name matches, given whether it has waiters and the age of its oldest hold.
    pub fn matches(self, contended: bool, longest_hold: Duration) -> bool {
        (self.contended && contended) || longest_hold >= self.min_age
    }
}
