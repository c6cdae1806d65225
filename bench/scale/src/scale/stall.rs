//! The client's heap while Redis is frozen and requests keep arriving.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hallpass::{Held, Locks};
use hallpass_test_support::RedisServer;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{sleep, timeout};

use crate::HEAP;
use crate::report::{Row, format_number};

const CALLERS_PER_PATTERN: usize = 32;
const GUARDS: usize = 1000;
const SHORT_TIMEOUT: Duration = Duration::from_millis(1);
const STALL_SECONDS: usize = 20;
/// The seconds to compare. The guards are gone before the first, as freeing them could hide a leak.
const SPANS: [(&str, usize, usize); 2] = [("lease still valid", 2, 5), ("lease lost", 10, 19)];

#[derive(Clone, Copy)]
enum CallPattern {
    Wait,
    TimeOut,
    Cancel,
    CancelSeveral,
    CancelNested,
    CancelTry,
    CancelHolders,
    ReenterAndDrop,
}

const CALL_PATTERNS: [CallPattern; 8] = [
    CallPattern::Wait,
    CallPattern::TimeOut,
    CallPattern::Cancel,
    CallPattern::CancelSeveral,
    CallPattern::CancelNested,
    CallPattern::CancelTry,
    CallPattern::CancelHolders,
    CallPattern::ReenterAndDrop,
];

impl CallPattern {
    /// Nearly all of these fail, and only the memory that they retain is measured.
    async fn send_request(self, locks: &Locks, parent: &Held, name: &str) {
        let request = || locks.lock(name).wait_forever();
        match self {
            Self::Wait => drop(locks.lock(name).await),
            Self::TimeOut => drop(locks.lock(name).wait(SHORT_TIMEOUT).await),
            Self::Cancel => drop(timeout(SHORT_TIMEOUT, request()).await),
            Self::CancelSeveral => {
                drop(timeout(SHORT_TIMEOUT, request().and_read("catalog")).await)
            }
            Self::CancelNested => drop(timeout(SHORT_TIMEOUT, parent.lock(name)).await),
            Self::CancelTry => drop(timeout(SHORT_TIMEOUT, locks.lock(name).try_acquire()).await),
            Self::CancelHolders => drop(timeout(SHORT_TIMEOUT, locks.holders(name)).await),
            Self::ReenterAndDrop => drop(parent.lock("parent").await),
        }
    }
}

pub async fn measure_heap() -> Result<Vec<Row>> {
    let server = RedisServer::start();
    let locks = Locks::connect(server.url()).await?;
    let parent = locks.lock("parent").await?;
    let mut guards = Vec::new();
    for number in 0..GUARDS {
        guards.push(locks.lock(format!("held:{number}")).await?);
    }
    let before = HEAP.allocated() as f64;

    server.freeze();
    let request_count = Arc::new(AtomicU64::new(0));
    let mut callers = JoinSet::new();
    for pattern in CALL_PATTERNS.repeat(CALLERS_PER_PATTERN) {
        let (locks, parent, request_count) =
            (locks.clone(), parent.held().clone(), request_count.clone());
        callers.spawn(async move {
            loop {
                let name = format!("order:{}", request_count.fetch_add(1, Relaxed));
                pattern.send_request(&locks, &parent, &name).await;
                yield_now().await;
            }
        });
    }
    let start = Instant::now();
    let mut seconds = Vec::with_capacity(STALL_SECONDS);
    for second in 1..=STALL_SECONDS {
        let mut peak = 0;
        while start.elapsed().as_secs() < second as u64 {
            guards.truncate(guards.len().saturating_sub(GUARDS / 20));
            peak = peak.max(HEAP.allocated());
            sleep(Duration::from_millis(5)).await;
        }
        seconds.push((peak as f64, request_count.load(Relaxed) as f64));
    }
    ensure!(callers.try_join_next().is_none(), "a caller panicked");
    callers.shutdown().await;
    drop(parent);
    server.thaw();
    let recovered = locks.lock("afterwards").wait(Duration::from_secs(30));
    recovered.await?.release().await?;
    locks.close().await?;

    let mut rows = Vec::new();
    for (span, from, to) in SPANS {
        let (growth, requests) = (
            seconds[to].0 - seconds[from].0,
            seconds[to].1 - seconds[from].1,
        );
        let value = format!(
            "{} bytes in {} requests",
            format_number(growth),
            format_number(requests)
        );
        let row = Row::new(format!("Stalled store, {span}: heap growth"), value);
        rows.push(row.target("under 1 byte a request", growth < requests));
    }
    let peak = seconds.iter().map(|(peak, _)| *peak).fold(before, f64::max);
    let value = format!("{} bytes", format_number(peak - before));
    rows.push(Row::new("Stalled store: peak heap above the start", value));
    Ok(rows)
}
