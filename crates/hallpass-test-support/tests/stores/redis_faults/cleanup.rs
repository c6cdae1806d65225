//! An unused name leaves no data in the store.

use futures_util::future::{join, try_join_all};
use hallpass_test_support::RedisServer;

use super::{KEY, TestContext};
use crate::support::*;

/// A client has one channel, and from its first renewal on, two connections.
const TWO_CLIENTS: (usize, usize) = (4, 2);

fn count_fields(server: &RedisServer) -> usize {
    server.query(&["HLEN", KEY])
}

/// How many connections and channels the server has, besides the connection that sends this query.
fn count_connections_and_channels(server: &RedisServer) -> (usize, usize) {
    let channels: Vec<Vec<u8>> = server.query(&["PUBSUB", "CHANNELS"]);
    let connections: usize = server.info("connected_clients");
    (connections - 1, channels.len())
}

#[tokio::test]
async fn churn_leaves_nothing_and_close_ends_all_traffic() {
    let server = RedisServer::start();
    let url = server.url();
    let first = connect(&url).await;
    assert_freed(&first, "a").await;
    first.close().await.unwrap();
    let unused = count_fields(&server);

    let (one, two) = join(connect(&url), connect(&url)).await;
    join(assert_freed(&one, "a"), assert_freed(&two, "b")).await;
    let idle = count_fields(&server);
    join(churn(one.clone()), churn(two.clone())).await;
    wait_until(async || {
        count_fields(&server) == idle && count_connections_and_channels(&server) == TWO_CLIENTS
    })
    .await;

    one.close().await.unwrap();
    two.close().await.unwrap();
    assert_eq!(count_fields(&server), unused);
    assert_eq!(server.query::<Vec<String>>(&["KEYS", "*"]), [KEY]);
    wait_until(async || count_connections_and_channels(&server) == (0, 0)).await;
}

#[tokio::test]
async fn dropping_the_last_handle_ends_the_client() {
    let server = RedisServer::start();
    let locks = connect(&server.url()).await;
    let guard = locks.lock("a").await.unwrap();
    drop((locks, guard));
    wait_until(async || count_connections_and_channels(&server) == (0, 0)).await;
}

#[tokio::test]
async fn a_disconnected_client_is_swept_without_requests_for_its_names() {
    let context = TestContext::start().await;
    let _contended = context.other_client.lock("contended").await.unwrap();
    assert_freed(&context.client, "a").await;
    let with_two_leases = count_fields(&context.server);
    let _waiter = enqueue(&context.client, context.client.lock("contended")).await;
    let requests =
        (0..1000).map(|number| context.client.lock(format!("name:{number}")).into_future());
    let _guards = try_join_all(requests).await.unwrap();
    assert!(count_fields(&context.server) > with_two_leases);

    context.proxy.reject_connections();
    wait_until(async || count_fields(&context.server) < with_two_leases).await;
    assert_eq!(
        context
            .other_client
            .holders("contended")
            .await
            .unwrap()
            .len(),
        1
    );
}

#[tokio::test]
async fn waiting_on_many_names_takes_no_more_connections_or_channels() {
    let context = TestContext::start().await;
    let names = || (0..1000).map(|number| format!("name:{number}"));
    let requests = names().map(|name| context.other_client.lock(name).into_future());
    let _guards = try_join_all(requests).await.unwrap();

    for name in names() {
        tokio::spawn(context.client.lock(name).into_future());
    }
    // A client's own inspector would keep its connection open.
    let builder = hallpass::Locks::builder(context.server.url());
    let inspector = builder.inspector().await.unwrap();
    for name in names() {
        wait_until(async || inspector.status(&name).await.unwrap().waiting() == 1).await;
    }
    drop(inspector);
    assert_freed(&context.client, "a").await;
    wait_until(async || count_connections_and_channels(&context.server) == TWO_CLIENTS).await;
}
