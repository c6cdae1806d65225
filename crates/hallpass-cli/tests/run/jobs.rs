//! `once`, `cron`, `runs` and `migrate`.

use hallpass_test_support::{PgBouncer, PostgresServer, RedisServer, ReservedPort, wait_until};
use rustix::process::Signal;
use serde_json::Value;

use crate::context::{ASSERT_STOPPED, Process, TestContext, WAIT_FOR_GO, is_running};

/// This period does not end during a test.
pub const ONCE: &str = "once report --every 3000d";
pub const ONCE_WITH_RETRIES: &str = "once report --every 3000d --max-attempts 3";

pub fn start(context: &TestContext, db: &str, arguments: &str, last: &[&str]) -> Process {
    Process::start(
        context
            .build_hallpass(arguments)
            .env("HALLPASS_DB", db)
            .args(last),
    )
}

pub fn start_script(context: &TestContext, db: &str, arguments: &str, script: &str) -> Process {
    start(context, db, arguments, &["--", "sh", "-c", script])
}

/// Starts [`ONCE`] and stops the runner with SIGSTOP. Returns the runner once its command has
/// exited with status 0, which the runner cannot record until it gets SIGCONT.
pub fn pause_runner_before_recording(context: &TestContext, db: &str) -> Process {
    let runner = start_script(context, db, ONCE, WAIT_FOR_GO);
    let command = context.wait_for_pid("started");
    runner.signal(Signal::STOP);
    context.write("go", "");
    wait_until("the command exits", || !is_running(command));
    runner
}

pub fn list_runs(context: &TestContext, db: &str) -> Value {
    serde_json::from_str(
        &start(context, db, "runs report --json", &[])
            .expect_exit_code(0)
            .stdout(),
    )
    .unwrap()
}

#[test]
fn five_hosts_migrate_and_run_once_through_pgbouncer() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let bouncer = PgBouncer::start(&server);
    let db = &bouncer.url();
    let work = "hallpass run -n hallpass:job:report -- echo $HALLPASS_ATTEMPT >> log";
    for host in [(); 5].map(|()| start_script(&context, db, ONCE, work)) {
        host.expect_exit_code(0);
    }
    assert_eq!(context.read("log"), "1\n");
    start_script(&context, db, ONCE, work)
        .expect_exit_code(0)
        .expect_stderr("already done");
    assert!(
        start(&context, db, "runs report", &[])
            .expect_exit_code(0)
            .stdout()
            .contains("succeeded")
    );
    start(&context, db, "migrate", &[]).expect_exit_code(0);
    let sql = start(&context, "", "migrate --print", &[])
        .expect_exit_code(0)
        .stdout();
    assert!(sql.contains("hallpass_job_runs"));
}

#[test]
fn a_waiting_host_takes_over_after_a_crash() {
    let (context, server) = (TestContext::local_with_lease("3s"), PostgresServer::start());
    let db = &server.url();
    let first = start_script(&context, db, ONCE, WAIT_FOR_GO);
    context.wait_for_pid("started");
    start_script(&context, db, &format!("{ONCE} -n"), "true").expect_exit_code(75);
    let quiet = start_script(&context, db, &format!("{ONCE} -n -q"), "true");
    assert_eq!(quiet.expect_exit_code(75).stderr(), "");
    let second = start_script(&context, db, ONCE_WITH_RETRIES, ASSERT_STOPPED);
    wait_until("the second host is in the wait queue", || {
        context.list_waiter_pids("hallpass:job:report") == [second.pid()]
    });
    first.signal(Signal::KILL);
    second.expect_exit_code(0);
    let run = &list_runs(&context, db)[0];
    assert_eq!(
        (&run["status"], &run["attempts"]),
        (&"succeeded".into(), &2.into())
    );
}

#[test]
fn a_frozen_runner_does_not_overwrite_its_successors_record() {
    let (context, server) = (
        TestContext::local_with_lease(crate::loss::LEASE),
        PostgresServer::start(),
    );
    let db = &server.url();
    let first = start_script(&context, db, ONCE, WAIT_FOR_GO);
    context.wait_for_pid("started");
    first.signal(Signal::STOP);
    start_script(&context, db, ONCE_WITH_RETRIES, ASSERT_STOPPED).expect_exit_code(0);
    let before = list_runs(&context, db);
    first.signal(Signal::CONT);
    first.expect_exit_code(74);
    assert_eq!(list_runs(&context, db), before);
}

#[test]
fn a_success_during_a_pause_counts_unless_another_host_has_taken_over() {
    for (taken_over, code, attempts) in [(false, 0, 1), (true, 74, 2)] {
        let (context, server) = (TestContext::local_with_lease("3s"), PostgresServer::start());
        let db = &server.url();
        let paused = pause_runner_before_recording(&context, db);
        // Both commands wait until the paused runner's lease expires.
        match taken_over {
            true => start_script(&context, db, ONCE_WITH_RETRIES, "true").expect_exit_code(0),
            false => context
                .start("hallpass:job:report", "true")
                .expect_exit_code(0),
        };
        paused.signal(Signal::CONT);
        paused.expect_exit_code(code);
        let run = &list_runs(&context, db)[0];
        assert_eq!(run["status"], "succeeded");
        assert_eq!(run["attempts"], attempts);
    }
}

#[test]
fn an_exit_of_zero_on_the_stop_signal_is_no_success() {
    let (mut redis, server) = (RedisServer::start(), PostgresServer::start());
    let (context, db) = (TestContext::redis(&redis, "3s"), &server.url());
    let runner = start_script(
        &context,
        db,
        ONCE,
        &format!("trap 'exit 0' TERM; {WAIT_FOR_GO}"),
    );
    context.wait_for_pid("started");
    redis.kill();
    runner.expect_exit_code(74);
    assert_eq!(list_runs(&context, db)[0]["status"], "failed");
}

#[test]
fn a_failed_period_runs_again_up_to_the_limit() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let (db, arguments) = (&server.url(), &format!("{ONCE} --max-attempts 2"));
    start_script(&context, db, arguments, "exit 3").expect_exit_code(3);
    start_script(&context, db, arguments, "exit 4").expect_exit_code(4);
    start_script(&context, db, arguments, "true")
        .expect_exit_code(1)
        .expect_stderr("no attempts left");
    assert_eq!(list_runs(&context, db)[0]["error"], "exit status 4");
}

#[test]
fn cron_runs_each_period_once_and_stops_on_term() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let work = "echo $HALLPASS_PERIOD >> log; [ $(wc -l < log) -lt 3 ] || exec sleep 600";
    let last = ["* * * * * *", "--", "sh", "-c", work];
    let hosts = [(); 2].map(|()| start(&context, &server.url(), "cron report", &last));
    wait_until("the job has run three times", || {
        context.read("log").lines().count() == 3
    });
    let log = context.read("log");
    assert!(log.lines().is_sorted_by(|a, b| a < b), "{log}");
    for host in hosts {
        host.signal(Signal::TERM);
        host.expect_exit_code(143);
    }
}

#[test]
fn bad_input_names_its_cause_and_runs_nothing() {
    let (context, server) = (TestContext::local(), PostgresServer::start());
    let (good, port) = (&*server.url(), ReservedPort::any());
    let assert_rejected = |db: &str, arguments, expression: &[&str], code, cause| {
        let last = [expression, &["--", "touch", "ran"]].concat();
        let process = start(&context, db, arguments, &last)
            .expect_exit_code(code)
            .expect_stderr(cause);
        assert!(!process.stderr().contains("secret") && !context.path("ran").exists());
    };
    assert_rejected(
        good,
        "cron a",
        &["61 * * * *"],
        64,
        "bad schedule \"61 * * * *\"",
    );
    assert_rejected(good, "cron a", &["* * *"], 64, "fields");
    assert_rejected(good, "cron a", &["0 0 30 2 *"], 64, "no date matches");
    assert_rejected(
        good,
        "cron a --tz Mars/Base",
        &["@daily"],
        64,
        "unknown time zone",
    );
    assert_rejected(good, "once a --every 0", &[], 64, "bad interval");
    assert_rejected(
        good,
        "once a --every 6h --tz Asia/Tokyo",
        &[],
        64,
        "not whole days",
    );
    assert_rejected(
        &format!(
            "postgres://127.0.0.1:{}/secret?x@db.invalid/a",
            port.number()
        ),
        ONCE,
        &[],
        64,
        "stray",
    );
    assert_rejected(
        &format!("{good}?ssl_mode=secret"),
        ONCE,
        &[],
        64,
        "ssl_mode",
    );
    assert_rejected("", ONCE, &[], 64, "HALLPASS_DB");
    assert_rejected(
        "mysql://me:secret@db.invalid/a",
        ONCE,
        &[],
        64,
        "postgres://",
    );
    assert_rejected(
        "postgres://me:secret@db.invalid:port/a",
        ONCE,
        &[],
        64,
        "invalid port",
    );
    assert_rejected(
        "postgres://me:1/secret@db.invalid/a",
        ONCE,
        &[],
        64,
        "percent-encode",
    );
    let no_server = format!(
        "postgres://me:secret@localhost/a?host={}",
        context.path("").display()
    );
    assert_rejected(&no_server, ONCE, &[], 69, "cannot connect to PostgreSQL");
}
