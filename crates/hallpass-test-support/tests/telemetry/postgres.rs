use std::time::Duration;

use hallpass::postgres::job::{Job, Schedule};
use hallpass::postgres::{self, Error, Fence};
use hallpass_test_support::PostgresServer;
use tokio::sync::OnceCell;

use crate::support::{connect, sum_metric};

#[tokio::test(flavor = "multi_thread")]
async fn fences_and_jobs_count_their_results() {
    run_fence_and_job_scenario().await;
}

/// Runs once, since the test of the alert rules needs it too.
pub async fn run_fence_and_job_scenario() {
    static DONE: OnceCell<()> = OnceCell::const_new();
    DONE.get_or_init(check_results).await;
}

async fn check_results() {
    let (server, locks) = (PostgresServer::start(), connect("memory:").await);
    let pool = postgres::connect(&server.url()).await.unwrap();
    postgres::migrate(&pool).await.unwrap();

    hallpass::declare_resource_types(["account"]);
    let fence = |token| Fence::exclusive(&locks, "account:1", token).unwrap();
    let apply = async |fence: Fence| fence.apply(&mut pool.begin().await.unwrap()).await;
    let mut first = pool.begin().await.unwrap();
    fence(2).apply(&mut first).await.unwrap();
    let blocked = apply(fence(3).wait(Duration::from_millis(10))).await;
    assert!(matches!(blocked, Err(Error::Blocked(_))));
    first.commit().await.unwrap();
    assert!(matches!(apply(fence(1)).await, Err(Error::Stale { .. })));
    for reason in ["blocked", "stale"] {
        assert_eq!(
            sum_metric("fence_rejections_total", &["account", reason]),
            1.0
        );
    }

    let job = Job::new("report", Schedule::cron("@yearly").unwrap()).unwrap();
    let job = job.max_attempts(3);
    drop(job.claim_due(&locks, &pool).await.unwrap());
    for result in [Err("no paper"), Ok(())] {
        _ = job
            .run_due(&locks, &pool, |_| async move { result })
            .await
            .unwrap();
    }
    for result in ["abandoned", "failed", "succeeded"] {
        assert_eq!(sum_metric("job_runs_total", &["report", result]), 1.0);
    }
    assert!(sum_metric("attempts_total", &["job", "granted"]) >= 3.0);
}
