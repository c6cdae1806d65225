//! Upgrading a database that was filled at schema version 2.

use std::time::Duration;

use hallpass::Locks;
use hallpass::postgres::job::{self, ClaimOutcome, Job, Schedule, Skip, Status};
use hallpass::postgres::{self, Error, Fence, IdempotencyKey};
use hallpass_test_support::PostgresServer;
use sqlx::{Executor, PgPool};

use crate::jobs::clock::{connect_with_test_clock, set_clock};
use crate::jobs::runners::claim_job;

/// The fixture has a daily job named after each status.
const JOBS: [(&str, Status); 4] = [
    ("succeeded", Status::Succeeded),
    ("failed", Status::Failed),
    ("abandoned", Status::Abandoned),
    ("running", Status::Running),
];

async fn upgrade_fixture() -> (PostgresServer, PgPool, Locks) {
    let server = PostgresServer::start();
    let pool = postgres::connect(&server.url()).await.unwrap();
    let fixture = include_str!("schema_version_2.sql");
    pool.execute(fixture).await.unwrap();
    postgres::migrate(&pool).await.unwrap();
    let pool = connect_with_test_clock(&pool).await;
    set_clock(&pool, "2020-01-02 13:00Z").await;
    (server, pool, Locks::connect("memory:").await.unwrap())
}

fn build_daily_job(name: &str) -> Job {
    Job::new(name, Schedule::every(Duration::from_hours(24)).unwrap()).unwrap()
}

#[tokio::test]
async fn no_job_runs_twice_in_any_namespace() {
    let (_server, pool, locks) = &upgrade_fixture().await;
    let other_client = &Locks::connect("memory:?namespace=other").await.unwrap();
    for (name, status) in JOBS {
        set_clock(pool, "2020-01-02 13:00Z").await;
        let before = job::runs(pool, name, 50).await.unwrap();
        assert_eq!((before[0].status, &*before[0].runner), (status, "host:1"));
        assert_eq!(before[0].namespace, None);
        let job = build_daily_job(name);
        for client in [locks, other_client] {
            let decision = job.claim_due(client, pool).await.unwrap();
            assert!(
                matches!(decision, ClaimOutcome::Skipped(..)),
                "{name}: {decision:?}"
            );
        }
        set_clock(pool, "2020-01-03 13:00Z").await;
        for client in [locks, other_client] {
            let _ = claim_job(&job, client, pool)
                .await
                .finish(Ok(()))
                .await
                .unwrap();
        }
        let after = job::runs(pool, name, 50).await.unwrap();
        assert_eq!(after.len(), before.len() + 2);
    }
}

#[tokio::test]
async fn retries_continue_only_after_a_recorded_failure() {
    let (_server, pool, locks) = &upgrade_fixture().await;
    for name in ["running", "abandoned"] {
        let job = build_daily_job(name).max_attempts(3);
        let decision = job.claim_due(locks, pool).await.unwrap();
        assert!(
            matches!(decision, ClaimOutcome::Skipped(_, Skip::OtherStore)),
            "{decision:?}"
        );
    }
    let retry = claim_job(&build_daily_job("failed").max_attempts(2), locks, pool).await;
    let _ = retry.finish(Ok(())).await.unwrap();
    let runs = job::runs(pool, "failed", 50).await.unwrap();
    assert_eq!((runs.len(), runs[0].attempts), (1, 2));
    assert_eq!(runs[0].history[0].error.as_deref(), Some("card declined"));
}

#[tokio::test]
async fn a_version_2_runner_can_neither_start_an_attempt_nor_prune_a_newest_run() {
    let (_server, pool, locks) = &upgrade_fixture().await;
    let start = "INSERT INTO hallpass_job_runs
            (job, period, status, attempts, runner, token, started_at)
        VALUES ('failed', '2020-01-02Z', 'running', 2, 'host:1', 1, clock_timestamp())
        ON CONFLICT (job, period) DO UPDATE SET status = 'running', attempts = 2";
    let message = pool.execute(start).await.unwrap_err().to_string();
    assert!(message.contains("ON CONFLICT"), "{message}");

    let other_client = &Locks::connect("memory:?namespace=other").await.unwrap();
    for (client, time) in [(locks, "2020-01-03Z"), (other_client, "2020-01-04Z")] {
        set_clock(pool, time).await;
        let claim = claim_job(&build_daily_job("failed"), client, pool).await;
        let _ = claim.finish(Ok(())).await.unwrap();
    }
    let prune = "DELETE FROM hallpass_job_runs run
        WHERE period < (SELECT max(period) FROM hallpass_job_runs WHERE job = run.job)";
    let message = pool.execute(prune).await.unwrap_err().to_string();
    assert!(message.contains("foreign key"), "{message}");
}

#[tokio::test]
async fn fences_and_idempotency_keys_are_kept() {
    let (_server, pool, locks) = &upgrade_fixture().await;
    let apply_fence = async |name: &str, token| {
        let mut tx = pool.begin().await.unwrap();
        let fence = Fence::exclusive(locks, name, token).unwrap();
        fence.apply(&mut tx).await
    };
    let shared_token = 1_799_562_697_390_812;
    for (name, token) in [
        ("exclusive", 1000),
        ("pruned", 500),
        ("shared", shared_token),
    ] {
        let stale = apply_fence(name, token - 1).await;
        let is_stale = matches!(stale, Err(Error::Stale { highest, .. }) if highest == token);
        assert!(is_stale, "{name}: {stale:?}");
        apply_fence(name, token + 1).await.unwrap();
    }

    let charge = async |request: &str| {
        let key = IdempotencyKey::new("charge", "key-1", &request).unwrap();
        key.run(pool, async |_| Ok::<_, Error>(0_u32)).await
    };
    let response = charge("10 EUR").await.unwrap();
    assert_eq!((response.value, response.replayed), (42, true));
    assert!(matches!(
        charge("20 EUR").await,
        Err(Error::KeyReused { .. })
    ));
}
