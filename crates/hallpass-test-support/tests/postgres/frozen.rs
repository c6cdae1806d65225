//! A holder in another process that is frozen between its read and its write.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use hallpass::Locks;
use hallpass::postgres::{self, Options};
use hallpass_test_support::{PgBouncer, Process, RedisServer};

use crate::support::{TestContext, increment, read_counter, write_counter};

const URLS_VARIABLE: &str = "HALLPASS_TEST_FROZEN_URLS";

#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Transaction,
    /// It never checks the lock again, like one that is frozen just after its last check.
    Fenced,
    Unfenced,
}

fn await_freeze() {
    println!("step: read");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

async fn run_holder(holder: Holder, store: &str, database: &str) -> Result<i64, postgres::Error> {
    let locks = Locks::connect(store).await?;
    let pool = postgres::connect(database).await?;
    if holder == Holder::Transaction {
        let transaction = locks.lock("a").transaction(&pool, async |tx| {
            let n = read_counter(tx).await?;
            await_freeze();
            write_counter(tx, n + 1).await
        });
        return transaction.await;
    }
    let guard = locks.lock("a").await?;
    let mut tx = pool.begin().await?;
    if holder == Holder::Fenced {
        guard.fence(&mut tx).await?;
    }
    let n = read_counter(&mut tx).await?;
    await_freeze();
    write_counter(&mut tx, n + 1).await?;
    tx.commit().await?;
    Ok(n + 1)
}

/// Runs `test` again as the holder, and checks how many reported increments the counter lacks.
async fn assert_lost_updates(test: &str, holder: Holder, use_pgbouncer: bool, lost_updates: i64) {
    if let Ok(urls) = std::env::var(URLS_VARIABLE) {
        let (store, database) = urls.split_once(' ').unwrap();
        return println!(
            "step: {}",
            run_holder(holder, store, database).await.is_ok()
        );
    }
    let redis = RedisServer::start();
    let store = redis.url() + "?max_lease=2s";
    let context = TestContext::start().await;
    let locks = Locks::connect(&store).await.unwrap();
    let bouncer = use_pgbouncer.then(|| PgBouncer::start(&context.server));
    let uncached = |bouncer: &PgBouncer| bouncer.url() + "?statement-cache-capacity=0";
    let database = bouncer.as_ref().map_or(context.server.url(), uncached);
    let mut process = Process::spawn(
        Command::new(std::env::current_exe().unwrap())
            .args([&format!("frozen::{test}"), "--exact", "--nocapture"])
            .env(URLS_VARIABLE, format!("{store} {database}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped()),
    )
    .unwrap();
    let lines = BufReader::new(process.child().stdout.take().unwrap()).lines();
    let mut steps = lines.filter_map(|it| Some(it.unwrap().split_once("step: ")?.1.to_owned()));
    assert_eq!(steps.next().unwrap(), "read");
    process.freeze();

    let pool = postgres::connect(&database).await.unwrap();
    let options = match holder {
        Holder::Unfenced => Options::default().unfenced(),
        _ => Options::default(),
    };
    let successor =
        (locks.lock("a")).transaction_with(&pool, options, async |tx| increment(tx).await);
    assert_eq!(successor.await.unwrap(), 1);

    process.thaw();
    writeln!(process.child().stdin.as_ref().unwrap()).unwrap();
    let reported = 1 + i64::from(steps.next().unwrap() == "true");
    assert_eq!(reported - context.read_counter().await, lost_updates);
}

#[tokio::test]
async fn transaction_loses_no_update() {
    assert_lost_updates("transaction_loses_no_update", Holder::Transaction, false, 0).await;
}

#[tokio::test]
async fn a_manual_fence_loses_no_update() {
    assert_lost_updates("a_manual_fence_loses_no_update", Holder::Fenced, false, 0).await;
}

#[tokio::test]
async fn a_manual_fence_loses_no_update_through_pgbouncer() {
    assert_lost_updates(
        "a_manual_fence_loses_no_update_through_pgbouncer",
        Holder::Fenced,
        true,
        0,
    )
    .await;
}

#[tokio::test]
async fn an_unfenced_holder_loses_an_update() {
    assert_lost_updates(
        "an_unfenced_holder_loses_an_update",
        Holder::Unfenced,
        false,
        1,
    )
    .await;
}
