//! An inspector sees holders and waiters in order.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use hallpass::inspect::{Filter, State};
use hallpass::{Error, Inspector, Mode};
use tokio::time::sleep;

use crate::TestContext;
use crate::support::*;

async fn scan_names(inspector: &Inspector, filter: Filter) -> BTreeSet<String> {
    let (mut names, mut cursor) = (BTreeSet::new(), None);
    loop {
        let page = inspector.page_where(filter, cursor).await.unwrap();
        assert!(page.names.len() <= 256, "a page has more than 256 names");
        names.extend(page.names.iter().map(|it| it.name.as_str().to_owned()));
        cursor = page.next;
        if cursor.is_none() {
            return names;
        }
    }
}

pub(crate) async fn status_has_holders_and_waiters_in_order(context: &TestContext) {
    let [one, two, three] = context.clients().await;
    let inspector = context.builder().inspector().await.unwrap();
    assert!(inspector.status("a").await.unwrap().is_free());
    assert_matches!(inspector.status("").await, Err(Error::Invalid(_)));
    let first = one.read("a").label("first").await.unwrap();
    let second = two.read("a").await.unwrap();
    let _writer = enqueue(&three, three.lock("a").label("writer").wait_forever()).await;
    let _reader = enqueue(&one, one.read("a").wait_forever()).await;

    let status = inspector.status("a").await.unwrap();
    assert!(status.complete && status.contended && status.state == State::Open);
    let holders = status
        .holders
        .iter()
        .map(|it| (it.token, it.label.as_deref()));
    assert_eq!(
        Vec::from_iter(holders),
        [(first.token(), Some("first")), (second.token(), None)]
    );
    let waiters = status
        .waiters
        .iter()
        .map(|it| (it.mode, it.label.as_deref()));
    assert_eq!(
        Vec::from_iter(waiters),
        [(Mode::Exclusive, Some("writer")), (Mode::Shared, None)]
    );
    let writer = &status.waiters[0];
    assert_eq!(writer.owner.pid, std::process::id());
    assert!(status.holders[0].age > writer.age && writer.age > status.waiters[1].age);
    assert!(writer.lease_left > Duration::ZERO);
    assert_eq!(writer.lease_left <= LEASE, context.fixture.leases_expire());

    let head = inspector.status_up_to("a", 2).await.unwrap();
    assert!(!head.complete && head.contended && head.waiters.is_empty());
}

pub(crate) async fn requests_coalesced_with_the_holder_are_waiters(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let inspector = locks.inspector();
    let guard = other_client.lock("a").await.unwrap();
    let mut requests = [(); 3].map(|()| Box::pin(locks.lock("a").wait_forever().into_future()));
    for request in &mut requests {
        assert!(poll_once(request.as_mut()).await.is_pending());
    }
    wait_until(async || inspector.status("a").await.unwrap().waiting() == 3).await;
    guard.release().await.unwrap();
    let _guard = with_timeout(&mut requests[0]).await.unwrap();
    let status = inspector.status("a").await.unwrap();
    assert_eq!((status.holders.len(), status.waiting()), (1, 2));
    assert_eq!(
        Vec::from_iter(scan_names(&inspector, Filter::CONTENDED).await),
        ["a"]
    );
}

pub(crate) async fn a_long_queue_is_read_completely_and_in_order(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let inspector = locks.inspector();
    let _guard = other_client.lock("a").await.unwrap();
    let labels: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    let mut requests = Vec::new();
    for label in &labels {
        let mut request = Box::pin(locks.lock("a").label(label).wait_forever().into_future());
        assert!(poll_once(request.as_mut()).await.is_pending());
        requests.push(request);
    }
    wait_until(async || inspector.status("a").await.unwrap().waiting() == 300).await;
    let status = inspector.status("a").await.unwrap();
    assert!(status.complete);
    assert_eq!(
        Vec::from_iter(status.waiters.into_iter().flat_map(|it| it.label)),
        labels
    );
    assert_eq!(
        Vec::from_iter(scan_names(&inspector, Filter::CONTENDED).await),
        ["a"]
    );
}

pub(crate) async fn pages_have_every_name_and_can_be_filtered(context: &TestContext) {
    let [locks, other_client] = context.clients().await;
    let inspector = locks.inspector();
    let names: BTreeSet<_> = (0..1500).map(|number| format!("name:{number}")).collect();
    let requests = names.iter().map(|name| locks.lock(name).into_future());
    let guards = try_join_all(requests).await.unwrap();
    let waiter = enqueue(&other_client, other_client.lock("name:7").wait_forever()).await;
    sleep(SHORT_DELAY).await;

    assert_eq!(scan_names(&inspector, Filter::ALL).await, names);
    assert_eq!(
        scan_names(&inspector, Filter::held_for(SHORT_DELAY)).await,
        names
    );
    let old = Filter::held_for(Duration::from_secs(3600));
    assert!(scan_names(&inspector, old).await.is_empty());
    assert_eq!(
        Vec::from_iter(scan_names(&inspector, old.or_contended()).await),
        ["name:7"]
    );
    let total = inspector.page(None).await.unwrap().total;
    assert!(total.abs_diff(1500) < 150, "{total}");

    drop(guards);
    let _guard = expect_grant(waiter).await;
    wait_until(async || inspector.page(None).await.unwrap().total == 1).await;
}

pub(crate) async fn an_ended_hold_is_not_shown(context: &TestContext) {
    let locks = context.client().await;
    let inspector = locks.inspector();
    let _guard = locks.lock("a").fixed_lease(LEASE / 2).await.unwrap();
    sleep(LEASE / 2).await;
    assert!(inspector.status("a").await.unwrap().is_free());
    assert!(scan_names(&inspector, Filter::ALL).await.is_empty());
}

pub(crate) async fn health_follows_the_client(context: &TestContext) {
    let locks = context.client().await;
    locks.health().await.unwrap();
    locks.close().await.unwrap();
    assert_matches!(locks.health().await, Err(Error::Closed));
    locks.inspector().health().await.unwrap();
}

pub(crate) async fn a_blocking_inspector_reads_and_revokes(context: &TestContext) {
    let locks = context.client().await;
    let guard = locks.lock("a").await.unwrap();
    let inspector = hallpass::blocking::Builder::from(context.builder())
        .inspector()
        .unwrap();
    inspector.health().unwrap();
    assert_eq!(
        inspector.status("a").unwrap().holders[0].token,
        guard.token()
    );
    assert_eq!(inspector.page(None).unwrap().names.len(), 1);
    assert_matches!(
        inspector.revoke("a", None),
        Ok(hallpass::inspect::Revoked::Ended(_))
    );
    assert!(!guard.is_held());
}
