//! Requests are served in the order of their arrival.

use std::sync::{Arc, Mutex};

use futures_util::future::try_join_all;
use hallpass::Locks;
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

/// Enqueues one waiter for each of `clients`, releases the lock when `pause` completes, and asserts
/// that the waiters are granted in order.
async fn assert_served_in_order(holder: &Locks, clients: &[&Locks], pause: impl Future) {
    let guard = holder.lock("a").await.unwrap();
    let served = Arc::new(Mutex::new(Vec::new()));
    let mut waiters = Vec::new();
    for (index, locks) in clients.iter().enumerate() {
        let (request, served) = (locks.lock("a").wait_forever(), served.clone());
        let waiter = async move {
            let _guard = request.await.unwrap();
            served.lock().unwrap().push(index);
        };
        waiters.push(enqueue(locks, waiter).await);
    }
    pause.await;
    assert_eq!(*served.lock().unwrap(), [0; 0]);
    drop(guard);
    with_timeout(try_join_all(waiters)).await.unwrap();
    assert_eq!(*served.lock().unwrap(), Vec::from_iter(0..clients.len()));
}

pub(crate) async fn waiters_of_one_client_are_served_in_order(context: &TestContext) {
    let locks = context.client().await;
    assert_served_in_order(&locks, &[&locks; 12], async {}).await;
}

pub(crate) async fn waiters_of_several_clients_are_served_in_order(context: &TestContext) {
    let [a, b, c] = &context.clients().await;
    assert_served_in_order(a, &[b, a, a, c, b, b, a, c, c, b, a], async {}).await;
}

pub(crate) async fn waiters_keep_their_positions_for_several_leases(context: &TestContext) {
    let [a, b, c] = &context.clients().await;
    let pause = async { sleep(3 * LEASE).await };
    assert_served_in_order(a, &[c, b, a, c, b], pause).await;
}

pub(crate) async fn a_reader_does_not_overtake_a_waiting_writer(context: &TestContext) {
    let [readers, writers] = context.clients().await;
    let first = readers.read("a").await.unwrap();
    let writer = enqueue(&writers, writers.lock("a")).await;
    assert_matches!(readers.read("a").try_acquire().await, Ok(None));
    let late = enqueue(&readers, readers.read("a")).await;

    drop(first);
    let writer = expect_grant(writer).await;
    sleep(SHORT_DELAY).await;
    assert!(!late.is_finished());
    let token = writer.token();
    drop(writer);
    assert!(expect_grant(late).await.token() > token);
}

pub(crate) async fn consecutive_readers_are_granted_together(context: &TestContext) {
    let [one, two] = context.clients().await;
    let writer = one.lock("a").await.unwrap();
    let mut waiters = Vec::new();
    for locks in [&one, &two, &one, &two] {
        waiters.push(enqueue(locks, locks.read("a")).await);
    }
    drop(writer);
    let readers = with_timeout(try_join_all(waiters)).await.unwrap();
    assert!(readers.iter().all(|read| read.as_ref().unwrap().is_held()));
}

/// Asserts that `other_client` acquires the name five times while eight tasks keep it contended.
async fn assert_not_starved(other_client: &Locks, request: impl Fn() -> hallpass::Request) {
    let contenders = futures_util::future::join_all((0..8).map(async |_| {
        loop {
            let _guard = request().wait_forever().await.unwrap();
            sleep(SHORT_DELAY / 20).await;
        }
    }));
    let acquisitions = async {
        for _ in 0..5 {
            sleep(SHORT_DELAY / 4).await;
            assert_freed(other_client, "a").await;
        }
    };
    tokio::select! {
        _ = contenders => unreachable!("the contenders loop forever"),
        () = acquisitions => {}
    }
}

pub(crate) async fn a_stream_of_readers_does_not_starve_a_writer(context: &TestContext) {
    let [readers, writer] = context.clients().await;
    assert_not_starved(&writer, || readers.read("a")).await;
    assert_not_starved(&readers, || readers.read("a")).await;
}

pub(crate) async fn a_busy_client_does_not_starve_another(context: &TestContext) {
    let [busy, other] = context.clients().await;
    assert_not_starved(&other, || busy.lock("a")).await;
}

pub(crate) async fn a_cancelled_writer_unblocks_the_readers_behind_it(context: &TestContext) {
    let [readers, writers] = context.clients().await;
    let first = readers.read("a").await.unwrap();
    let writer = enqueue(&writers, writers.lock("a")).await;
    let second = enqueue(&readers, readers.read("a")).await;
    writer.abort();
    assert!(expect_grant(second).await.is_held() && first.is_held());
}
