//! What a change of state leaves to be done after the state is unlocked.

use std::task::Waker;

use smallvec::SmallVec;

use crate::driver::{Driver, catch_panic};

/// Work that may run user code, such as waking the waiters of a lease or logging.
pub(super) type DeferredCall = Box<dyn FnOnce(&Driver) + Send>;

#[derive(Default)]
pub(in crate::driver) struct WakeList {
    pub(super) wakers: SmallVec<Waker, 8>,
    pub(super) deferred_calls: Vec<DeferredCall>,
    pub(super) wakes_timers: bool,
    pub(super) wakes_monitor: bool,
}

impl WakeList {
    #[inline]
    pub fn wake_all(&mut self, driver: &Driver) {
        if !self.deferred_calls.is_empty() {
            self.run_deferred_calls(driver);
        }
        if !self.wakers.is_empty() {
            (self.wakers.drain(..)).for_each(|waker| catch_panic(|| waker.wake()));
        }
        if self.wakes_timers {
            driver.signals.timer_changed.notify_one();
        }
        if self.wakes_monitor {
            driver.signals.standby_changed.notify_one();
        }
    }

    #[cold]
    fn run_deferred_calls(&mut self, driver: &Driver) {
        (self.deferred_calls.drain(..)).for_each(|call| catch_panic(|| call(driver)));
    }
}
