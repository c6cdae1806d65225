//! A monotonic clock that all processes share. Like the lease clock, it includes suspended time.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Timers do not advance while the host is suspended, so a sleep is limited to this duration.
pub const MAX_SLEEP: Duration = Duration::from_millis(100);

/// Async-signal-safe.
pub fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let reading = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let reading = clock_gettime(ClockId::Monotonic);
    reading.try_into().unwrap_or_default()
}
