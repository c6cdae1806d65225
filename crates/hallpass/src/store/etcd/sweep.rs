//! The sweep, which removes the leases and tickets of dead clients that block no request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use hallpass_core::protocol::{Key, Op};

use super::api::messages::{Compare, KeyValue, Range};
use super::api::{delete, get, get_range, put};
use super::liveness::CheckPurpose;
use super::reservation::Reservations;
use super::transaction::{CommitResult, QueueTransaction};
use super::working_set::CachedQueue;
use super::{MAX_QUEUES_PER_TXN, Session};
use crate::store::timeout::with_call_timeout;
use crate::store::{LeaseId, StoreError};

const LEASES_PER_STEP: usize = 32;
/// The delay between steps, which limits the sweep's load on the cluster.
const STEP_DELAY: Duration = Duration::from_millis(20);

/// Runs until a step makes no progress or fails. The next renewal starts the sweep again.
pub async fn run_sweep(session: Arc<Session>, lease: LeaseId) {
    while with_call_timeout(session.run_sweep_step(lease)).await == Ok(true) {
        tokio::time::sleep(STEP_DELAY).await;
    }
}

impl Session {
    /// Returns whether the step made progress. Queues are read only after a lease has been deleted.
    async fn run_sweep_step(&self, lease: LeaseId) -> Result<bool, StoreError> {
        let keys = self.keys();
        let leases = keys
            .leases()
            .after(&self.namespace.lease_sweep_cursor.lock());
        let leases = get_range(leases.into_request(LEASES_PER_STEP));
        let reads = [leases, get(keys.sweep_due()), get(keys.sweep_cursor())];
        let mut response = self.etcd.read(reads).await?;
        let leases = response.take_range();
        let last = leases.kvs.last().filter(|_| leases.more);
        *self.namespace.lease_sweep_cursor.lock() =
            last.map(|it| it.key.clone()).unwrap_or_default();
        let checks = leases.kvs.into_iter().filter_map(|record| {
            Some(self.check_lease(
                keys.parse_lease_key(&record.key)?,
                Some(record),
                CheckPurpose::Apply,
            ))
        });
        let states = try_join_all(Vec::from_iter(checks)).await?;
        self.prune_observations();
        let advanced = match (response.take_key(), response.take_key()) {
            (_, Some(cursor)) => self.sweep_queues(lease, cursor).await?,
            (Some(_due), None) => {
                let idle = Compare::at_revision(keys.sweep_cursor(), 0);
                let begin = [
                    delete(keys.sweep_due()),
                    put(keys.sweep_cursor(), Vec::new()),
                ];
                self.etcd.commit([idle], begin).await?.succeeded
            }
            (None, None) => false,
        };
        Ok(advanced || states.iter().any(Option::is_none))
    }

    /// Sweeps the page of queues after `cursor`. If several clients sweep the same page, one
    /// advances the cursor and returns true.
    async fn sweep_queues(&self, lease: LeaseId, cursor: KeyValue) -> Result<bool, StoreError> {
        let keys = self.keys();
        let page = Range {
            keys_only: true,
            ..keys
                .queues()
                .after(&cursor.value)
                .into_request(MAX_QUEUES_PER_TXN)
        };
        let page = self.etcd.call(&page).await?;
        let queues = Vec::from_iter(
            page.kvs
                .iter()
                .filter_map(|it| keys.parse_queue_key(&it.key)),
        );
        if !self.remove_expired_tickets(lease, &queues).await? {
            for queue in queues.chunks(1) {
                self.remove_expired_tickets(lease, queue).await?;
            }
        }
        let cursor_update = match page.kvs.last().filter(|_| page.more) {
            Some(last) => put(keys.sweep_cursor(), last.key.clone()),
            None => delete(keys.sweep_cursor()),
        };
        let is_cursor_unchanged = Compare::at_revision(keys.sweep_cursor(), cursor.mod_revision);
        Ok(self
            .etcd
            .commit([is_cursor_unchanged], [cursor_update])
            .await?
            .succeeded)
    }

    /// Lists each queue, which removes its expired tickets. Returns false if the transaction would
    /// be too large.
    async fn remove_expired_tickets(
        &self,
        lease: LeaseId,
        keys: &[Key],
    ) -> Result<bool, StoreError> {
        let list_op = |key| Op::List { key, limit: 0 };
        let unread = |key| (key, CachedQueue::default());
        let transaction = QueueTransaction {
            session: self,
            lease,
            ops: &Vec::from_iter(keys.iter().cloned().map(list_op)),
            queues: &mut BTreeMap::from_iter(keys.iter().cloned().map(unread)),
            floor: &mut 0,
            reservations: &mut Reservations::new(lease),
            sequence: None,
        };
        Ok(matches!(
            transaction.commit().await?,
            CommitResult::Committed(_)
        ))
    }
}
