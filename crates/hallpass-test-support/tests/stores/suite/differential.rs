//! The Redis scripts against the queue engine.

use std::time::{Duration, Instant};

use hallpass::Locks;
use hallpass::store::memory::MemoryStore;
use hallpass_conformance::differential::{Config, compare_stores};
use hallpass_test_support::RedisServer;

use crate::support::reserve_cpu;

#[tokio::test]
async fn redis_matches_the_queue_engine() {
    let _cpu_permit = reserve_cpu().await;
    let server = RedisServer::start();
    for seed in 0..8 {
        // `best_effort` skips the quarantine of a new namespace. The queue scripts are the same.
        let url = format!("{}?best_effort=true&namespace=seed{seed}", server.url());
        let redis = Locks::builder(url).store().unwrap();
        let start = Instant::now();
        let engine = MemoryStore::new(move || start.elapsed());
        let config = Config {
            seed,
            step_count: 400,
            max_lease: Duration::from_secs(600),
        };
        compare_stores(&engine, &*redis, config).await;
    }
}
