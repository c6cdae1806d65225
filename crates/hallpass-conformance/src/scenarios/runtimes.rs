//! Guards and clients on any thread, with or without a working runtime.

use std::sync::{Arc, Barrier};
use std::thread;

use axum::extract::State;
use axum::handler::Handler;
use axum::http::StatusCode;
use hallpass::{Guard, Locks};
use tokio::runtime::{Builder, Runtime};

use crate::TestContext;
use crate::support::*;

fn build_single_thread_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `work` on a thread that has no runtime.
fn run_on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn acquire_on(runtime: &Runtime, locks: &Locks) -> Guard {
    runtime.block_on(async { locks.lock("a").await.unwrap() })
}

pub(crate) async fn a_guard_can_be_released_by_another_task(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let guard = expect_grant(tokio::spawn(locks.lock("a").into_future())).await;
    tokio::spawn(guard.release()).await.unwrap().unwrap();
    assert_matches!(other_client.lock("a").try_acquire().await, Ok(Some(_)));
}

pub(crate) async fn a_guard_can_be_dropped_outside_any_runtime(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let guard = locks.lock("a").await.unwrap();
    run_on_new_thread(move || drop(guard));
    assert_freed(&other_client, "a").await;
}

pub(crate) async fn a_guard_can_be_dropped_while_its_runtime_shuts_down(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    run_on_new_thread(|| {
        let runtime = build_single_thread_runtime();
        let guard = acquire_on(&runtime, &locks);
        runtime.spawn(async move { guard.lost().await });
        runtime.spawn(locks.lock("a").into_future());
        runtime.block_on(tokio::task::yield_now());
    });
    assert_freed(&other_client, "a").await;
}

pub(crate) async fn a_guard_can_outlive_its_runtime(context: &TestContext) {
    let other_client = context.client().await;
    run_on_new_thread(|| {
        let runtime = build_single_thread_runtime();
        let locks = runtime.block_on(context.client());
        let guard = acquire_on(&runtime, &locks);
        drop(runtime);
        drop((locks, guard));
    });
    assert_freed(&other_client, "a").await;
}

pub(crate) async fn a_single_thread_runtime_is_enough(context: &TestContext) {
    run_on_new_thread(|| {
        build_single_thread_runtime().block_on(async {
            let [locks, other_client] = context.clients().await;
            let guard = locks.lock("a").await.unwrap();
            let waiter = enqueue(&other_client, other_client.lock("a")).await;
            assert!(!waiter.is_finished());
            drop(guard);
            assert!(expect_grant(waiter).await.is_held());
        });
    });
}

pub(crate) async fn locks_work_in_an_axum_handler(context: &TestContext) {
    async fn checkout(State(locks): State<Locks>) -> StatusCode {
        let order = String::from("order:42");
        let _catalog = locks.read("catalog").await.unwrap();
        let work = locks.lock(&order).try_with(async |held| {
            tokio::task::yield_now().await;
            held.token_for(&order)
        });
        match work.await.unwrap() {
            Some(_) => StatusCode::OK,
            None => StatusCode::CONFLICT,
        }
    }

    let locks = context.client().await;
    let call = || tokio::spawn(checkout.call(Default::default(), locks.clone()));
    let guard = locks.lock("order:42").await.unwrap();
    assert_eq!(call().await.unwrap().status(), StatusCode::CONFLICT);
    guard.release().await.unwrap();
    assert_eq!(call().await.unwrap().status(), StatusCode::OK);
}

pub(crate) async fn a_hold_outlives_a_blocked_runtime(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let guard = locks.lock("a").await.unwrap();
    let workers = tokio::runtime::Handle::current().metrics().num_workers();
    let barrier = Arc::new(Barrier::new(workers + 1));
    for _ in 0..workers {
        let barrier = barrier.clone();
        tokio::spawn(async move { [barrier.wait(), barrier.wait()] });
    }
    barrier.wait();
    thread::sleep(2 * LEASE);
    let survived = guard.is_held();
    barrier.wait();
    assert!(survived);
    assert_busy(&other_client, "a").await;
    guard.release().await.unwrap();
}

pub(crate) async fn an_idle_runtime_neither_loses_a_lock_nor_keeps_a_dropped_one(
    context: &TestContext,
) {
    let other_client = context.client().await;
    run_on_new_thread(|| {
        let (idle, busy) = (build_single_thread_runtime(), build_single_thread_runtime());
        let locks = idle.block_on(context.client());
        let guard = acquire_on(&idle, &locks);
        thread::sleep(2 * LEASE);
        assert!(guard.is_held());
        busy.block_on(assert_busy(&other_client, "a"));
        drop(guard);
        busy.block_on(assert_freed(&other_client, "a"));
    });
}

pub(crate) async fn a_client_outlives_the_runtime_that_connected_it(context: &TestContext) {
    let locks = run_on_new_thread(|| build_single_thread_runtime().block_on(context.client()));
    assert_freed(&locks, "a").await;
}

pub(crate) async fn a_hold_outlives_a_stall_of_the_background_thread(context: &TestContext) {
    let mut worker = context.worker();
    worker.run_command::<u64>("lock a");
    worker.run_command::<bool>("stall_timers a");
    assert!(worker.run_command::<bool>("is_held"));
}
