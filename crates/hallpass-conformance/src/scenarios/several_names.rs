//! A request for several names holds all of them or none.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;
use hallpass::{Error, Invalid, Locks, Mode};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn each_name_is_held_in_its_own_mode(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let request = locks.read("shared").and_permit("pool", 2).and_lock("alone");
    let guard = request.await.unwrap();

    assert_matches!(other_client.read("alone").try_acquire().await, Ok(None));
    assert_busy(&other_client, "shared").await;
    let beside = other_client
        .read("shared")
        .and_permit("pool", 2)
        .try_acquire();
    let beside = beside.await.unwrap().unwrap();
    assert_matches!(other_client.permit("pool", 2).try_acquire().await, Ok(None));

    guard.release().await.unwrap();
    beside.release().await.unwrap();
    assert_free_now(&other_client, ["alone", "shared", "pool"]).await;
}

pub(crate) async fn each_name_has_its_own_rising_token(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let earlier = other_client.lock("a").await.unwrap();
    let earlier_token = earlier.token();
    let waiter = enqueue(&locks, locks.lock_all(["b", "a"])).await;
    let meanwhile = other_client.lock("b").with(async |held| held.token());
    let meanwhile = meanwhile.await.unwrap();
    drop(earlier);

    let both = expect_grant(waiter).await;
    let (a, b) = (both.token_for("a").unwrap(), both.token_for("b").unwrap());
    assert!(a > earlier_token && b > meanwhile);
    assert_eq!((both.token(), both.token_for("c")), (b, None));
    drop(both);
    assert!(other_client.lock("a").await.unwrap().token() > a);
    assert!(other_client.lock("b").await.unwrap().token() > b);
}

pub(crate) async fn duplicates_are_merged(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let request = locks.read_all(["a", "b", "a", "b"]).and_lock("a");
    let request = request.and_permit("pool", 2).and_permit("pool", 2);
    let _guard = request.await.unwrap();
    for (name, mode) in [
        ("a", Mode::Exclusive),
        ("b", Mode::Shared),
        ("pool", Mode::Permit(2)),
    ] {
        let holders = other_client.holders(name).await.unwrap();
        assert_matches!(holders[..], [ref one] if (one.mode, one.count) == (mode, 1));
    }
    assert_matches!(
        locks.lock("c").and_permit("c", 2).await,
        Err(Error::Invalid(Invalid::MixedModes { .. }))
    );
}

fn generate_names(count: usize) -> impl Iterator<Item = String> + Clone {
    (0..count).map(|number| format!("{number:04}"))
}

pub(crate) async fn a_request_at_the_limit_is_served(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let names = generate_names(context.fixture.max_names());
    let blocker = other_client.lock("0050").await.unwrap();
    let twice = names.clone().chain(names.clone());
    let waiter = enqueue(&locks, locks.lock_all(twice)).await;
    drop(blocker);
    let guard = expect_grant(waiter).await;
    for name in names.clone().step_by(31) {
        assert_busy(&other_client, &name).await;
    }
    guard.release().await.unwrap();
    assert_free_now(&other_client, names).await;
}

pub(crate) async fn a_request_above_the_limit_is_rejected(context: &TestContext) {
    let locks = context.client().await;
    let max_names = context.fixture.max_names();
    let error = (locks.lock_all(generate_names(max_names + 1)).await).unwrap_err();
    assert_matches!(error, Error::Invalid(Invalid::TooManyNames { .. }));
    let (requested_count, allowed_count) = (
        format!("{} names", max_names + 1),
        format!("at most {max_names}"),
    );
    assert_mentions(&error, &[&requested_count, &allowed_count]);
    assert_matches!(
        locks.lock_all([""; 0]).await,
        Err(Error::Invalid(Invalid::NoNames))
    );
    assert_matches!(
        locks.lock_all(["a", ""]).await,
        Err(Error::Invalid(Invalid::EmptyName))
    );
    assert_free_now(&locks, generate_names(1).chain(["a".into()])).await;
}

pub(crate) async fn a_rejected_or_timed_out_request_holds_nothing(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let _blocker = other_client.lock("b").await.unwrap();
    let request = || locks.lock_all(["a", "b", "c"]);
    assert_matches!(request().try_acquire().await, Ok(None));
    assert_free_now(&other_client, ["a", "c"]).await;
    assert_matches!(
        request().wait(5 * SHORT_DELAY).await,
        Err(Error::Timeout(ref timeout)) if timeout.name.as_str() == "b"
    );
    assert_free_now(&other_client, ["a", "c"]).await;
}

pub(crate) async fn a_waiting_request_does_not_block_its_free_names(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let blocker = other_client.lock("b").await.unwrap();
    let waiter = enqueue(&locks, locks.lock_all(["a", "b"])).await;
    for _ in 0..10 {
        assert_free_now(&other_client, ["a"]).await;
        assert_free_now(&locks, ["a"]).await;
    }
    assert!(!waiter.is_finished());
    drop(blocker);
    let _both = expect_grant(waiter).await;
    assert_busy(&other_client, "a").await;
    assert_busy(&other_client, "b").await;
}

pub(crate) async fn after_three_backoffs_a_request_reserves_every_queue(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let request = locks.lock_all(["a", "b"]);
    let (waiter, b) = force_queue_reservation(&locks, request, &other_client, ["a", "b"]).await;
    assert_busy(&other_client, "a").await;
    let late = enqueue(&other_client, other_client.lock("b")).await;
    drop(b);
    let both = expect_grant(waiter).await;
    assert!(!late.is_finished());
    drop(both);
    assert!(expect_grant(late).await.is_held());
}

pub(crate) async fn steady_traffic_on_each_name_does_not_starve_a_request(context: &TestContext) {
    let [locks, one, two] = &context.clients().await;
    let traffic = [(one, "a"), (two, "a"), (one, "b"), (two, "b")];
    let contenders = join_all(
        traffic
            .repeat(2)
            .into_iter()
            .map(|(locks, name)| async move {
                loop {
                    let _guard = locks.lock(name).wait_forever().await.unwrap();
                    sleep(SHORT_DELAY / 50).await;
                }
            }),
    );
    let acquisitions = async {
        for _ in 0..5 {
            sleep(SHORT_DELAY / 4).await;
            drop(locks.lock_all(["a", "b"]).wait(TEST_TIMEOUT).await.unwrap());
        }
    };
    tokio::select! {
        _ = contenders => unreachable!("the contenders loop forever"),
        () = acquisitions => {}
    }
}

pub(crate) async fn opposite_orders_do_not_deadlock(context: &TestContext) {
    let _cpu_permit = reserve_cpu().await;
    let clients: [Locks; 3] = context.clients().await;
    let names = ["a", "b", "c"];
    let in_use = &names.map(|_| AtomicBool::new(false));
    let pairs = [[0, 1], [1, 0], [1, 2], [2, 1], [2, 0], [0, 2]];
    let tasks = pairs.into_iter().zip(clients.iter().cycle());
    with_timeout(join_all(tasks.map(|(pair, locks)| async move {
        for _ in 0..20 {
            let _guard = locks.lock_all(pair.map(|it| names[it])).await.unwrap();
            assert_eq!(pair.map(|it| in_use[it].swap(true, SeqCst)), [false; 2]);
            sleep(SHORT_DELAY / 100).await;
            assert_eq!(pair.map(|it| in_use[it].swap(false, SeqCst)), [true; 2]);
        }
    })))
    .await;
}

pub(crate) async fn a_fixed_lease_ends_for_every_name(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let request = locks.lock("a").and_read("b").and_permit("c", 1);
    let guard = request.fixed_lease(LEASE / 2).await.unwrap();
    for name in ["a", "b", "c"] {
        assert_freed(&other_client, name).await;
        assert!(!guard.is_held());
    }
}
