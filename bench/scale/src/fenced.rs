//! A fenced transaction compared with the same transaction with no lock.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hallpass::Locks;
use hallpass::postgres::sqlx::postgres::PgPoolOptions;
use hallpass::postgres::sqlx::{self, PgConnection, PgPool};
use hallpass::postgres::{self, Error};
use hallpass_test_support::PostgresServer;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::report::{Report, Row, format_number, format_results, format_targets};
use crate::stores;

const TASKS: u32 = 64;
const TRIAL_DURATION: Duration = Duration::from_secs(2);
const ROUNDS: usize = 5;
const TARGET_PERCENT: f64 = 70.0;

const SETTINGS: &str = "SELECT string_agg(format('`%s = %s`', name, setting), ', ' ORDER BY name)
    FROM pg_settings
    WHERE name IN ('fsync', 'full_page_writes', 'server_version', 'synchronous_commit')";

pub fn run(runtime: &Runtime, _only: &str) -> Result<Report> {
    let (server, store) = (PostgresServer::start_with(&[]), stores::redis()?);
    runtime.block_on(compare(&server.url(), &store.url))
}

async fn compare(database: &str, store: &str) -> Result<Report> {
    let locks = Locks::connect(store).await?;
    let pool = PgPoolOptions::new().max_connections(TASKS);
    let pool = pool.connect(database).await?;
    postgres::migrate(&pool).await?;
    let create = "CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint NOT NULL)";
    sqlx::query(create).execute(&pool).await?;
    let fill = sqlx::query("INSERT INTO accounts SELECT generate_series(1, $1), 0");
    fill.bind(i64::from(TASKS)).execute(&pool).await?;

    let mut rates = [Vec::new(), Vec::new()];
    let mut commits = 0;
    for _ in 0..=ROUNDS {
        for (rates, locks) in rates.iter_mut().zip([None, Some(&locks)]) {
            let start = Instant::now();
            let count = run_trial(&pool, locks).await?;
            rates.push(count as f64 / start.elapsed().as_secs_f64());
            commits += count;
        }
    }
    let total = sqlx::query_scalar("SELECT sum(balance)::bigint FROM accounts");
    let total: i64 = total.fetch_one(&pool).await?;
    ensure!(total == commits, "{commits} commits added up to {total}");

    let [unlocked, fenced] = rates.map(|mut rates| {
        // The first round warms up.
        rates.remove(0);
        rates.sort_by(f64::total_cmp);
        rates[ROUNDS / 2]
    });
    let percent = 100.0 * fenced / unlocked;
    let rows = [
        Row::new(
            "With no lock",
            format!("{} a second", format_number(unlocked)),
        ),
        Row::new(
            "Locked and fenced",
            format!("{} a second", format_number(fenced)),
        ),
        Row::new("Share of the rate", format!("{}%", percent.floor()))
            .target(format!("{TARGET_PERCENT}%"), percent >= TARGET_PERCENT),
    ];
    let table = format_results(&rows);
    let settings: String = sqlx::query_scalar(SETTINGS).fetch_one(&pool).await?;
    Ok(Report {
        markdown: format!("{table}\nPostgreSQL had {settings}.\n"),
        targets: format_targets(&rows),
        failures: Vec::new(),
    })
}

/// Counts the commits of all tasks in one trial.
async fn run_trial(pool: &PgPool, locks: Option<&Locks>) -> Result<i64> {
    let end = Instant::now() + TRIAL_DURATION;
    let mut tasks = JoinSet::new();
    for id in 1..=i64::from(TASKS) {
        let (pool, locks) = (pool.clone(), locks.cloned());
        tasks.spawn(async move {
            let name = format!("account:{id}");
            let mut commits = 0;
            while Instant::now() < end {
                if let Some(locks) = &locks {
                    let request = locks.lock(&name);
                    (request.transaction(&pool, async |tx| deposit(tx, id).await)).await?;
                } else {
                    let mut tx = pool.begin().await?;
                    deposit(&mut tx, id).await?;
                    tx.commit().await?;
                }
                commits += 1;
            }
            anyhow::Ok(commits)
        });
    }
    tasks.join_all().await.into_iter().sum()
}

async fn deposit(tx: &mut PgConnection, id: i64) -> Result<(), Error> {
    let read = sqlx::query_scalar("SELECT balance FROM accounts WHERE id = $1");
    let balance: i64 = read.bind(id).fetch_one(&mut *tx).await?;
    let write = sqlx::query("UPDATE accounts SET balance = $2 WHERE id = $1");
    write.bind(id).bind(balance + 1).execute(tx).await?;
    Ok(())
}
