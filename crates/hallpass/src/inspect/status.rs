//! The holders and waiters of one name.

use std::collections::HashSet;
use std::time::Duration;

use hallpass_core::protocol::TicketInfo;

use super::{Inspector, State};
use crate::store::{InspectQuery, InspectResult, QueueSegment, StoreError};
use crate::{Error, Holder, Mode, Name, Owner};

/// The maximum number of attempts to read a long queue that changes during the read.
const MAX_READ_ATTEMPTS: u32 = 4;

/// Who holds a name, and who waits for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The name.
    pub name: Name,
    /// In grant order.
    pub holders: Vec<Holder>,
    /// In queue order.
    pub waiters: Vec<Waiter>,
    /// False if the lists are truncated.
    pub complete: bool,
    /// Whether anyone waits, listed or not.
    pub contended: bool,
    /// Whether the namespace is granting locks.
    pub state: State,
}

/// One ticket in the wait queue of a name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiter {
    /// The requested mode.
    pub mode: Mode,
    /// The number of requests of its process that are coalesced into this ticket.
    pub count: u32,
    /// Its host and process id.
    pub owner: Owner,
    /// The request's [label](crate::Request::label).
    pub label: Option<String>,
    /// How long it has waited. Requests coalesced with a holder show the holder's age.
    pub age: Duration,
    /// The time until the ticket expires if its lease is not renewed.
    pub lease_left: Duration,
}

impl Waiter {
    /// The requests of a ticket that do not hold yet.
    fn from_ticket(info: &TicketInfo) -> Option<Self> {
        let mode = info.rule.mode();
        let count = match (info.token, mode) {
            (0, _) => info.request_count,
            (_, Mode::Shared) => 0,
            _ => info.request_count.saturating_sub(1),
        };
        (count > 0).then(|| Self {
            mode,
            count,
            owner: Owner::decode(&info.owner),
            label: (!info.payload.is_empty())
                .then(|| String::from_utf8_lossy(&info.payload).into()),
            age: info.age,
            lease_left: info.time_left,
        })
    }
}

impl Status {
    pub(super) fn from_segment(segment: QueueSegment, state: State) -> Self {
        let waiters: Vec<_> = segment
            .tickets
            .iter()
            .filter_map(Waiter::from_ticket)
            .collect();
        let complete = segment.rest.is_none();
        Self {
            name: segment.name,
            holders: segment.tickets.into_iter().filter_map(Holder::of).collect(),
            contended: !waiters.is_empty() || (segment.has_waiters && !complete),
            waiters,
            complete,
            state,
        }
    }

    /// Whether nobody holds the name or waits for it.
    pub fn is_free(&self) -> bool {
        self.complete && self.holders.is_empty() && self.waiters.is_empty()
    }

    /// The total number of requests of the listed waiters.
    pub fn waiting(&self) -> u64 {
        self.waiters.iter().map(|it| u64::from(it.count)).sum()
    }
}

impl Inspector {
    /// All holders and waiters of `name`.
    ///
    /// Up to 128 tickets are read atomically, and a longer queue in several calls.
    pub async fn status(&self, name: impl AsRef<str>) -> Result<Status, Error> {
        self.status_up_to(name, usize::MAX).await
    }

    /// As [`status`](Self::status), for only the first `limit` tickets of the queue.
    pub async fn status_up_to(&self, name: impl AsRef<str>, limit: usize) -> Result<Status, Error> {
        let name = Name::new(name.as_ref())?;
        let (mut queue, result) = self.read_queue(&name, |read| read.len() >= limit).await?;
        if let Some(first_omitted) = queue.tickets.get(limit) {
            queue.rest = Some(first_omitted.ticket);
            queue.tickets.truncate(limit);
        }
        Ok(Status::from_segment(queue, result.state))
    }

    /// Reads a queue from its head until it ends, or `should_stop` returns true.
    pub(super) async fn read_queue(
        &self,
        name: &Name,
        should_stop: impl Fn(&[TicketInfo]) -> bool,
    ) -> Result<(QueueSegment, InspectResult), StoreError> {
        let empty_segment = || QueueSegment {
            name: name.clone(),
            tickets: Vec::new(),
            rest: None,
            has_waiters: false,
        };
        let (mut queue, mut seen_tickets, mut attempts) = (empty_segment(), HashSet::new(), 1);
        loop {
            let (name, from) = (name.clone(), queue.rest);
            let mut result = self.inspect(InspectQuery::Name { name, from }).await?;
            let Some(segment) = result.segments.pop() else {
                if from.is_none() || attempts == MAX_READ_ATTEMPTS {
                    return Ok((queue, result));
                }
                (queue, seen_tickets, attempts) = (empty_segment(), HashSet::new(), attempts + 1);
                continue;
            };
            // A requeued ticket could be read twice.
            let new = segment
                .tickets
                .into_iter()
                .filter(|it| seen_tickets.insert(it.ticket));
            queue.tickets.extend(new);
            (queue.rest, queue.has_waiters) = (segment.rest, segment.has_waiters);
            if queue.rest.is_none() || should_stop(&queue.tickets) {
                return Ok((queue, result));
            }
        }
    }
}
