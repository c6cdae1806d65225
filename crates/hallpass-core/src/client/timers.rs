//! The client's clock and timers.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::RequestId;
use super::tickets::TicketKey;
use crate::MonotonicTime;

/// The maximum time by which a lost grant notification delays a waiter.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Keeps a poll from arriving just before a blocking ticket's lease expires.
const POLL_SLACK: Duration = Duration::from_millis(2);
/// Bounds the cost of cancelling a timer in the middle of `Timers::latest`.
const MAX_LATEST_TIMERS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A pending request times out, or a hold ends.
    Deadline(RequestId),
    /// A blocked request checks for a deadlock.
    DeadlockCheck(RequestId),
    /// A coalesced group stops lingering (waiting for more members), and moves to the outbox.
    Linger(TicketKey),
}

/// Invariants:
/// - `now` never decreases.
/// - No timer is scheduled at `NEVER`.
/// - Each scheduled timer is in `latest` or in `others`, and `latest` is sorted.
pub struct Timers {
    now: MonotonicTime,
    /// Most timeouts have the same length and are cancelled in order, which a deque handles in
    /// constant time.
    latest: VecDeque<(MonotonicTime, Timer)>,
    others: BTreeSet<(MonotonicTime, Timer)>,
    /// When the waiting tickets are polled next. One timer serves all of them.
    next_poll: MonotonicTime,
}

impl Timers {
    pub fn new() -> Self {
        Self {
            now: MonotonicTime::default(),
            latest: VecDeque::new(),
            others: BTreeSet::new(),
            next_poll: MonotonicTime::NEVER,
        }
    }

    #[inline]
    pub fn now(&self) -> MonotonicTime {
        self.now
    }

    #[inline]
    pub fn advance_to(&mut self, now: MonotonicTime) {
        self.now = self.now.max(now);
    }

    /// Does nothing if `time` is `NEVER`. `timer` must not be scheduled for `time` already.
    #[inline]
    pub fn schedule(&mut self, time: MonotonicTime, timer: Timer) {
        if time != MonotonicTime::NEVER {
            self.insert((time, timer));
        }
    }

    fn insert(&mut self, entry: (MonotonicTime, Timer)) {
        if self.latest.back().is_some_and(|last| *last > entry) {
            self.others.insert(entry);
            return;
        }
        if self.latest.len() == MAX_LATEST_TIMERS {
            self.others.extend(self.latest.pop_front());
        }
        self.latest.push_back(entry);
    }

    /// Cancels the `timer` that was scheduled for `time`, unless it has fired.
    #[inline]
    pub fn cancel(&mut self, time: MonotonicTime, timer: Timer) {
        if time != MonotonicTime::NEVER {
            self.remove((time, timer));
        }
    }

    fn remove(&mut self, entry: (MonotonicTime, Timer)) {
        if self.latest.pop_front_if(|first| *first == entry).is_none() {
            match self.latest.binary_search(&entry) {
                Ok(index) => _ = self.latest.remove(index),
                Err(_) => _ = self.others.remove(&entry),
            }
        }
    }

    pub fn retain(&mut self, predicate: impl Fn(Timer) -> bool) {
        self.latest.retain(|(_, timer)| predicate(*timer));
        self.others.retain(|(_, timer)| predicate(*timer));
    }

    /// Removes and returns the earliest timer, if it has expired.
    pub fn pop_expired(&mut self) -> Option<(MonotonicTime, Timer)> {
        let earliest = self
            .latest
            .front()
            .into_iter()
            .chain(self.others.first())
            .min();
        let earliest = *earliest.filter(|(time, _)| *time <= self.now)?;
        self.remove(earliest);
        Some(earliest)
    }

    /// The time of the earliest timer or poll.
    #[inline]
    pub fn next_expiry(&self) -> MonotonicTime {
        let first = self.latest.front();
        let expiry = first.map_or(self.next_poll, |(time, _)| self.next_poll.min(*time));
        match self.others.is_empty() {
            true => expiry,
            false => (self.others.first()).map_or(expiry, |(time, _)| expiry.min(*time)),
        }
    }

    /// Schedules a poll just after `blocker_expires_in` has elapsed, or within `POLL_INTERVAL`.
    pub fn schedule_poll(&mut self, blocker_expires_in: Duration) {
        let delay = blocker_expires_in
            .saturating_add(POLL_SLACK)
            .min(POLL_INTERVAL);
        self.next_poll = self.next_poll.min(self.now + delay);
    }

    #[inline]
    pub fn is_poll_due(&self) -> bool {
        self.next_poll <= self.now
    }

    /// Records a poll, and schedules the next one if there are waiting tickets.
    pub fn finish_poll(&mut self, has_waiting_tickets: bool) {
        self.next_poll = match has_waiting_tickets {
            true => self.now + POLL_INTERVAL,
            false => MonotonicTime::NEVER,
        };
    }
}

#[cfg(test)]
mod tests {
    use slotmap::KeyData;

    use super::*;

    #[test]
    fn timers_fire_in_order_unless_they_are_cancelled() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut timers, mut expected) = (Timers::new(), BTreeSet::new());
        for index in 0..4 * MAX_LATEST_TIMERS as u64 {
            let time = MonotonicTime(index + if rng.u8(..4) == 0 { 0 } else { 100 });
            let timer = Timer::Deadline(KeyData::from_ffi(index).into());
            timers.schedule(time, timer);
            expected.insert((time, timer));
            if rng.u8(..4) == 0 {
                let (time, timer) = *rng.choice(&expected).unwrap();
                timers.cancel(time, timer);
                expected.remove(&(time, timer));
            }
        }
        assert_eq!(timers.next_expiry(), expected.first().unwrap().0);
        timers.advance_to(MonotonicTime::NEVER);
        assert!(std::iter::from_fn(|| timers.pop_expired()).eq(expected));
    }
}
