//! Which attempts are started and recorded, across namespaces, schedule changes and lost commits.

use std::time::Duration;

use hallpass::Locks;
use hallpass::postgres;
use hallpass::postgres::job::{self, AttemptOutcome, ClaimOutcome, Job, Schedule, Skip, Status};
use hallpass_test_support::{Proxy, TEST_TIMEOUT};
use sqlx::Executor;
use tokio::time::timeout;

use super::clock::{connect_with_test_clock, set_clock};
use super::runners::{build_long_period_job, claim_job};
use crate::support::TestContext;

const JOB_NAME: &str = "it's; a job";

/// Returns the start of the period that was run, if one was.
async fn trigger_job(schedule: &Schedule, context: &TestContext, time: &str) -> Option<String> {
    set_clock(&context.pool, time).await;
    let job = Job::new(JOB_NAME, schedule.clone()).unwrap();
    let work = async |attempt: job::Attempt| Ok::<_, String>(attempt.period().start.to_string());
    match job
        .run_due(&context.locks, &context.pool, work)
        .await
        .unwrap()
    {
        ClaimOutcome::Started(AttemptOutcome::Succeeded(start)) => start,
        ClaimOutcome::Skipped(_, Skip::Done) => None,
        unexpected => panic!("{unexpected:?}"),
    }
}

async fn start_with_test_clock() -> TestContext {
    let mut context = TestContext::start().await;
    context.pool = connect_with_test_clock(&context.pool).await;
    context
}

fn build_interval(hours: u64) -> Schedule {
    Schedule::every(Duration::from_hours(hours)).unwrap()
}

#[tokio::test]
async fn a_failure_or_a_crash_is_retried_only_on_request_and_stays_on_record() {
    let TestContext { locks, pool, .. } = &TestContext::start().await;
    drop(claim_job(&build_long_period_job(), locks, pool).await);
    let decision = build_long_period_job()
        .claim_due(locks, pool)
        .await
        .unwrap();
    assert!(matches!(
        decision,
        ClaimOutcome::Skipped(_, Skip::Exhausted)
    ));
    for (max_attempts, result) in [(2, Err("declined".into())), (3, Ok(()))] {
        let retry = claim_job(
            &build_long_period_job().max_attempts(max_attempts),
            locks,
            pool,
        )
        .await;
        let _ = retry.finish(result).await.unwrap();
        let decision = build_long_period_job()
            .claim_due(locks, pool)
            .await
            .unwrap();
        assert!(matches!(decision, ClaimOutcome::Skipped(..)));
    }
    let runs = job::runs(pool, JOB_NAME, 1).await.unwrap();
    let history = runs[0].history.iter();
    let history = history.map(|it| (it.number, it.status, it.error.as_deref()));
    let crash = "the runner crashed or lost its lock";
    let expected = [
        (1, Status::Abandoned, Some(crash)),
        (2, Status::Failed, Some("declined")),
        (3, Status::Succeeded, None),
    ];
    assert_eq!(Vec::from_iter(history), expected);
}

#[tokio::test]
async fn pruning_keeps_the_newest_run_of_each_namespace() {
    let mut context = start_with_test_clock().await;
    let (daily, hourly) = (build_interval(24), build_interval(1));
    assert!(
        trigger_job(&daily, &context, "2020-01-01 01:00Z")
            .await
            .is_some()
    );
    let other_client = Locks::connect("memory:?namespace=other").await.unwrap();
    let first_client = std::mem::replace(&mut context.locks, other_client);
    for time in ["2020-01-01 02:00Z", "2020-01-01 03:00Z"] {
        assert!(trigger_job(&hourly, &context, time).await.is_some());
    }
    assert_eq!(job::prune(&context.pool, Duration::ZERO).await.unwrap(), 1);
    context.locks = first_client;
    assert_eq!(
        trigger_job(&daily, &context, "2020-01-01 04:00Z").await,
        None
    );
}

#[tokio::test]
async fn a_changed_interval_or_zone_neither_skips_nor_repeats_a_run() {
    let context = start_with_test_clock().await;
    let (daily, weekly) = (build_interval(24), build_interval(7 * 24));
    let berlin = daily.clone().in_zone("Europe/Berlin").unwrap();
    // 2020-01-06 is a Monday.
    for (schedule, time, expected) in [
        (&berlin, "2020-01-07 02:00Z", Some("2020-01-06T23:00:00Z")),
        (&daily, "2020-01-07 03:00Z", None),
        (&daily, "2020-01-07 23:30Z", None),
        (&daily, "2020-01-08 02:00Z", Some("2020-01-08T00:00:00Z")),
        (&weekly, "2020-01-08 03:00Z", None),
        (&weekly, "2020-01-12 02:00Z", Some("2020-01-09T00:00:00Z")),
        (&weekly, "2020-01-12 03:00Z", None),
        (&weekly, "2020-01-13 02:00Z", Some("2020-01-13T00:00:00Z")),
        (&daily, "2020-01-14 02:00Z", Some("2020-01-14T00:00:00Z")),
    ] {
        let start = trigger_job(schedule, &context, time).await;
        assert_eq!(start.as_deref(), expected, "{time}");
    }
}

#[tokio::test]
async fn a_changed_cron_expression_waits_for_its_next_time() {
    let context = start_with_test_clock().await;
    let previous = Schedule::cron("30 2 * * *").unwrap();
    assert!(
        trigger_job(&previous, &context, "2020-01-01 10:00Z")
            .await
            .is_some()
    );
    let job = Job::new(JOB_NAME, Schedule::cron("30 3 * * *").unwrap()).unwrap();
    let mut scheduler = job.scheduler(&context.locks, &context.pool);
    let early = timeout(Duration::from_secs(1), scheduler.next(|_| ())).await;
    assert!(early.is_err(), "{early:?}");
    // A scheduler that was too slow for its first query above begins exactly at the period's start.
    set_clock(&context.pool, "2020-01-02 03:30Z").await;
    let claim = timeout(TEST_TIMEOUT, scheduler.next(|_| ())).await.unwrap();
    let start = claim.unwrap().attempt().period().start;
    assert_eq!(start.to_string(), "2020-01-02T03:30:00Z");
}

#[tokio::test]
async fn a_start_whose_commit_gets_no_response_keeps_its_attempt() {
    let context = TestContext::start().await;
    let block_commits = "CREATE FUNCTION block_commit() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER block_commit AFTER INSERT ON hallpass_job_runs
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION block_commit()";
    context.pool.execute(block_commits).await.unwrap();
    let mut blocker = context.pool.begin().await.unwrap();
    let take_lock = "SELECT pg_advisory_xact_lock(1)";
    blocker.execute(take_lock).await.unwrap();
    let proxy = Proxy::start(context.server.port());
    let url = format!("postgres://postgres@127.0.0.1:{}", proxy.port());
    let (job, pool) = (
        build_long_period_job(),
        postgres::connect(&url).await.unwrap(),
    );
    let (claim, ()) = tokio::join!(claim_job(&job, &context.locks, &pool), async {
        let is_committing = "query = 'COMMIT' AND wait_event = 'advisory'";
        context.wait_for_session(is_committing).await;
        proxy.close_connections();
        blocker.rollback().await.unwrap();
    });
    assert_eq!(claim.attempt().number(), 1);
    let ended = claim.finish(Ok(())).await.unwrap();
    assert_eq!(ended, AttemptOutcome::Succeeded(Some(())));
}

#[tokio::test]
async fn a_scheduler_retries_a_transient_error_at_its_first_query() {
    let context = TestContext::start().await;
    let proxy = Proxy::start(context.server.port());
    let url = format!("postgres://postgres@127.0.0.1:{}", proxy.port());
    let pool = postgres::connect(&url).await.unwrap();
    proxy.reject_connections();
    let mut scheduler = build_long_period_job().scheduler(&context.locks, &pool);
    let claim = scheduler.next(|_| proxy.clear_faults()).await.unwrap();
    assert_eq!(claim.attempt().number(), 1);
}
