//! How many commands a request sends to the server.

use hallpass::Locks;
use hallpass_test_support::RedisServer;
use redis::FromRedisValue;

use crate::support::*;

/// The commands that the client sends during `work`, on the connection that carries its requests.
/// Renewals have another.
async fn capture_commands<T>(
    server: &RedisServer,
    locks: &Locks,
    work: impl IntoFuture<Output = T>,
) -> (T, Vec<String>) {
    let mut monitor = server.admin();
    redis::cmd("MONITOR").exec(&mut monitor).unwrap();
    let output = work.await;
    // Allow time for any background call, which would otherwise be batched with the marker.
    tokio::time::sleep(SHORT_DELAY).await;
    locks.holders("end marker").await.unwrap();

    // A line reads: TIME [DATABASE ADDRESS] "COMMAND" "ARGUMENT"...
    let get_field = |line: &str, index| line.split(' ').nth(index).unwrap().to_owned();
    let mut lines: Vec<String> = Vec::new();
    loop {
        let line = String::from_redis_value(monitor.recv_response().unwrap()).unwrap();
        if line.contains("end marker") && get_field(&line, 2) != "lua]" {
            lines.retain(|earlier| get_field(earlier, 2) == get_field(&line, 2));
            let commands = lines.iter().map(|line| get_field(line, 3).replace('"', ""));
            return (output, commands.collect());
        }
        lines.push(line);
    }
}

#[tokio::test]
async fn eight_free_names_cost_one_call_to_acquire_and_one_to_release() {
    let server = RedisServer::start();
    let locks = connect(&server.url()).await;
    let request = locks.lock_all(["a", "b", "c", "d", "e", "f"]);
    let request = request.and_read("g").and_permit("h", 3);
    let (guard, acquiring) = capture_commands(&server, &locks, request).await;
    assert_eq!(acquiring, ["EVALSHA"]);
    let (released, releasing) = capture_commands(&server, &locks, guard.unwrap().release()).await;
    released.unwrap();
    assert_eq!(releasing, ["EVALSHA"]);
}

#[tokio::test]
async fn a_re_entry_costs_no_call() {
    let server = RedisServer::start();
    let locks = connect(&server.url()).await;
    let request = locks.lock("a").and_read("b").and_permit("c", 3);
    let guard = request.await.unwrap();
    let re_enter = async {
        let child = guard.read_all(["a", "b"]).and_permit("c", 3).await.unwrap();
        child.release().await.unwrap();
        let nested = guard.lock("a").with(|_| locks.lock("a").with(async |_| {}));
        nested.await.unwrap().unwrap();
    };
    assert_eq!(capture_commands(&server, &locks, re_enter).await.1, [""; 0]);
}
