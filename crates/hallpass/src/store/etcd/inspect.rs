//! Read-only inspection of queues, which needs no lease.

use hallpass_core::protocol::Key;

use super::Session;
use super::api::messages::{RangeResponse, RequestOp};
use super::api::{get, get_range};
use super::liveness::{CheckPurpose, LeaseStates};
use super::records::{QUARANTINE_LEASE, StoredHeader, encode_u64};
use super::working_set::{CachedQueue, WorkingSet};
use crate::store::inspect::{RECORDS_PER_QUERY, TICKETS_PER_QUERY};
use crate::store::{Filter, State};
use crate::store::{InspectQuery, InspectResult, QuarantineCause, StoreError};

impl Session {
    pub async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        let keys = self.keys();
        let mut reads = vec![get(keys.header()), get(keys.lease(QUARANTINE_LEASE))];
        let mut page_query = query.clone();
        let (queue_read, total) = self.build_queue_read(&mut page_query);
        reads.extend(queue_read);
        let mut response = self.etcd.read(reads).await?;
        let Some(record) = response.take_key() else {
            let state = State::Unopened(QuarantineCause::Missing);
            return Ok(InspectResult::new(state, None));
        };
        let header = StoredHeader::decode(&record)?;
        if self.is_restored(&record, &response.header).await? {
            let state = State::Unopened(QuarantineCause::Restarted);
            return Ok(InspectResult::new(state, Some(header.max_lease)));
        }
        let quarantine = self
            .check_quarantine(&header, response.take_key(), CheckPurpose::Inspect)
            .await?;
        let page = response.take_range();
        let mut result = self.inspect_queues(&page_query, &page).await?;
        result.state = quarantine.map_or(State::Open, State::Quarantined);
        result.max_lease = Some(header.max_lease);
        result.names = total.unwrap_or(page.count as u64);
        let last_read = page.kvs.last().filter(|_| page.more);
        let last_read = last_read.map(|it| it.key[keys.locks().start.len()..].to_vec());
        let last = result.cursor.take().or(last_read);
        result.cursor = last.map(|last| [encode_u64(result.names), last].concat());
        Ok(result)
    }

    /// Returns the read of the queues that `query` selects, and the name count in its cursor. etcd
    /// counts keys from the start of a page, so the cursor carries the first page's count.
    ///
    /// It clears the cursor, because the read already skips the earlier pages.
    fn build_queue_read(&self, query: &mut InspectQuery) -> (Option<RequestOp>, Option<u64>) {
        let keys = self.keys();
        match query {
            InspectQuery::State => (None, None),
            InspectQuery::Name { name, .. } => {
                (Some(get(keys.queue(&Key::Lock(name.clone())))), None)
            }
            InspectQuery::Page { filter, cursor } => {
                let (mut range, mut total) = (keys.locks(), None);
                if let Some((count, last_name)) = std::mem::take(cursor).split_first_chunk() {
                    total = Some(u64::from_be_bytes(*count));
                    let last_key = [&range.start, last_name].concat();
                    range = range.after(&last_key);
                }
                let limit = match *filter {
                    Filter::ALL => TICKETS_PER_QUERY,
                    _ => RECORDS_PER_QUERY,
                };
                (Some(get_range(range.into_request(limit as usize))), total)
            }
        }
    }

    async fn inspect_queues(
        &self,
        query: &InspectQuery,
        page: &RangeResponse,
    ) -> Result<InspectResult, StoreError> {
        let mut queues = Vec::new();
        for record in &page.kvs {
            let mut cached = CachedQueue::default();
            cached.refresh(Some(record))?;
            queues.extend(
                self.keys()
                    .parse_queue_key(&record.key)
                    .map(|key| (key, cached)),
            );
        }
        let inspect_with = |lease_states: &LeaseStates| {
            let mut working_set = WorkingSet::new(lease_states, CheckPurpose::Inspect);
            for (key, cached) in &queues {
                working_set.load_queue(key, cached)?;
            }
            working_set.inspect(query)
        };
        // The first pass finds the tickets in the result, so that only their leases are read.
        let mut lease_states = LeaseStates::new();
        let segments = inspect_with(&lease_states)?.segments;
        let leases = segments.iter().flat_map(|it| &it.tickets);
        let leases = Vec::from_iter(leases.map(|info| info.ticket.lease));
        (self.check_leases(leases, CheckPurpose::Inspect, &mut lease_states)).await?;
        inspect_with(&lease_states)
    }
}
