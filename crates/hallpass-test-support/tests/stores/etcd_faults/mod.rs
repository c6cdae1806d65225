//! Faults that are specific to etcd. Each test starts its own member.

mod access;
mod addresses;
mod cleanup;
mod high_latency;
mod history;
mod queue_limit;

use hallpass::Locks;
use hallpass_test_support::{EtcdCluster, Proxy};

use crate::support::*;

/// The key prefix of the default namespace.
const PREFIX: &str = "hallpass/hallpass/";

/// A client behind a proxy, and a second client that connects to the member directly.
struct TestContext {
    etcd: EtcdCluster,
    proxy: Proxy,
    client: Locks,
    other_client: Locks,
}

impl TestContext {
    async fn start() -> Self {
        Self::start_with(str::to_owned).await
    }

    /// For a test that keeps the member busy.
    async fn with_default_lease() -> Self {
        Self::start_with(with_default_lease).await
    }

    async fn start_with(modify_url: fn(&str) -> String) -> Self {
        let etcd = EtcdCluster::start();
        let proxy = Proxy::start(etcd.port(0));
        let other_client = connect(&modify_url(&etcd.url())).await;
        let client = connect(&modify_url(&format!("etcd://127.0.0.1:{}", proxy.port()))).await;
        Self {
            etcd,
            proxy,
            client,
            other_client,
        }
    }
}

async fn assert_handoff(from: &Locks, to: &Locks) {
    let guard = from.lock("a").await.unwrap();
    assert_busy(to, "a").await;
    let waiter = enqueue(to, to.lock("a")).await;
    guard.release().await.unwrap();
    expect_grant(waiter).await.release().await.unwrap();
}

/// Hands a lock off between two new clients, and returns one of them.
async fn assert_handoff_works(url: &str) -> Locks {
    let (one, two) = tokio::join!(connect(url), connect(url));
    assert_handoff(&one, &two).await;
    two.close().await.unwrap();
    one
}

#[track_caller]
fn assert_no_password(output: impl std::fmt::Debug) {
    let output = format!("{output:?}");
    assert!(!output.contains("hunter2"), "{output}");
}
