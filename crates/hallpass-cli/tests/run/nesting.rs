//! Runs that the command of another run starts.

use hallpass_test_support::{EtcdCluster, Proxy, RedisServer};

use crate::context::{Process, TestContext, WAIT_FOR_GO, on_each_store};

const TOKEN: &str = "sh -c 'echo $HALLPASS_TOKEN'";

fn parse_numbers(run: &Process) -> Vec<u64> {
    let stdout = run.stdout();
    stdout.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn reentry_shares_the_token_at_any_depth() {
    on_each_store(|context| {
        let script = format!(
            "set -e; {TOKEN}; hallpass run a -- {TOKEN}; hallpass run -n -s a -- {TOKEN}
            hallpass run b -- hallpass run -w 20 a b -- {TOKEN}"
        );
        let run = context.start("a", &script).expect_exit_code(0);
        assert_eq!(parse_numbers(&run), [parse_numbers(&run)[0]; 4]);
        context.assert_free("a b");
    });
}

#[test]
fn a_nested_permit_takes_no_second_one() {
    let context = TestContext::local();
    let run = context.start("--permits 1 a", "hallpass run -n --permits 1 a -- true");
    run.expect_exit_code(0);
    let run = context.start("--permits 2 a", "hallpass run a -- touch ran");
    run.expect_exit_code(64).expect_stderr("2 permits");
}

#[test]
fn a_nested_name_is_held_for_its_own_command_only() {
    on_each_store(|context| {
        context.write("hold", WAIT_FOR_GO);
        let script = "hallpass run b -- sh hold; echo > done; exec sleep 600";
        let _run = context.start_holder("a", script);
        context.start("-n b", "true").expect_exit_code(75);
        context.write("go", "");
        context.wait_for_line("done");
        context.assert_free("b");
        context.start("-n a", "true").expect_exit_code(75);
    });
}

#[test]
fn an_upgrade_waits_for_other_readers_and_gets_a_higher_token() {
    on_each_store(|context| {
        let _reader = context.start_holder("-s a", WAIT_FOR_GO);
        let script = format!(
            "{TOKEN}; hallpass run -n a -- touch ran
            hallpass run a -- sh -c 'test -e go && echo $HALLPASS_TOKEN'
            hallpass run -s a -- {TOKEN}"
        );
        let run = context.start("-s a", &script).expect_stderr("waiting");
        context.write("go", "");
        let [read, written, read_again] = parse_numbers(&run.expect_exit_code(0))[..] else {
            panic!("expected three tokens");
        };
        assert!(read < written && written == read_again);
        assert!(!context.path("ran").exists());
    });
}

#[test]
fn a_sole_reader_upgrades_past_a_waiting_writer() {
    on_each_store(|context| {
        let script = format!("{WAIT_FOR_GO}; hallpass run a -- touch upgraded");
        let (reader, _) = context.start_holder("-s a", &script);
        let writer = context
            .start_waiter("a", "test -e upgraded")
            .expect_stderr("waiting");
        context.write("go", "");
        reader.expect_exit_code(0);
        writer.expect_exit_code(0);
    });
}

#[test]
fn concurrent_children_exclude_each_other() {
    on_each_store(|context| {
        context.write("add", "n=$(cat count); sleep 0.01; echo $((n + 1)) > count");
        for (outer, inner) in [("a", "a"), ("-s a", "a"), ("a", "b")] {
            context.write("count", "0");
            let script =
                format!("for _ in $(seq 12); do hallpass run {inner} -- sh add & done; wait");
            context.start(outer, &script).expect_exit_code(0);
            assert_eq!(context.read("count"), "12\n", "{inner} in {outer}");
        }
    });
}

/// Starts two scripts that each acquire an outer lock, wait at a barrier, and then acquire an inner
/// one. Asserts that exactly one fails, and returns its standard error.
fn run_deadlock(context: &TestContext, locks: [(&str, &str); 2]) -> String {
    let runs = [0, 1].map(|index| {
        let (outer, inner) = locks[index];
        let script = format!(
            "touch met{index}; until [ -e met0 ] && [ -e met1 ]; do sleep 0.02; done
            hallpass run -q --label inner{index} {inner} -- sh -c 'echo ran >> log'"
        );
        context.start(&format!("--label outer{index} {outer}"), &script)
    });
    let mut ends = runs.map(|mut run| (run.wait().code(), run.stderr()));
    ends.sort();
    let [(survivor, _), (victim, report)] = ends;
    assert_eq!((survivor, victim), (Some(0), Some(70)), "{report}");
    assert_eq!(context.read("log"), "ran\n");
    report
}

#[test]
fn of_two_scripts_in_opposite_orders_exactly_one_gives_70() {
    on_each_store(|context| {
        let report = run_deadlock(context, [("a", "b"), ("b", "a")]);
        for [waiter, name, holder] in [["inner0", "b", "outer1"], ["inner1", "a", "outer0"]] {
            let wait = format!("waits for {name:?} (exclusive), which {holder:?} under process ");
            let is_edge = |line: &str| line.contains(waiter) && line.contains(&wait);
            assert!(report.lines().any(is_edge), "{report}");
        }
        assert!(!report.contains(".rs"), "{report}");
        context.assert_free("a b");
    });
}

#[test]
fn of_two_upgraders_exactly_one_gives_70() {
    on_each_store(|context| drop(run_deadlock(context, [("-s a", "a"); 2])));
}

#[test]
fn a_cycle_between_two_children_of_one_run_gives_70() {
    on_each_store(|context| {
        let barrier = "touch $1; until [ -e $2 ]; do sleep 0.02; done; hallpass run $2 -- true";
        context.write("meet", barrier);
        let script = "{ hallpass run a -- sh meet a b; echo $?; } &
            hallpass run b -- sh meet b a; echo $?; wait";
        let mut codes = parse_numbers(&context.start("a", script).expect_exit_code(0));
        codes.sort();
        assert_eq!(codes, [0, 70]);
    });
}

#[test]
fn the_options_for_a_busy_lock_work_when_nested() {
    on_each_store(|context| {
        let _holder = context.start_holder("--label nightly b", WAIT_FOR_GO);
        let nested = |options| context.start("a", &format!("hallpass run {options} -- touch ran"));
        nested("-n b").expect_exit_code(75).expect_stderr("nightly");
        nested("-w 0.2 b")
            .expect_exit_code(75)
            .expect_stderr("timed out");
        assert_eq!(nested("-n -q -E 9 a b").expect_exit_code(9).stderr(), "");
        nested("--fixed-lease 1ms c")
            .expect_exit_code(64)
            .expect_stderr("out of range");
        assert!(!context.path("ran").exists());
    });
}

#[test]
fn a_nested_run_passes_on_its_commands_status() {
    let context = TestContext::local();
    context
        .start("a", "hallpass run a -- sh -c 'exit 3'")
        .expect_exit_code(3);
    context
        .start("a", "hallpass run a -- ./missing")
        .expect_exit_code(127);
}

#[test]
fn another_store_or_namespace_is_independent() {
    on_each_store(|context| {
        for url in [
            format!("{}&namespace=other", context.url),
            "local:other".into(),
        ] {
            let _holder = context.start(&format!("--store {url} a"), "echo > held; exec sleep 600");
            context.wait_for_line("held");
            let script = format!("rm held; hallpass run -n --store '{url}' a -- true");
            context.start("a", &script).expect_exit_code(75);
        }
    });
}

#[test]
fn a_run_nests_across_a_run_on_another_store() {
    let context = TestContext::local();
    let script = "hallpass run --store local:other a -- \
        hallpass run -n --store \"$HALLPASS_STORE\" a -- true";
    context.start("a", script).expect_exit_code(0);
}

#[test]
fn another_spelling_of_the_store_still_nests() {
    on_each_store(|context| {
        let url = match context.url.starts_with("local") {
            true => "local:./store/?namespace=hallpass".into(),
            false => context
                .url
                .replacen("redis", "valkey", 1)
                .replace('?', "/0?"),
        };
        let script = format!("hallpass run -n --store '{url}' a -- true");
        context.start("a", &script).expect_exit_code(0);
    });
}

/// Asserts that a run on each of `urls` re-enters the lock of a run on the store of `context`, also
/// through a run on another store.
fn assert_reenters(context: &TestContext, urls: &[String]) {
    for url in urls {
        let nested = format!("hallpass run -n --store '{url}' a -- {TOKEN}");
        let script =
            format!("set -e; {TOKEN}; {nested}; hallpass run --store local:other a -- {nested}");
        let tokens = parse_numbers(&context.start("a", &script).expect_exit_code(0));
        assert_eq!(tokens, [tokens[0]; 3], "{url}");
    }
}

#[test]
fn another_address_of_the_store_still_nests() {
    let server = RedisServer::start();
    let (context, proxy) = (
        TestContext::redis(&server, "3s"),
        Proxy::start(server.port()),
    );
    let localhost = context.url.replace("127.0.0.1", "localhost");
    assert_reenters(&context, &[localhost, server.unix_url(), proxy.url()]);

    let (mut context, cluster) = (TestContext::local(), EtcdCluster::start());
    context.url = format!("{}?max_lease=5s", cluster.url());
    assert_reenters(&context, &[cluster.url().replace("127.0.0.1", "localhost")]);
}

#[test]
fn another_database_of_the_server_is_independent_and_has_its_own_quarantine() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, "3s");
    let url = context
        .url
        .replace("127.0.0.1", "localhost")
        .replace('?', "/1?");
    let script = format!("hallpass run -n --store '{url}' a -- true");
    context
        .start("a", &script)
        .expect_exit_code(69)
        .expect_stderr("quarantine");
}

#[test]
fn a_stale_variable_gives_an_ordinary_run() {
    let context = TestContext::local();
    let ended = context
        .start("a", "printf %s \"$HALLPASS_PARENTS\"")
        .expect_exit_code(0);
    let run = |parents: &str| {
        Process::start(
            context
                .build_hallpass("run -n a -- true")
                .env("HALLPASS_PARENTS", parents),
        )
    };
    run(&ended.stdout()).expect_exit_code(0);
    let _holder = context.start_holder("a", WAIT_FOR_GO);
    run(&ended.stdout()).expect_exit_code(75);
    run("").expect_exit_code(75);
    run("nonsense")
        .expect_exit_code(64)
        .expect_stderr("HALLPASS_PARENTS");
}

#[test]
fn a_run_whose_parent_has_ended_nests_in_the_next_ancestor() {
    let script = "HALLPASS_PARENTS=$(hallpass run b -- printenv HALLPASS_PARENTS) \
        hallpass run -n a -- true";
    TestContext::local().start("a", script).expect_exit_code(0);
}

#[test]
fn a_waiting_daemon_becomes_an_outermost_run_when_its_parent_ends() {
    let context = TestContext::local();
    let _holder = context.start_holder("b", WAIT_FOR_GO);
    let script = "setsid -f hallpass run -w 30 b -- sh -c 'echo > ran' 2> stderr
        until grep -qs waiting stderr; do sleep 0.02; done";
    context.start("a", script).expect_exit_code(0);
    context.assert_free("a");
    context.write("go", "");
    context.wait_for_line("ran");
}
