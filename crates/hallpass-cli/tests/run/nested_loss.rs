//! Signals, deaths and losses around a nested run.

use hallpass_test_support::{RedisServer, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::context::{
    ASSERT_STOPPED, IGNORE_TERM, Process, TestContext, WAIT_FOR_GO, get_process_state, is_running,
};
use crate::loss::{LEASE, find_helper};

/// A run on `a`, and a run that is nested in it.
struct NestedRuns {
    outer: Process,
    inner: Pid,
    /// The shell that started `inner`.
    shell: Process,
    /// The process in the file `started`.
    worker: Pid,
}

impl NestedRuns {
    /// The nested run's exit status goes to the file `status`.
    fn start(context: &TestContext, outer: &str, inner: &str, script: &str) -> Self {
        context.write("script", script);
        context.write(
            "inner",
            &format!("echo $$ > wrapper; exec hallpass run {inner} -- sh script"),
        );
        let script = "sh inner; echo $? > status";
        let (outer, shell) = context.start_with_detached_child(&format!("{outer} a"), script);
        let worker = context.wait_for_pid("started");
        let inner = context.wait_for_pid("wrapper");
        Self {
            outer,
            inner,
            shell,
            worker,
        }
    }
}

#[test]
fn a_killed_or_frozen_outer_run_stops_the_nested_command_before_a_successor() {
    for signal in [Signal::KILL, Signal::STOP] {
        let context = TestContext::local_with_lease(LEASE);
        let nested = NestedRuns::start(&context, "", "b", IGNORE_TERM);
        let successors = ["a", "b"].map(|name| context.start_waiter(name, ASSERT_STOPPED));
        nested.outer.signal(signal);
        for successor in successors {
            successor.expect_exit_code(0);
        }
        assert_eq!(context.wait_for_line("status"), "74");
    }
}

#[test]
fn a_killed_outer_run_stops_the_nested_command_with_no_deadline() {
    let context = TestContext::local_with_lease("1h");
    let nested = NestedRuns::start(&context, "", "a", IGNORE_TERM);
    nested.outer.signal(Signal::KILL);
    wait_until("the worker exits", || !is_running(nested.worker));
}

#[test]
fn lost_data_sends_term_then_kill_to_the_nested_command() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, LEASE);
    let nested = NestedRuns::start(&context, "", "b", IGNORE_TERM);
    server.flush();
    // At the deadline the process group gets SIGSTOP, and SIGKILL only after a scan of `/proc`. On
    // a loaded host, that scan can take longer than the margin before the successor's grant.
    let assert_not_executing = "! ps -o stat= -p $(cat started) | grep -v '[ZT]'";
    context.start("b", assert_not_executing).expect_exit_code(0);
    assert_eq!(context.wait_for_line("status"), "74");
    assert!(!is_running(nested.worker));
    assert!(context.path("got_sigterm").exists());
    nested.outer.expect_exit_code(74);
}

#[test]
fn the_outer_fixed_lease_applies_to_the_nested_command() {
    let context = TestContext::local();
    let nested = NestedRuns::start(
        &context,
        &format!("--fixed-lease {LEASE}"),
        "a",
        IGNORE_TERM,
    );
    context.start("a", ASSERT_STOPPED).expect_exit_code(0);
    assert_eq!(context.wait_for_line("status"), "74");
    nested.outer.expect_exit_code(74);
}

#[test]
fn a_nested_fixed_lease_ends_the_nested_command_alone() {
    let context = TestContext::local();
    let nested = NestedRuns::start(
        &context,
        "",
        &format!("--fixed-lease {LEASE} b"),
        IGNORE_TERM,
    );
    context.start("b", ASSERT_STOPPED).expect_exit_code(0);
    assert_eq!(context.wait_for_line("status"), "74");
    assert!(context.path("got_sigterm").exists());
    context.write("finish", "");
    nested.outer.expect_exit_code(0);
}

#[test]
fn a_killed_nested_run_keeps_its_lock_until_its_group_is_gone() {
    // The lease is so long that no deadline can release the name.
    let context = TestContext::local_with_lease("1h");
    context.write("script", IGNORE_TERM);
    // In the outer run's session, as the kernel would continue a watchdog in an orphaned group.
    let script = "hallpass run b -- sh script & echo $! > wrapper; exec sleep 600";
    let (_outer, worker) = context.start_holder("a", script);
    let inner = context.wait_for_pid("wrapper");
    let helpers = ["__watchdog", "__reaper"].map(|name| find_helper(inner, name).unwrap());
    // First, as a running supervisor would continue its reaper.
    kill_process(inner, Signal::STOP).unwrap();
    wait_until("the inner run is stopped", || {
        get_process_state(inner) == Some('T')
    });
    for helper in helpers {
        kill_process(helper, Signal::STOP).unwrap();
        wait_until("the helper is stopped", || {
            get_process_state(helper) == Some('T')
        });
    }
    kill_process(inner, Signal::KILL).unwrap();
    let successor = context.start("b", ASSERT_STOPPED).expect_stderr("waiting");
    assert!(is_running(worker));
    for helper in helpers {
        kill_process(helper, Signal::CONT).unwrap();
    }
    successor.expect_exit_code(0);
}

#[test]
fn a_frozen_nested_run_loses_its_lock_after_its_command() {
    let context = TestContext::local_with_lease(LEASE);
    let nested = NestedRuns::start(&context, "", "b", IGNORE_TERM);
    kill_process(nested.inner, Signal::STOP).unwrap();
    context.start("b", ASSERT_STOPPED).expect_exit_code(0);
    kill_process(nested.inner, Signal::CONT).unwrap();
    assert_eq!(context.wait_for_line("status"), "74");
    context.write("finish", "");
    nested.outer.expect_exit_code(0);
}

#[test]
fn an_outer_run_that_ends_first_stops_the_nested_command_and_then_releases() {
    let context = TestContext::local_with_lease(LEASE);
    let nested = NestedRuns::start(&context, "", "a", IGNORE_TERM);
    let successor = context.start_waiter("a", ASSERT_STOPPED);
    context.write("finish", "");
    successor.expect_exit_code(0);
    assert_eq!(context.wait_for_line("status"), "74");
    assert!(context.path("got_sigterm").exists());
    nested.outer.expect_exit_code(0);
    nested.shell.expect_stderr("nested in has ended");
}

#[test]
fn a_nested_command_survives_several_leases() {
    let context = TestContext::local_with_lease("2s");
    let _nest = NestedRuns::start(&context, "", "b", WAIT_FOR_GO);
    context.start("-w 5 b", "true").expect_exit_code(75);
    context.write("go", "");
    assert_eq!(context.wait_for_line("status"), "0");
}

#[test]
fn a_signal_to_the_outer_run_reaches_the_nested_command() {
    let context = TestContext::local();
    context.write("script", &format!("trap 'exit 5' TERM; {WAIT_FOR_GO}"));
    let (run, _) = context.start_holder("a", "exec hallpass run b -- sh script");
    run.signal(Signal::TERM);
    run.expect_exit_code(5);
    context.assert_free("a b");
}

#[test]
fn a_signal_ends_a_nested_wait_and_removes_its_ticket() {
    let context = TestContext::local();
    let _reader = context.start_holder("-s b", WAIT_FOR_GO);
    let script = "hallpass run b -- touch ran & echo $! > wrapper
        wait $!; echo $? > status; exec sleep 600";
    let _outer = context.start("a", script).expect_stderr("waiting");
    kill_process(context.wait_for_pid("wrapper"), Signal::TERM).unwrap();
    assert_eq!(context.wait_for_line("status"), "143");
    // A writer in the wait queue would block this reader.
    context.start("-s b", "test ! -e ran").expect_exit_code(0);
}
