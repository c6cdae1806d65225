//! The request table: all requests of a client, and their nesting.

mod request;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use slotmap::SlotMap;
use smallvec::SmallVec;

pub use self::request::{Request, RequestState, RequestedLock, TIMEOUT_EXTENSION};
use self::request::{RequestExtras, TimeoutExtension};
use super::tickets::TicketTable;
use super::timers::{Timer, Timers};
use super::{AcquireParams, Failure};
use crate::{Invalid, Mode, MonotonicTime, Name};

slotmap::new_key_type! {
    /// Identifies a request of one [`Client`](super::Client). It is invalid once the request has
    /// ended.
    pub struct RequestId;
}

/// Invariants:
/// - A request's parent is in the table, and is `Held` or `Ending`.
/// - `child_count` is the number of requests in the table that have this parent.
/// - `ready_queue` may contain duplicates and ended requests. `pop_ready` skips the latter.
pub struct RequestTable<H> {
    requests: SlotMap<RequestId, Request<H>>,
    last_sequence: u64,
    /// The requests that may be able to advance. A queue avoids recursion in a chain of hand-offs.
    ready_queue: VecDeque<RequestId>,
}

impl<H> RequestTable<H> {
    pub fn new() -> Self {
        Self {
            requests: SlotMap::default(),
            last_sequence: 0,
            ready_queue: VecDeque::new(),
        }
    }

    /// Validates `params`, and adds a request in the `AwaitingLease` state.
    pub fn insert(&mut self, params: AcquireParams, handle: H) -> Result<RequestId, Failure> {
        match params.parent.map(|parent| self.get(parent)) {
            Some(None) => return Err(Failure::ParentLost),
            Some(Some(parent)) if parent.is_revoked() => return Err(Failure::ParentLost),
            Some(Some(parent)) if !parent.is_held() => {
                return Err(Failure::Invalid(Invalid::ParentReleased));
            }
            _ => {}
        }
        let extras = RequestExtras::from_options(params.label, params.fixed_lease)
            .map_err(Failure::Invalid)?;
        let mut locks = SmallVec::with_capacity(params.locks.sorted.len());
        let mut primary_index = 0;
        for (index, (name, mode)) in params.locks.sorted.iter().enumerate() {
            if index == params.locks.primary_index {
                primary_index = locks.len() as u32;
            }
            self.push_locks(&mut locks, params.parent, name.clone(), *mode)
                .map_err(Failure::Invalid)?;
        }
        if let Some(parent) = params.parent {
            self[parent].child_count += 1;
        }
        self.last_sequence += 1;
        Ok(self.requests.insert(Request {
            handle,
            locks,
            primary_index,
            parent: params.parent,
            child_count: 0,
            site: params.site,
            sequence: self.last_sequence,
            state: RequestState::AwaitingLease,
            wait_policy: params.wait_policy,
            deadline: MonotonicTime::NEVER,
            timeout_extension: match params.timeout {
                Some(timeout) if timeout < TIMEOUT_EXTENSION => TimeoutExtension::Available,
                _ => TimeoutExtension::Unavailable,
            },
            is_blocked: false,
            was_blocked: false,
            rejection_count: 0,
            extras,
        }))
    }

    /// Appends the locks that a child of `parent` needs for `name`: one in the store if no ancestor
    /// holds `name`, and otherwise one in the nearest such ancestor's nested queue.
    fn push_locks(
        &self,
        locks: &mut SmallVec<RequestedLock, 1>,
        parent: Option<RequestId>,
        name: Name,
        mode: Mode,
    ) -> Result<(), Invalid> {
        let new_lock = |name, queue_owner, is_upgrade| RequestedLock {
            name,
            mode,
            queue_owner,
            is_upgrade,
            ticket: None,
            token: 0,
        };
        let mut ancestor_locks =
            (self.ancestors(parent)).filter_map(|id| Some((id, self[id].find_lock(&name)?)));
        let Some((ancestor, held)) = ancestor_locks.next() else {
            drop(ancestor_locks);
            locks.push(new_lock(name, None, false));
            return Ok(());
        };
        check_nesting(&name, held.mode, mode)?;
        locks.push(new_lock(name.clone(), Some(ancestor), false));
        if mode == Mode::Exclusive {
            // An upgrade waits for the other readers of every queue in which an ancestor reads.
            let held = std::iter::once(held).chain(ancestor_locks.map(|(_, held)| held));
            for reader in held.take_while(|held| held.mode == Mode::Shared) {
                locks.push(new_lock(name.clone(), reader.queue_owner, true));
            }
        }
        Ok(())
    }

    /// Removes a request that has no children. Returns its parent if that is `Ending` and has no
    /// other child, so that it must be removed next.
    pub fn remove(&mut self, id: RequestId) -> Option<RequestId> {
        let parent_id = self.requests.remove(id)?.parent?;
        let parent = &mut self[parent_id];
        parent.child_count -= 1;
        (parent.child_count == 0 && parent.state == RequestState::Ending).then_some(parent_id)
    }

    /// Keeps only the pending top-level requests, in the `AwaitingLease` state. Calls `on_orphan`
    /// with the handle of each pending nested request.
    pub fn reset_for_next_lease(&mut self, mut on_orphan: impl FnMut(&H)) {
        self.requests.retain(|_, request| {
            if request.is_pending() && request.parent.is_some() {
                on_orphan(&request.handle);
            }
            let is_kept = request.is_pending() && request.parent.is_none();
            request.reset_for_next_lease();
            is_kept
        });
    }

    pub fn get(&self, id: RequestId) -> Option<&Request<H>> {
        self.requests.get(id)
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Request<H>> {
        self.requests.get_mut(id)
    }

    pub fn contains(&self, id: RequestId) -> bool {
        self.requests.contains_key(id)
    }

    /// Whether `id` is in the table and has not been granted yet.
    pub fn is_pending(&self, id: RequestId) -> bool {
        self.get(id).is_some_and(Request::is_pending)
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Request<H>)> {
        self.requests.iter()
    }

    /// Returns the requests that match `predicate`, in arrival order.
    pub fn collect_ids(&self, predicate: impl Fn(&Request<H>) -> bool) -> Vec<RequestId> {
        let matching = self.iter().filter(|(_, request)| predicate(request));
        let mut ids: Vec<_> = matching.map(|(id, _)| id).collect();
        ids.sort_unstable_by_key(|id| self[*id].sequence);
        ids
    }

    /// Returns `start` and its ancestors, nearest first.
    pub fn ancestors(&self, start: Option<RequestId>) -> impl Iterator<Item = RequestId> {
        std::iter::successors(start, |id| self.get(*id)?.parent)
    }

    /// Whether `id` is `ancestor` or one of its descendants.
    pub fn is_within(&self, id: RequestId, ancestor: RequestId) -> bool {
        self.ancestors(Some(id)).any(|id| id == ancestor)
    }

    /// Returns `root` and then its descendants. A nested `root` that has children appears twice.
    pub fn collect_subtree(&self, root: RequestId) -> Vec<RequestId> {
        let mut subtree = vec![root];
        if self[root].has_children() {
            subtree.extend(self.collect_ids(|request| request.parent.is_some()));
            subtree.retain(|id| self.is_within(*id, root));
        }
        subtree
    }

    /// Returns the index of the first lock of `id` whose ticket is not granted to it.
    pub fn find_blocked_lock(&self, id: RequestId, tickets: &TicketTable) -> Option<usize> {
        let mut locks = self[id].locks.iter();
        locks.position(|lock| (lock.ticket).is_some_and(|key| !tickets[key].is_granted_to(id)))
    }

    /// Sets the tokens of `id`, all of whose tickets are granted. A lock in a nested queue inherits
    /// its ancestor's token, and an upgrade's locks take the highest token of the outer ones.
    pub fn assign_tokens(&mut self, id: RequestId, tickets: &TicketTable) {
        for index in (0..self[id].locks.len()).rev() {
            let locks = &self[id].locks;
            let lock = &locks[index];
            let own_token = match (lock.queue_owner, lock.ticket) {
                (Some(ancestor), _) => self.get_token(ancestor, &lock.name),
                (None, ticket) => ticket.map(|key| tickets[key].token()),
            };
            let outer_lock = locks.get(index + 1).filter(|next| next.is_upgrade);
            let token = own_token.max(outer_lock.map(|outer| outer.token));
            self[id].locks[index].token = token.unwrap_or_default();
        }
    }

    pub fn get_token(&self, id: RequestId, name: &Name) -> Option<u64> {
        Some(self.get(id)?.find_lock(name)?.token)
    }

    /// Raises the token of `id` for `name`. Returns whether its primary token changed.
    pub fn raise_token(&mut self, id: RequestId, name: &Name, token: u64) -> bool {
        let Some(request) = self.get_mut(id) else {
            return false;
        };
        let (range, primary_index) = (request.find_lock_range(name), request.primary_index());
        let raises_primary =
            range.contains(&primary_index) && request.locks[primary_index].token < token;
        for lock in &mut request.locks[range] {
            lock.token = lock.token.max(token);
        }
        raises_primary
    }

    /// Replaces the deadline of `id` and its timer. `NEVER` cancels the timer.
    pub fn set_deadline(&mut self, id: RequestId, deadline: MonotonicTime, timers: &mut Timers) {
        let previous = std::mem::replace(&mut self[id].deadline, deadline);
        timers.cancel(previous, Timer::Deadline(id));
        timers.schedule(deadline, Timer::Deadline(id));
    }

    pub fn mark_ready(&mut self, id: RequestId) {
        self.ready_queue.push_back(id);
    }

    /// Returns the next ready request that is in the `Waiting` state.
    pub fn pop_ready(&mut self) -> Option<RequestId> {
        std::iter::from_fn(|| self.ready_queue.pop_front())
            .find(|id| (self.requests.get(*id)).is_some_and(|it| it.state == RequestState::Waiting))
    }
}

impl<H> Index<RequestId> for RequestTable<H> {
    type Output = Request<H>;

    fn index(&self, id: RequestId) -> &Request<H> {
        &self.requests[id]
    }
}

impl<H> IndexMut<RequestId> for RequestTable<H> {
    fn index_mut(&mut self, id: RequestId) -> &mut Request<H> {
        &mut self.requests[id]
    }
}

fn check_nesting(name: &Name, held: Mode, requested: Mode) -> Result<(), Invalid> {
    match (held, requested) {
        (Mode::Exclusive, _) | (Mode::Shared, Mode::Shared | Mode::Exclusive) => Ok(()),
        _ if held == requested => Ok(()),
        _ => Err(Invalid::MixedModes {
            name: name.clone(),
            first: held,
            second: requested,
        }),
    }
}
