//! `memory:` follows tokio's paused clock, so long waits take no real time.

use std::time::Duration;

use hallpass::{Error, Locks, Loss};
use tokio::time::{Instant, sleep};

use crate::support::assert_busy;

const HOUR: Duration = Duration::from_secs(3600);

async fn connect_memory() -> Locks {
    Locks::connect("memory:").await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_thirty_seconds_by_default() {
    let (holder, other_client) = (connect_memory().await, connect_memory().await);
    let _guard = holder.lock("a").await.unwrap();
    let start = Instant::now();
    assert_matches!(other_client.lock("a").await, Err(Error::Timeout(_)));
    assert_eq!(start.elapsed().as_secs(), 30);
}

#[tokio::test(start_paused = true)]
async fn wait_forever_has_no_timeout() {
    let (holder, other_client) = (connect_memory().await, connect_memory().await);
    let guard = holder.lock("a").await.unwrap();
    let start = Instant::now();
    tokio::spawn(async move {
        sleep(HOUR).await;
        guard.release().await.unwrap();
    });
    let _next = other_client.lock("a").wait_forever().await.unwrap();
    assert_eq!(start.elapsed().as_secs(), HOUR.as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_hold_survives_a_jump_of_the_clock() {
    let (holder, other_client) = (connect_memory().await, connect_memory().await);
    let guard = holder.lock("a").await.unwrap();
    tokio::time::advance(HOUR).await;
    assert!(guard.is_held());
    assert_busy(&other_client, "a").await;
}

#[tokio::test(start_paused = true)]
async fn a_fixed_lease_ends_on_the_paused_clock() {
    let (holder, other_client) = (connect_memory().await, connect_memory().await);
    let start = Instant::now();
    let guard = holder.lock("a").fixed_lease(HOUR).await.unwrap();
    assert_matches!(guard.lost().await, Loss::FixedLeaseEnded);
    let lost = start.elapsed();
    assert!(HOUR * 99 / 100 < lost && lost < HOUR, "{lost:?}");

    let _next = other_client.lock("a").wait_forever().await.unwrap();
    assert!(start.elapsed() >= lost + holder.grace());
    assert!(start.elapsed() < HOUR + Duration::from_secs(1));
}

#[test]
fn each_runtime_has_a_store_of_its_own() {
    let runtimes = [(); 2].map(|()| tokio::runtime::Runtime::new().unwrap());
    let guards = runtimes.each_ref().map(|runtime| {
        runtime.block_on(async {
            connect_memory()
                .await
                .lock("a")
                .try_acquire()
                .await
                .unwrap()
        })
    });
    assert!(guards.iter().all(Option::is_some));
}
