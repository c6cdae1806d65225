//! Read-only queries. They skip expired tickets without removing them.

use hallpass_core::Name;
use hallpass_core::protocol::{Key, TicketRef};

use super::{QueueEngine, QueueRecord, Tables};
use crate::store::inspect::{RECORDS_PER_QUERY, TICKETS_PER_NAME, TICKETS_PER_QUERY};
use crate::store::{Filter, State};
use crate::store::{InspectQuery, InspectResult, Quarantine, QueueSegment, StoreError};

impl<T: Tables> QueueEngine<'_, T> {
    /// Executes [`StoreConnection::inspect`](crate::store::StoreConnection::inspect).
    pub fn inspect(&mut self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        let Some(header) = self.tables.get_header()? else {
            return Ok(InspectResult::for_missing_namespace(
                self.tables.may_have_lost_data()?,
            ));
        };
        let (cause, left) = (header.cause, self.time_until(header.opens_at));
        let state = match left.is_zero() {
            true => State::Open,
            false => State::Quarantined(Quarantine { cause, left }),
        };
        let mut result = InspectResult::new(state, Some(header.max_lease));
        match query {
            InspectQuery::State => {}
            InspectQuery::Name { name, from } => {
                if let Some(queue) = self.tables.get_queue(&Key::Lock(name.clone()))?
                    && let Some(start) = from.or(queue.head)
                    && self.tables.get_ticket(start)?.is_some()
                {
                    let (segment, _) = self.read_segment(name, &queue, start, TICKETS_PER_QUERY)?;
                    result.segments.push(segment);
                }
            }
            InspectQuery::Page { filter, cursor } => {
                self.read_page(*filter, cursor, &mut result)?
            }
        }
        Ok(result)
    }

    fn read_page(
        &mut self,
        filter: Filter,
        cursor: &[u8],
        result: &mut InspectResult,
    ) -> Result<(), StoreError> {
        /// Queues are fetched a few at a time, since the tickets may end the page early.
        const FETCH_COUNT: usize = 128;
        result.names = self.tables.name_count()?;
        let mut last = Name::new(&String::from_utf8_lossy(cursor)).ok();
        let (mut record_count, mut tickets) = (0, 0);
        loop {
            let queues = self.tables.queues_after(last.as_ref(), FETCH_COUNT)?;
            if queues.is_empty() {
                return Ok(());
            }
            for (name, queue) in queues {
                if record_count >= RECORDS_PER_QUERY || tickets >= TICKETS_PER_QUERY {
                    result.cursor = last.map(|name| name.as_str().into());
                    return Ok(());
                }
                if let Some(head) = queue.head
                    && self.may_match(filter, &queue, head)?
                {
                    let (segment, read_count) =
                        self.read_segment(&name, &queue, head, TICKETS_PER_NAME)?;
                    result.segments.push(segment);
                    tickets += read_count;
                }
                record_count += 1;
                last = Some(name);
            }
        }
    }

    fn may_match(
        &mut self,
        filter: Filter,
        queue: &QueueRecord,
        head: TicketRef,
    ) -> Result<bool, StoreError> {
        let head = self.require_ticket(head)?;
        // Coalesced readers each add to the weight. Other coalesced requests hold one at a time.
        let has_coalesced_waiters =
            head.request_count > 1 && head.request_count != head.rule.weight;
        let age = std::time::Duration::from_micros(self.now.saturating_sub(head.since));
        Ok(filter.matches(queue.first_waiting.is_some() || has_coalesced_waiters, age))
    }

    /// Also returns the number of tickets read, including expired ones.
    fn read_segment(
        &mut self,
        name: &Name,
        queue: &QueueRecord,
        start: TicketRef,
        limit: u32,
    ) -> Result<(QueueSegment, u32), StoreError> {
        let (mut tickets, mut rest, mut read_count) = (Vec::new(), Some(start), 0);
        while let Some(id) = rest
            && read_count < limit
        {
            let ticket = self.require_ticket(id)?;
            tickets.extend(self.get_ticket_info(id, &ticket)?);
            (rest, read_count) = (ticket.next, read_count + 1);
        }
        let segment = QueueSegment {
            name: name.clone(),
            tickets,
            rest,
            has_waiters: queue.first_waiting.is_some(),
        };
        Ok((segment, read_count))
    }
}
