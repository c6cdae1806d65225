//! Sends the same random calls to two stores, and compares the results.
//!
//! | Compared | Not compared |
//! |---|---|
//! | Outcomes and errors of batches | Token values |
//! | Every queue after every step | Ages and remaining times, except whether a fixed lease applies |
//! | The order of the tokens of each queue, including reserved tokens | The order of tokens of different queues |
//! | Grant notifications and revocations | Notifications for a ticket that the same batch uses |
//!
//! No lease expires during a run. A lease releases its granted tickets before it ends, because a
//! store may keep those until the lease would have expired.

mod generator;
mod subject;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use generator::Generator;
use hallpass::Mode;
use hallpass::store::Store;
use hallpass_core::protocol::{Batch, Key, LeaseId, Op, Outcome, QueueSnapshot, Revocation};
use hallpass_core::protocol::{TicketId, TicketInfo, TicketRef};
use subject::Subject;

/// The number of leases that own tickets at one time.
const LEASE_COUNT: usize = 3;

/// The parameters of [`compare_stores`].
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Determines every call.
    pub seed: u64,
    /// The number of steps. A step is a batch, a revocation or the end of a lease.
    pub step_count: usize,
    /// The `max_lease` of the namespace and the length of every lease. The run must take less than
    /// half of it. A store that quarantines a new namespace delays the run by this long.
    pub max_lease: Duration,
}

/// Asserts that `candidate` behaves as `reference`, which is normally a
/// [`MemoryStore`](hallpass::store::memory::MemoryStore).
///
/// Both namespaces must be empty. Discard them afterwards: the run raises their tokens above 2^52.
///
/// # Panics
///
/// At the first difference. The message has the seed, the step and the call.
pub async fn compare_stores(reference: &dyn Store, candidate: &dyn Store, config: Config) {
    let generator = Generator::new(config.seed, config.max_lease / 2);
    let mut comparison = Comparison {
        reference: Subject::connect(reference, config.max_lease).await,
        candidate: Subject::connect(candidate, config.max_lease).await,
        generator,
        config,
        leases: Vec::new(),
        last_lease_id: subject::OBSERVER_LEASE.0,
        token_pairs: BTreeMap::new(),
        step_index: 0,
        location: String::new(),
    };
    for slot in 0..LEASE_COUNT {
        let lease = comparison.open_lease(slot).await;
        comparison.leases.push(lease);
    }
    for step_index in 0..config.step_count {
        comparison.step_index = step_index;
        comparison.run_step().await;
    }
}

/// The state of a lease. Its index in `Comparison::leases` is its slot, which selects a connection.
struct LeaseState {
    id: LeaseId,
    last_batch_number: u64,
    /// The operations of the last applied batch, for the reference and for the candidate.
    last_ops: [Vec<Op>; 2],
}

struct Comparison<'a> {
    reference: Subject<'a>,
    candidate: Subject<'a>,
    generator: Generator,
    config: Config,
    leases: Vec<LeaseState>,
    last_lease_id: u64,
    /// For each queue, the candidate's token for each token of the reference.
    token_pairs: BTreeMap<Key, BTreeMap<u64, u64>>,
    step_index: usize,
    /// Describes the current call in assertion messages.
    location: String,
}

impl Comparison<'_> {
    async fn run_step(&mut self) {
        let slot = self.generator.rng.usize(..LEASE_COUNT);
        let lease = &self.leases[slot];
        let (id, last_number, last_ops) =
            (lease.id, lease.last_batch_number, lease.last_ops.clone());
        let chained = self.generator.rng.bool();
        match self.generator.rng.u8(..100) {
            0..2 => self.replace_lease(slot).await,
            2..6 => self.revoke_and_renew(slot).await,
            // A client that lost a response sends the same operations with a new number.
            6..12 if self.can_resend(slot) => {
                self.apply(slot, last_number + 1, chained, last_ops).await
            }
            choice => {
                let number = match choice {
                    12..16 => last_number,
                    16..19 => self.generator.rng.u64(..=last_number),
                    19..25 => last_number + self.generator.rng.u64(2..5),
                    _ => last_number + 1,
                };
                let ops = self.generator.generate_ops(id, &self.reference.queues);
                let ops = [&self.reference, &self.candidate].map(|it| it.resolve_tokens(id, &ops));
                self.apply(slot, number, chained, ops).await;
            }
        }
    }

    /// False if a ticket that the last batch's `Op::TryGrant` granted has since been requeued. Both
    /// stores would grant it again without checking its admission rule.
    fn can_resend(&self, slot: usize) -> bool {
        let (lease, grants) = (self.leases[slot].id, self.reference.list_grants());
        let tries = self.leases[slot].last_ops[0]
            .iter()
            .filter(|op| matches!(op, Op::TryGrant { .. }));
        tries.flat_map(list_own_tickets).all(|(_, id)| {
            let ticket = TicketRef { lease, id };
            grants.contains_key(&ticket)
                || list_tickets(&self.reference.queues).all(|(_, info)| info.ticket != ticket)
        })
    }

    fn set_location(&mut self, call: impl std::fmt::Debug) {
        let (seed, step_index) = (self.config.seed, self.step_index);
        self.location = format!("seed={seed} step={step_index} call={call:?}");
    }

    async fn open_lease(&mut self, slot: usize) -> LeaseState {
        self.last_lease_id += 1;
        let id = LeaseId(self.last_lease_id);
        self.reference.open_lease(slot, id).await;
        self.candidate.open_lease(slot, id).await;
        LeaseState {
            id,
            last_batch_number: 0,
            last_ops: [build_list_ops(), build_list_ops()],
        }
    }

    async fn apply(&mut self, slot: usize, number: u64, chained: bool, ops: [Vec<Op>; 2]) {
        let lease = self.leases[slot].id;
        let [batch, candidate_batch] = ops.map(|ops| Batch {
            lease,
            number,
            chained,
            ops,
        });
        self.set_location(&batch);
        let expected = self.reference.apply(slot, &batch).await;
        let actual = self.candidate.apply(slot, &candidate_batch).await;
        let normalize = |result: &Result<Vec<Outcome>, String>| {
            (result.clone()).map(|all| Vec::from_iter(all.into_iter().map(|it| self.normalize(it))))
        };
        assert_eq!(
            normalize(&expected),
            normalize(&actual),
            "outcomes differ: {}",
            self.location
        );

        if let (Ok(expected), Ok(actual)) = (expected, actual) {
            let has_outcome = |op: &&Op| {
                !matches!(
                    op,
                    Op::Remove { .. } | Op::Update { .. } | Op::MoveToHead { .. }
                )
            };
            for (op, outcomes) in batch
                .ops
                .iter()
                .filter(has_outcome)
                .zip(expected.iter().zip(&actual))
            {
                if let (Outcome::Granted { token: expected }, Outcome::Granted { token: actual }) =
                    outcomes
                {
                    for (key, _) in list_own_tickets(op) {
                        self.check_token_order(key, *expected, *actual);
                    }
                }
            }
            self.leases[slot].last_batch_number = number;
            self.leases[slot].last_ops = [batch.ops.clone(), candidate_batch.ops];
        }
        let used_tickets = batch.ops.iter().flat_map(list_own_tickets);
        self.compare_queues(
            used_tickets
                .map(|(_, id)| TicketRef { lease, id })
                .collect(),
        )
        .await;
    }

    /// Compares every queue, and the notifications for new grants other than `used_tickets`.
    async fn compare_queues(&mut self, used_tickets: BTreeSet<TicketRef>) {
        let grants_before = self.reference.list_grants();
        self.reference.read_queues().await;
        let mut new_grants = self.reference.list_grants();
        new_grants.retain(|ticket, token| {
            grants_before.get(ticket) != Some(token) && !used_tickets.contains(ticket)
        });
        // Reading a queue grants whatever can be granted, which would hide a missing grant.
        for &ticket in new_grants.keys() {
            let slot = self.find_slot(ticket.lease);
            self.candidate
                .wait_for_notification(slot, ticket, 1..=u64::MAX, &self.location)
                .await;
        }
        self.candidate.read_queues().await;

        for (key, expected) in self.reference.queues.clone() {
            let actual = self.candidate.queues[&key].clone();
            assert_eq!(
                self.normalize_snapshot(expected.clone()),
                self.normalize_snapshot(actual.clone()),
                "queue {key:?} differs: {}",
                self.location
            );
            for (expected, actual) in expected.tickets.iter().zip(&actual.tickets) {
                if expected.token != 0 {
                    // Coalesced writers each use their own token. Coalesced readers share one.
                    let token_count = match expected.rule.mode() {
                        Mode::Exclusive => u64::from(expected.request_count),
                        _ => 1,
                    };
                    for offset in [0, token_count - 1] {
                        self.check_token_order(
                            &key,
                            expected.token + offset,
                            actual.token + offset,
                        );
                    }
                }
            }
        }
        for subject in [&self.reference, &self.candidate] {
            let grants = subject.list_grants();
            for ticket in new_grants.keys() {
                let (slot, token) = (self.find_slot(ticket.lease), grants[ticket]);
                subject
                    .wait_for_notification(slot, *ticket, token..=token, &self.location)
                    .await;
            }
        }
        let expected = self.reference.list_notified_tickets();
        let actual = self.candidate.list_notified_tickets();
        let unexpected = Vec::from_iter(actual.difference(&expected));
        assert!(
            unexpected.is_empty(),
            "unexpected notifications {unexpected:?}: {}",
            self.location
        );
    }

    fn find_slot(&self, lease: LeaseId) -> usize {
        let slot = self.leases.iter().position(|it| it.id == lease);
        slot.expect("a granted ticket has an open lease")
    }

    /// Asserts that the mapping from reference tokens to candidate tokens is strictly increasing.
    fn check_token_order(&mut self, key: &Key, expected: u64, actual: u64) {
        let pairs = self.token_pairs.entry(key.clone()).or_default();
        let is_ordered = *pairs.entry(expected).or_insert(actual) == actual
            && pairs
                .range(..expected)
                .next_back()
                .is_none_or(|(_, lower)| *lower < actual)
            && pairs
                .range(expected + 1..)
                .next()
                .is_none_or(|(_, higher)| *higher > actual);
        assert!(
            is_ordered,
            "token {actual} of {key:?} is out of order: {}",
            self.location
        );
    }

    async fn revoke_and_renew(&mut self, slot: usize) {
        let lease = self.leases[slot].id;
        let revocations = self.generator.generate_revocations();
        self.set_location((lease, &revocations));
        let mut results = Vec::new();
        for subject in [&self.reference, &self.candidate] {
            for &revocation in &revocations {
                subject.revoke(lease, revocation).await;
                let ticket = TicketRef {
                    lease,
                    id: revocation.ticket,
                };
                subject
                    .wait_for_notification(slot, ticket, 0..=0, &self.location)
                    .await;
            }
            // The second renewal must not return the revocations again.
            results.push([
                subject.renew(slot, lease).await,
                subject.renew(slot, lease).await,
            ]);
        }
        assert_eq!(results[0], results[1], "renewals differ: {}", self.location);
    }

    /// Ends the lease in `slot` with its waiting tickets still queued, and opens another.
    async fn replace_lease(&mut self, slot: usize) {
        let lease = self.leases[slot].id;
        loop {
            let removals: Vec<_> = list_tickets(&self.reference.queues)
                .filter(|(_, info)| info.ticket.lease == lease && info.token != 0)
                .map(|(key, info)| Op::Remove {
                    key: key.clone(),
                    id: info.ticket.id,
                })
                .collect();
            if removals.is_empty() {
                break;
            }
            let number = self.leases[slot].last_batch_number + 1;
            self.apply(slot, number, true, [removals.clone(), removals])
                .await;
        }
        self.set_location(format_args!("end({lease:?})"));
        let batch = Batch {
            lease,
            number: self.leases[slot].last_batch_number + 1,
            chained: false,
            ops: build_list_ops(),
        };
        let mut results = Vec::new();
        for subject in [&mut self.reference, &mut self.candidate] {
            // Ending or revoking an ended lease succeeds and has no effect.
            subject.end_lease(slot, lease).await;
            subject.end_lease(slot, lease).await;
            subject
                .revoke(
                    lease,
                    Revocation {
                        ticket: TicketId(1),
                        token: 1,
                    },
                )
                .await;
            results.push((
                subject.renew(slot, lease).await,
                subject.apply(slot, &batch).await,
            ));
            // A store may invalidate all its connections when a lease has ended unexpectedly.
            subject.reconnect().await;
        }
        assert_eq!(
            results[0], results[1],
            "calls on an ended lease differ: {}",
            self.location
        );
        // Register the new connections before any call can grant a ticket and notify an old one.
        for other_slot in (0..LEASE_COUNT).filter(|it| *it != slot) {
            let state = &mut self.leases[other_slot];
            state.last_batch_number += 1;
            let batch = Batch {
                lease: state.id,
                number: state.last_batch_number,
                chained: true,
                ops: vec![Op::CheckExists {
                    preconditions: Vec::new(),
                }],
            };
            for subject in [&self.reference, &self.candidate] {
                subject.apply(other_slot, &batch).await.unwrap();
            }
        }
        self.leases[slot] = self.open_lease(slot).await;
        // A ticket that only the ended lease's waiters blocked is granted when its queue is next used.
        self.apply(slot, 1, true, [build_list_ops(), build_list_ops()])
            .await;
    }

    /// Erases the token values and times, which differ between correct stores.
    fn normalize(&self, outcome: Outcome) -> Outcome {
        match outcome {
            Outcome::Granted { token } => Outcome::Granted {
                token: token.min(1),
            },
            Outcome::Waiting { class, .. } => Outcome::Waiting {
                class,
                blocker_expires_in: Duration::ZERO,
            },
            Outcome::Snapshot(snapshot) => {
                Outcome::Snapshot(self.normalize_snapshot(*snapshot).into())
            }
            other => other,
        }
    }

    fn normalize_snapshot(&self, mut snapshot: QueueSnapshot) -> QueueSnapshot {
        let fixed_lease = self.generator.fixed_lease;
        for info in &mut snapshot.tickets {
            info.token = info.token.min(1);
            info.age = Duration::ZERO;
            info.time_left = match info.time_left <= fixed_lease {
                true => fixed_lease,
                false => self.config.max_lease,
            };
        }
        snapshot
    }
}

/// One `Op::List` for each queue.
fn build_list_ops() -> Vec<Op> {
    let keys = generator::list_keys().into_iter();
    keys.map(|key| Op::List { key, limit: 1 }).collect()
}

type Queues = BTreeMap<Key, QueueSnapshot>;

fn list_tickets(queues: &Queues) -> impl Iterator<Item = (&Key, &TicketInfo)> {
    (queues.iter()).flat_map(|(key, queue)| queue.tickets.iter().map(move |info| (key, info)))
}

/// The tickets of the batch's lease that `op` adds, polls or updates.
fn list_own_tickets(op: &Op) -> Vec<(&Key, TicketId)> {
    match op {
        Op::Enqueue { entry, .. } => vec![(&entry.key, entry.id)],
        Op::TryGrant { entries, .. } => entries.iter().map(|it| (&it.key, it.id)).collect(),
        Op::Poll { key, id, .. } | Op::Update { key, id, .. } => vec![(key, *id)],
        _ => Vec::new(),
    }
}
