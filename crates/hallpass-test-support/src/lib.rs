//! Temporary servers and fault-injecting proxies for tests.
//!
//! Every function blocks, and panics on failure. Servers and proxies run in their own processes or
//! threads, so they work under any runtime, and a missing server fails the test.

mod account;
mod certificates;
mod etcd;
mod history;
mod idle_proxy;
mod manual;
mod minimal_acl;
mod pgbouncer;
mod port;
mod postgres_server;
mod proxy;
mod redis_server;
mod replicated_redis;

use std::time::{Duration, Instant};

pub use certificates::Certificates;
pub use etcd::{EtcdCluster, EtcdClusterBuilder};
pub use hallpass_conformance::support::{Process, TEST_TIMEOUT};
pub use history::{History, Hold, Violation, ViolationKind};
pub use idle_proxy::IdleProxy;
pub use manual::list_samples;
pub use minimal_acl::minimal_acl;
pub use pgbouncer::PgBouncer;
pub use port::ReservedPort;
pub use postgres_server::PostgresServer;
pub use proxy::Proxy;
pub use redis_server::{RedisServer, RedisServerBuilder};
pub use replicated_redis::{ReplicatedRedis, ReplicatedRedisBuilder, Topology};

/// Blocks until `condition` is true, and panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < TEST_TIMEOUT,
            "timed out after {TEST_TIMEOUT:?} waiting until {description}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}
