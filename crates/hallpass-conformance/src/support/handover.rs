//! Checks that a hold ends at least one grace period before the next grant.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hallpass::{Guard, Held, Locks, Loss};

use super::with_timeout;

/// Samples `is_held()` on a thread. Scheduling delays can only lengthen the measured interval
/// between the hold and the next grant, so they never fail the check.
pub struct HoldMonitor {
    held: Held,
    grace: Duration,
    last_held: JoinHandle<Instant>,
}

impl HoldMonitor {
    /// Starts sampling `guard`, which must be held by `locks`.
    pub fn start(locks: &Locks, guard: &Guard) -> Self {
        let held = guard.held().clone();
        let mut last_held = Instant::now();
        assert!(held.is_held());
        Self {
            held: held.clone(),
            grace: locks.grace(),
            last_held: thread::spawn(move || {
                loop {
                    let now = Instant::now();
                    if !held.is_held() {
                        return last_held;
                    }
                    last_held = now;
                    thread::sleep(Duration::from_millis(2));
                }
            }),
        }
    }

    /// Asserts that the hold ended a grace period ago, and returns its [`Loss`]. Call it as soon as
    /// `successor` is granted.
    pub async fn assert_replaced_by(self, successor: &Guard) -> Loss {
        let granted = Instant::now();
        assert!(!self.held.is_held(), "two holders at once");
        assert_eq!(self.held.grace_left(), Duration::ZERO);
        assert!(successor.is_held());
        assert!(successor.token() > self.held.token());
        let gap = granted - self.last_held.join().unwrap();
        assert!(
            gap >= self.grace,
            "the next grant came {gap:?} after the hold, within the grace period"
        );
        with_timeout(self.held.lost()).await
    }
}
