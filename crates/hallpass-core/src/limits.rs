//! The documented limits.

use std::time::Duration;

/// The longest name, in bytes of UTF-8.
pub const MAX_NAME_BYTES: usize = 512;
/// The maximum number of names in one request.
pub const MAX_NAMES: usize = 1024;
/// The longest label, in bytes of UTF-8.
pub const MAX_LABEL_BYTES: usize = 256;
/// The maximum permit count of one name.
pub const MAX_PERMITS: u32 = 1_000_000;
/// The shortest lease, fixed or renewed. For a shorter one, the safety margin (5% of the lease)
/// would be less than the scheduler's jitter.
pub const MIN_LEASE: Duration = Duration::from_millis(100);
/// The longest renewed lease.
pub const MAX_LEASE: Duration = Duration::from_secs(60 * 60);
/// The longest fixed lease.
pub const MAX_FIXED_LEASE: Duration = Duration::from_secs(365 * 24 * 60 * 60);
