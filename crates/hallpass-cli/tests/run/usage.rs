//! Usage errors, and unavailable stores.

use hallpass_test_support::RedisServer;

use crate::context::{Process, TestContext};

#[test]
fn bad_usage_is_64_and_names_the_cause() {
    let context = TestContext::local();
    let cases = [
        ("run job touch ran", "put `--` between"),
        ("run job ls -l", "put `--` between"),
        ("run job --", "no command"),
        (
            "run --store memory: job -- touch ran",
            "cannot exclude other processes",
        ),
        ("run --store local:~/locks job -- touch ran", "not expanded"),
        ("run -w 1M job -- touch ran", "minutes as 1m"),
        ("run -- touch ran", "NAME"),
        ("run -s -x job -- touch ran", "cannot be used with"),
        ("run -s --permits 2 job -- touch ran", "cannot be used with"),
        ("run -n -w 1 job -- touch ran", "cannot be used with"),
        ("run -w soon job -- touch ran", "500ms"),
        ("run -w -1 job -- touch ran", "500ms"),
        ("run -E 256 job -- touch ran", "255"),
        ("run --permits 0 job -- touch ran", "--permits"),
        ("run --fixed-lease 1ms job -- touch ran", "100ms"),
        ("run --store local?colour=red job -- touch ran", "colour"),
        ("run --store= job -- touch ran", "HALLPASS_STORE"),
        ("walk", "walk"),
    ];
    for (arguments, cause) in cases {
        Process::start(&mut context.build_hallpass(arguments))
            .expect_exit_code(64)
            .expect_stderr(cause);
    }
    let empty_name = ["", "--", "touch", "ran"];
    Process::start(context.build_hallpass("run").args(empty_name))
        .expect_exit_code(64)
        .expect_stderr("empty");
    assert!(!context.path("ran").exists());
}

#[test]
fn there_is_no_implicit_store() {
    let context = TestContext::local();
    let mut command = context.build_hallpass("run job -- true");
    Process::start(command.env_remove("HALLPASS_STORE"))
        .expect_exit_code(64)
        .expect_stderr("--store");
}

#[test]
fn a_relative_store_stays_the_same_for_a_command_that_changes_directory() {
    let mut context = TestContext::local();
    context.url = "local:locks".into();
    let _holder = context.start_holder("a", crate::context::WAIT_FOR_GO);
    let script = "mkdir below && cd below && hallpass run -n a -- true";
    context.start("b", script).expect_exit_code(75);
}

#[test]
fn neither_help_nor_errors_show_a_password() {
    let mut server = RedisServer::start();
    let mut context = TestContext::redis(&server, "1s");
    context.url = context.url.replace("//", "//someone:hunter2@");
    let help = Process::start(&mut context.build_hallpass("run --help")).expect_exit_code(0);
    assert!(help.stdout().contains("HALLPASS_STORE"));
    let rejected = context.start("job", "true").expect_exit_code(64);
    server.kill();
    let unreachable = context.start("job", "true").expect_exit_code(69);
    for text in [help.stdout(), rejected.stderr(), unreachable.stderr()] {
        assert!(!text.is_empty() && !text.contains("hunter2"), "{text}");
    }
}

#[test]
fn an_unresponsive_store_is_unavailable_not_busy() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, "1s");
    server.freeze();
    for run in ["job", "-n job", "-w 0.2 job"].map(|options| context.start(options, "touch ran")) {
        run.expect_exit_code(69);
    }
    assert!(!context.path("ran").exists());
}

#[test]
fn a_quarantine_is_explained_and_is_never_busy() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, "1h");
    for options in ["-n job", "-w 0 job", "-w 3 -E 9 job"] {
        context
            .start(options, "touch ran")
            .expect_exit_code(69)
            .expect_stderr("quarantine");
    }
    context
        .start("job", "touch ran")
        .expect_stderr("quarantine");
    assert!(!context.path("ran").exists());
}
