//! Requests inside `with`, or through a guard, re-enter what their ancestors hold.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;
use hallpass::{Error, Invalid, Loss};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn a_request_inside_with_re_enters_immediately(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let work = locks.lock("a").with(async |outer| {
        assert_eq!(
            expect_immediate_grant(locks.lock("a")).await.token(),
            outer.token()
        );
        let deeper = locks.lock("b").with(async |_| {
            let again = expect_immediate_grant(locks.read("a").and_lock("b")).await;
            again.token()
        });
        assert_eq!(deeper.await.unwrap(), outer.token());
        assert_busy(&other_client, "a").await;
    });
    with_timeout(work).await.unwrap();
    assert_free_now(&other_client, ["a", "b"]).await;
}

pub(crate) async fn a_request_through_a_guard_re_enters_immediately(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let mut guards = vec![locks.lock("a").await.unwrap()];
    for depth in 0..100 {
        guards.push(expect_immediate_grant(guards[depth].lock("a")).await);
        assert_eq!(guards[depth + 1].token(), guards[0].token());
    }
    while let Some(guard) = guards.pop() {
        assert_busy(&other_client, "a").await;
        guard.release().await.unwrap();
    }
    assert_free_now(&other_client, ["a"]).await;
}

pub(crate) async fn a_re_entry_does_not_wait_behind_a_queued_writer(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let reader = locks.read("a").await.unwrap();
    let writer = enqueue(&other_client, other_client.lock("a")).await;
    assert_eq!(
        expect_immediate_grant(reader.read("a")).await.token(),
        reader.token()
    );
    drop(reader);
    assert!(expect_grant(writer).await.is_held());
}

pub(crate) async fn a_child_takes_only_the_names_that_are_new(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let parent = locks.lock("a").await.unwrap();
    let child = parent.lock_all(["a", "b"]).await.unwrap();
    assert_eq!(child.token_for("a"), Some(parent.token()));
    assert_busy(&other_client, "b").await;
    child.release().await.unwrap();
    assert_free_now(&other_client, ["b"]).await;
    assert_busy(&other_client, "a").await;
}

pub(crate) async fn unrelated_requests_on_one_task_exclude_each_other(context: &TestContext) {
    let locks = context.client().await;
    let _guard = locks.lock("a").await.unwrap();
    assert_busy(&locks, "a").await;
    assert_matches!(
        locks.lock("a").wait(5 * SHORT_DELAY).await,
        Err(Error::Timeout(_))
    );

    // A `with` that is suspended on this task is not a parent either.
    let (entered, inside) = tokio::sync::oneshot::channel();
    let suspended = locks.lock("b").with(async |_| {
        entered.send(()).unwrap();
        std::future::pending::<()>().await;
    });
    tokio::select! {
        ended = suspended => panic!("the work ended with {ended:?}"),
        () = async { inside.await.unwrap(); assert_busy(&locks, "b").await } => {}
    }
}

pub(crate) async fn spawned_tasks_and_other_clients_are_not_nested(context: &TestContext) {
    let [locks, other] = context.clients().await;
    let work = locks.lock("a").with(async |held| {
        assert_busy(&other, "a").await;
        let locks = locks.clone();
        let task = tokio::spawn(async move {
            assert_busy(&locks, "a").await;
            assert_eq!(
                expect_immediate_grant(held.lock("a")).await.token(),
                held.token()
            );
        });
        task.await.unwrap();
    });
    with_timeout(work).await.unwrap();
}

pub(crate) async fn joined_children_exclude_each_other(context: &TestContext) {
    let locks = context.client().await;
    let in_use = AtomicBool::new(false);
    let child = async |name: &str| {
        let work = locks.lock(name).with(async |_| {
            assert!(!in_use.swap(true, SeqCst), "two children hold {name}");
            sleep(SHORT_DELAY / 10).await;
            in_use.store(false, SeqCst);
        });
        work.await.unwrap();
    };
    let parent = locks.lock("held").and_read("read").with(async |_| {
        for name in ["held", "read", "new"] {
            tokio::join!(child(name), child(name), child(name));
        }
    });
    with_timeout(parent).await.unwrap();
}

pub(crate) async fn joined_readers_share_and_exclude_a_writer(context: &TestContext) {
    let locks = context.client().await;
    for parent in [locks.lock("a"), locks.read("a")] {
        let parent = parent.await.unwrap();
        let readers = join_all([(); 3].map(|()| expect_immediate_grant(parent.read("a")))).await;
        assert_matches!(parent.lock("a").try_acquire().await, Ok(None));
        let writer = spawn_pending(parent.lock("a")).await;
        sleep(SHORT_DELAY).await;
        assert!(!writer.is_finished());
        drop(readers);
        let writer = expect_grant(writer).await;
        assert_matches!(parent.read("a").try_acquire().await, Ok(None));
        drop(writer);
        assert!(expect_immediate_grant(parent.read("a")).await.is_held());
    }
}

pub(crate) async fn a_parent_is_held_until_its_children_are_released(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let parent = locks.lock("a").await.unwrap();
    let child = parent.lock("a").await.unwrap();
    parent.release().await.unwrap();
    let waiter = enqueue(&other_client, other_client.lock("a")).await;
    sleep(SHORT_DELAY).await;
    assert!(child.is_held() && !waiter.is_finished());
    drop(child);
    assert!(expect_grant(waiter).await.is_held());
}

pub(crate) async fn a_child_ends_with_the_fixed_lease_of_its_parent(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let parent = locks.lock("a").fixed_lease(LEASE).await.unwrap();
    let child = parent.lock("a").await.unwrap();
    let watch = HoldMonitor::start(&locks, &child);
    let next = other_client.lock("a").await.unwrap();
    assert_eq!(watch.assert_replaced_by(&next).await, Loss::FixedLeaseEnded);
    assert_matches!(
        parent.lock("b").await,
        Err(Error::Lost(Loss::FixedLeaseEnded))
    );
}

pub(crate) async fn a_released_guard_rejects_nested_requests(context: &TestContext) {
    let locks = context.client().await;
    let held = locks.read("a").with(async |held| held).await.unwrap();
    for request in [held.read("a"), held.lock("b"), held.upgrade()] {
        assert_matches!(request.await, Err(Error::Invalid(Invalid::ParentReleased)));
    }
}

pub(crate) async fn a_request_through_another_guard_re_enters_the_enclosing_with(
    context: &TestContext,
) {
    let [locks] = context.clients().await;
    let outside = locks.lock("a").await.unwrap();
    let work = locks.lock("b").with(async |held| {
        assert_eq!(
            expect_immediate_grant(outside.lock("b")).await.token(),
            held.token()
        );
    });
    with_timeout(work).await.unwrap();
}
