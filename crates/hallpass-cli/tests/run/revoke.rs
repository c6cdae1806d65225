//! `hallpass revoke` against running commands.

use rustix::process::{Signal, kill_process};

use crate::context::{
    ASSERT_STOPPED, IGNORE_TERM, Process, TestContext, WAIT_FOR_GO, on_each_store,
};
use crate::loss::LEASE;

fn start_revoke(context: &TestContext, arguments: &str) -> Process {
    Process::start(&mut context.build_hallpass(&format!("revoke {arguments}")))
}

#[test]
fn a_revoked_run_stops_its_command_before_a_successor() {
    on_each_store(|context| {
        let (run, _) = context.start_holder(
            "job",
            &format!("echo $HALLPASS_TOKEN > token; {IGNORE_TERM}"),
        );
        let token = context.wait_for_line("token");
        let successor = context.start_waiter("job", ASSERT_STOPPED);
        let stdout = start_revoke(context, &format!("job --token {token}"))
            .expect_exit_code(0)
            .stdout();
        assert!(stdout.contains(&token), "{stdout}");
        successor.expect_exit_code(0);
        run.expect_exit_code(74).expect_stderr("revoked");
        assert!(context.path("got_sigterm").exists());
    });
}

#[test]
fn a_wrong_token_or_name_is_reported_and_revokes_nothing() {
    let context = TestContext::local();
    let (run, _) = context.start_holder(
        "job",
        &format!("echo $HALLPASS_TOKEN > token; {WAIT_FOR_GO}"),
    );
    let token = context.wait_for_line("token");
    start_revoke(&context, "job --token 7")
        .expect_exit_code(1)
        .expect_stderr("nothing was revoked")
        .expect_stderr(&token);
    start_revoke(&context, "jbo")
        .expect_exit_code(1)
        .expect_stderr("\"jbo\" has no holder");
    start_revoke(&context, "job --token soon").expect_exit_code(64);
    context.write("go", "");
    run.expect_exit_code(0);
}

/// Returns the outer run, and the shell that started the nested one.
fn start_nested_runs(context: &TestContext) -> (Process, Process) {
    context.write("script", IGNORE_TERM);
    let script = "hallpass run b -- sh script & echo $! > wrapper; wait $!; echo $? > status";
    let processes = context.start_with_detached_child("a", script);
    context.wait_for_line("started");
    processes
}

#[test]
fn revoking_an_outer_run_stops_the_nested_one() {
    let context = TestContext::local_with_lease(LEASE);
    let (outer, _shell) = start_nested_runs(&context);
    let successors = ["a", "b"].map(|name| context.start_waiter(name, ASSERT_STOPPED));
    start_revoke(&context, "a").expect_exit_code(0);
    for successor in successors {
        successor.expect_exit_code(0);
    }
    assert_eq!(context.wait_for_line("status"), "74");
    outer.expect_exit_code(74);
}

#[test]
fn revoking_a_nested_run_leaves_the_outer_one() {
    let context = TestContext::local_with_lease(LEASE);
    let (outer, _shell) = start_nested_runs(&context);
    let successor = context.start_waiter("b", ASSERT_STOPPED);
    start_revoke(&context, "b").expect_exit_code(0);
    successor.expect_exit_code(0);
    assert_eq!(context.wait_for_line("status"), "74");
    context.write("finish", "");
    outer.expect_exit_code(0);
}

#[test]
fn the_command_of_a_frozen_run_exits_before_a_successor() {
    let context = TestContext::local_with_lease(LEASE);
    let (run, _) = context.start_holder("job", IGNORE_TERM);
    run.signal(Signal::STOP);
    let revoking = start_revoke(&context, "job");
    context.start("job", ASSERT_STOPPED).expect_exit_code(0);
    revoking.expect_exit_code(0);
    run.signal(Signal::CONT);
    run.expect_exit_code(74);
}

/// The outer run receives the revocation, but the nested run's watchdog keeps its deadline.
#[test]
fn the_command_of_a_frozen_nested_run_exits_before_a_successor() {
    let context = TestContext::local_with_lease(LEASE);
    let (outer, _shell) = start_nested_runs(&context);
    let nested = context.wait_for_pid("wrapper");
    kill_process(nested, Signal::STOP).unwrap();
    let revoking = start_revoke(&context, "b");
    let status = context.start("b", ASSERT_STOPPED).wait();
    kill_process(nested, Signal::CONT).unwrap();
    context.write("finish", "");
    assert!(status.success(), "the command outlived its lock");
    revoking.expect_exit_code(0);
    outer.expect_exit_code(0);
}
