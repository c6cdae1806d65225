//! How often a period is started, across hosts, namespaces and lock stores.

use hallpass_test_support::{PostgresServer, RedisServer, wait_until};
use rustix::process::Signal;

use crate::context::{Process, TestContext, WAIT_FOR_GO};
use crate::jobs::{
    ONCE, ONCE_WITH_RETRIES, list_runs, pause_runner_before_recording, start, start_script,
};

#[test]
fn a_failed_period_gets_one_attempt_by_default() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let pay_and_fail = "echo paid >> log; exit 1";
    for host in [(); 3].map(|()| start_script(&context, &server.url(), ONCE, pay_and_fail)) {
        host.expect_exit_code(1);
    }
    assert_eq!(context.read("log"), "paid\n");
}

#[test]
fn a_crashed_period_is_retried_only_on_request() {
    let (context, server) = (TestContext::local_with_lease("3s"), PostgresServer::start());
    let db = &server.url();
    let mut crashed = start_script(&context, db, ONCE, WAIT_FOR_GO);
    context.wait_for_pid("started");
    crashed.signal(Signal::KILL);
    crashed.wait();
    let skipped = start_script(&context, db, ONCE, "true");
    skipped
        .expect_exit_code(1)
        .expect_stderr("no attempts left");
    assert_eq!(list_runs(&context, db)[0]["status"], "abandoned");
    start_script(&context, db, ONCE_WITH_RETRIES, "true").expect_exit_code(0);
}

#[test]
fn a_success_during_a_pause_replaces_the_abandoned_status() {
    let (context, server) = (TestContext::local_with_lease("3s"), PostgresServer::start());
    let db = &server.url();
    let paused = pause_runner_before_recording(&context, db);
    start_script(&context, db, ONCE, "true").expect_exit_code(1);
    paused.signal(Signal::CONT);
    paused.expect_exit_code(0);
    assert_eq!(list_runs(&context, db)[0]["status"], "succeeded");
}

#[test]
fn runs_lists_each_attempt_with_its_runner_and_error() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let db = &server.url();
    let pids = [3, 4, 0].map(|code| {
        let runner = start_script(&context, db, ONCE_WITH_RETRIES, &format!("exit {code}"));
        runner.expect_exit_code(code).pid()
    });
    let text = start(&context, db, "runs report", &[])
        .expect_exit_code(0)
        .stdout();
    let history = &list_runs(&context, db)[0]["history"];
    for (index, error) in ["exit status 3", "exit status 4"].into_iter().enumerate() {
        let runner = format!(":{}", pids[index]);
        let has_attempt = |line: &str| line.contains(&runner) && line.contains(error);
        assert!(text.lines().any(has_attempt), "{text}");
        assert_eq!(history[index]["error"], error);
        assert!(
            history[index]["runner"]
                .as_str()
                .unwrap()
                .ends_with(&runner)
        );
    }
    assert_eq!(history[2]["status"], "succeeded");
}

#[test]
fn each_namespace_runs_its_own_job() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let db = &server.url();
    for namespace in ["billing", "search", "billing"] {
        let arguments = format!("{ONCE} --store {}&namespace={namespace}", context.url);
        start_script(
            &context,
            db,
            &arguments,
            &format!("echo {namespace} >> log"),
        )
        .expect_exit_code(0);
    }
    assert_eq!(context.read("log"), "billing\nsearch\n");
    assert_eq!(list_runs(&context, db)[1]["namespace"], "search");
    let listing = start(&context, db, "runs report --namespace search", &[]);
    let text = listing.expect_exit_code(0).stdout();
    assert!(
        text.contains("search") && !text.contains("billing"),
        "{text}"
    );
}

#[test]
fn a_runner_on_another_lock_store_never_joins_a_period() {
    let (context, other) = (TestContext::local(), TestContext::local());
    let server = PostgresServer::start();
    let db = &server.url();
    let first = start_script(
        &context,
        db,
        ONCE_WITH_RETRIES,
        &format!("{WAIT_FOR_GO}; exit 3"),
    );
    context.wait_for_pid("started");
    let concurrent = start_script(&other, db, ONCE_WITH_RETRIES, "touch ran");
    concurrent
        .expect_exit_code(64)
        .expect_stderr("another lock store");
    context.write("go", "");
    first.expect_exit_code(3);
    let later = start_script(&other, db, ONCE_WITH_RETRIES, "touch ran");
    later
        .expect_exit_code(1)
        .expect_stderr("another lock store");
    assert!(!other.path("ran").exists());
}

#[test]
fn a_job_moves_to_another_lock_store_once_its_runner_has_stopped() {
    let (context, other) = (TestContext::local(), TestContext::local());
    let server = PostgresServer::start();
    let db = &server.url();
    let first = start_script(&context, db, "once report --every 1s", WAIT_FOR_GO);
    context.wait_for_pid("started");
    let last = ["* * * * * *", "--", "touch", "ran"];
    let _successor = start(&other, db, "cron report", &last).expect_stderr("another lock store");
    // No run may start while the first runner is alive, so there is no event to wait for. Only its
    // heartbeat can block the job for longer than the 10 s lease.
    std::thread::sleep(std::time::Duration::from_secs(12));
    assert!(!other.path("ran").exists());
    first.signal(Signal::KILL);
    wait_until("the job runs on the other store", || {
        other.path("ran").exists()
    });
}

#[test]
fn an_attempt_that_a_store_restart_stopped_is_retried() {
    let (mut redis, server) = (RedisServer::start(), PostgresServer::start());
    let (context, db) = (TestContext::redis(&redis, "3s"), &server.url());
    let stopped = start_script(&context, db, ONCE_WITH_RETRIES, WAIT_FOR_GO);
    context.wait_for_pid("started");
    redis.restart();
    stopped.expect_exit_code(74);
    start_script(&context, db, ONCE_WITH_RETRIES, "true").expect_exit_code(0);
    assert_eq!(list_runs(&context, db)[0]["attempts"], 2);
}

#[test]
fn cron_prints_its_next_run_times() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let last = ["0 9 */2 * 1", "--", "true"];
    let cron = start(
        &context,
        &server.url(),
        "cron report --tz Asia/Tokyo",
        &last,
    );
    let message = cron.expect_stderr("next runs of \"report\": ").stderr();
    assert_eq!(message.matches("Mon ").count(), 3, "{message}");
    assert_eq!(message.matches(" 09:00:00 JST").count(), 3, "{message}");
}

#[test]
fn once_warns_if_an_offset_change_moves_the_trigger_to_another_utc_day() {
    // The two offsets are 24 hours apart, so the UTC date differs at any time of day.
    const CHANGING_ZONE: &str = "STD12DST-12,M3.5.0,M10.5.0";
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let cases = [
        (CHANGING_ZONE, "daily --every 1d", true),
        (CHANGING_ZONE, "explicit --every 1d --tz UTC", false),
        (CHANGING_ZONE, "hourly --every 1h", false),
        ("JST-9", "fixed --every 1d", false),
    ];
    for (host_zone, options, expects_warning) in cases {
        let mut command = context.build_hallpass(&format!("once -q {options} -- true"));
        command
            .env("HALLPASS_DB", server.url())
            .env("TZ", host_zone);
        let stderr = Process::start(&mut command).expect_exit_code(0).stderr();
        let has_warning = stderr.contains("set --tz");
        assert_eq!(has_warning, expects_warning, "{options}: {stderr}");
    }
}
