//! Descendants of the command that are in other process groups and sessions.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use hallpass_test_support::{PostgresServer, RedisServer, wait_until};
use rustix::process::{Signal, geteuid, kill_process};

use crate::context::{BINARY, Process, TestContext, WAIT_FOR_GO, is_running};
use crate::loss::{LEASE, find_helper};

/// Ignores TERM, and appends its pid to the file `workers`.
const WORKER: &str = "trap '' TERM; echo $$ >> workers; exec sleep 60";

/// Starts a worker in another process group, one in another session, and an orphan with an empty
/// environment in a third session.
const SPAWNER: &str = "timeout 60 sh worker &
    setsid sh worker &
    env -i setsid -f sh worker
    until [ $(cat workers | wc -l) = 3 ]; do sleep 0.02; done
    echo $$ > started; wait";

/// Fails if a process in the file `workers` is running.
const ASSERT_STOPPED: &str = "! ps -o stat= -p $(paste -sd, workers) | grep -v Z";

fn write_scripts(context: &TestContext) {
    context.write("workers", "");
    context.write("worker", WORKER);
    context.write("spawner", SPAWNER);
}

/// Calls `stop` on a run whose command has started the workers, directly and through a nested run.
/// Checks that no worker runs under the next holder.
fn assert_workers_stop(
    create_context: impl Fn() -> TestContext,
    stop: impl Fn(&TestContext, Process),
) {
    for script in ["sh spawner", "hallpass run inner -- sh spawner"] {
        let context = create_context();
        write_scripts(&context);
        let (run, _) = context.start_holder("job", script);
        let successors = [context.start_waiter("job", ASSERT_STOPPED)].into_iter();
        let inner_successor = script.contains("inner");
        let inner_successor =
            inner_successor.then(|| context.start_waiter("inner", ASSERT_STOPPED));
        stop(&context, run);
        for successor in successors.chain(inner_successor) {
            successor.expect_exit_code(0);
        }
    }
}

fn create_local_context() -> TestContext {
    TestContext::local_with_lease(LEASE)
}

#[test]
fn every_descendant_stops_after_a_signal() {
    assert_workers_stop(create_local_context, |_, run| {
        run.signal(Signal::TERM);
        run.expect_exit_code(143);
    });
}

#[test]
fn every_descendant_stops_after_the_command_is_killed() {
    assert_workers_stop(create_local_context, |context, run| {
        kill_process(context.wait_for_pid("started"), Signal::KILL).unwrap();
        run.expect_exit_code(137);
    });
}

#[test]
fn every_descendant_stops_after_the_command_times_out() {
    let context = create_local_context();
    write_scripts(&context);
    let script = "echo $$ > timeout_pid; exec timeout 60 sh spawner";
    let (run, _) = context.start_holder("job", script);
    let successor = context.start_waiter("job", ASSERT_STOPPED);
    // `timeout` handles SIGALRM as the expiry of its duration.
    kill_process(context.wait_for_pid("timeout_pid"), Signal::ALARM).unwrap();
    run.expect_exit_code(124);
    successor.expect_exit_code(0);
}

#[test]
fn every_descendant_stops_after_a_revoke() {
    assert_workers_stop(create_local_context, |context, run| {
        Process::start(&mut context.build_hallpass("revoke job")).expect_exit_code(0);
        run.expect_exit_code(74);
    });
}

#[test]
fn every_descendant_stops_after_a_data_loss() {
    let server = RedisServer::start();
    assert_workers_stop(
        || TestContext::redis(&server, LEASE),
        |_, run| {
            server.flush();
            run.expect_exit_code(74);
        },
    );
}

#[test]
fn every_descendant_stops_after_the_wrapper_is_killed() {
    assert_workers_stop(create_local_context, |_, run| run.signal(Signal::KILL));
}

#[test]
fn every_descendant_stops_while_the_wrapper_is_frozen() {
    assert_workers_stop(create_local_context, |context, run| {
        run.signal(Signal::STOP);
        context.start("job", ASSERT_STOPPED).expect_exit_code(0);
        run.signal(Signal::CONT);
        run.expect_exit_code(74);
    });
}

#[test]
fn every_descendant_stops_after_the_wrapper_and_the_watchdog_are_killed() {
    assert_workers_stop(create_local_context, |_, run| {
        run.signal(Signal::STOP);
        kill_process(find_helper(run.pid(), "__watchdog").unwrap(), Signal::KILL).unwrap();
        run.signal(Signal::KILL);
    });
}

#[test]
fn every_descendant_stops_after_the_reaper_is_killed() {
    assert_workers_stop(create_local_context, |_, run| {
        kill_process(find_helper(run.pid(), "__reaper").unwrap(), Signal::KILL).unwrap();
        run.expect_exit_code(71).expect_stderr("__reaper");
    });
}

#[test]
fn every_descendant_of_a_job_stops_after_a_signal() {
    let server = PostgresServer::start();
    let jobs: [&[&str]; 2] = [
        &["once", "a", "--every", "3000d"],
        &["cron", "b", "* * * * * *"],
    ];
    for args in jobs {
        let context = create_local_context();
        write_scripts(&context);
        let mut command = context.build_hallpass("");
        command.args(args).args(["--", "sh", "spawner"]);
        let run = Process::start(command.env("HALLPASS_DB", server.url()));
        context.wait_for_line("started");
        run.signal(Signal::TERM);
        run.expect_exit_code(143);
        context.start("check", ASSERT_STOPPED).expect_exit_code(0);
    }
}

#[test]
fn a_descendant_that_keeps_forking_into_new_sessions_stops() {
    let context = create_local_context();
    // Each generation lives for about a millisecond, and holds the file lock that it inherited.
    context.write(
        "fork",
        "trap '' TERM; [ -e fork ] && exec setsid -f sh fork",
    );
    let (run, _) = context.start_holder(
        "job",
        &format!("exec 9> guard; flock 9; sh fork; {WAIT_FOR_GO}"),
    );
    run.signal(Signal::TERM);
    run.expect_exit_code(143);
    context
        .start("job", "flock -n guard true")
        .expect_exit_code(0);
}

#[test]
fn a_normal_exit_stops_other_process_groups_but_not_a_daemon() {
    let context = create_local_context();
    write_scripts(&context);
    context.write("daemon", WAIT_FOR_GO);
    let script = "timeout 60 sh worker & setsid -f sh daemon
        until [ -s workers ] && [ -s started ]; do sleep 0.02; done; exit 3";
    let (run, daemon) = context.start_holder("job", script);
    let status = Process::wait(&mut { run });
    let has_daemon_survived = is_running(daemon);
    context.write("go", "");
    wait_until("the daemon exits", || !is_running(daemon));
    assert_eq!((status.code(), has_daemon_survived), (Some(3), true));
    context.start("job", ASSERT_STOPPED).expect_exit_code(0);
}

#[test]
fn the_lock_is_kept_while_a_descendant_cannot_be_signalled() {
    let context = create_local_context();
    fs::set_permissions(&context.dir, Permissions::from_mode(0o777)).unwrap();
    context.write("worker", WAIT_FOR_GO);
    // Root without CAP_KILL may not signal another user's process. Any other user needs `sudo`,
    // as `scripts/test` does.
    let (launcher, switch_user): (&[&str], _) = match geteuid().is_root() {
        true => (
            &[
                "setpriv",
                "--bounding-set=-kill",
                "--inh-caps=-kill",
                BINARY,
            ],
            "setpriv --reuid=65534",
        ),
        false => (&[BINARY], "sudo -n"),
    };
    let mut command = context.build_command(launcher, "run job -- sh -c");
    let run = Process::start(command.arg(format!("{switch_user} sh worker & wait")));
    let worker = context.wait_for_pid("started");
    run.signal(Signal::TERM);
    let run = run.expect_stderr("survived SIGKILL");
    let successor_status = context.start("-n job", "true").wait();
    let was_worker_running = is_running(worker);
    context.write("go", "");
    run.expect_exit_code(143);
    assert_eq!(
        (successor_status.code(), was_worker_running),
        (Some(75), true)
    );
    context.assert_free("job");
}
