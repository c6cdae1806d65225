//! What passes between the caller and the command.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use hallpass_test_support::RedisServer;

use crate::context::{Process, TestContext, is_running};

#[test]
fn the_exit_status_passes_through_and_the_lock_is_freed() {
    let context = TestContext::local();
    let cases = [
        ("true", 0),
        ("false", 1),
        ("exit 42", 42),
        ("kill -9 $$", 137),
    ];
    for (script, code) in cases {
        assert_eq!(
            context
                .start("-n job", script)
                .expect_exit_code(code)
                .stderr(),
            ""
        );
    }
    context.assert_free("job");
}

#[test]
fn the_standard_streams_pass_through() {
    let context = TestContext::local();
    context.write("input", "one\ntwo");
    let mut command = context.build_hallpass("run job -- sh -c");
    command.arg("cat; echo oops >&2");
    let run = Process::start(command.stdin(File::open(context.path("input")).unwrap()))
        .expect_exit_code(0);
    assert_eq!((&*run.stdout(), &*run.stderr()), ("one\ntwo", "oops\n"));
}

#[test]
fn arguments_pass_through_untouched() {
    let context = TestContext::local();
    let mut command = context.build_hallpass("run job -- printf [%s] -n -- --help $HOME");
    let output = command.arg("").arg(OsStr::from_bytes(b"\xff *")).output();
    assert_eq!(output.unwrap().stdout, b"[-n][--][--help][$HOME][][\xff *]");
}

#[test]
fn the_command_sees_the_store_that_the_option_names() {
    let (context, other) = (TestContext::local(), TestContext::local());
    let options = format!("--store {} job", other.url);
    let run = context.start(&options, "printf %s \"$HALLPASS_STORE\"");
    assert_eq!(run.expect_exit_code(0).stdout(), other.url);
}

#[test]
fn a_spawn_failure_exits_126_or_127() {
    let context = TestContext::local();
    context.write("plain", "true");
    for (program, code) in [("no-such-program", 127), ("./plain", 126), ("/", 126)] {
        let mut command = context.build_hallpass(&format!("run job -- {program}"));
        Process::start(&mut command)
            .expect_exit_code(code)
            .expect_stderr(program);
        context.assert_free("job");
    }
}

#[test]
fn the_command_inherits_no_internal_descriptor() {
    let server = RedisServer::start();
    for context in [TestContext::local(), TestContext::redis(&server, "3s")] {
        let bare =
            Process::start(&mut context.build_command(&["ls"], "/dev/fd/")).expect_exit_code(0);
        let wrapped = Process::start(&mut context.build_hallpass("run job -- ls /dev/fd/"))
            .expect_exit_code(0);
        assert_eq!(wrapped.stdout(), bare.stdout());
    }
}

#[test]
fn remaining_processes_are_stopped_before_the_release() {
    let context = TestContext::local_with_lease("4s");
    let (run, remaining_process) =
        context.start_holder("job", "trap '' TERM; sleep 600 & echo $! > started; exit 3");
    run.expect_exit_code(3).expect_stderr("still running after");
    assert!(!is_running(remaining_process));
    context.assert_free("job");
}

#[test]
fn a_process_that_left_the_group_runs_on() {
    let context = TestContext::local();
    let script = "setsid sh -c 'echo $$ > started; exec timeout 60 sh -c \"$0\"' \
        'until [ -e go ]; do sleep 0.02; done; echo > done' &
        until [ -s started ]; do sleep 0.02; done";
    let (run, daemon) = context.start_holder("job", script);
    assert_eq!(run.expect_exit_code(0).stderr(), "");
    assert!(is_running(daemon));
    context.write("go", "");
    context.wait_for_line("done");
}
