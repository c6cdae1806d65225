//! Inspection through quarantines, outages and lost notifications.

use hallpass::inspect::{Revoked, State};
use hallpass::{Error, Locks, Loss, QuarantineCause};
use hallpass_test_support::RedisServer;

use super::{KEY, TestContext};
use crate::support::*;

#[tokio::test]
async fn an_inspector_starts_no_quarantine_and_sees_one() {
    let mut server = RedisServer::start();
    let inspector = Locks::builder(server.url()).inspector().await.unwrap();
    let page = inspector.page(None).await.unwrap();
    assert_eq!(page.state, State::Unopened(QuarantineCause::Missing));
    assert_eq!(server.query::<u32>(&["EXISTS", KEY]), 0);

    let client = Locks::builder(server.url() + "?max_lease=1h").quarantine_wait(SHORT_DELAY);
    client.connect().await.unwrap_err();
    assert_matches!(inspector.state().await, Ok(State::Quarantined(_)));
    assert_matches!(&inspector.health().await, Err(Error::Unavailable(it)) if it.quarantine().is_some());

    server.run(&["SAVE"]);
    server.restart();
    assert_matches!(
        inspector.state().await,
        Ok(State::Unopened(QuarantineCause::Restarted))
    );
}

#[tokio::test]
async fn health_fails_in_an_outage_and_passes_after_it() {
    let context = TestContext::start().await;
    context.client.health().await.unwrap();
    context.proxy.pause_traffic();
    assert_matches!(&with_timeout(context.client.health()).await, Err(Error::Unavailable(it)) if it.quarantine().is_none());
    context.proxy.clear_faults();
    wait_until(async || context.client.health().await.is_ok()).await;
}

#[tokio::test]
async fn a_revocation_needs_no_notification() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    context.proxy.drop_notifications();
    assert_matches!(
        context.other_client.inspector().revoke("a", None).await,
        Ok(Revoked::Ended(_))
    );
    assert_eq!(with_timeout(guard.held().lost()).await, Loss::Revoked);
}

#[tokio::test]
async fn a_revocation_does_not_mistake_lost_data_for_the_end_of_the_hold() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    let count_fields = || context.server.query::<u32>(&["HLEN", KEY]);
    let (inspector, before) = (context.other_client.inspector(), count_fields());
    context.proxy.pause_traffic();
    let flush = async {
        wait_until(async || count_fields() != before).await;
        context.server.flush();
    };
    let (revoked, ()) = tokio::join!(inspector.revoke("a", None), flush);
    assert_matches!(revoked, Ok(Revoked::Ended(_)));
    assert!(!guard.is_held() && guard.grace_left().is_zero());
}
