//! Closures that run under `with`.

use std::future::pending;

use hallpass::{Error, Loss, Outcome};
use tokio::sync::oneshot;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn the_lock_is_held_during_the_work_and_freed_after(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let mut borrowed = Vec::new();
    let work = locks.lock("a").with(async |held| {
        borrowed.extend(other_client.holders("a").await.unwrap());
        assert!(held.is_held());
        held
    });
    let held = work.await.unwrap();
    assert_eq!(borrowed[0].token, held.token());
    assert!(!held.is_held());
    assert_freed(&other_client, "a").await;
}

pub(crate) async fn an_error_of_the_work_is_kept_and_frees_the_lock(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let result = locks.lock("a").with(async |_| Err::<(), _>("declined"));
    assert_matches!(result.await, Ok(Err("declined")));
    assert_freed(&other_client, "a").await;
}

pub(crate) async fn a_panic_frees_the_lock(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let task = tokio::spawn(locks.lock("a").with(async |_| panic!("the work fails")));
    assert!(task.await.unwrap_err().is_panic());
    assert_freed(&other_client, "a").await;
    assert_freed(&locks, "a").await;
}

pub(crate) async fn cancelling_the_work_frees_the_lock(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let (started, start) = oneshot::channel();
    let task = tokio::spawn(locks.lock("a").with(async |held| {
        started.send(held).unwrap();
        pending::<()>().await;
    }));
    let held = start.await.unwrap();
    assert_busy(&other_client, "a").await;
    task.abort();
    assert_freed(&other_client, "a").await;
    assert!(!held.is_held());
}

pub(crate) async fn work_never_starts_without_its_lock(context: &TestContext) {
    let [locks, holder] = context.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let mut runs = 0;
    let timed_out = locks
        .lock("a")
        .wait(SHORT_DELAY)
        .with(async |_| runs += 1)
        .await;
    assert_matches!(timed_out, Err(Error::Timeout(_)));
    let busy = locks.lock("a").try_with(async |_| runs += 1).await;
    assert_matches!(busy, Ok(None));
    assert_eq!(runs, 0);

    guard.release().await.unwrap();
    assert_matches!(locks.lock("a").try_with(async |_| 7).await, Ok(Some(7)));
    let outcome = locks.lock("a").with_outcome(async |_| 7).await;
    assert_matches!(outcome, Ok(Outcome::Done(7)));
}

pub(crate) async fn work_that_ends_in_the_grace_period_is_lost_but_keeps_its_output(
    context: &TestContext,
) {
    let locks = context.client().await;
    let request = || locks.lock("a").fixed_lease(LEASE);
    let work = async |held: hallpass::Held| {
        held.lost().await;
        "rolled back"
    };
    assert_matches!(
        with_timeout(request().with(work)).await,
        Err(Error::Lost(Loss::FixedLeaseEnded))
    );
    assert_matches!(
        with_timeout(request().with_outcome(work)).await,
        Ok(Outcome::Lost {
            loss: Loss::FixedLeaseEnded,
            output: Some("rolled back"),
        })
    );
}
