//! Atomic upgrades from shared to exclusive mode, and downgrades.

use futures_util::future::join_all;
use hallpass::{Error, Guard, Invalid, Mode};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn a_sole_reader_upgrades_before_queued_writers(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let reader = locks.read("a").await.unwrap();
    let read_token = reader.token();
    let first = enqueue(&other_client, other_client.lock("a")).await;
    let second = enqueue(&locks, locks.lock("a")).await;

    let writer = with_timeout(reader.upgrade()).await.unwrap();
    let write_token = writer.token();
    assert!(write_token > read_token);
    writer.release().await.unwrap();
    sleep(SHORT_DELAY).await;
    assert!(reader.is_held() && !first.is_finished() && !second.is_finished());
    assert_eq!(reader.token(), write_token);

    drop(reader);
    let first_token = expect_grant(first).await.token();
    assert!(first_token > write_token);
    assert!(expect_grant(second).await.token() > first_token);
}

pub(crate) async fn an_upgrade_waits_for_the_other_readers(context: &TestContext) {
    let [locks, other_client] = &context.clients().await;
    for others in [other_client, locks] {
        let (reader, other) = tokio::join!(locks.read("a"), others.read("a"));
        let (reader, other) = (reader.unwrap(), other.unwrap());
        let upgrade = enqueue(locks, reader.upgrade()).await;
        let late = enqueue(others, others.read("a")).await;
        sleep(SHORT_DELAY).await;
        assert!(!upgrade.is_finished() && !late.is_finished());

        let other_token = other.token();
        drop(other);
        let writer = expect_grant(upgrade).await;
        assert!(writer.token() > other_token);
        sleep(SHORT_DELAY).await;
        assert!(!late.is_finished());
        let write_token = writer.token();
        drop(writer);
        let late = expect_grant(late).await;
        assert!(late.token() > write_token);
        late.release().await.unwrap();
        reader.release().await.unwrap();
    }
}

pub(crate) async fn a_try_upgrade_is_busy_only_beside_another_reader(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let reader = locks.read("a").await.unwrap();
    let other = other_client.read("a").await.unwrap();
    assert_matches!(reader.upgrade().try_acquire().await, Ok(None));
    other.release().await.unwrap();
    let _queued = enqueue(&other_client, other_client.lock("a")).await;
    assert_matches!(reader.upgrade().try_acquire().await, Ok(Some(_)));
}

pub(crate) async fn of_two_upgraders_exactly_one_fails(context: &TestContext) {
    let [one, two] = &context.clients().await;
    for pair in [[one, two], [one, one]].repeat(5) {
        let readers = join_all(pair.map(|locks| locks.read("a").into_future())).await;
        let readers: Vec<Guard> = readers.into_iter().map(Result::unwrap).collect();
        let upgrades = readers.into_iter().map(|reader| async move {
            let upgraded = reader.upgrade().await.map(drop);
            assert!(reader.is_held());
            reader.release().await.unwrap();
            upgraded
        });
        let deadlock = expect_one_deadlock(with_timeout(join_all(upgrades)).await);
        assert_eq!(deadlock.edges.len(), 2);
        for edge in deadlock.edges {
            let wait = (edge.name.as_str(), edge.mode, edge.held_mode);
            assert_eq!(wait, ("a", Mode::Exclusive, Mode::Shared));
        }
    }
}

pub(crate) async fn an_upgrade_that_times_out_keeps_the_shared_lock(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let reader = locks.read("a").await.unwrap();
    let other = other_client.read("a").await.unwrap();
    let token = reader.token();
    assert_matches!(
        reader.upgrade().wait(5 * SHORT_DELAY).await,
        Err(Error::Timeout(_))
    );
    let late = with_timeout(other_client.read("a")).await.unwrap();
    late.release().await.unwrap();
    other.release().await.unwrap();
    assert!(reader.is_held() && reader.token() == token);
    assert_busy(&other_client, "a").await;
}

pub(crate) async fn an_upgrade_covers_every_name_that_is_read(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let request = locks.read_all(["a", "b"]).and_lock("c").and_permit("d", 2);
    let reader = request.await.unwrap();
    let other = other_client.read("b").await.unwrap();
    let upgrade = enqueue(&locks, reader.upgrade()).await;
    drop(other);
    let writer = expect_grant(upgrade).await;
    for name in ["a", "b", "c"] {
        assert_matches!(other_client.read(name).try_acquire().await, Ok(None));
    }
    assert_matches!(other_client.permit("d", 2).try_acquire().await, Ok(Some(_)));
    drop(writer);
    assert!(
        with_timeout(other_client.read_all(["a", "b"]))
            .await
            .unwrap()
            .is_held()
    );
}

pub(crate) async fn a_looping_upgrader_does_not_starve_a_writer(context: &TestContext) {
    let [upgraders, readers, writers] = context.clients().await;
    let upgrading = async {
        loop {
            let reader = upgraders.read("a").await.unwrap();
            let _writer = reader.upgrade().await.unwrap();
            sleep(SHORT_DELAY / 50).await;
        }
    };
    let reading = async {
        loop {
            let _reader = readers.read("a").await.unwrap();
            sleep(SHORT_DELAY / 50).await;
        }
    };
    let acquisitions = async {
        for _ in 0..5 {
            sleep(SHORT_DELAY / 4).await;
            assert_freed(&writers, "a").await;
        }
    };
    tokio::select! {
        () = upgrading => {}
        () = reading => {}
        () = acquisitions => {}
    }
}

pub(crate) async fn a_downgrade_admits_readers_and_no_writer(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let mut guard = locks.lock_all(["a", "b"]).await.unwrap();
    let token = guard.token();
    let reader = enqueue(&other_client, other_client.read("a")).await;
    let writer = enqueue(&other_client, other_client.lock("a")).await;
    guard.downgrade().unwrap();
    assert!(expect_grant(reader).await.token() > token);
    assert!(
        with_timeout(other_client.read("b"))
            .await
            .unwrap()
            .is_held()
    );

    sleep(3 * LEASE).await;
    assert!(guard.is_held() && guard.token() == token && !writer.is_finished());
    drop(guard);
    assert!(expect_grant(writer).await.is_held());
}

pub(crate) async fn a_downgrade_preserves_the_queue_order(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    // Concurrent writers are coalesced into one ticket, which the downgrade must split.
    let second = spawn_pending(locks.lock("a"));
    let (first, second) = tokio::join!(biased; locks.lock("a").into_future(), second);
    let mut first = first.unwrap();
    wait_for_waiters(&locks, "a", 1).await;
    let reader = enqueue(&other_client, other_client.read("a")).await;

    first.downgrade().unwrap();
    sleep(SHORT_DELAY).await;
    assert!(!second.is_finished() && !reader.is_finished());
    let first_token = first.token();
    drop(first);
    let second_token = expect_grant(second).await.token();
    assert!(second_token > first_token);
    assert!(expect_grant(reader).await.token() > second_token);
}

pub(crate) async fn an_upgrade_can_be_downgraded(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let reader = locks.read("a").await.unwrap();
    let mut writer = reader.upgrade().await.unwrap();
    let other = enqueue(&other_client, other_client.read("a")).await;
    writer.downgrade().unwrap();
    expect_grant(other).await.release().await.unwrap();
    assert_eq!(reader.token(), writer.token());
    assert!(with_timeout(writer.upgrade()).await.unwrap().token() > reader.token());
    assert_busy(&other_client, "a").await;
}

pub(crate) async fn a_downgrade_is_rejected_while_a_child_exists(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let mut guard = locks.lock("a").await.unwrap();
    let child = guard.lock("a").await.unwrap();
    assert_matches!(
        guard.downgrade(),
        Err(Error::Invalid(Invalid::DowngradeWithChildren))
    );
    assert_matches!(other_client.read("a").try_acquire().await, Ok(None));
    drop(child);
    guard.downgrade().unwrap();
    assert!(
        with_timeout(other_client.read("a"))
            .await
            .unwrap()
            .is_held()
    );
}
