//! The entry operations that the sender has yet to send, and those in flight.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hallpass_core::{LeaseTiming, MonotonicTime, RequestId};
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::{EntryTable, HeldEntries, MAX_OPERATIONS_PER_CALL};
use crate::driver::Driver;
use crate::error::{Error, Loss};
use crate::store::redisson::{EntryConnection, EntryOp, EntryOutcome, HashSlot};
use crate::store::{LeaseId, StoreError};

type OutcomeReceivers = SmallVec<oneshot::Receiver<EntryOutcome>, 1>;

struct PendingOp {
    op: EntryOp,
    entries: Arc<HeldEntries>,
    outcome_sender: Option<oneshot::Sender<EntryOutcome>>,
}

/// Invariant: each set that leaves the table is released, unless the server found it busy or it has
/// expired. Every operation can be repeated.
pub(in crate::driver) struct EntryOutbox {
    table: Arc<EntryTable>,
    /// Keyed by whether they are takes. Those go last and in calls of their own, so that a rejected
    /// take cannot fail a release.
    unsent: BTreeMap<(bool, HashSlot), Vec<PendingOp>>,
    /// Keyed by the number of the call.
    in_flight: BTreeMap<u64, Vec<PendingOp>>,
    last_call_number: u64,
    failed: Vec<PendingOp>,
    /// When `failed` is sent again.
    retry_at: MonotonicTime,
}

/// The operations of one call.
pub(in crate::driver) struct EntryBatch {
    call_number: u64,
    hash_slot: HashSlot,
    operations: Vec<(EntryOp, Arc<HeldEntries>)>,
}

/// Outcomes to pass to their callers once the client's state is unlocked.
#[derive(Default)]
pub(in crate::driver) struct UndeliveredOutcomes(
    Vec<(oneshot::Sender<EntryOutcome>, EntryOutcome)>,
);

/// The outcomes that a release waits for.
pub(in crate::driver) struct PendingEntryReleases(OutcomeReceivers);

impl EntryOutbox {
    pub(super) fn new(table: Arc<EntryTable>) -> Self {
        Self {
            table,
            unsent: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            last_call_number: 0,
            failed: Vec::new(),
            retry_at: MonotonicTime::NEVER,
        }
    }

    pub fn can_send(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn is_flushed(&self) -> bool {
        !self.can_send() && !self.has_in_flight()
    }

    /// Returns one receiver for each of `sets`.
    pub(super) fn enqueue_takes(
        &mut self,
        id: RequestId,
        op: EntryOp,
        sets: &[Arc<HeldEntries>],
    ) -> OutcomeReceivers {
        self.table.lock().insert(id, sets.iter().cloned().collect());
        (sets
            .iter()
            .map(|set| self.push_with_receiver(op, set.clone())))
        .collect()
    }

    pub fn share(&mut self, id: RequestId) {
        let sets = self.table.lock().get(&id).cloned().unwrap_or_default();
        sets.into_iter()
            .for_each(|set| self.push(EntryOp::Share, set, None));
    }

    pub fn release(&mut self, id: RequestId) {
        for set in self.remove_from_table(id) {
            self.push(EntryOp::Release, set, None);
        }
    }

    pub fn release_and_confirm(&mut self, id: RequestId) -> PendingEntryReleases {
        let sets = self.remove_from_table(id).into_iter();
        PendingEntryReleases(
            (sets.map(|set| self.push_with_receiver(EntryOp::Release, set))).collect(),
        )
    }

    /// Releases the entries of every request of a lost lease.
    pub fn release_all_of(&mut self, lease_id: LeaseId) {
        let table = self.table.lock();
        let matching =
            (table.iter()).filter(|(_, sets)| sets.iter().any(|it| it.lease.id() == lease_id));
        let request_ids: Vec<_> = matching.map(|(id, _)| *id).collect();
        drop(table);
        request_ids.into_iter().for_each(|id| self.release(id));
    }

    /// Returns the sets that need a release.
    fn remove_from_table(&mut self, id: RequestId) -> SmallVec<Arc<HeldEntries>, 1> {
        let mut sets = self.table.lock().remove(&id).unwrap_or_default();
        sets.retain(|set| !set.is_released.swap(true, SeqCst));
        sets
    }

    fn push_with_receiver(
        &mut self,
        op: EntryOp,
        set: Arc<HeldEntries>,
    ) -> oneshot::Receiver<EntryOutcome> {
        let (outcome_sender, outcome_receiver) = oneshot::channel();
        self.push(op, set, Some(outcome_sender));
        outcome_receiver
    }

    fn push(
        &mut self,
        op: EntryOp,
        entries: Arc<HeldEntries>,
        outcome_sender: Option<oneshot::Sender<EntryOutcome>>,
    ) {
        let queue = self.unsent.entry((op.is_take(), entries.set.hash_slot));
        queue.or_default().push(PendingOp {
            op,
            entries,
            outcome_sender,
        });
    }

    pub fn next_batch(&mut self) -> Option<EntryBatch> {
        let mut queue = self.unsent.first_entry()?;
        let (_, hash_slot) = *queue.key();
        let pending: Vec<_> = match queue.get().len() > MAX_OPERATIONS_PER_CALL {
            true => queue.get_mut().drain(..MAX_OPERATIONS_PER_CALL).collect(),
            false => queue.remove(),
        };
        let operations = pending
            .iter()
            .map(|it| (it.op, it.entries.clone()))
            .collect();
        self.last_call_number += 1;
        self.in_flight.insert(self.last_call_number, pending);
        Some(EntryBatch {
            call_number: self.last_call_number,
            hash_slot,
            operations,
        })
    }

    /// Discards the responses to the calls in flight, and queues their operations again.
    pub fn requeue_in_flight(&mut self) {
        for pending in std::mem::take(&mut self.in_flight).into_values().flatten() {
            self.push(pending.op, pending.entries, pending.outcome_sender);
        }
    }

    /// Fails every caller whose operation is unsent, and drops what need not be sent any more.
    pub fn fail_callers(&mut self, error: StoreError, now: MonotonicTime) -> UndeliveredOutcomes {
        let mut undelivered = UndeliveredOutcomes::default();
        self.unsent.retain(|_, queue| {
            queue.retain_mut(|pending| {
                let outcome = || EntryOutcome::Failed(error.clone());
                (undelivered.0).extend(
                    pending
                        .outcome_sender
                        .take()
                        .map(|outcome_sender| (outcome_sender, outcome())),
                );
                !pending.op.is_take() && now < pending.entries.lease.stop_at()
            });
            !queue.is_empty()
        });
        undelivered
    }

    /// Queues the failed operations again if that is due. Returns when it is next due.
    pub fn retry_failed(&mut self, now: MonotonicTime) -> MonotonicTime {
        if self.retry_at <= now {
            self.retry_at = MonotonicTime::NEVER;
            for PendingOp { op, entries, .. } in std::mem::take(&mut self.failed) {
                if now < entries.lease.stop_at() {
                    self.push(op, entries, None);
                }
            }
        }
        self.retry_at
    }

    /// A stalled sender can send a take after the other sender has repeated and released it.
    fn release_late_takes(
        &mut self,
        operations: &[(EntryOp, Arc<HeldEntries>)],
        outcomes: &[EntryOutcome],
    ) {
        for ((_, entries), outcome) in operations.iter().zip(outcomes) {
            if matches!(outcome, EntryOutcome::Taken(_)) && entries.is_released.load(SeqCst) {
                self.push(EntryOp::Release, entries.clone(), None);
            }
        }
    }

    fn on_response(
        &mut self,
        call_number: u64,
        outcomes: Vec<EntryOutcome>,
        now: MonotonicTime,
        timing: LeaseTiming,
    ) -> UndeliveredOutcomes {
        let mut undelivered = UndeliveredOutcomes::default();
        let pending = self.in_flight.remove(&call_number).unwrap_or_default();
        for (
            PendingOp {
                op,
                entries,
                outcome_sender,
            },
            outcome,
        ) in pending.into_iter().zip(outcomes)
        {
            match (op, &outcome) {
                (_, EntryOutcome::Busy { .. }) => entries.is_released.store(true, SeqCst),
                // The release may have overtaken the take.
                (_, EntryOutcome::Taken(_)) if entries.is_released.load(SeqCst) => {
                    self.push(EntryOp::Release, entries, None);
                }
                (_, EntryOutcome::Taken(_)) => entries.is_taken.store(true, SeqCst),
                (EntryOp::Share | EntryOp::Release, EntryOutcome::Failed(_)) => {
                    self.retry_at = self.retry_at.min(now + timing.retry_interval());
                    let outcome_sender = None;
                    self.failed.push(PendingOp {
                        op,
                        entries,
                        outcome_sender,
                    });
                }
                _ => {}
            }
            undelivered
                .0
                .extend(outcome_sender.map(|outcome_sender| (outcome_sender, outcome)));
        }
        undelivered
    }
}

impl EntryBatch {
    /// Makes the call, and applies its response to the client's state. Returns the number of
    /// callers that it has woken.
    pub async fn send(self, driver: &Driver, connection: &dyn EntryConnection) -> usize {
        let timing = driver.settings.timing;
        let operations: Vec<_> = self
            .operations
            .iter()
            .map(|(op, it)| (*op, &it.set))
            .collect();
        let outcomes = connection
            .apply(self.hash_slot, timing.lease_length, &operations)
            .await;
        let undelivered = driver.update(|state| {
            let now = state.now();
            let outbox = state.entry_outbox();
            let is_current = outbox.in_flight.contains_key(&self.call_number);
            if !is_current {
                outbox.release_late_takes(&self.operations, &outcomes);
            }
            let undelivered = outbox.on_response(self.call_number, outcomes, now, timing);
            let retry_at = outbox.retry_at;
            state.wake_timers_by(retry_at);
            if is_current {
                state.senders().record_completed_call();
            }
            undelivered
        });
        let caller_count = undelivered.0.len();
        undelivered.send();
        caller_count
    }
}

impl UndeliveredOutcomes {
    pub fn send(self) {
        for (outcome_sender, outcome) in self.0 {
            crate::driver::catch_panic(|| _ = outcome_sender.send(outcome));
        }
    }
}

impl PendingEntryReleases {
    pub async fn check(self) -> Result<(), Error> {
        let mut result = Ok(());
        for outcome_receiver in self.0 {
            match outcome_receiver.await {
                Ok(EntryOutcome::Missing) => return Err(Error::Lost(Loss::EntryRemoved)),
                Ok(EntryOutcome::Failed(error)) => result = Err(error.into()),
                _ => {}
            }
        }
        result
    }
}
