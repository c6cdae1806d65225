//! One of the two compared stores, with its connections and what they have observed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use hallpass::store::{
    Epoch, LeaseParams, PushEvent, PushListener, Store, StoreConnection, StoreErrorKind,
};
use hallpass_core::protocol::{Batch, LeaseId, Op, Outcome, Revocation, TicketRef};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::generator::list_keys;
use super::{LEASE_COUNT, Queues, list_tickets};
use crate::support::{SHORT_DELAY, TEST_TIMEOUT, with_timeout};

/// The lease that reads the queues. It owns no ticket.
pub(super) const OBSERVER_LEASE: LeaseId = LeaseId(1);
const OBSERVER_SLOT: usize = LEASE_COUNT;

/// Above the wall clock in microseconds, so that the clock cannot hide a token counter's error.
const TOKEN_FLOOR: u64 = 1 << 52;

/// The connection slot, the ticket and the token of each received notification.
type Notifications = BTreeSet<(usize, TicketRef, u64)>;

pub(super) struct Subject<'a> {
    store: &'a dyn Store,
    /// The result of the last `read_queues`.
    pub queues: Queues,
    connections: Vec<Arc<dyn StoreConnection>>,
    notifications: watch::Sender<Notifications>,
    epoch: Epoch,
    max_lease: Duration,
    observer_batch_number: u64,
}

impl<'a> Subject<'a> {
    pub async fn connect(store: &'a dyn Store, max_lease: Duration) -> Self {
        let notifications = watch::Sender::new(Notifications::new());
        let connections = open_connections(store, &notifications).await;
        // A new namespace may be quarantined for `max_lease`.
        let deadline = Instant::now() + max_lease + TEST_TIMEOUT;
        let params = build_lease_params(OBSERVER_LEASE, max_lease);
        let epoch = loop {
            match with_timeout(connections[OBSERVER_SLOT].open(&params)).await {
                Err(error)
                    if matches!(error.kind(), StoreErrorKind::Quarantined(_))
                        && Instant::now() < deadline =>
                {
                    sleep(SHORT_DELAY).await
                }
                result => break result.unwrap(),
            }
        };
        Self {
            store,
            queues: list_keys()
                .into_iter()
                .map(|key| (key, Default::default()))
                .collect(),
            connections,
            notifications,
            epoch,
            max_lease,
            observer_batch_number: 0,
        }
    }

    /// Replaces every connection. Each lease must then send a batch to receive notifications again.
    pub async fn reconnect(&mut self) {
        self.connections = open_connections(self.store, &self.notifications).await;
    }

    pub async fn open_lease(&self, slot: usize, lease: LeaseId) {
        let params = build_lease_params(lease, self.max_lease);
        let epoch = with_timeout(self.connections[slot].open(&params)).await;
        assert_eq!(epoch.unwrap(), self.epoch);
    }

    pub async fn end_lease(&self, slot: usize, lease: LeaseId) {
        with_timeout(self.connections[slot].end(self.epoch, lease))
            .await
            .unwrap();
    }

    pub async fn revoke(&self, lease: LeaseId, revocation: Revocation) {
        with_timeout(self.connections[OBSERVER_SLOT].revoke(lease, revocation))
            .await
            .unwrap();
    }

    /// Returns the lease's revocations, or the name of the error kind.
    pub async fn renew(&self, slot: usize, lease: LeaseId) -> Result<Vec<Revocation>, String> {
        let result =
            with_timeout(self.connections[slot].renew(self.epoch, lease, self.max_lease)).await;
        result
            .map(|renewal| renewal.revocations)
            .map_err(|error| format!("{:?}", error.kind()))
    }

    /// Returns the outcomes, or the name of the error kind.
    pub async fn apply(&self, slot: usize, batch: &Batch) -> Result<Vec<Outcome>, String> {
        let result = with_timeout(self.connections[slot].apply(self.epoch, batch)).await;
        result.map_err(|error| format!("{:?}", error.kind()))
    }

    pub async fn read_queues(&mut self) {
        self.observer_batch_number += 1;
        let keys = self.queues.keys().cloned();
        let batch = Batch {
            lease: OBSERVER_LEASE,
            number: self.observer_batch_number,
            chained: true,
            ops: keys.map(|key| Op::List { key, limit: 256 }).collect(),
        };
        let outcomes = self.apply(OBSERVER_SLOT, &batch).await.unwrap();
        assert_eq!(outcomes.len(), self.queues.len());
        for (queue, outcome) in self.queues.values_mut().zip(outcomes) {
            let Outcome::Snapshot(snapshot) = outcome else {
                panic!("expected a snapshot for Op::List, got {outcome:?}");
            };
            *queue = *snapshot;
        }
    }

    /// The token of each granted ticket in `queues`.
    pub fn list_grants(&self) -> BTreeMap<TicketRef, u64> {
        let tokens = list_tickets(&self.queues).map(|(_, info)| (info.ticket, info.token));
        tokens.filter(|(_, token)| *token != 0).collect()
    }

    /// Replaces the token offset in each `Op::Update` with this store's token.
    pub fn resolve_tokens(&self, lease: LeaseId, ops: &[Op]) -> Vec<Op> {
        let (grants, mut ops) = (self.list_grants(), ops.to_vec());
        for op in &mut ops {
            if let Op::Update {
                id,
                token: token @ 1..,
                ..
            } = op
            {
                let current = grants.get(&TicketRef { lease, id: *id });
                *token = current.map_or(0, |current| current + *token);
            }
        }
        ops
    }

    /// The connection slot and the ticket of each notification, and whether it is a revocation.
    pub fn list_notified_tickets(&self) -> BTreeSet<(usize, TicketRef, bool)> {
        let notifications = self.notifications.borrow();
        notifications
            .iter()
            .map(|&(slot, ticket, token)| (slot, ticket, token == 0))
            .collect()
    }

    /// Waits until the connection in `slot` has a notification for `ticket` with one of `tokens`.
    pub async fn wait_for_notification(
        &self,
        slot: usize,
        ticket: TicketRef,
        tokens: RangeInclusive<u64>,
        location: &str,
    ) {
        let range = (slot, ticket, *tokens.start())..=(slot, ticket, *tokens.end());
        let mut receiver = self.notifications.subscribe();
        let received = receiver.wait_for(|all| all.range(range.clone()).next().is_some());
        assert!(
            timeout(TEST_TIMEOUT, received).await.is_ok(),
            "no notification for {ticket:?} with a token in {tokens:?}: {location}"
        );
    }
}

async fn open_connections(
    store: &dyn Store,
    notifications: &watch::Sender<Notifications>,
) -> Vec<Arc<dyn StoreConnection>> {
    let mut connections = Vec::new();
    for slot in 0..=OBSERVER_SLOT {
        let sender = notifications.clone();
        let listener: PushListener = Arc::new(move |event| {
            if let PushEvent::Granted(grants) = event {
                let received = grants.iter().map(|it| (slot, it.ticket, it.token));
                sender.send_modify(|all| all.extend(received));
            }
        });
        connections.push(with_timeout(store.connect(Some(listener))).await.unwrap());
    }
    connections
}

fn build_lease_params(lease: LeaseId, max_lease: Duration) -> LeaseParams {
    LeaseParams {
        lease,
        length: max_lease,
        max_lease,
        token_floor: TOKEN_FLOOR,
        owner: lease.0.to_le_bytes().into(),
    }
}
