//! Decides which waiter of a pool may use an *overflow connection*: a temporary one beyond the
//! pool's `max_connections`, which prevents a deadlock. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use hallpass_core::Name;
use tokio::time::Instant;

/// How long all connections must be blocked before a waiter with no known dependant overflows.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a waiter stays in the pool's queue if the cause of the wait is unknown, and how long a
/// stall lasts at the overflow limit before a waiter is rejected.
pub(super) const POOL_TIMEOUT: Duration = Duration::from_secs(1);
/// The overflow limit for waiters that a blocked transaction depends on, in pools smaller than
/// this.
const MIN_DEPENDENCY_LIMIT: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum OverflowDecision {
    Overflow,
    Reject { blocked_count: usize },
}

struct PoolWaiter<H> {
    handle: H,
    held_names: Vec<Name>,
    /// Whether it runs inside a transaction on the same pool.
    is_nested: bool,
    /// Whether it has a pool permit, and so waits in sqlx.
    is_in_pool_queue: bool,
    started_at: Instant,
}

#[derive(Default)]
struct ConnectionState {
    is_overflow: bool,
    /// How many requests for locks or connections its work is waiting on.
    wait_count: usize,
}

/// The waiters and connections of one pool. `H` is the handle that wakes a waiter.
pub(super) struct OverflowArbiter<H> {
    max_connections: usize,
    next_id: u64,
    waiters: BTreeMap<u64, PoolWaiter<H>>,
    connections: HashMap<u64, ConnectionState>,
    /// The rejected waiter and its `blocked_count`, until it is removed.
    rejected: Option<(u64, usize)>,
    /// How many blocked transactions wait for each name.
    awaited_names: HashMap<Name, usize>,
    /// Since when no connection has been running.
    stalled_at: Option<Instant>,
    /// Whether an overflow connection has been opened, which the next waiter can use at once.
    has_overflowed: bool,
}

impl<H: Clone> OverflowArbiter<H> {
    pub fn new(max_connections: usize) -> Self {
        Self {
            max_connections,
            next_id: 0,
            waiters: BTreeMap::new(),
            connections: HashMap::new(),
            rejected: None,
            awaited_names: HashMap::new(),
            stalled_at: None,
            has_overflowed: false,
        }
    }

    pub fn add_waiter(
        &mut self,
        handle: H,
        held_names: Vec<Name>,
        is_nested: bool,
        now: Instant,
    ) -> u64 {
        self.next_id += 1;
        let waiter = PoolWaiter {
            handle,
            held_names,
            is_nested,
            is_in_pool_queue: false,
            started_at: now,
        };
        self.waiters.insert(self.next_id, waiter);
        self.next_id
    }

    pub fn mark_in_pool_queue(&mut self, id: u64) {
        if let Some(waiter) = self.waiters.get_mut(&id) {
            waiter.is_in_pool_queue = true;
        }
    }

    /// Records that `id` got a pooled connection, whatever was decided for it meanwhile.
    pub fn mark_pooled(&mut self, id: u64) {
        self.remove(id);
        self.connections.insert(id, ConnectionState::default());
    }

    pub fn remove(&mut self, id: u64) {
        self.waiters.remove(&id);
        self.rejected.take_if(|(rejected, _)| *rejected == id);
        if self.connections.remove(&id).is_some() {
            self.stalled_at = None;
        }
    }

    pub fn get_decision(&self, id: u64) -> Option<OverflowDecision> {
        match self.rejected {
            Some((rejected, blocked_count)) if rejected == id => {
                Some(OverflowDecision::Reject { blocked_count })
            }
            _ => self
                .connections
                .get(&id)
                .map(|_| OverflowDecision::Overflow),
        }
    }

    pub fn begin_wait(&mut self, id: u64, names: &[Name]) {
        (self.connections.entry(id)).and_modify(|it| it.wait_count += 1);
        for name in names {
            *self.awaited_names.entry(name.clone()).or_default() += 1;
        }
    }

    pub fn end_wait(&mut self, id: u64, names: &[Name]) {
        (self.connections.entry(id)).and_modify(|it| it.wait_count -= 1);
        for name in names {
            match self.awaited_names.get_mut(name) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.awaited_names.remove(name)),
            }
        }
    }

    /// Decides for at most one waiter, and returns its handle. `is_exhausted` tells whether every
    /// connection of the pool is in use, by anyone.
    pub fn select_waiter(&mut self, now: Instant, is_exhausted: bool) -> Option<H> {
        if self.waiters.is_empty() || self.rejected.is_some() {
            self.stalled_at = None;
            return None;
        }
        let connections = || self.connections.values();
        let overflow_count = connections().filter(|it| it.is_overflow).count();
        let is_stalled = connections().all(|it| it.wait_count > 0);
        self.stalled_at = is_stalled.then(|| self.stalled_at.unwrap_or(now));
        let stall_time = self.stalled_at.map_or(Duration::ZERO, |it| now - it);

        // The other waiters are about to get a pooled connection.
        let mut starved = (self.waiters.iter()).filter(|(_, it)| match it.is_in_pool_queue {
            true => is_exhausted || now - it.started_at >= POOL_TIMEOUT,
            false => self.is_at_permit_limit(overflow_count),
        });
        let is_dependency = |waiter: &PoolWaiter<H>| {
            waiter.is_nested
                || (waiter.held_names.iter()).any(|it| self.awaited_names.contains_key(it))
        };
        let dependency_limit = self.max_connections.max(MIN_DEPENDENCY_LIMIT);
        let dependency = match is_stalled && overflow_count < dependency_limit {
            true => starved.clone().find(|(_, it)| is_dependency(it)),
            false => None,
        };
        let (&id, waiter) = dependency.or_else(|| starved.next())?;

        let has_timed_out = now - waiter.started_at >= POOL_TIMEOUT;
        // The overflow connection replaces the pooled connection that is reserved for direct use.
        let is_replacement = !waiter.is_in_pool_queue && self.max_connections > 1;
        let may_overflow =
            if dependency.is_some() || overflow_count == 0 && (is_replacement || has_timed_out) {
                true
            } else if self.connections.is_empty() {
                self.has_overflowed
            } else {
                stall_time >= POLL_INTERVAL && overflow_count < self.max_connections
            };
        if may_overflow {
            let connection = ConnectionState {
                is_overflow: true,
                wait_count: 0,
            };
            self.connections.insert(id, connection);
            self.has_overflowed = true;
        } else if stall_time >= POOL_TIMEOUT && !self.connections.is_empty() {
            self.rejected = Some((id, self.connections.len()));
        } else {
            return None;
        }
        self.stalled_at = None;
        self.waiters.remove(&id).map(|waiter| waiter.handle)
    }

    /// Whether every pool permit belongs to a connection or to a waiter in the pool's queue.
    fn is_at_permit_limit(&self, overflow_count: usize) -> bool {
        let permit_count = self.max_connections.max(2) - 1;
        let unused_count = permit_count.saturating_sub(self.connections.len() - overflow_count);
        // Permits are granted in order of arrival.
        let oldest_waiters = self.waiters.values().take(unused_count);
        oldest_waiters.filter(|it| it.is_in_pool_queue).count() == unused_count
    }
}
