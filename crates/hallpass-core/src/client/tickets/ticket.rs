//! The client's record of one ticket.

use std::collections::VecDeque;

use crate::client::RequestId;
use crate::protocol::Key;
use crate::{AdmissionRule, Name};

/// An entry in a store queue or a nested queue, or a wait-for edge. Its *members* are the requests
/// that it represents. Only a coalesced group has more than one.
///
/// Invariants:
/// - `first_member` is in the request table, and `member_count` is at least 1.
/// - `token` is meaningful only in the `Granted` state.
pub struct Ticket {
    pub(super) name: Name,
    /// The admission rule of one member.
    pub(super) rule: AdmissionRule,
    /// The index of the lock that it represents, in each member.
    pub(super) lock_index: u32,
    pub(super) member_count: u32,
    pub(super) first_member: RequestId,
    /// The members after `first_member`. Those that have ended are removed lazily.
    #[expect(clippy::box_collection, reason = "most tickets have one member")]
    pub(super) other_members: Option<Box<VecDeque<RequestId>>>,
    /// Orders the client's tickets in a wait queue. Negative if it is enqueued at the head.
    pub(super) order: i64,
    /// The token of `first_member`.
    pub(super) token: u64,
    pub(super) state: TicketState,
    pub(super) flags: TicketFlags,
}

/// `resent` records that the ticket was in more than one `Enqueue` or `TryGrant`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TicketState {
    /// A store ticket that the store does not have.
    Unsent,
    /// A store ticket that the store may have, and that is not known to be granted.
    Sent { resent: bool },
    /// A store ticket that the store reported as granted.
    Granted { resent: bool },
    /// In the wait queue of a nested queue.
    NestedWaiting,
    /// In the granted set of a nested queue.
    NestedGranted,
    /// A wait-for edge that the store does not have.
    UnsentEdge,
    /// A wait-for edge that the store may have.
    SentEdge,
}

/// Records that another component refers to a ticket, which saves that component a lookup table.
#[derive(Clone, Copy)]
pub enum TicketFlag {
    /// The coalescer counts it in its name's contention state.
    Contended = 1,
    /// The outbox has an unsent `Update` for it.
    UpdateQueued = 2,
    /// The outbox has an unsent `Poll` for it.
    PollQueued = 4,
}

/// A set of [`TicketFlag`]s.
#[derive(Clone, Copy, Default)]
pub(super) struct TicketFlags(u8);

impl Ticket {
    pub(super) fn new(
        name: Name,
        rule: AdmissionRule,
        member: RequestId,
        state: TicketState,
    ) -> Self {
        Self {
            name,
            rule,
            lock_index: 0,
            member_count: 1,
            first_member: member,
            other_members: None,
            order: 0,
            token: 0,
            state,
            flags: TicketFlags::default(),
        }
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    /// The store queue that it belongs to.
    pub fn store_key(&self) -> Key {
        match self.is_edge() {
            true => Key::WaitForEdges(self.name.clone()),
            false => Key::Lock(self.name.clone()),
        }
    }

    pub fn rule(&self) -> AdmissionRule {
        self.rule
    }

    /// The admission rule of all its members together.
    pub fn group_rule(&self) -> AdmissionRule {
        self.rule.for_group(self.member_count)
    }

    pub fn downgrade(&mut self) {
        self.rule = AdmissionRule::SHARED;
    }

    pub fn lock_index(&self) -> usize {
        self.lock_index as usize
    }

    pub fn order(&self) -> i64 {
        self.order
    }

    pub fn is_at_head(&self) -> bool {
        self.order < 0
    }

    pub fn token(&self) -> u64 {
        self.token
    }

    pub fn set_token(&mut self, token: u64) {
        self.token = token;
    }

    pub fn member_count(&self) -> u32 {
        self.member_count
    }

    pub fn first_member(&self) -> RequestId {
        self.first_member
    }

    /// Returns the members in order. It may include requests that are no longer members.
    pub fn members(&self) -> impl Iterator<Item = RequestId> {
        let others = self.other_members.iter().flat_map(|it| it.iter().copied());
        std::iter::once(self.first_member).chain(others)
    }

    pub fn add_member(&mut self, id: RequestId) {
        self.member_count += 1;
        self.other_members.get_or_insert_default().push_back(id);
    }

    pub fn is_edge(&self) -> bool {
        matches!(self.state, TicketState::UnsentEdge | TicketState::SentEdge)
    }

    pub fn is_granted(&self) -> bool {
        use TicketState::{Granted, NestedGranted};
        matches!(self.state, Granted { .. } | NestedGranted)
    }

    /// The readers of a group hold together, and its writers one at a time.
    pub fn is_granted_to(&self, member: RequestId) -> bool {
        self.is_granted() && (self.first_member == member || self.rule == AdmissionRule::SHARED)
    }

    /// Whether the store may have it, so that removing it needs a `Remove`.
    pub fn is_sent(&self) -> bool {
        use TicketState::{Granted, Sent, SentEdge};
        matches!(self.state, Sent { .. } | Granted { .. } | SentEdge)
    }

    pub(super) fn was_resent(&self) -> bool {
        use TicketState::{Granted, Sent};
        matches!(self.state, Sent { resent: true } | Granted { resent: true })
    }

    /// Records that a batch carries it to the store.
    pub fn mark_sent(&mut self) {
        use TicketState::*;
        self.state = match self.state {
            Unsent => Sent { resent: false },
            Sent { .. } => Sent { resent: true },
            Granted { .. } => Granted { resent: true },
            UnsentEdge | SentEdge => SentEdge,
            NestedWaiting | NestedGranted => unreachable!("a nested ticket is never sent"),
        };
    }

    /// Records that the store rejected its `TryGrant`, and so does not have it.
    pub fn mark_rejected(&mut self) {
        self.state = TicketState::Unsent;
    }

    /// Returns a granted ticket to its waiting state.
    pub fn clear_grant(&mut self) {
        self.state = match self.state {
            TicketState::Granted { resent } => TicketState::Sent { resent },
            TicketState::NestedGranted => TicketState::NestedWaiting,
            state => state,
        };
    }

    pub fn has_flag(&self, flag: TicketFlag) -> bool {
        self.flags.0 & flag as u8 != 0
    }

    /// Returns whether `flag` was newly set.
    pub fn set_flag(&mut self, flag: TicketFlag) -> bool {
        let is_new = !self.has_flag(flag);
        self.flags.0 |= flag as u8;
        is_new
    }

    pub fn clear_flag(&mut self, flag: TicketFlag) {
        self.flags.0 &= !(flag as u8);
    }
}
