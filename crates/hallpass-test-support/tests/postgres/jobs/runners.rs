//! Replicas that share a job.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use hallpass::Locks;
use hallpass::postgres::job::{
    self, AttemptOutcome, Claim, ClaimOutcome, Error, Job, Schedule, Skip, Status,
};
use hallpass_test_support::{PgBouncer, PostgresServer, TEST_TIMEOUT};
use sqlx::{Executor, PgPool};
use tokio::time::{sleep, timeout};

use super::clock::connect_with_test_clock;
use crate::support::{TestContext, increment};

async fn connect(url: impl AsRef<str>) -> (Locks, PgPool) {
    let pool = hallpass::postgres::connect(url.as_ref()).await.unwrap();
    hallpass::postgres::migrate(&pool).await.unwrap();
    (Locks::connect("memory:").await.unwrap(), pool)
}

fn build_job(seconds: f64) -> Job {
    Job::new(
        "it's; a job",
        Schedule::every(Duration::from_secs_f64(seconds)).unwrap(),
    )
    .unwrap()
}

/// A job whose period does not end during a test.
pub fn build_long_period_job() -> Job {
    build_job(3e8)
}

fn build_retrying_job() -> Job {
    build_long_period_job().max_attempts(3)
}

async fn list_run_statuses(pool: &PgPool) -> Vec<(Status, u32)> {
    let runs = job::runs(pool, "it's; a job", 100).await.unwrap();
    runs.iter().map(|run| (run.status, run.attempts)).collect()
}

pub async fn claim_job(job: &Job, locks: &Locks, pool: &PgPool) -> Claim {
    match job.claim_due(locks, pool).await.unwrap() {
        ClaimOutcome::Started(claim) => claim,
        skipped => panic!("{skipped:?}"),
    }
}

#[tokio::test]
async fn five_replicas_over_three_seconds_run_once_through_pgbouncer() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server);
    let (locks, pool) = connect(bouncer.url()).await;
    let replicas = [0, 0, 1000, 2000, 3000].map(|delay| {
        let (locks, pool) = (locks.clone(), pool.clone());
        tokio::spawn(async move {
            sleep(Duration::from_millis(delay)).await;
            build_long_period_job()
                .run_due(&locks, &pool, |_| async { Ok::<_, Error>(()) })
                .await
                .unwrap()
        })
    });
    let decisions: Vec<_> = join_all(replicas).await.into_iter().flatten().collect();
    let skips = decisions
        .iter()
        .filter(|decision| matches!(decision, ClaimOutcome::Skipped(_, Skip::Done)));
    assert_eq!(skips.count(), 4, "{decisions:?}");
    assert_eq!(list_run_statuses(&pool).await, [(Status::Succeeded, 1)]);
    assert_eq!(job::prune(&pool, Duration::ZERO).await.unwrap(), 0);
}

#[tokio::test]
async fn twenty_ticks_with_jitter_give_twenty_runs() {
    let server = PostgresServer::start();
    let (locks, pool) = connect(server.url()).await;
    let pool = connect_with_test_clock(&pool).await;
    let mut starts = Vec::new();
    for tick in 0..20_i64 {
        for jitter in [[-9, 3], [2, 11], [-14, -1]][tick as usize % 3] {
            let set = sqlx::query("UPDATE clock SET time = to_timestamp($1)");
            set.bind((600_000 + tick * 60 + jitter) as f64)
                .execute(&pool)
                .await
                .unwrap();
            let work = |attempt: job::Attempt| {
                starts.push(attempt.period().start.as_second());
                async { Ok::<_, Error>(()) }
            };
            let _ = build_job(60.0).run_due(&locks, &pool, work).await.unwrap();
        }
    }
    assert_eq!(
        starts,
        Vec::from_iter((0..20).map(|tick| 600_000 + tick * 60))
    );
    assert_eq!(
        job::prune(&pool, Duration::from_secs(1 << 40))
            .await
            .unwrap(),
        0
    );
    assert_eq!(job::prune(&pool, Duration::ZERO).await.unwrap(), 19);

    // The clock is set back into a period whose row is gone.
    let set = sqlx::query("UPDATE clock SET time = to_timestamp(600000)");
    set.execute(&pool).await.unwrap();
    let decision = build_job(60.0).claim_due(&locks, &pool).await.unwrap();
    assert!(matches!(
        decision,
        ClaimOutcome::Skipped(_, Skip::Superseded)
    ));
}

#[tokio::test]
async fn a_stale_runner_cannot_touch_its_successors_row() {
    let server = PostgresServer::start();
    let (locks, pool) = connect(server.url()).await;
    let crashed = claim_job(&build_long_period_job(), &locks, &pool).await;
    let stale = crashed.attempt().clone();
    let tx = stale.begin(&pool).await.unwrap();
    drop(crashed);
    let successor = claim_job(&build_retrying_job(), &locks, &pool).await;
    let late = stale.succeed_in(tx).await;
    assert!(matches!(late, Err(Error::TakenOver)));
    assert_eq!(list_run_statuses(&pool).await, [(Status::Running, 2)]);

    let work = |attempt: job::Attempt| {
        let pool = pool.clone();
        async move {
            attempt
                .succeed_in(attempt.begin(&pool).await.unwrap())
                .await
                .unwrap();
            Err::<(), _>("after the commit")
        }
    };
    assert_eq!(
        successor.run(work).await.unwrap(),
        AttemptOutcome::Succeeded(None)
    );
    assert_eq!(list_run_statuses(&pool).await, [(Status::Succeeded, 2)]);
}

#[tokio::test]
async fn failures_and_panics_are_retried_up_to_the_limit() {
    let server = PostgresServer::start();
    let (locks, pool) = connect(server.url()).await;
    let job = build_retrying_job().retry_delay(Duration::from_millis(50));
    let mut scheduler = job.scheduler(&locks, &pool);
    for number in 1..=3 {
        let claim = scheduler.next(|error| panic!("{error}")).await.unwrap();
        assert_eq!(claim.attempt().number(), number);
        let work = |_| async move {
            assert_ne!(number, 2);
            Err::<(), _>("NUL\0byte")
        };
        assert!(matches!(
            claim.run(work).await.unwrap(),
            AttemptOutcome::Failed(_)
        ));
    }
    let decision = job.claim_due(&locks, &pool).await.unwrap();
    assert!(matches!(
        decision,
        ClaimOutcome::Skipped(_, Skip::Exhausted)
    ));
    assert_eq!(list_run_statuses(&pool).await, [(Status::Failed, 3)]);
}

#[tokio::test]
async fn runs_that_outlast_their_period_never_overlap() {
    static RUNNING: AtomicU32 = AtomicU32::new(0);
    let server = PostgresServer::start();
    let (locks, pool) = connect(server.url()).await;
    let (report, mut reports) = tokio::sync::mpsc::unbounded_channel();
    for _ in 0..3 {
        let (locks, pool, report) = (locks.clone(), pool.clone(), report.clone());
        let work = move |attempt: job::Attempt| {
            let report = report.clone();
            async move {
                let others = RUNNING.fetch_add(1, SeqCst);
                sleep(Duration::from_millis(250)).await;
                RUNNING.fetch_sub(1, SeqCst);
                report.send((others, attempt.period().start))
            }
        };
        tokio::spawn(async move { build_job(0.1).run_forever(&locks, &pool, work).await });
    }
    let mut last = None;
    for _ in 0..5 {
        let (others, period) = reports.recv().await.unwrap();
        assert_eq!(others, 0);
        assert!(last.replace(period) < Some(period));
    }
}

#[tokio::test]
async fn only_the_latest_missed_period_is_run_and_a_new_job_waits() {
    let server = PostgresServer::start();
    let (locks, pool) = connect(server.url()).await;
    let job = Job::new("it's; a job", Schedule::cron("@yearly").unwrap()).unwrap();
    let mut scheduler = job.scheduler(&locks, &pool);
    assert!(
        timeout(Duration::from_millis(300), scheduler.next(|_| ()))
            .await
            .is_err()
    );

    let old = "INSERT INTO hallpass_job_runs (job, namespace, period, status, attempts, runner, token, started_at)
        VALUES ('it''s; a job', 'hallpass', '2001-01-01Z', 'running', 1, 'gone', 1, '2001-01-01Z')";
    sqlx::query(old).execute(&pool).await.unwrap();
    let claim = scheduler.next(|_| ()).await.unwrap();
    assert!(claim.attempt().period().end > job::Timestamp::now());
    assert_eq!(
        claim.finish(Ok(7)).await.unwrap(),
        AttemptOutcome::Succeeded(Some(7))
    );
    assert_eq!(
        list_run_statuses(&pool).await,
        [(Status::Succeeded, 1), (Status::Abandoned, 1)]
    );
}

#[tokio::test]
async fn a_frozen_runners_open_transaction_does_not_block_its_successor_permanently() {
    let context = TestContext::start().await;
    let (locks, pool) = (
        Locks::connect("memory:?lease=2s").await.unwrap(),
        &context.pool,
    );
    let frozen = claim_job(&build_long_period_job(), &locks, pool).await;
    let stale = frozen.attempt().clone();
    let mut open = stale.begin(pool).await.unwrap();
    increment(&mut open).await.unwrap();
    drop(frozen);

    let work = async |attempt: job::Attempt| {
        let mut tx = attempt.begin(pool).await?;
        increment(&mut tx).await?;
        attempt.succeed_in(tx).await
    };
    let successor = claim_job(&build_retrying_job(), &locks, pool).await;
    let ended = timeout(TEST_TIMEOUT, successor.run(work)).await.unwrap();
    assert_eq!(ended.unwrap(), AttemptOutcome::Succeeded(Some(())));
    assert!(stale.succeed_in(open).await.is_err());
    assert!(matches!(stale.begin(pool).await, Err(Error::Lock(_))));
    assert_eq!(context.read_counter().await, 1);
}

#[tokio::test]
async fn work_that_ended_its_transaction_does_not_succeed() {
    use hallpass::postgres::Error::EndedByWork;

    let TestContext { locks, pool, .. } = &TestContext::start().await;
    let claim = claim_job(&build_long_period_job(), locks, pool).await;
    for sql in ["ROLLBACK", "ROLLBACK; BEGIN"] {
        let mut tx = claim.attempt().begin(pool).await.unwrap();
        tx.execute(sql).await.unwrap();
        let outcome = claim.attempt().succeed_in(tx).await;
        assert!(matches!(outcome, Err(Error::Database(EndedByWork))));
        assert_eq!(list_run_statuses(pool).await, [(Status::Running, 1)]);
    }
}
