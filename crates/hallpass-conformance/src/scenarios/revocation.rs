//! A revoked holder is notified, and its hold ends before the next grant.

use std::time::Instant;

use hallpass::inspect::Revoked;
use hallpass::{Locks, Loss};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

pub(crate) async fn a_holder_who_ignores_the_loss_is_released_after_a_lease(context: &TestContext) {
    let [locks, other] = &context.clients().await;
    let unrelated_guard = locks.lock("b").await.unwrap();
    let revoke = async |name: &str, other_client: &Locks| {
        let guard = locks.lock(name).await.unwrap();
        let nested = guard.lock(format!("in {name}")).await.unwrap();
        let waiter = spawn_pending(other_client.lock(name).wait_forever()).await;
        wait_for_waiters(other_client, name, 1).await;
        let start = Instant::now();
        let succession = async {
            let next = expect_grant(waiter).await;
            assert!(start.elapsed() >= LEASE);
            assert!(!guard.is_held() && !nested.is_held(), "two holders at once");
            assert!(guard.held().grace_left().is_zero());
            next
        };
        let inspector = other.inspector();
        let (revoked, next) = tokio::join!(inspector.revoke(name, None), succession);
        assert_matches!(&revoked, Ok(Revoked::Ended(it)) if it.len() == 1 && it[0].token == guard.token());
        assert_eq!(with_timeout(guard.held().lost()).await, Loss::Revoked);
        assert!(next.is_held() && next.token() > guard.token() && unrelated_guard.is_held());
    };
    tokio::join!(revoke("a", other), revoke("c", locks));
}

pub(crate) async fn a_wrong_token_changes_nothing(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let inspector = other_client.inspector();
    assert_matches!(inspector.revoke("a", None).await, Ok(Revoked::NotHeld));
    let earlier = locks
        .lock("a")
        .with(async |held| held.token())
        .await
        .unwrap();
    let guard = locks.lock("a").await.unwrap();
    let _waiter = enqueue(&other_client, other_client.lock("a").wait_forever()).await;
    for token in [0, earlier, u64::MAX] {
        let revoked = inspector.revoke("a", Some(token)).await;
        assert_matches!(&revoked, Ok(Revoked::WrongToken(it)) if it[0].token == guard.token());
    }
    sleep(SHORT_DELAY).await;
    assert!(guard.is_held());
}

pub(crate) async fn a_token_revokes_one_holder_and_none_revokes_all(context: &TestContext) {
    let locks = context.client().await;
    let inspector = locks.inspector();
    let mut holds = Vec::new();
    for _ in 0..3 {
        let guard = locks.permit("a", 3).await.unwrap();
        holds.push(guard.held().clone());
        tokio::spawn(async move { guard.lost().await });
    }
    let held = || Vec::from_iter(holds.iter().map(|hold| hold.is_held()));
    let revoked = inspector.revoke("a", Some(holds[1].token())).await;
    assert_matches!(&revoked, Ok(Revoked::Ended(it)) if it.len() == 1);
    assert_eq!(held(), [true, false, true]);
    assert_matches!(&inspector.revoke("a", None).await, Ok(Revoked::Ended(it)) if it.len() == 2);
    assert_eq!(held(), [false; 3]);
}

pub(crate) async fn a_frozen_holder_keeps_the_name_until_its_lease_ends(context: &TestContext) {
    let locks = context.client().await;
    let inspector = locks.inspector();
    let mut holder = context.worker();
    let token: u64 = holder.run_command("lock a");
    holder.process.freeze();
    let start = Instant::now();
    let lease_left = inspector.status("a").await.unwrap().holders[0].lease_left;
    let succession = async {
        let next = locks.lock("a").wait(TEST_TIMEOUT).await.unwrap();
        assert!(start.elapsed() >= lease_left);
        next
    };
    let (revoked, next) = tokio::join!(inspector.revoke("a", Some(token)), succession);
    assert_matches!(revoked, Ok(Revoked::Ended(_)));
    holder.send_command("is_held");
    holder.process.thaw();
    assert!(!holder.read_response::<bool>() && next.is_held());
}
