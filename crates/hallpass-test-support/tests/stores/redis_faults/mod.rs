//! Faults that are specific to Redis. Each test starts its own server.

mod access;
mod bank;
mod best_effort;
mod cleanup;
mod command_counts;
mod damaged_data;
mod data_loss;
mod deployment;
mod discovery;
mod fail_open;
mod false_outages;
mod info_outside_scripts;
mod inspection;
mod memory_limit;
mod messages;
mod outages;
mod replicas;
mod transient_errors;

use hallpass::Locks;
use hallpass_test_support::{Proxy, RedisServer};

use crate::support::connect;

/// The one key of the default namespace.
const KEY: &str = "hallpass:{hallpass}";

/// A client behind a proxy, and a second client that connects to the server directly.
struct TestContext {
    server: RedisServer,
    proxy: Proxy,
    client: Locks,
    other_client: Locks,
}

impl TestContext {
    async fn start() -> Self {
        Self::start_with(|_| {}).await
    }

    async fn start_with(prepare: impl FnOnce(&Proxy)) -> Self {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.port());
        prepare(&proxy);
        let other_client = connect(&server.url()).await;
        let client = connect(&proxy.url()).await;
        Self {
            server,
            proxy,
            client,
            other_client,
        }
    }
}

/// Sets `maxmemory` below the current usage, so the server evicts what its policy allows.
fn set_memory_full(server: &RedisServer) {
    server.run(&["CONFIG", "SET", "maxmemory", "1"]);
}

fn remove_memory_limit(server: &RedisServer) {
    server.run(&["CONFIG", "SET", "maxmemory", "0"]);
}

/// Fills the server until it has evicted a key.
fn evict(server: &RedisServer) {
    set_memory_full(server);
    hallpass_test_support::wait_until("a key is evicted", || {
        server.info::<u64>("evicted_keys") > 0
    });
    remove_memory_limit(server);
}
