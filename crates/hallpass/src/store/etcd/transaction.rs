//! One optimistic transaction. It applies operations to cached copies of their queues, and writes
//! the result if the queues have not changed. On a conflict, the transaction's failure branch
//! returns the current queues for the retry.
//!
//! Each queue stores its last token. Deleting a queue raises the namespace's *token floor* to that
//! token, and a new queue is written only if its tokens are above the floor.

use std::collections::BTreeMap;

use hallpass_core::MonotonicTime;
use hallpass_core::protocol::{Key, Op};
use prost::Message;

use super::api::messages::{Compare, RequestOp, Txn};
use super::api::{TxnResult, delete, get, put, run_if};
use super::batch::WriteSequence;
use super::liveness::{CheckPurpose, LeaseStates};
use super::records::{StoredQueue, StoredTicket, decode_u64, encode, encode_u64};
use super::reservation::{RESERVE_AFTER, ReservationWait, Reservations};
use super::working_set::{CachedQueue, EngineOutput, WorkingSet};
use super::{MAX_TXN_OPS, Session};
use crate::clock::system_now;
use crate::store::{GrantNotification, LeaseId, Outcome, StoreError, StoreErrorKind};

/// etcd's default request limit is 1.5 MiB. The remainder is for grant notifications.
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// A queue above this size accepts no new tickets, which leaves room for its waiters' tokens.
const MAX_QUEUE_BYTES: usize = 512 << 10;

/// The operations of one transaction, and the cached state that it reads and updates.
pub struct QueueTransaction<'a> {
    pub session: &'a Session,
    pub lease: LeaseId,
    pub ops: &'a [Op],
    /// Every queue that `ops` refers to.
    pub queues: &'a mut BTreeMap<Key, CachedQueue>,
    /// The token floor, read together with or after each of `queues`.
    pub floor: &'a mut u64,
    pub reservations: &'a mut Reservations,
    /// Orders the writes of this lease. `None` for the sweep.
    pub sequence: Option<&'a mut WriteSequence>,
}

pub enum CommitResult {
    Committed(EngineOutput),
    /// Nothing was written. Fewer operations may fit in one request.
    TooLarge,
}

/// The result of applying the operations to the cached queues.
struct WritePlan {
    output: EngineOutput,
    /// The queues that change. `None` deletes one.
    writes: Vec<(Key, Option<StoredQueue>)>,
}

/// The state that [`QueueTransaction::commit`] keeps between attempts.
struct RetryState {
    started_at: MonotonicTime,
    /// Whether the queues were read from etcd during this commit.
    is_fresh: bool,
    /// Whether the last conflict showed a token floor above the one that the plan used.
    is_below_floor: bool,
    reservation_wait: ReservationWait,
}

impl QueueTransaction<'_> {
    /// Retries until the transaction commits. The notifications in the result are those for this
    /// client, which are not sent through etcd.
    pub async fn commit(mut self) -> Result<CommitResult, StoreError> {
        let session = self.session;
        let mut lease_states = LeaseStates::new();
        let mut retry = RetryState {
            started_at: system_now(),
            is_fresh: false,
            is_below_floor: false,
            reservation_wait: ReservationWait::default(),
        };
        loop {
            let mut plan = self.build_plan(&mut lease_states).await?;
            let reservation = (self.reservations).find_own_revision(session, self.queues.keys());
            let must_write = reservation.is_some()
                || self.sequence.as_ref().is_some_and(|it| it.must_be_written);
            if retry.is_fresh && plan.writes.is_empty() && !must_write {
                return Ok(CommitResult::Committed(plan.output));
            }
            if self
                .yield_to_reservations(&plan, reservation, &mut retry)
                .await?
            {
                continue;
            }

            let creates_only = retry.is_below_floor && self.creates_queue(&plan);
            if creates_only {
                self.restrict_to_creation(&mut plan);
            }
            let mut txn = self.build_txn(&plan, must_write, creates_only)?;
            self.add_reservation_check(&mut txn, reservation.is_some(), &retry);
            if reservation.is_some() && !creates_only {
                (txn.success).push(delete(session.keys().reservation(self.lease)));
            }
            if txn.encoded_len() > MAX_REQUEST_BYTES {
                return Ok(CommitResult::TooLarge);
            }
            let mut notifications = self.take_remote_notifications(&mut plan.output.notifications);
            let inline_count = notifications.len().min(MAX_TXN_OPS - txn.success.len());
            txn.success.extend(notifications.drain(..inline_count));

            let mut response = session.etcd.run_txn(&txn).await?;
            if !response.succeeded {
                self.refresh(&mut response).await?;
                retry.is_fresh = true;
                retry.is_below_floor = *self.floor > plan.output.token_floor;
                continue;
            }
            if !txn.success.is_empty() {
                self.record_write(plan.writes, &mut response)?;
            }
            if creates_only {
                continue;
            }
            if let Some(revision) = reservation {
                self.reservations.forget(revision);
            }
            for chunk in notifications.chunks(MAX_TXN_OPS) {
                session.etcd.commit([], chunk).await?;
            }
            return Ok(CommitResult::Committed(plan.output));
        }
    }

    /// If another client has an earlier reservation of a queue that `plan` writes, reserves or
    /// waits, reloads the queues and returns true. `own_revision` is this client's reservation.
    async fn yield_to_reservations(
        &mut self,
        plan: &WritePlan,
        own_revision: Option<i64>,
        retry: &mut RetryState,
    ) -> Result<bool, StoreError> {
        let (session, wait) = (self.session, &mut retry.reservation_wait);
        let is_written = |key: &Key| plan.writes.iter().any(|(written, _)| written == key);
        let earlier = (self.reservations).list_earlier(session, own_revision, is_written);
        if earlier.is_empty() {
            return Ok(false);
        }
        // Reserve only after a fresh read, or reservations would keep each other alive.
        let should_reserve = retry.is_fresh && own_revision.is_none();
        if retry.is_fresh && !should_reserve {
            wait.wait_for_earlier(session, earlier).await?;
        }
        let sent_at = system_now();
        self.reload(should_reserve).await?;
        wait.round_trip = system_now() - sent_at;
        retry.is_fresh = true;
        Ok(true)
    }

    /// Makes `txn` fail on an unread reservation. After `RESERVE_AFTER`, its failure branch also
    /// reserves the queues.
    fn add_reservation_check(&self, txn: &mut Txn, has_reservation: bool, retry: &RetryState) {
        let is_overdue = retry.is_fresh && system_now() - retry.started_at >= RESERVE_AFTER;
        let to_reserve = is_overdue.then(|| self.queues.keys().collect());
        (self.reservations).add_to_txn(self.session, txn, has_reservation, to_reserve);
    }

    /// Makes `plan` only create its new queues, empty. The floor does not apply to an existing
    /// queue, so a client whose clock is behind need not catch up with a floor that keeps rising.
    fn restrict_to_creation(&self, plan: &mut WritePlan) {
        plan.writes.retain(|(key, _)| self.is_new(key));
        for (_, contents) in &mut plan.writes {
            *contents = Some(StoredQueue::default());
        }
        plan.output.notifications.clear();
    }

    fn creates_queue(&self, plan: &WritePlan) -> bool {
        plan.writes.iter().any(|(key, _)| self.is_new(key))
    }

    /// Reads what the failure branch would, so that the write after a wait uses current data.
    async fn reload(&mut self, should_reserve: bool) -> Result<(), StoreError> {
        if let Some(sequence) = &mut self.sequence {
            // `refresh` treats a stored sequence that is not below this one as a newer
            // connection's.
            sequence.write += 1;
        }
        let to_reserve = should_reserve.then(|| self.queues.keys().collect());
        let mut reads = self.build_reads();
        reads.extend(self.reservations.build_reads(self.session, to_reserve));
        let mut response = self.session.etcd.commit([], reads).await?;
        self.refresh(&mut response).await
    }

    /// The reads that [`Self::refresh`] consumes, except for the reservations.
    fn build_reads(&self) -> Vec<RequestOp> {
        let keys = self.session.keys();
        let queues = self.queues.keys().map(|key| keys.queue(key));
        let sequence = self.sequence.as_ref().map(|_| keys.sequence(self.lease));
        let all = [keys.floor()].into_iter().chain(queues).chain(sequence);
        all.map(get).collect()
    }

    /// Applies the operations. A lease is checked only if its tickets block a request or are
    /// listed.
    async fn build_plan(&self, lease_states: &mut LeaseStates) -> Result<WritePlan, StoreError> {
        let purpose = match self.sequence {
            Some(_) => CheckPurpose::Apply,
            None => CheckPurpose::Sweep,
        };
        loop {
            let mut working_set = WorkingSet::new(lease_states, purpose);
            let mut floor = *self.floor;
            for (key, cached) in self.queues.iter() {
                working_set.load_queue(key, cached)?;
                floor = floor.max(cached.contents.last_token);
            }
            let output = match working_set.apply(self.lease, self.ops, floor) {
                Err(error) if *error.kind() == StoreErrorKind::LeaseEnded => {
                    return Err(self.session.diagnose_rejection(self.lease).await?);
                }
                output => output?,
            };
            let new_tickets = self
                .queues
                .keys()
                .map(|key| working_set.export_tickets(key));
            let mut new_tickets = new_tickets.collect::<Result<Vec<_>, _>>()?;
            // Drop the waiters of ended leases now. The engine would keep them until they are next
            // to be granted, and their lease might not be checked then.
            let has_ended =
                |it: &StoredTicket| matches!(lease_states.get(&it.ticket.lease), Some(None));
            for tickets in &mut new_tickets {
                tickets.retain(|it| it.token != 0 || !has_ended(it));
            }
            let unchecked_leases = self.find_unchecked_leases(&output, &new_tickets, lease_states);
            if unchecked_leases.is_empty() {
                return Ok(self.diff_queues(output, new_tickets));
            }
            (self
                .session
                .check_leases(unchecked_leases, purpose, lease_states))
            .await?;
        }
    }

    /// Returns the unchecked leases whose liveness could change the outcomes.
    fn find_unchecked_leases(
        &self,
        output: &EngineOutput,
        new_tickets: &[Vec<StoredTicket>],
        lease_states: &LeaseStates,
    ) -> Vec<LeaseId> {
        let is_unblocked = |it: &Outcome| matches!(it, Outcome::Granted { .. } | Outcome::NotFound);
        if output.outcomes.iter().all(is_unblocked) {
            return Vec::new();
        }
        let lists_tickets = |op: &Op| matches!(op, Op::List { limit: 1.., .. });
        // Clients often fail together, so check whole queues to avoid one round trip for each.
        let any_ended = lease_states.values().any(Option::is_none);
        let checks_whole_queue =
            any_ended || self.sequence.is_none() || self.ops.iter().any(lists_tickets);
        let tickets = new_tickets.iter().flat_map(|tickets| {
            let granted_count = tickets.partition_point(|stored_ticket| stored_ticket.token != 0);
            tickets.iter().take(if checks_whole_queue {
                usize::MAX
            } else {
                granted_count + 1
            })
        });
        let leases = tickets.map(|stored_ticket| stored_ticket.ticket.lease);
        leases.filter(|id| !lease_states.contains_key(id)).collect()
    }

    /// Pairs `output` with a write for each queue whose tickets differ from `new_tickets`.
    fn diff_queues(&self, output: EngineOutput, new_tickets: Vec<Vec<StoredTicket>>) -> WritePlan {
        let (floor, last) = (output.token_floor, output.last_token);
        let last_issued = if last > floor { last } else { 0 };
        let mut writes = Vec::new();
        for ((key, cached), tickets) in self.queues.iter().zip(new_tickets) {
            if tickets.is_empty() && cached.revision != 0 {
                writes.push((key.clone(), None));
            } else if tickets != cached.contents.tickets {
                let last_token = cached.contents.last_token.max(last_issued);
                writes.push((
                    key.clone(),
                    Some(StoredQueue {
                        last_token,
                        tickets,
                    }),
                ));
            }
        }
        WritePlan { output, writes }
    }

    fn is_new(&self, key: &Key) -> bool {
        self.queues[key].revision == 0
    }

    /// Builds the transaction. It succeeds only if no queue has changed, the tokens of new queues
    /// are above the floor, and this is the lease's latest write.
    fn build_txn(
        &mut self,
        plan: &WritePlan,
        must_write: bool,
        creates_only: bool,
    ) -> Result<Txn, StoreError> {
        let keys = self.session.keys();
        let mut txn = Txn {
            failure: self.build_reads(),
            ..Txn::default()
        };
        for (key, cached) in self.queues.iter() {
            (txn.compare).push(Compare::at_revision(keys.queue(key), cached.revision));
        }
        let mut max_deleted_token = 0;
        for (key, contents) in &plan.writes {
            let previous = &self.queues[key].contents;
            let Some(contents) = contents else {
                max_deleted_token = max_deleted_token.max(previous.last_token);
                txn.success.push(delete(keys.queue(key)));
                continue;
            };
            let value = encode(contents);
            if value.len() > MAX_QUEUE_BYTES && contents.tickets.len() > previous.tickets.len() {
                return Err(build_queue_limit_error(key));
            }
            txn.success.push(put(keys.queue(key), value));
        }
        (txn.success).extend((max_deleted_token > 0).then(|| keys.raise_floor(max_deleted_token)));
        if creates_only {
            txn.success.push(get(keys.floor()));
        } else if self.creates_queue(plan) {
            let first_token = encode_u64(plan.output.token_floor + 1);
            txn.compare
                .push(Compare::value_below(keys.floor(), first_token));
        }
        if let Some(sequence) = &mut self.sequence {
            let key = keys.sequence(self.lease);
            let revision =
                (self.session).with_own_lease(self.lease, |own| own.sequence_revision)?;
            sequence.write += 1;
            txn.compare
                .push(Compare::value_below(key.clone(), sequence.to_bytes()));
            (txn.compare).push(Compare::written_since(key.clone(), revision));
            if must_write || !plan.writes.is_empty() {
                txn.success.push(put(key, sequence.to_bytes()));
            }
        }
        Ok(txn)
    }

    /// Removes the notifications that must go through etcd, and returns the operations that send
    /// them.
    fn take_remote_notifications(
        &self,
        notifications: &mut Vec<GrantNotification>,
    ) -> Vec<RequestOp> {
        let mut by_lease = BTreeMap::<LeaseId, Vec<GrantNotification>>::new();
        let is_for_other =
            |it: &mut GrantNotification| self.sequence.is_none() || it.ticket.lease != self.lease;
        for notification in notifications.extract_if(.., is_for_other) {
            by_lease
                .entry(notification.ticket.lease)
                .or_default()
                .push(notification);
        }
        let keys = self.session.keys();
        let send = |(lease, notifications)| {
            let send = put(keys.notifications(lease), encode(&notifications));
            run_if(keys.lease_exists(lease), send)
        };
        by_lease.into_iter().map(send).collect()
    }

    /// Updates the cached state from the reads of a failure branch. Fails if this lease may not
    /// write.
    async fn refresh(&mut self, response: &mut TxnResult) -> Result<(), StoreError> {
        let floor = response.take_key();
        for cached in self.queues.values_mut() {
            cached.refresh(response.take_key().as_ref())?;
        }
        let is_in_order = match &self.sequence {
            Some(sequence) => {
                let revision =
                    (self.session).with_own_lease(self.lease, |own| own.sequence_revision)?;
                let stored = response.take_key();
                stored
                    .is_some_and(|it| it.value < sequence.to_bytes() && it.mod_revision >= revision)
            }
            None => true,
        };
        match floor.filter(|_| is_in_order) {
            Some(floor) => *self.floor = decode_u64(&floor)?.max(*self.floor),
            None => return Err(self.session.diagnose_rejection(self.lease).await?),
        }
        self.reservations.refresh(response.take_range())
    }

    /// Updates the cached state after a successful write.
    fn record_write(
        &mut self,
        writes: Vec<(Key, Option<StoredQueue>)>,
        response: &mut TxnResult,
    ) -> Result<(), StoreError> {
        if let Some(floor) = response.take_key() {
            *self.floor = decode_u64(&floor)?.max(*self.floor);
        }
        for (key, contents) in writes {
            let cached = self.queues.entry(key).or_default();
            *self.floor = cached.contents.last_token.max(*self.floor);
            let revision = contents.as_ref().map_or(0, |_| response.header.revision);
            cached.replace(revision, contents.unwrap_or_default());
        }
        if let Some(sequence) = &mut self.sequence {
            sequence.must_be_written = false;
            self.session.with_own_lease(self.lease, |own| {
                own.sequence_revision = own.sequence_revision.max(response.header.revision);
            })?;
        }
        Ok(())
    }
}

fn build_queue_limit_error(key: &Key) -> StoreError {
    let (Key::Lock(name) | Key::WaitForEdges(name)) = key;
    let cause = StoreError::transient(
        "queue_limit",
        format!(
            "the queue of {name} is at etcd's limit of {} KiB",
            MAX_QUEUE_BYTES >> 10
        ),
    )
    .with_remediation("let fewer requests wait for one name");
    cause.for_name(name.clone())
}
