//! `hallpass doctor`, on a real server with each fault.

use std::fs;
use std::time::Duration;

use hallpass_test_support::{
    Proxy, RedisServer, ReplicatedRedis, Topology, minimal_acl, wait_until,
};
use serde_json::Value;

use crate::context::{Process, TestContext, WAIT_FOR_GO};

const KEY: &str = "hallpass:{hallpass}";
const UNAVAILABLE: i32 = 69;
const MISCONFIGURED: i32 = 78;

struct Report(Value);

fn run_doctor(url: &str, options: &str, code: i32) -> String {
    let context = TestContext::local();
    let mut command = context.build_hallpass(&format!("doctor {options} --store"));
    let mut doctor = Process::start(command.arg(url));
    let status = doctor.wait();
    let all = doctor.stdout() + &doctor.stderr();
    assert_eq!(status.code(), Some(code), "{all}");
    assert!(!all.contains("hunter2") && !all.contains('\x1b'), "{all}");
    all
}

fn get_report(url: &str, code: i32) -> Report {
    Report(serde_json::from_str(&run_doctor(url, "--json", code)).unwrap())
}

impl Report {
    /// Asserts that a finding has `level` and `check`, and `text_fragment` in its message or
    /// remediation.
    #[track_caller]
    fn assert_finding(&self, level: &str, check: &str, text_fragment: &str) -> &Self {
        let mut findings = self.0["findings"].as_array().unwrap().iter();
        let found = findings.any(|it| {
            assert_eq!(it["mend"].is_null(), it["level"] == "ok", "{it}");
            let text = format!("{} {}", it["found"], it["mend"]);
            it["level"] == level && it["check"] == check && text.contains(text_fragment)
        });
        assert!(
            found,
            "no {level} {check} {text_fragment:?} in {:#}",
            self.0
        );
        self
    }

    #[track_caller]
    fn assert_exclusion(&self, expected: &str) {
        assert_eq!(self.0["promises"]["exclusion"], expected, "{:#}", self.0);
    }
}

fn start_server_with(args: &str) -> RedisServer {
    RedisServer::builder().args(args.split(' ')).start()
}

#[test]
fn a_healthy_server_passes_under_the_minimal_acl_and_is_left_empty() {
    let server = RedisServer::builder().minimal_user().start();
    let url = server.minimal_user_url();
    get_report(&url, 0)
        .assert_finding("ok", "reachability", &server.port().to_string())
        .assert_finding("ok", "version", ".")
        .assert_finding("ok", "topology", "standalone")
        .assert_finding("ok", "eviction", "noeviction")
        .assert_finding("ok", "rights", "")
        .assert_finding("ok", "namespace", "quarantine of 10s")
        .assert_exclusion("holds");
    let text = run_doctor(&url, "", 0);
    assert_eq!(text.matches("\nholds ").count(), 8, "{text}");
    assert_eq!(server.query::<u32>(&["DBSIZE"]), 0);
    assert_eq!(server.info::<u32>("rdb_changes_since_last_save"), 0);
}

#[test]
fn a_holder_is_unaffected_and_another_max_lease_is_a_fault() {
    let check = |context: TestContext| {
        let (holder, _) = context.start_holder("a", WAIT_FOR_GO);
        let report = get_report(&context.url, 0);
        report
            .assert_finding("ok", "namespace", "3s")
            .assert_exclusion("holds");
        get_report(&context.url.replace("=3s", "=2s"), MISCONFIGURED)
            .assert_finding("fault", "namespace", "set max_lease=3s")
            .assert_exclusion("at risk");
        context.start("-n a", "true").expect_exit_code(75);
        context.write("go", "");
        holder.expect_exit_code(0);
    };
    check(TestContext::local_with_lease("3s"));
    let server = RedisServer::start();
    check(TestContext::redis(&server, "3s"));
}

#[test]
fn a_quarantine_is_reported_and_neither_waited_for_nor_started() {
    let mut server = RedisServer::start();
    let context = TestContext::redis(&server, "10m");
    context.start("-n a", "true").expect_exit_code(UNAVAILABLE);
    let unchanged = |server: &RedisServer, code| {
        let before: Vec<u8> = server.query(&["HGET", KEY, "epoch"]);
        let report = get_report(&context.url, code);
        assert_eq!(server.query::<Vec<u8>>(&["HGET", KEY, "epoch"]), before);
        report
    };
    unchanged(&server, UNAVAILABLE)
        .assert_finding("outage", "quarantine", "is new")
        .assert_exclusion("holds");
    server.run(&["SAVE"]);
    server.restart();
    unchanged(&server, 0).assert_finding("ok", "quarantine", "restarted");
    context.start("-n a", "true").expect_exit_code(UNAVAILABLE);
    unchanged(&server, UNAVAILABLE).assert_finding("outage", "quarantine", "before a restart");
}

#[test]
fn an_unresponsive_or_dead_server_is_an_outage() {
    let mut server = RedisServer::start();
    let url = server.url().replace("://", "://:hunter2@");
    server.freeze();
    get_report(&url, UNAVAILABLE)
        .assert_finding("outage", "reachability", "no response")
        .assert_exclusion("unknown");
    server.kill();
    get_report(&url, UNAVAILABLE).assert_finding("outage", "reachability", "check that it runs");
}

#[test]
fn a_wrong_password_is_named_and_not_shown() {
    let server = start_server_with("--requirepass right");
    let url = server.url().replace("://", "://:hunter2@");
    get_report(&url, MISCONFIGURED).assert_finding("fault", "reachability", "password");
    get_report(&server.url(), MISCONFIGURED).assert_finding("fault", "reachability", "password");
    assert!(run_doctor(&url, "", MISCONFIGURED).contains("remediation: set them in the URL"));
    run_doctor("redis://:hunter2#@127.0.0.1", "", 64);
}

#[test]
fn each_rule_of_the_minimal_acl_is_needed_and_its_remediation_works() {
    let server = RedisServer::builder().minimal_user().start();
    let (url, acl) = (server.minimal_user_url(), minimal_acl());
    for missing in acl.iter().filter(|it| it.starts_with(['+', '~', '&'])) {
        let mut arguments = vec!["ACL", "SETUSER", acl[0], "reset"];
        arguments.extend(acl[1..].iter().filter(|&rule| rule != missing));
        server.run(&arguments);
        let end = if *missing == "+info" { " (or" } else { "\"" };
        let remediation = format!("ACL SETUSER USER {missing}{end}");
        let report = get_report(&url, MISCONFIGURED);
        report
            .assert_finding("fault", "rights", &remediation)
            .assert_exclusion("unknown");
        server.run(&["ACL", "SETUSER", acl[0], missing]);
        get_report(&url, 0);
    }
}

#[test]
fn each_count_of_replicas_is_checked() {
    let mut redis = ReplicatedRedis::plain();
    let (url, pinned) = (redis.url(), redis.url() + "?replicas=2");
    get_report(&url, 0)
        .assert_finding("ok", "topology", "1 of 3 nodes may fail")
        .assert_finding("warning", "topology", "add replicas=2")
        .assert_exclusion("holds");
    assert_eq!(get_report(&pinned, 0).0["level"], "ok");
    get_report(&redis.server(1).url(), MISCONFIGURED).assert_finding(
        "fault",
        "topology",
        "is a replica",
    );

    let mut kill = |node, remaining_count: u32| {
        redis.kill(node);
        let replicas = || redis.server(0).info::<u32>("connected_slaves");
        wait_until("the replica disconnects", || replicas() == remaining_count);
    };
    kill(1, 1);
    get_report(&pinned, 0).assert_finding("warning", "topology", "only 1 of its 2");
    get_report(&url, 0)
        .assert_finding("warning", "topology", "add a second replica")
        .assert_exclusion("holds");
    kill(2, 0);
    get_report(&pinned, UNAVAILABLE)
        .assert_finding("outage", "topology", "no majority")
        .assert_exclusion("holds");
    get_report(&url, 0)
        .assert_finding("warning", "topology", "recently")
        .assert_exclusion("at risk");
    get_report(&(url + "?replicas=0"), 0).assert_exclusion("holds");
}

/// Each of `rules` is needed, and the other commands work too.
fn check_topology(topology: Topology, kind: &str, rules: &[&str]) {
    let redis = ReplicatedRedis::builder(topology).start();
    let mut context = TestContext::local();
    context.url = redis.url() + "?max_lease=3s";
    let report = get_report(&context.url, 0);
    report
        .assert_finding("ok", "topology", kind)
        .assert_exclusion("holds");
    for rule in rules {
        let set = |rule: &str| {
            (redis.servers()).for_each(|it| it.run(&["ACL", "SETUSER", "default", rule]));
        };
        set(&rule.replace('+', "-"));
        assert!(run_doctor(&context.url, "", MISCONFIGURED).contains(&format!("USER {rule}")));
        set(rule);
    }

    let command = |arguments: &str| Process::start(&mut context.build_hallpass(arguments));
    let (holder, _) = context.start_holder("a", WAIT_FOR_GO);
    assert!(
        command("status")
            .expect_exit_code(0)
            .stdout()
            .contains("holds")
    );
    get_report(&context.url, 0).assert_finding("ok", "namespace", "3s");
    command("revoke a").expect_exit_code(0);
    holder.expect_exit_code(74);

    context.url = redis.url() + "?max_lease=10m&namespace=new";
    context.start("-n a", "true").expect_exit_code(UNAVAILABLE);
    get_report(&context.url, UNAVAILABLE).assert_finding("outage", "quarantine", "is new");
    let status = Process::start(&mut context.build_hallpass("status")).expect_exit_code(0);
    assert!(status.stdout().contains("quarantine for another"));

    if topology == Topology::Cluster {
        get_report(&redis.server(0).url(), MISCONFIGURED).assert_finding(
            "fault",
            "topology",
            "redis+cluster",
        );
    }
}

#[test]
fn sentinel_is_checked_and_inspected() {
    check_topology(Topology::Sentinel, "under Sentinel", &["+wait"]);
}

#[test]
fn a_cluster_is_checked_and_inspected() {
    let rules = ["+wait", "+cluster|nodes", "+spublish", "+ssubscribe"];
    check_topology(Topology::Cluster, "shard of a Cluster", &rules);
}

#[test]
fn best_effort_puts_three_guarantees_at_risk_and_needs_no_info() {
    let server = RedisServer::builder()
        .args(["--rename-command", "INFO", ""])
        .start();
    get_report(&server.url(), MISCONFIGURED).assert_finding("fault", "rights", "best_effort=true");
    let url = server.url() + "?best_effort=true";
    get_report(&url, 0)
        .assert_finding("warning", "guarantee", "two holders")
        .assert_exclusion("at risk");
    let text = run_doctor(&url, "", 0);
    assert_eq!(text.matches("\nat risk ").count(), 3, "{text}");
    assert_eq!(text.matches("\nholds ").count(), 5, "{text}");
}

#[test]
fn eviction_and_rejected_writes_are_reported() {
    let server = start_server_with("--maxmemory 1gb --maxmemory-policy allkeys-lru");
    let set = |name, value| server.run(&["CONFIG", "SET", name, value]);
    let url = server.url();
    get_report(&url, 0)
        .assert_finding("warning", "eviction", "maxmemory-policy")
        .assert_exclusion("holds");
    set("maxmemory-policy", "volatile-lru");
    get_report(&url, 0).assert_finding("ok", "eviction", "never evicts");
    set("maxmemory", "1");
    get_report(&url, UNAVAILABLE)
        .assert_finding("outage", "writes", "raise maxmemory")
        .assert_exclusion("holds");
    set("maxmemory", "0");
    set("min-replicas-to-write", "1");
    get_report(&url, UNAVAILABLE).assert_finding("outage", "writes", "min-replicas-to-write");
    set("min-replicas-to-write", "0");

    fs::create_dir(server.dir().join("dump.rdb")).unwrap();
    set("save", "3600 1");
    server.run(&["BGSAVE"]);
    let saved = || server.info::<String>("rdb_last_bgsave_status");
    wait_until("the save fails", || saved() == "err");
    get_report(&url, UNAVAILABLE).assert_finding("outage", "writes", "disk");
}

#[test]
fn foreign_data_is_named_as_text() {
    let server = RedisServer::start();
    server.run(&["SET", KEY, "theirs"]);
    get_report(&server.url(), MISCONFIGURED).assert_finding("fault", "namespace", "foreign");
    server.flush();
    server.run(&["HSET", KEY, "format", "9\x1b[2J"]);
    let text = run_doctor(&server.url(), "", MISCONFIGURED);
    assert!(text.contains(r"format version 9\u{1b}[2J"), "{text}");
}

#[test]
fn latency_is_checked_against_the_lease() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.port());
    proxy.delay_replies(Duration::from_millis(160));
    get_report(&format!("{}?lease=3s", proxy.url()), 0).assert_finding(
        "warning",
        "latency",
        "raise lease",
    );
    get_report(&format!("{}?lease=400ms", proxy.url()), UNAVAILABLE)
        .assert_finding("outage", "latency", "median");
}

#[test]
fn a_local_store_is_checked_and_not_created() {
    let context = TestContext::local();
    get_report(&context.url, 0)
        .assert_finding("ok", "directory", "can be made")
        .assert_finding("ok", "topology", "other hosts")
        .assert_exclusion("holds");
    assert!(!context.path("store").exists());
    fs::create_dir(context.path("store")).unwrap();
    get_report(&context.url, 0).assert_finding("ok", "namespace", "is new");
    assert_eq!(fs::read_dir(context.path("store")).unwrap().count(), 0);

    context.write("\x1b[2J", "");
    let url = format!("local:{}", context.path("\x1b[2J").display());
    get_report(&url, MISCONFIGURED).assert_finding("fault", "directory", "a file is where");
    run_doctor(&url, "", MISCONFIGURED);
}

#[test]
fn a_deleted_local_store_and_its_quarantine_are_detected() {
    let context = TestContext::local_with_lease("10m");
    let (_holder, _) = context.start_holder("a", WAIT_FOR_GO);
    fs::remove_dir_all(context.path("store")).unwrap();
    fs::create_dir(context.path("store")).unwrap();
    get_report(&context.url, 0).assert_finding("warning", "namespace", "deleted");
    context.start("-n a", "true").expect_exit_code(UNAVAILABLE);
    get_report(&context.url, UNAVAILABLE).assert_finding("outage", "quarantine", "lost its data");
}

#[test]
fn a_memory_store_gets_a_single_process_warning() {
    get_report("memory:", 0).assert_finding("warning", "topology", "one process");
}
