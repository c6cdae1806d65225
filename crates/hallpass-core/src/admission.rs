//! Lock compatibility, expressed as numbers so that a store needs no knowledge of modes.

use serde::{Deserialize, Serialize};

use crate::Mode;

/// A weight that is at least as large as every `limit`.
const EXCLUSIVE_WEIGHT: u32 = 1 << 31;
/// The class of exclusive and shared tickets. The class of a permit is its count.
const LOCK_CLASS: u32 = 0;

/// A ticket's contribution to the granted set, and the condition under which it is granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdmissionRule {
    /// Tickets of different classes are never granted together.
    pub class: u32,
    /// What this ticket adds to [`GrantedSet::load`].
    pub weight: u32,
    /// This ticket is granted only while [`GrantedSet::load`] is below this value.
    pub limit: u32,
}

/// The aggregate of one queue's granted tickets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantedSet {
    /// Their common class. It is undefined while `load` is zero.
    pub class: u32,
    /// The sum of their weights.
    pub load: u64,
}

impl AdmissionRule {
    pub(crate) const EXCLUSIVE: Self = Self {
        class: LOCK_CLASS,
        weight: EXCLUSIVE_WEIGHT,
        limit: 1,
    };
    pub(crate) const SHARED: Self = Self {
        class: LOCK_CLASS,
        weight: 1,
        limit: EXCLUSIVE_WEIGHT,
    };
    /// Exclusive, except for the one reader that it is nested in.
    pub(crate) const UPGRADE: Self = Self {
        limit: 2,
        ..Self::EXCLUSIVE
    };

    pub(crate) fn for_mode(mode: Mode) -> Self {
        match mode {
            Mode::Exclusive => Self::EXCLUSIVE,
            Mode::Shared => Self::SHARED,
            Mode::Permit(count) => Self {
                class: count,
                weight: 1,
                limit: count,
            },
        }
    }

    /// The mode that this rule represents.
    pub fn mode(self) -> Mode {
        match (self.class, self.weight) {
            (LOCK_CLASS, EXCLUSIVE_WEIGHT) => Mode::Exclusive,
            (LOCK_CLASS, _) => Mode::Shared,
            (count, _) => Mode::Permit(count),
        }
    }

    /// The rule of a ticket that represents `member_count` requests. Readers hold together, so
    /// their weights add up. Writers hold one at a time.
    pub(crate) fn for_group(self, member_count: u32) -> Self {
        match self.mode() {
            Mode::Shared => Self {
                weight: member_count,
                ..self
            },
            _ => self,
        }
    }

    /// Returns `class` if it and this rule are permits with different counts.
    pub(crate) fn get_conflicting_permit_count(self, class: u32) -> Option<u32> {
        (self.class != LOCK_CLASS && class != LOCK_CLASS && class != self.class).then_some(class)
    }

    /// Whether a ticket with this rule can be added to `granted`.
    pub fn admits(self, granted: GrantedSet) -> bool {
        granted.load == 0 || (granted.class == self.class && granted.load < u64::from(self.limit))
    }
}

impl GrantedSet {
    /// Adds a ticket.
    pub fn add(&mut self, rule: AdmissionRule) {
        self.class = rule.class;
        self.load += u64::from(rule.weight);
    }

    /// Removes a ticket.
    pub fn remove(&mut self, rule: AdmissionRule) {
        self.load = self.load.saturating_sub(u64::from(rule.weight));
    }
}
