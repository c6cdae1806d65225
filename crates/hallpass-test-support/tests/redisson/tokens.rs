use std::fs;
use std::time::Duration;

use futures_util::future::join_all;
use hallpass::Locks;
use hallpass::postgres;
use hallpass_test_support::PostgresServer;
use tokio::time::sleep;

use crate::context::{LEASE, TestContext};

const WORKERS: usize = 4;
const ROUNDS: usize = 25;

pub async fn mixed_workers_lose_no_update(context: &TestContext) {
    let other = Locks::builder(&context.url)
        .max_lease(LEASE)
        .connect()
        .await
        .unwrap();
    for kind in ["fenced", "write"] {
        let counter = tempfile::NamedTempFile::new().unwrap();
        let (file, name) = (counter.path(), format!("counter-{kind}"));
        let add = async |locks: &Locks| {
            for _ in 0..ROUNDS {
                let added = locks.lock(&name).with(async |held| {
                    let before = fs::read_to_string(file).unwrap();
                    sleep(Duration::from_millis(1)).await;
                    fs::write(file, format!("{before}rust {}\n", held.token())).unwrap();
                });
                added.await.unwrap();
            }
        };
        let count = format!("count {kind} {name} {} {WORKERS} {ROUNDS}", file.display());
        let clients = [&context.locks, &other].into_iter().cycle().take(WORKERS);
        let (done, _) = tokio::join!(context.jvm.call(&count), join_all(clients.map(add)));
        assert_eq!(done, "true");

        let text = fs::read_to_string(file).unwrap();
        let holds: Vec<_> = text.lines().map(|it| it.split_once(' ').unwrap()).collect();
        assert_eq!(holds.len(), 2 * WORKERS * ROUNDS);
        let tokens = holds.iter().map(|(_, token)| token.parse::<u64>().unwrap());
        assert!(
            tokens.filter(|it| *it > 0).is_sorted_by(|a, b| a < b),
            "{text}"
        );
        let changes = holds
            .windows(2)
            .filter(|pair| pair[0].0 != pair[1].0)
            .count();
        println!(
            "{}, {kind}: {changes} handoffs between Rust and the JVM",
            context.test_name
        );
    }
}

pub async fn the_fence_accepts_both_sides_tokens(TestContext { locks, jvm, .. }: &TestContext) {
    let server = PostgresServer::start();
    let pool = postgres::connect(&server.url()).await.unwrap();
    postgres::migrate(&pool).await.unwrap();
    // Calls the fence with the SQL that the manual gives for a JVM.
    let is_accepted = async |token: u64| {
        let manual = include_str!("../../../../docs/redisson.md");
        let call = manual
            .lines()
            .find(|it| it.starts_with("CALL hallpass_fence"));
        let call = call.unwrap().replacen('?', "$1", 1).replacen('?', "$2", 1);
        let call = sqlx::query(sqlx::AssertSqlSafe(call)).bind("order:42");
        call.bind(token as i64).execute(&pool).await.is_ok()
    };
    for _ in 0..3 {
        let jvm_token = jvm.lock("fenced", "order:42").await;
        assert!(is_accepted(jvm_token).await);
        jvm.unlock("fenced", "order:42").await;

        let guard = locks.lock("order:42").await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        guard.fence(&mut tx).await.unwrap();
        tx.commit().await.unwrap();
        assert!(!is_accepted(jvm_token).await);
    }
}
