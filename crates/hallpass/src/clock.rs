//! The clock that leases and timeouts are measured on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hallpass_core::MonotonicTime;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Handle;
use tokio::time::Instant;

/// A lease expires in the store while this machine sleeps, so the clock must count suspend.
#[cfg(any(target_os = "linux", target_os = "android"))]
const CLOCK_WITH_SUSPEND: ClockId = ClockId::Boottime;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
const CLOCK_WITH_SUSPEND: ClockId = ClockId::Monotonic;

/// tokio's timers stop during a suspend, so afterwards they are at most this late.
const MAX_SLEEP: Duration = Duration::from_millis(250);

#[inline]
pub(crate) fn system_now() -> MonotonicTime {
    let time = clock_gettime(CLOCK_WITH_SUSPEND);
    MonotonicTime(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    System,
    /// The time of one runtime, which tests can pause.
    Tokio {
        runtime: Handle,
        origin: Instant,
        latest: Arc<AtomicU64>,
    },
}

impl Clock {
    pub fn of_current_runtime() -> Self {
        Self::Tokio {
            runtime: Handle::current(),
            origin: Instant::now(),
            latest: Arc::default(),
        }
    }

    #[inline]
    pub fn now(&self) -> MonotonicTime {
        match self {
            Self::System => system_now(),
            Self::Tokio {
                runtime,
                origin,
                latest,
            } => {
                let _entered = match Handle::try_current() {
                    Ok(current) if current.id() == runtime.id() => None,
                    // Entering would panic. A reading that is behind fires no timer early.
                    Err(error) if error.is_thread_local_destroyed() => {
                        return MonotonicTime(latest.load(Relaxed));
                    }
                    _ => Some(runtime.enter()),
                };
                let now = MonotonicTime::default() + origin.elapsed();
                MonotonicTime(latest.fetch_max(now.0, Relaxed).max(now.0))
            }
        }
    }

    pub async fn sleep_until(&self, deadline: MonotonicTime) {
        if deadline == MonotonicTime::NEVER {
            return std::future::pending().await;
        }
        while self.now() < deadline {
            let max_sleep = match self {
                Self::System => MAX_SLEEP,
                Self::Tokio { .. } => Duration::MAX,
            };
            tokio::time::sleep(max_sleep.min(deadline - self.now())).await;
        }
    }
}
