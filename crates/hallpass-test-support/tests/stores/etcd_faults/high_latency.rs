//! A client whose round trip is longer than the time between the writes of others.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::try_join_all;
use hallpass::Locks;
use hallpass_test_support::{EtcdCluster, Proxy};

use super::{PREFIX, TestContext};
use crate::support::*;

const LATENCY: Duration = Duration::from_millis(50);

fn list_reservations(context: &TestContext) -> Vec<String> {
    context.etcd.list_keys(&format!("{PREFIX}reservations/"))
}

/// Runs `work` while two readers continuously modify the queue of `a`.
async fn run_with_concurrent_readers(locks: &Locks, work: impl Future<Output = ()>) {
    let done = Arc::new(AtomicBool::new(false));
    let readers = [(); 2].map(|()| {
        let (locks, done) = (locks.clone(), done.clone());
        tokio::spawn(async move {
            while !done.load(Relaxed) {
                locks.read("a").await.unwrap().release().await.unwrap();
            }
        })
    });
    work.await;
    done.store(true, Relaxed);
    with_timeout(try_join_all(readers)).await.unwrap();
}

#[tokio::test]
async fn a_high_latency_client_acquires_and_releases_while_the_queue_keeps_changing() {
    let context = TestContext::with_default_lease().await;
    // This hold keeps the queue's key in existence, so the high-latency client reads a new version
    // on every attempt.
    let kept = context.other_client.read("a").await.unwrap();
    context.proxy.delay_requests(LATENCY);
    run_with_concurrent_readers(&context.other_client, async {
        let reading = with_timeout(context.client.read("a")).await.unwrap();
        with_timeout(reading.release()).await.unwrap();
        kept.release().await.unwrap();
        let writing = with_timeout(context.client.lock("a")).await.unwrap();
        with_timeout(writing.release()).await.unwrap();
    })
    .await;
    assert_eq!(list_reservations(&context), [""; 0]);
}

/// `etcdctl` blocks its thread, so the readers need another.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_reservation_of_a_disconnected_client_does_not_block_the_queue() {
    let context = TestContext::with_default_lease().await;
    let _kept = context.other_client.read("a").await.unwrap();
    context.proxy.delay_replies(4 * LATENCY);
    run_with_concurrent_readers(&context.other_client, async {
        tokio::select! {
            _ = async { loop { drop(context.client.read("a").wait_forever().await) } } => {}
            () = wait_until(async || !list_reservations(&context).is_empty()) => {
                context.proxy.reject_connections();
            }
        }
    })
    .await;
    context
        .other_client
        .read("a")
        .await
        .unwrap()
        .release()
        .await
        .unwrap();
    assert_eq!(list_reservations(&context), [""; 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_client_starves_with_mixed_latencies() {
    let etcd = EtcdCluster::start();
    Locks::connect(etcd.url()).await.unwrap();
    let _cpu = reserve_cpu().await;
    let proxy = Proxy::start(etcd.port(0));
    proxy.delay_requests(LATENCY);
    let urls = [etcd.url(), format!("etcd://127.0.0.1:{}", proxy.port())];
    let tokens = Mutex::new(Vec::new());
    let lock_repeatedly = async |url| {
        let locks = Locks::connect(url).await?;
        for _ in 0..5 {
            let guard = locks.lock("a").await?;
            tokens.lock().unwrap().push(guard.token());
            guard.release().await?;
        }
        locks.close().await
    };
    let clients = urls.iter().cycle().take(12).map(lock_repeatedly);
    try_join_all(clients).await.unwrap();
    assert!(tokens.lock().unwrap().is_sorted_by(|a, b| a < b));
    assert_eq!(etcd.list_keys(&format!("{PREFIX}reservations/")), [""; 0]);
}
