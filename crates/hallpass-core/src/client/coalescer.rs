//! Coalescing: top-level requests for one name that arrive together share one ticket, as a
//! *coalesced group*. The readers of a group hold together. Its writers hold one at a time: a
//! release grants the next writer in memory (a *hand-off*), with the next of the tokens that the
//! store reserved.
//!
//! A group accepts members until it is sent. If the client already waits for the name, a group of
//! writers *lingers*: it stays unsent and accepts members until the earlier tickets are removed or
//! `MAX_LINGER` elapses. Without that, a contended name converges to groups of one, and each grant
//! costs a round trip.

use std::time::Duration;

use super::outbox::PendingOp;
use super::requests::{Request, RequestId};
use super::tickets::{TicketFlag, TicketKey, TicketTable};
use super::timers::Timer;
use super::{Context, HashMap};
use crate::{AdmissionRule, MonotonicTime, Name};

/// The maximum time by which lingering delays a request, relative to those of other clients.
const MAX_LINGER: Duration = Duration::from_micros(800);

/// Invariants:
/// - Only the client's newest ticket for a name accepts members, and only while it is unsent. So
///   coalescing never reorders requests.
/// - A lingering group is not in the outbox, and has a `Timer::Linger`.
/// - `ticket_count` is the number of the name's tickets with `TicketFlag::Contended`, and is at
///   least 1.
#[derive(Default)]
pub struct Coalescer {
    /// The group of each name that is in the outbox and accepts members. It may have been removed.
    open_groups: HashMap<Name, TicketKey>,
    contention: HashMap<Name, ContentionState>,
}

/// The client's groups for a name that more than one request needs.
#[derive(Default)]
struct ContentionState {
    ticket_count: u32,
    /// The lingering group, and the time of its timer.
    lingering: Option<(TicketKey, MonotonicTime)>,
}

impl Coalescer {
    /// Whether `request` may share a ticket. A member must hold nothing while it waits, and must
    /// need no state of its own in the store.
    pub fn accepts<H>(request: &Request<H>) -> bool {
        let [lock] = request.locks() else {
            return false;
        };
        request.parent().is_none()
            && request.fixed_lease().is_none()
            && matches!(
                lock.rule(),
                AdmissionRule::EXCLUSIVE | AdmissionRule::SHARED
            )
    }

    /// Adds `id` to the open group of its name if the mode and label match, or starts a new group.
    pub fn enqueue<H>(&mut self, id: RequestId, context: &mut Context<'_, H>) {
        let request = &context.requests[id];
        let lock = &request.locks()[0];
        let lingering = self.contention.get(&lock.name).and_then(|it| it.lingering);
        let lingering = lingering.map(|(key, _)| key);
        if let Some(key) = lingering.or_else(|| self.open_groups.get(&lock.name).copied())
            && let Some(group) = context.tickets.get_mut(key)
            && group.rule() == lock.rule()
            && context.requests[group.first_member()].label() == request.label()
        {
            group.add_member(id);
            context.requests[id].lock_mut(0).ticket = Some(key);
            return;
        }
        let (name, rule) = (lock.name.clone(), lock.rule());
        self.stop_lingering(&name, context);
        let lock = context.requests[id].lock_mut(0);
        let key = context.tickets.insert(id, 0, lock);
        match self.contention.get_mut(&name) {
            // Readers do not linger, because the store may grant them immediately.
            Some(contention) if rule == AdmissionRule::EXCLUSIVE => {
                let deadline = context.timers.now() + MAX_LINGER;
                contention.lingering = Some((key, deadline));
                context.timers.schedule(deadline, Timer::Linger(key));
                self.open_groups.remove(&name);
            }
            _ => {
                self.open_groups.insert(name, key);
                context.outbox.push(PendingOp::EnqueueGroup(key));
            }
        }
    }

    /// Stops the group of `name` from accepting members, which would overtake a newer ticket.
    pub fn close_group<H>(&mut self, name: &Name, context: &mut Context<'_, H>) {
        self.stop_lingering(name, context);
        self.open_groups.remove(name);
    }

    /// Stops the groups in the outbox from accepting members. Lingering groups stay open.
    pub fn close_queued_groups(&mut self) {
        self.open_groups.clear();
    }

    /// Moves the lingering group of `name`, if there is one, to the outbox.
    pub fn stop_lingering<H>(&mut self, name: &Name, context: &mut Context<'_, H>) {
        let contention = self.contention.get_mut(name);
        let Some((key, deadline)) = contention.and_then(|it| it.lingering.take()) else {
            return;
        };
        context.timers.cancel(deadline, Timer::Linger(key));
        if context.tickets.contains(key) {
            self.mark_contended(key, context.tickets);
            self.open_groups.insert(name.clone(), key);
            context.outbox.push(PendingOp::EnqueueGroup(key));
        }
    }

    /// Makes later writers of the ticket's name linger, until the ticket is removed.
    pub fn mark_contended(&mut self, key: TicketKey, tickets: &mut TicketTable) {
        let ticket = &mut tickets[key];
        if ticket.set_flag(TicketFlag::Contended) {
            let contention = self.contention.entry(ticket.name().clone()).or_default();
            contention.ticket_count += 1;
        }
    }

    /// Records the removal of a ticket for `name` that had `TicketFlag::Contended`.
    pub fn on_contended_ticket_removed<H>(&mut self, name: &Name, context: &mut Context<'_, H>) {
        if self.contention[name].ticket_count == 1 {
            self.stop_lingering(name, context);
        }
        let contention = self.contention.get_mut(name);
        let contention = contention.expect("a contended ticket has a contention state");
        contention.ticket_count -= 1;
        if contention.ticket_count == 0 {
            self.contention.remove(name);
        }
    }

    pub fn clear(&mut self) {
        self.open_groups.clear();
        self.contention.clear();
    }
}
