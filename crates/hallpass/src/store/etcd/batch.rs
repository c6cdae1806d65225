//! Applies a batch as one transaction, or as several consecutive ones if it is too large.
//!
//! A partly applied batch is equivalent to two batches of which the second was lost: the client
//! resends all its operations.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use hallpass_core::protocol::{Key, Op};
use tokio_util::task::AbortOnDropHandle;

use super::records::decode;
use super::reservation::Reservations;
use super::transaction::{CommitResult, QueueTransaction};
use super::working_set::CachedQueue;
use super::{MAX_QUEUES_PER_TXN, Session};
use crate::store::{Batch, LeaseId, Outcome, PushEvent, PushListener, StoreError};

/// The position of a write among those of its lease. etcd accepts the write only if this is above
/// the stored sequence.
#[derive(Default)]
pub struct WriteSequence {
    batch: u64,
    /// The number of the write attempt within the batch.
    pub write: u64,
    /// Whether an earlier write may still be in flight. If so, even a batch that changes nothing
    /// must store its sequence, so that etcd rejects that write.
    pub must_be_written: bool,
}

impl WriteSequence {
    pub fn to_bytes(&self) -> Vec<u8> {
        [self.batch, self.write].map(u64::to_be_bytes).concat()
    }
}

/// The state that a store connection keeps between the batches of one lease.
pub struct BatchApplier {
    pub lease: LeaseId,
    last_applied: u64,
    /// The token floor as last read: a new queue must issue tokens above it.
    floor: u64,
    /// The queues in which the lease has tickets. Any other queue is assumed not to exist.
    queues: HashMap<Key, CachedQueue>,
    reservations: Reservations,
    listener: Option<PushListener>,
    _notification_task: Option<AbortOnDropHandle<()>>,
}

impl BatchApplier {
    pub async fn begin(
        session: &Arc<Session>,
        lease: LeaseId,
        listener: Option<PushListener>,
    ) -> Result<Self, StoreError> {
        session.reject_if_restored().await?;
        let notifications = match listener.clone() {
            Some(listener) => {
                Some(start_notification_watch(session.clone(), lease, listener).await?)
            }
            None => None,
        };
        Ok(Self {
            lease,
            last_applied: 0,
            floor: session.with_own_lease(lease, |own| own.token_floor)?,
            queues: HashMap::new(),
            reservations: Reservations::new(lease),
            listener,
            _notification_task: notifications,
        })
    }

    pub async fn apply(
        &mut self,
        session: &Session,
        batch: &Batch,
    ) -> Result<Vec<Outcome>, StoreError> {
        let is_consecutive = batch.number == self.last_applied + 1;
        if !is_consecutive {
            if batch.chained {
                return Err(StoreError::out_of_order());
            }
            // Another connection may have removed this lease's tickets since.
            self.queues.clear();
        }
        let mut sequence = WriteSequence {
            batch: batch.number,
            write: 0,
            must_be_written: !is_consecutive,
        };
        let (mut remaining_ops, mut outcomes) = (batch.ops.as_slice(), Vec::new());
        let mut max_op_count = usize::MAX;
        // An empty batch runs one transaction too, which confirms the lease to a pending release.
        loop {
            let (count, keys) = find_chunk(&remaining_ops[..max_op_count.min(remaining_ops.len())]);
            if count == 0 && !remaining_ops.is_empty() {
                outcomes.extend(get_oversized_outcome(&remaining_ops[0])?);
                remaining_ops = &remaining_ops[1..];
                continue;
            }
            let chunk = self.apply_chunk(session, &remaining_ops[..count], keys, &mut sequence);
            match chunk.await? {
                Some(chunk_outcomes) => {
                    outcomes.extend(chunk_outcomes);
                    remaining_ops = &remaining_ops[count..];
                }
                None if count > 1 => max_op_count = count / 2,
                None => return Err(build_too_large_error(&remaining_ops[0])),
            }
            if remaining_ops.is_empty() {
                self.last_applied = batch.number;
                return Ok(outcomes);
            }
        }
    }

    /// Applies `ops` in one transaction. Returns `None` if the request would be too large.
    async fn apply_chunk(
        &mut self,
        session: &Session,
        ops: &[Op],
        keys: BTreeSet<&Key>,
        sequence: &mut WriteSequence,
    ) -> Result<Option<Vec<Outcome>>, StoreError> {
        let take_cached = |key: &Key| (key.clone(), self.queues.remove(key).unwrap_or_default());
        let mut queues: BTreeMap<_, _> = keys.into_iter().map(take_cached).collect();
        let transaction = QueueTransaction {
            session,
            lease: self.lease,
            ops,
            queues: &mut queues,
            floor: &mut self.floor,
            reservations: &mut self.reservations,
            sequence: Some(sequence),
        };
        let result = transaction.commit().await?;
        let lease = self.lease;
        let has_own = |it: &CachedQueue| {
            it.contents
                .tickets
                .iter()
                .any(|it| it.ticket.lease == lease)
        };
        (self.queues).extend(queues.into_iter().filter(|(_, cached)| has_own(cached)));
        let CommitResult::Committed(output) = result else {
            return Ok(None);
        };
        if let Some(listener) = self
            .listener
            .as_ref()
            .filter(|_| !output.notifications.is_empty())
        {
            listener(PushEvent::Granted(output.notifications));
        }
        Ok(Some(output.outcomes))
    }
}

/// Returns how many leading operations fit in one transaction, and their queues. A `CheckExists`
/// starts a transaction, so that the operations that depend on it are in the same one.
fn find_chunk(ops: &[Op]) -> (usize, BTreeSet<&Key>) {
    let mut keys = BTreeSet::new();
    for (index, op) in ops.iter().enumerate() {
        let mut new_keys: BTreeSet<_> = list_queue_keys(op).into_iter().collect();
        new_keys.retain(|key| !keys.contains(key));
        if keys.len() + new_keys.len() > MAX_QUEUES_PER_TXN
            || index > 0 && matches!(op, Op::CheckExists { .. })
        {
            return (index, keys);
        }
        keys.extend(new_keys);
    }
    (ops.len(), keys)
}

fn list_queue_keys(op: &Op) -> Vec<&Key> {
    match op {
        Op::Enqueue { entry, .. } => vec![&entry.key],
        Op::TryGrant { entries, .. } => entries.iter().map(|entry| &entry.key).collect(),
        Op::Remove { key, .. } | Op::Update { key, .. } => vec![key],
        Op::Poll { key, .. } | Op::List { key, .. } => vec![key],
        Op::CheckExists { preconditions } => preconditions.iter().map(|(key, _)| key).collect(),
        Op::MoveToHead {
            preconditions, key, ..
        } => preconditions
            .iter()
            .map(|(key, _)| key)
            .chain([key])
            .collect(),
    }
}

/// Returns the outcome of an operation with more queues than one transaction can compare.
fn get_oversized_outcome(op: &Op) -> Result<Option<Outcome>, StoreError> {
    match op {
        Op::CheckExists { .. } => Ok(Some(Outcome::Exists(false))),
        Op::MoveToHead { .. } => Ok(None),
        _ => Err(build_too_large_error(op)),
    }
}

fn build_too_large_error(op: &Op) -> StoreError {
    let cause = StoreError::transient(
        "request_too_large",
        "the queues of one request exceed etcd's transaction size limit",
    )
    .with_remediation("ask for fewer names");
    match op {
        Op::TryGrant { entries, .. } => {
            let (Key::Lock(name) | Key::WaitForEdges(name)) = &entries[0].key;
            cause.for_name(name.clone())
        }
        _ => cause,
    }
}

/// Forwards the lease's grant notifications to `listener`. When the watch ends, for example after a
/// compaction, the client reconnects and polls all its waiters.
async fn start_notification_watch(
    session: Arc<Session>,
    lease: LeaseId,
    listener: PushListener,
) -> Result<AbortOnDropHandle<()>, StoreError> {
    let mut watch = session
        .etcd
        .watch(session.keys().notifications(lease))
        .await?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        let etcd = &session.etcd;
        let forward = async {
            while let Ok(response) = etcd.read_watch(&mut watch).await
                && !response.canceled
            {
                // The key's deletion event has no value, and is skipped.
                for notifications in response.events.iter().flat_map(|event| decode(&event.kv)) {
                    listener(PushEvent::Granted(notifications));
                }
            }
        };
        tokio::select! {
            () = forward => {}
            // Renewals detect an unresponsive member long before a batch times out.
            () = etcd.members.wait_until_not_preferred(etcd.member) => {}
        }
        listener(PushEvent::Disconnected);
    })))
}
