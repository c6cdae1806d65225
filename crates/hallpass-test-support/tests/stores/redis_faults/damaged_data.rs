//! Responses and stored fields that no hallpass client or Redis server produces.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};

use hallpass::Locks;
use hallpass::doctor::Level;
use tokio::time::sleep;

use super::{KEY, TestContext};
use crate::support::*;

const MALFORMED_FIELDS: [(&str, &str); 5] = [
    ("Ljunk", "x"),
    ("Kjunk", "x"),
    ("Klist", "Qjunk"),
    ("Nnotes", ""),
    ("sweep", "junk"),
];

#[tokio::test]
async fn malformed_fields_do_not_end_other_holds() {
    let context = TestContext::start().await;
    let guard = context.client.lock("a").await.unwrap();
    for (field, value) in MALFORMED_FIELDS {
        context.server.run(&["HSET", KEY, field, value]);
    }
    sleep(LEASE + SHORT_DELAY).await;

    let (rejected, other) = tokio::join!(context.client.lock("junk"), context.client.lock("b"));
    assert_config_error(rejected, &["HDEL", "Kjunk"]);
    other.unwrap().release().await.unwrap();
    assert_config_error(context.client.lock_all(["c", "list"]).await, &["Klist"]);
    let page = context.client.inspector().page(None).await.unwrap();
    assert_eq!(page.names.len(), 1);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn the_doctor_names_each_malformed_field() {
    let context = TestContext::start().await;
    context.client.close().await.unwrap();
    context.other_client.close().await.unwrap();
    for (field, value) in MALFORMED_FIELDS.into_iter().chain([("quorum", "junk")]) {
        context.server.run(&["HSET", KEY, field, value]);
        let builder = Locks::builder(context.server.url()).max_lease(LEASE);
        let report = builder.check_up().await.unwrap();
        let finding = report.findings().iter().find(|it| it.level == Level::Fault);
        assert!(
            finding.is_some_and(|it| it.message.contains(field)),
            "{field}: {report:?}"
        );
        context.server.run(&["HDEL", KEY, field]);
    }
}

#[tokio::test]
async fn an_endless_response_fails_at_the_size_limit() {
    const MAX_SENT_BYTES: usize = 64 << 20;
    for (header, chunk) in [
        ("$4000000000\r\n", "x"),
        ("*4000000000\r\n", ":1\r\n"),
        ("+", "x"),
    ] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let server = tokio::task::spawn_blocking(move || {
            let (mut stream, chunk) = (listener.accept().unwrap().0, chunk.repeat(1 << 14));
            stream.write_all(header.as_bytes()).unwrap();
            (0..MAX_SENT_BYTES / chunk.len()).all(|_| stream.write_all(chunk.as_bytes()).is_ok())
        });
        assert_config_error(try_connect(&url).await, &["size limit"]);
        assert!(
            !with_timeout(server).await.unwrap(),
            "the client read the whole response"
        );
    }
}
