//! Helpers for requests with several names, or with a parent.

use std::task::Poll;

use hallpass::{Deadlock, Error, Guard, Locks, Request};
use tokio::task::JoinHandle;

use super::{enqueue, poll_once, with_timeout};

/// Asserts that `try_acquire` grants all of `names`.
pub async fn assert_free_now(locks: &Locks, names: impl IntoIterator<Item = impl AsRef<str>>) {
    let guard = locks.lock_all(names).try_acquire().await.unwrap();
    guard.expect("a name is busy").release().await.unwrap();
}

/// Asserts that `request` is granted on its first poll, without a store call, and returns its
/// guard.
pub async fn expect_immediate_grant(request: Request) -> Guard {
    match poll_once(request.into_future().as_mut()).await {
        Poll::Ready(guard) => guard.unwrap(),
        Poll::Pending => panic!("the request was pending after its first poll"),
    }
}

/// Makes `other_client` hold `a` and `b` alternately, until `request` of `locks` has backed off
/// three times and keeps a ticket in the queue of each of its names. Returns the request's task and
/// `other_client`'s guard for `b`.
pub async fn force_queue_reservation(
    locks: &Locks,
    request: Request,
    other_client: &Locks,
    [a, b]: [&str; 2],
) -> (JoinHandle<Result<Guard, Error>>, Guard) {
    let mut blocker = other_client.lock(a).await.unwrap();
    let waiter = enqueue(locks, request).await;
    for name in [b, a, b] {
        // The waiter releases one name and enqueues for the other in one batch, so this is granted
        // only after that batch.
        let next = with_timeout(other_client.lock(name)).await.unwrap();
        let last = std::mem::replace(&mut blocker, next);
        last.release().await.unwrap();
    }
    // Only a request that keeps all its tickets has one for `a` after it has enqueued for `b`.
    super::wait_for_waiters(other_client, b, 1).await;
    super::wait_until(async || other_client.holders(a).await.unwrap().len() == 1).await;
    (waiter, blocker)
}

/// Asserts that one outcome is a deadlock, and that all others are grants.
#[track_caller]
pub fn expect_one_deadlock(outcomes: impl IntoIterator<Item = Result<(), Error>>) -> Deadlock {
    let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    match &errors[..] {
        [Error::Deadlock(deadlock)] => deadlock.clone(),
        _ => panic!("expected one deadlock, got {errors:#?}"),
    }
}
