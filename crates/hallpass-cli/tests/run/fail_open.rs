//! `--fail-open`.

use hallpass_test_support::{RedisServer, wait_until};

use crate::context::{Process, TestContext, WAIT_FOR_GO, is_running};

const SHOW_TOKEN: &str = "echo ${HALLPASS_TOKEN-none}";

#[test]
fn a_store_that_is_down_runs_the_command_with_no_token() {
    let mut server = RedisServer::start();
    server.kill();
    let context = TestContext::redis(&server, "3s");
    context.start("a", "true").expect_exit_code(69);
    for wait in ["", "-n", "-q -w 5"] {
        let mut command = context.build_hallpass(&format!("run --fail-open {wait} a -- sh -c"));
        command.arg(format!("{SHOW_TOKEN}; exit 3"));
        let run = Process::start(command.env("HALLPASS_TOKEN", "7")).expect_exit_code(3);
        assert_eq!(run.expect_stderr("without the lock").stdout(), "none\n");
    }
    Process::start(&mut context.build_hallpass("run --fail-open a -- ./missing"))
        .expect_exit_code(127);
}

#[test]
fn a_working_store_locks_as_usual_and_busy_stays_busy() {
    let context = TestContext::local();
    let run = context
        .start("--fail-open a", SHOW_TOKEN)
        .expect_exit_code(0);
    run.stdout().trim().parse::<u64>().unwrap();
    let _holder = context.start_holder("a", WAIT_FOR_GO);
    context
        .start("--fail-open -n a", "true")
        .expect_exit_code(75);
    // Shorter than connecting takes, which is no sign of an outage.
    context
        .start("--fail-open -w 1us a", "true")
        .expect_exit_code(75);
}

#[test]
fn a_quarantine_and_a_wrong_password_stay_closed() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, "1m");
    for options in ["--fail-open -n a", "--fail-open -w 0.2 a"] {
        context
            .start(options, "true")
            .expect_exit_code(69)
            .expect_stderr("quarantine");
    }
    server.run(&["CONFIG", "SET", "requirepass", "secret"]);
    context.start("--fail-open a", "true").expect_exit_code(64);
}

#[test]
fn a_nested_command_has_no_token_and_stops_with_its_parent() {
    let mut server = RedisServer::start();
    let context = TestContext::redis(&server, "4s");
    let inner = format!("{SHOW_TOKEN} > token; echo $$ > inner; exec sleep 600");
    let script = format!("{WAIT_FOR_GO}; hallpass run --fail-open -n b -- sh -c '{inner}'");
    let (outer, _) = context.start_holder("a", &script);
    server.kill();
    context.write("go", "");
    let inner = context.wait_for_pid("inner");
    assert_eq!(context.read("token"), "none\n");
    outer.expect_exit_code(74);
    wait_until("the nested command ends", || !is_running(inner));
}

#[test]
fn bad_input_is_an_error_even_while_the_store_is_down() {
    let mut server = RedisServer::start();
    server.kill();
    let context = TestContext::redis(&server, "3s");
    for (option, cause) in [
        (&*format!("--label {}", "x".repeat(257)), "257 bytes"),
        ("--fixed-lease 1ms", "out of range"),
        ("--fixed-lease 400d", "out of range"),
        ("--permits 2000000", "out of range"),
    ] {
        let run = context.start(&format!("--fail-open {option} a"), "touch ran");
        run.expect_exit_code(64).expect_stderr(cause);
        assert!(!context.path("ran").exists());
    }
}

#[test]
fn a_full_store_fails_open_only_for_a_free_name() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, "3s");
    let _holder = context.start_holder("a", WAIT_FOR_GO);
    server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    context
        .start("--fail-open a", "true")
        .expect_exit_code(69)
        .expect_stderr("maxmemory");
    context
        .start("--fail-open b", "true")
        .expect_exit_code(0)
        .expect_stderr("without the lock");
}
