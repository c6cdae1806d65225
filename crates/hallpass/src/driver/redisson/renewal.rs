//! Renews a client's Redisson entries each time that the renewer renews its lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::StreamExt;
use hallpass_core::RequestId;

use super::{EntryTable, HeldEntries, MAX_OPERATIONS_PER_CALL};
use crate::driver::Driver;
use crate::error::Loss;
use crate::store::LeaseId;
use crate::store::redisson::{EntryConnection, EntryOp, EntryOutcome, HashSlot};

/// Keeps the calls for very many entries from timing out behind each other.
const MAX_CONCURRENT_CALLS: usize = 16;

type DueSet = (RequestId, Arc<HeldEntries>);

pub(in crate::driver) struct EntryRenewer<'a> {
    table: &'a EntryTable,
    connection: Arc<dyn EntryConnection>,
    lease_id: LeaseId,
}

/// The result of renewing all entries that were due.
#[derive(Default)]
pub(in crate::driver) struct RenewalRound {
    /// The requests with an entry that is missing or has expired.
    pub lost_request_ids: Vec<RequestId>,
    pub has_failures: bool,
}

impl<'a> EntryRenewer<'a> {
    pub(super) fn new(
        table: &'a EntryTable,
        connection: Arc<dyn EntryConnection>,
        lease_id: LeaseId,
    ) -> Self {
        Self {
            table,
            connection,
            lease_id,
        }
    }

    pub async fn renew_due(&self, driver: &Driver) -> RenewalRound {
        let mut round = RenewalRound::default();
        let due_sets = self.collect_due(driver, &mut round);
        let mut calls = Vec::new();
        for (hash_slot, sets) in &due_sets {
            let chunks = sets.chunks(MAX_OPERATIONS_PER_CALL);
            calls.extend(chunks.map(|chunk| self.renew_chunk(driver, *hash_slot, chunk)));
        }
        let mut results = futures_util::stream::iter(calls).buffer_unordered(MAX_CONCURRENT_CALLS);
        while let Some(result) = results.next().await {
            round.lost_request_ids.extend(result.lost_request_ids);
            round.has_failures |= result.has_failures;
        }
        round
    }

    /// A set is due after half a renewal interval, so none is older than one and a half.
    fn collect_due(
        &self,
        driver: &Driver,
        round: &mut RenewalRound,
    ) -> BTreeMap<HashSlot, Vec<DueSet>> {
        let (now, timing) = (driver.now(), driver.settings.timing);
        let mut due_sets = BTreeMap::<_, Vec<_>>::new();
        for (id, sets) in self.table.lock().iter() {
            let is_live =
                |it: &&Arc<HeldEntries>| it.lease.id() == self.lease_id && it.is_taken.load(SeqCst);
            for entries in sets.iter().filter(is_live) {
                let age = timing.renewal_validity(now).held_until - entries.lease.held_until();
                if entries.lease.get_loss(now).is_some() {
                    entries.is_taken.store(false, SeqCst);
                    round.lost_request_ids.push(*id);
                } else if age >= timing.renewal_interval() / 2 {
                    let hash_slot = due_sets.entry(entries.set.hash_slot);
                    hash_slot.or_default().push((*id, entries.clone()));
                }
            }
        }
        due_sets
    }

    async fn renew_chunk(
        &self,
        driver: &Driver,
        hash_slot: HashSlot,
        sets: &[DueSet],
    ) -> RenewalRound {
        let (sent_at, timing) = (driver.now(), driver.settings.timing);
        let operations: Vec<_> = sets
            .iter()
            .map(|(_, it)| (EntryOp::Renew, &it.set))
            .collect();
        let outcomes = (self.connection)
            .apply(hash_slot, timing.lease_length, &operations)
            .await;
        let mut round = RenewalRound::default();
        for ((id, entries), outcome) in sets.iter().zip(outcomes) {
            match outcome {
                EntryOutcome::Done => entries
                    .lease
                    .extend(timing.renewal_validity(sent_at), driver.now()),
                _ if entries.is_released.load(SeqCst) => {}
                EntryOutcome::Missing => {
                    entries.is_taken.store(false, SeqCst);
                    entries.lease.mark_ended(Loss::EntryRemoved, driver.now());
                    entries.lease.wake_waiters();
                    round.lost_request_ids.push(*id);
                    driver.report(|| {
                        tracing::warn!(
                            "a lock is lost: its Redisson entry was removed or taken over"
                        );
                    });
                }
                _ => round.has_failures = true,
            }
        }
        round
    }
}
