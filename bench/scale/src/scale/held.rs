//! One client that holds a million locks.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hallpass::{Guard, Locks};
use hallpass_test_support::{Process, RedisServer};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::redis_stats::{RedisUsage, count_fields, start_slowlog_server, take_longest_call};
use crate::HEAP;
use crate::report::{Row, format_number};

const LOCK_COUNT: usize = 1_000_000;
const ACQUIRE_TASK_COUNT: usize = 250;
const RENEWAL_WINDOW: Duration = Duration::from_secs(10);
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn measure_held_locks() -> Result<Vec<Row>> {
    let server = start_slowlog_server();
    let locks = Locks::connect(server.url()).await?;
    let one = locks.lock(format_name(0)).await?;
    let (calls_for_one, bytes_for_one) = measure_renewals(&server).await?;
    one.release().await?;

    let idle_fields = count_fields(&server);
    let (heap, memory) = (HEAP.allocated(), server.info::<usize>("used_memory"));
    let bytes_per_lock =
        |now: usize, before: usize| (now as f64 - before as f64) / LOCK_COUNT as f64;
    let start = Instant::now();
    let guards = acquire_all(&locks).await?;
    let acquire_time = start.elapsed();
    let in_client = bytes_per_lock(HEAP.allocated(), heap);
    let longest_acquiring = take_longest_call(&server, "acquiring 1,000,000 locks")?;
    let (calls, bytes) = measure_renewals(&server).await?;
    let longest_holding = take_longest_call(&server, "holding them")?;
    let in_redis = bytes_per_lock(server.info("used_memory"), memory);
    let all_held = guards.iter().flatten().all(Guard::is_held);
    ensure!(all_held, "the locks were lost");

    let start = Instant::now();
    drop(guards);
    wait_for_field_count(&server, idle_fields).await?;
    let times = format!("{acquire_time:.1?}; {:.1?}", start.elapsed());
    let retained = format!(
        "{} bytes",
        format_number(bytes_per_lock(HEAP.allocated(), heap))
    );
    let longest_releasing = take_longest_call(&server, "dropping them all at once")?;
    locks.close().await?;

    let traffic =
        format!("{calls} calls of {bytes:.0} bytes against {calls_for_one} of {bytes_for_one:.0}");
    // The window's edge may fall on either side of a renewal.
    let same = calls <= calls_for_one + 1.0 && bytes <= bytes_for_one * 1.1;
    Ok(vec![
        Row::at_most(
            "1,000,000 locks: client heap each",
            in_client,
            400.0,
            "bytes",
        ),
        Row::at_most(
            "1,000,000 locks: Redis memory each",
            in_redis,
            200.0,
            "bytes",
        ),
        Row::new("Renewals in 10 s, 1,000,000 locks against 1", traffic).target("the same", same),
        Row::new("Time to acquire 1,000,000 locks; to release them", times),
        Row::new("Client heap kept after their release, each", retained),
        longest_acquiring,
        longest_holding,
        longest_releasing,
    ])
}

pub async fn measure_crash_cleanup() -> Result<Vec<Row>> {
    let server = start_slowlog_server();
    let other_client = Locks::connect(server.url()).await?;
    let idle_fields = count_fields(&server);
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["hold-locks", &server.url()]);
    let mut holder_process = Process::spawn(command.stdout(Stdio::piped()))?;
    let output = holder_process.child().stdout.take().context("no pipe")?;
    let ready = BufReader::new(output).lines().next();
    ready.context("the client ended before it had its locks")??;
    ensure!(
        count_fields(&server) >= LOCK_COUNT,
        "the locks are not in the store"
    );

    server.run(&["SLOWLOG", "RESET"]);
    holder_process.kill();
    let killed = Instant::now();
    other_client
        .lock(format_name(LOCK_COUNT / 2))
        .await?
        .release()
        .await?;
    let first_free = killed.elapsed();
    wait_for_field_count(&server, idle_fields).await?;
    let times = format!("{first_free:.1?}; {:.1?}", killed.elapsed());
    let longest = take_longest_call(&server, "cleaning up 1,000,000 locks of a killed client")?;
    other_client.close().await?;
    let label = "From that kill until a waiter has one of the locks; until all are removed";
    Ok(vec![longest, Row::new(label, times)])
}

/// Acquires `LOCK_COUNT` locks, prints `ready`, and holds them until the process is killed.
pub async fn hold_locks(url: &str) -> Result<()> {
    let locks = Locks::connect(url).await?;
    let _guards = acquire_all(&locks).await?;
    println!("ready");
    std::future::pending().await
}

pub(super) fn format_name(number: usize) -> String {
    format!("order:{number:010}")
}

/// The vectors have no spare capacity, so they add only the size of a guard to each lock.
pub(super) async fn acquire_all(locks: &Locks) -> Result<Vec<Vec<Guard>>> {
    let mut tasks = JoinSet::new();
    for first in 0..ACQUIRE_TASK_COUNT {
        let locks = locks.clone();
        tasks.spawn(async move {
            let mut guards = Vec::with_capacity(LOCK_COUNT / ACQUIRE_TASK_COUNT);
            for number in (first..LOCK_COUNT).step_by(ACQUIRE_TASK_COUNT) {
                guards.push(locks.lock(format_name(number)).await?);
            }
            Ok(guards)
        });
    }
    tasks.join_all().await.into_iter().collect()
}

/// The calls of an idle client in one window, and the bytes that it sends for each.
async fn measure_renewals(server: &RedisServer) -> Result<(f64, f64)> {
    let start = RedisUsage::read(server)?;
    sleep(RENEWAL_WINDOW).await;
    let end = RedisUsage::read(server)?;
    let (usage, reading) = (end.since(&start), RedisUsage::read(server)?.since(&end));
    // A renewal that falls between the last two readings is taken off both counts.
    let bytes = usage.bytes_received - reading.bytes_received;
    Ok((usage.calls, bytes / (usage.calls - reading.calls)))
}

async fn wait_for_field_count(server: &RedisServer, idle_fields: usize) -> Result<()> {
    let start = Instant::now();
    // The sweep's cursor is a field that an idle namespace may not have had yet.
    while let remaining @ 2.. = count_fields(server).saturating_sub(idle_fields) {
        let is_within_limit = start.elapsed() < CLEANUP_TIMEOUT;
        ensure!(
            is_within_limit,
            "{remaining} fields are left after {CLEANUP_TIMEOUT:?}"
        );
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
