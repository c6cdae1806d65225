//! Which of a client's two senders is active.

use std::task::Waker;

use super::TaskGroup;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    /// Runs on the caller's runtime, so a request needs no switch between threads.
    #[default]
    Primary,
    /// Runs on the timer thread while the caller's runtime is stalled.
    Standby,
}

impl Role {
    pub fn task_group(self) -> TaskGroup {
        match self {
            Self::Primary => TaskGroup::Caller,
            Self::Standby => TaskGroup::Timers,
        }
    }
}

/// Invariants: only the active sender takes batches. The standby sender stays active until it has
/// completed a call and has none in flight, so every takeover makes progress.
#[derive(Default)]
pub(super) struct SenderRoles {
    active: Role,
    /// Incremented when the lease, the connection or the active sender changes. Responses from an
    /// older generation are discarded.
    generation: u64,
    /// The waker of each sender that waits for work, indexed by role.
    idle_wakers: [Option<Waker>; 2],
    /// Whether the caller's runtime has run since the standby sender took over.
    is_handback_requested: bool,
    /// Whether a call has succeeded or failed since the last change of role.
    has_completed_call: bool,
    /// The number of calls that have succeeded or failed.
    completed_call_count: u64,
    /// Whether the standby monitor sleeps until there is work.
    is_monitor_idle: bool,
}

impl SenderRoles {
    pub fn active(&self) -> Role {
        self.active
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn increment_generation(&mut self) {
        self.generation += 1;
    }

    pub fn activate(&mut self, role: Role) {
        self.active = role;
        (self.is_handback_requested, self.has_completed_call) = (false, false);
    }

    pub fn request_handback(&mut self) {
        self.is_handback_requested = self.active == Role::Standby;
    }

    pub fn record_completed_call(&mut self) {
        self.has_completed_call = true;
        self.completed_call_count += 1;
    }

    pub fn completed_call_count(&self) -> u64 {
        self.completed_call_count
    }

    #[inline]
    pub fn is_handback_requested(&self) -> bool {
        self.is_handback_requested
    }

    /// Whether the standby sender only waits for its calls in flight.
    pub fn is_handing_back(&self) -> bool {
        self.is_handback_requested && self.has_completed_call
    }

    pub fn may_send(&self, role: Role) -> bool {
        self.active == role && !self.is_handing_back()
    }

    pub fn set_idle_waker(&mut self, role: Role, waker: &Waker) {
        match &mut self.idle_wakers[role as usize] {
            Some(registered) => registered.clone_from(waker),
            unset => *unset = Some(waker.clone()),
        }
    }

    pub fn clear_idle_waker(&mut self, role: Role) {
        self.idle_wakers[role as usize] = None;
    }

    /// Whether new work would have to wake the active sender or the standby monitor.
    #[inline]
    pub fn has_idle_task(&self) -> bool {
        self.is_monitor_idle || self.idle_wakers[self.active as usize].is_some()
    }

    pub fn take_active_waker(&mut self) -> Option<Waker> {
        let may_send = !self.is_handing_back();
        self.idle_wakers[self.active as usize].take_if(|_| may_send)
    }

    #[inline]
    pub fn is_monitor_idle(&self) -> bool {
        self.is_monitor_idle
    }

    pub fn set_monitor_idle(&mut self, is_idle: bool) {
        self.is_monitor_idle = is_idle;
    }
}
