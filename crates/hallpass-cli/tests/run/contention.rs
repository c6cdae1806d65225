//! Several runs that request the same names.

use std::thread;

use hallpass_test_support::RedisServer;

use crate::context::{TestContext, WAIT_FOR_GO, on_each_store};

fn count_to_200(context: &TestContext) {
    context.write("count", "0");
    let script = "n=$(cat count); echo $HALLPASS_TOKEN >> tokens; echo $((n + 1)) > count";
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                (0..25).for_each(|_| drop(context.start("counter", script).expect_exit_code(0)))
            });
        }
    });
    assert_eq!(context.read("count"), "200\n");
    let tokens = context.read("tokens");
    let tokens: Vec<u64> = tokens.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(tokens.len(), 200);
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

#[test]
fn eight_processes_count_to_200_on_local() {
    count_to_200(&TestContext::local());
}

#[test]
fn eight_processes_count_to_200_on_redis() {
    let server = RedisServer::start();
    count_to_200(&TestContext::redis(&server, "5s"));
}

#[test]
fn a_busy_lock_gives_75_or_the_chosen_code() {
    let context = TestContext::local();
    let _holder = context.start_holder("--label nightly job", WAIT_FOR_GO);
    for options in ["-n job", "-w 0 job", "-w 2.5 job", "-w 2500ms job"] {
        context
            .start(options, "touch ran")
            .expect_exit_code(75)
            .expect_stderr("nightly");
    }
    context
        .start("-n -E 9 job", "touch ran")
        .expect_exit_code(9);
    assert_eq!(
        context
            .start("-qw2 -E0 job", "touch ran")
            .expect_exit_code(0)
            .stderr(),
        ""
    );
    assert!(!context.path("ran").exists());
}

#[test]
fn a_long_wait_names_the_holder_but_not_its_arguments() {
    let context = TestContext::local();
    let (holder, _) = context.start_holder("job", &format!("{WAIT_FOR_GO} # hunter2"));
    let waiter = context.start("job", "test -e go");
    let waiter = waiter
        .expect_stderr(&format!("\"job\" is held by process {} ", holder.pid()))
        .expect_stderr("\"sh\"");
    context.write("go", "");
    assert!(!waiter.expect_exit_code(0).stderr().contains("hunter2"));
    holder.expect_exit_code(0);
}

#[test]
fn readers_share_and_block_a_writer() {
    let context = TestContext::local();
    let _reader = context.start_holder("-s job", WAIT_FOR_GO);
    context.start("-n --shared job", "true").expect_exit_code(0);
    context.start("-n -x job", "true").expect_exit_code(75);
}

#[test]
fn permits_limit_the_holder_count() {
    on_each_store(|context| {
        let _first = context.start_holder("--permits 2 job", WAIT_FOR_GO);
        let _second = context.start("-n --permits 2 job", "echo > second; exec sleep 600");
        context.wait_for_line("second");
        context
            .start("-n --permits 2 job", "true")
            .expect_exit_code(75);
        context
            .start("--permits 3 job", "true")
            .expect_exit_code(64)
            .expect_stderr("same count");
        let third = context.start_waiter("--permits 2 job", "test -e go");
        context.write("go", "");
        third.expect_exit_code(0);
    });
}

#[test]
fn several_names_are_taken_all_or_none() {
    on_each_store(|context| {
        let _holder = context.start_holder("b a b", WAIT_FOR_GO);
        context.start("-n a", "true").expect_exit_code(75);
        context
            .start("-n c b", "true")
            .expect_exit_code(75)
            .expect_stderr("\"b\"");
        let waiter = context.start("c b", "test -e go").expect_stderr("waiting");
        context.assert_free("c");
        context.write("go", "");
        waiter.expect_exit_code(0);
    });
}

#[test]
fn a_run_takes_up_to_1024_names_nested_or_not() {
    // The outer run handles the nested request on the thread that extends both deadlines. The lease
    // is 1 h so that the result does not depend on how long that takes. `best_effort` skips the
    // quarantine, which would last as long.
    let server = RedisServer::start();
    let mut redis = TestContext::redis(&server, "1h");
    redis.url += "&best_effort=true";
    let names = Vec::from_iter((1..=1024).map(|name| name.to_string())).join(" ");
    for context in [TestContext::local_with_lease("1h"), redis] {
        context
            .start(&names, "hallpass run $(seq 1024) -- true")
            .expect_exit_code(0);
        context
            .start(&format!("{names} more"), "true")
            .expect_exit_code(64)
            .expect_stderr("1024");
    }
}

#[test]
fn a_command_survives_several_leases() {
    let context = TestContext::local_with_lease("2s");
    let (holder, _) = context.start_holder("job", WAIT_FOR_GO);
    context.start("-w 6 job", "true").expect_exit_code(75);
    context.write("go", "");
    holder.expect_exit_code(0);
}
