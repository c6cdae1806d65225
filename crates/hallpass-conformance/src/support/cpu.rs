//! Limits the CPU-bound tests that run concurrently to two cores.

use tokio::sync::{Semaphore, SemaphorePermit};

const SHARES_PER_CORE: u32 = 12;

static SHARES: Semaphore = Semaphore::const_new(2 * SHARES_PER_CORE as usize);

/// Reserves one core for a CPU-bound scenario, which must use the default lease length.
pub async fn reserve_cpu() -> SemaphorePermit<'static> {
    SHARES.acquire_many(SHARES_PER_CORE).await.unwrap()
}

/// Reserves two thirds of a core, blocking the thread. Call it outside any runtime.
pub fn reserve_cpu_blocking() -> SemaphorePermit<'static> {
    acquire_shares(SHARES_PER_CORE * 2 / 3)
}

/// Reserves one share, which leaves too few for two CPU-bound scenarios. With two of them running,
/// a renewal can take longer than a short lease.
pub fn reserve_idle_cpu() -> SemaphorePermit<'static> {
    acquire_shares(1)
}

fn acquire_shares(shares: u32) -> SemaphorePermit<'static> {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let shares = SHARES.acquire_many(shares);
    runtime.unwrap().block_on(shares).unwrap()
}
