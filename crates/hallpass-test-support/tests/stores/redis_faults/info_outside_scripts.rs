//! A server that allows `INFO` from clients but not from scripts.

use std::time::Instant;

use hallpass::Locks;
use hallpass::doctor::{Guarantee, GuaranteeStatus};
use hallpass_test_support::{RedisServer, ReservedPort, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// No Redis setting has that effect, so the server renames `INFO`, and a proxy rewrites the
/// clients' commands. Returns the server and the proxy's URL.
async fn start_server_and_proxy() -> (RedisServer, String) {
    let args = ["--rename-command", "INFO", "OFNI"];
    let server = RedisServer::builder().args(args).start();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let port = server.port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(rename_info_commands(client, port));
        }
    });
    (server, url)
}

async fn rename_info_commands(client: TcpStream, port: u16) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    let (mut requests, mut to_client) = client.into_split();
    let (mut replies, mut to_server) = server.into_split();
    tokio::spawn(async move { tokio::io::copy(&mut replies, &mut to_client).await });
    let mut buffer = vec![0; 1 << 20];
    while let length @ 1.. = requests.read(&mut buffer).await? {
        for index in 0..length {
            if buffer[index..length].starts_with(b"$4\r\nINFO\r\n") {
                buffer[index + 4..index + 8].copy_from_slice(b"OFNI");
            }
        }
        to_server.write_all(&buffer[..length]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_failover_and_back_grants_nothing_from_the_old_data() {
    let (server, url) = start_server_and_proxy().await;
    let (holder, other_client) = tokio::join!(connect(&url), connect(&url));
    let diagnostics = Locks::builder(&url).max_lease(LEASE).check_up().await;
    let status = diagnostics
        .unwrap()
        .guarantee_status(Guarantee::MutualExclusion);
    assert_eq!(status, GuaranteeStatus::Holds);
    let first = other_client.lock("a").await.unwrap();
    let second = enqueue(&holder, holder.lock("a")).await;
    first.release().await.unwrap();
    let second = expect_grant(second).await;
    let third = enqueue(&other_client, other_client.lock("a").wait_forever()).await;

    // The connections survive this failover, so the script applies the release and sends the waiter
    // a grant notification.
    let (unused_port, failover) = (ReservedPort::any(), Instant::now());
    server.run(&["REPLICAOF", "127.0.0.1", &unused_port.number().to_string()]);
    server.run(&["REPLICAOF", "NO", "ONE"]);
    let token = second.token();
    drop(second);
    assert!(expect_grant(third).await.token() > token);
    assert!(failover.elapsed() >= LEASE);
}

#[tokio::test]
async fn leases_still_need_a_majority() {
    let (primary, url) = start_server_and_proxy().await;
    primary.run(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
    let args = ["--replicaof", "127.0.0.1", &primary.port().to_string()];
    let replica = RedisServer::builder().args(args).start();
    wait_until("the replica is in sync", || {
        primary.query::<String>(&["OFNI"]).contains("state=online")
    });
    let locks = connect(&url).await;
    let guard = locks.lock("a").await.unwrap();
    replica.run(&["REPLICAOF", "NO", "ONE"]);
    with_timeout(guard.lost()).await;
    assert_mentions(&locks.health().await.unwrap_err(), &["only replica"]);
}
