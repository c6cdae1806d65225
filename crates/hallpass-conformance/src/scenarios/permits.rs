//! Semaphore permits: at most N holders, granted in order, each with its own lease.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::future::join_all;
use hallpass::limits::MAX_PERMITS;
use hallpass::{Error, Invalid, Locks, Loss};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn holders_never_exceed_the_permit_count(context: &TestContext) {
    let clients: [Locks; 3] = context.clients().await;
    let holder_count = &AtomicU32::new(0);
    let contenders = clients.iter().cycle().take(12).map(|locks| async move {
        for _ in 0..10 {
            let _permit = locks.permit("pool", 3).await.unwrap();
            assert!(holder_count.fetch_add(1, SeqCst) < 3);
            sleep(SHORT_DELAY / 20).await;
            holder_count.fetch_sub(1, SeqCst);
        }
    });
    with_timeout(join_all(contenders)).await;

    assert_freed(&clients[0], "pool").await;
    let try_clients = clients.iter().cycle().take(12);
    let tries = join_all(try_clients.map(|locks| locks.permit("pool", 3).try_acquire())).await;
    assert_eq!(tries.into_iter().filter_map(Result::unwrap).count(), 3);
}

pub(crate) async fn each_release_grants_the_next_waiter(context: &TestContext) {
    let [one, two] = &context.clients().await;
    let _kept = one.permit("pool", 2).await.unwrap();
    let mut current_permit = two.permit("pool", 2).await.unwrap();
    let mut waiters = VecDeque::new();
    for locks in [one, two, two, one, one] {
        waiters.push_back(enqueue(locks, locks.permit("pool", 2)).await);
    }
    while let Some(next) = waiters.pop_front() {
        sleep(SHORT_DELAY / 2).await;
        assert!(!next.is_finished() && waiters.iter().all(|it| !it.is_finished()));
        let token = current_permit.token();
        drop(current_permit);
        current_permit = expect_grant(next).await;
        assert!(current_permit.token() > token);
    }
}

pub(crate) async fn a_fixed_lease_frees_its_own_permit_only(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let kept = locks.permit("pool", 2).await.unwrap();
    let fixed = locks.permit("pool", 2).fixed_lease(LEASE).await.unwrap();
    let watch = HoldMonitor::start(&locks, &fixed);
    let next = other_client.permit("pool", 2).await.unwrap();
    assert_eq!(watch.assert_replaced_by(&next).await, Loss::FixedLeaseEnded);
    assert_matches!(other_client.permit("pool", 2).try_acquire().await, Ok(None));
    assert!(kept.is_held());
}

pub(crate) async fn a_killed_holder_frees_its_own_permit_only(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let kept = locks.permit("pool", 2).await.unwrap();
    let mut killed_worker = context.worker();
    let token: u64 = killed_worker.run_command("one_of_two pool");
    let waiter = enqueue(&other_client, other_client.permit("pool", 2)).await;
    assert!(!waiter.is_finished());
    killed_worker.process.kill();
    let next = expect_grant(waiter).await;
    assert!(next.token() > token && kept.is_held());
    assert_matches!(other_client.permit("pool", 2).try_acquire().await, Ok(None));
}

pub(crate) async fn another_count_is_an_error_while_the_name_is_in_use(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let permit = locks.permit("pool", 2).await.unwrap();
    let errors = [
        other_client.permit("pool", 3).await.unwrap_err(),
        locks.permit("pool", 3).try_acquire().await.unwrap_err(),
        other_client
            .lock("a")
            .and_permit("pool", 3)
            .await
            .unwrap_err(),
    ];
    for error in errors {
        assert_matches!(error, Error::Invalid(Invalid::PermitMismatch { .. }));
        assert_mentions(&error, &["pool", "2 permits, not 3"]);
    }
    permit.release().await.unwrap();
    let request = other_client.lock("a").and_permit("pool", 3);
    assert_matches!(request.try_acquire().await, Ok(Some(_)));
}

pub(crate) async fn permits_and_locks_exclude_each_other(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let permit = locks.permit("pool", 2).await.unwrap();
    assert_matches!(other_client.read("pool").try_acquire().await, Ok(None));
    let writer = enqueue(&other_client, other_client.lock("pool")).await;
    let late = enqueue(&locks, locks.permit("pool", 2)).await;
    drop(permit);
    let writer = expect_grant(writer).await;
    sleep(SHORT_DELAY).await;
    assert!(!late.is_finished());
    drop(writer);
    assert!(expect_grant(late).await.is_held());
}

pub(crate) async fn a_child_shares_the_permit_of_its_parent(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let parent = locks.permit("pool", 2).await.unwrap();
    let child = expect_immediate_grant(parent.permit("pool", 2)).await;
    assert_eq!(child.token(), parent.token());
    assert_matches!(
        other_client.permit("pool", 2).try_acquire().await,
        Ok(Some(_))
    );
    // Two concurrent children on one permit would exceed the permit count.
    assert_matches!(parent.permit("pool", 2).try_acquire().await, Ok(None));
    assert_matches!(
        parent.lock("pool").await,
        Err(Error::Invalid(Invalid::MixedModes { .. }))
    );
}

pub(crate) async fn a_count_out_of_range_is_rejected(context: &TestContext) {
    let locks = context.client().await;
    for count in [0, MAX_PERMITS + 1] {
        assert_matches!(
            locks.permit("pool", count).await,
            Err(Error::Invalid(Invalid::PermitCount { .. }))
        );
    }
    assert!(locks.permit("pool", MAX_PERMITS).await.unwrap().is_held());
}
