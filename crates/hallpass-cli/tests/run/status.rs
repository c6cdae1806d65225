//! `hallpass status`.

use hallpass_test_support::{RedisServer, wait_until};
use serde_json::{Value, json};

use crate::context::{Process, TestContext, WAIT_FOR_GO, on_each_store};

fn run_status(context: &TestContext, arguments: &str) -> Process {
    Process::start(&mut context.build_hallpass(&format!("status {arguments}"))).expect_exit_code(0)
}

fn get_status_json(context: &TestContext, arguments: &str) -> Value {
    serde_json::from_str(&run_status(context, &format!("--json {arguments}")).stdout()).unwrap()
}

#[test]
fn it_lists_the_holder_and_then_the_waiter() {
    on_each_store(|context| {
        let (holder, _) = context.start_holder(
            "job",
            &format!("echo $HALLPASS_TOKEN > token; {WAIT_FOR_GO}"),
        );
        let token = context.wait_for_line("token");
        let waiter = context.start("--shared job", "true");
        wait_until("status lists a waiter", || {
            get_status_json(context, "job")["names"][0]["contended"] == true
        });

        let listing = get_status_json(context, "");
        assert_eq!(
            (&listing["state"], &listing["total"]),
            (&json!("open"), &json!(1))
        );
        let job = &listing["names"][0];
        let (holds, waits) = (&job["holders"][0], &job["waiters"][0]);
        assert_eq!(holds["token"].to_string(), token);
        assert_eq!(holds["pid"].to_string(), holder.pid().to_string());
        assert_eq!(waits["pid"].to_string(), waiter.pid().to_string());
        assert_eq!([&holds["mode"], &waits["mode"]], ["exclusive", "shared"]);

        let table = run_status(context, "job").stdout();
        let rows = table
            .lines()
            .map(|row| row.split_whitespace().take(4).collect::<Vec<_>>());
        let expected = [
            ["NAME", "STATE", "MODE", "TOKEN"],
            ["\"job\"", "holds", "exclusive", &token],
            ["\"job\"", "waits", "shared", "-"],
        ];
        assert_eq!(rows.collect::<Vec<_>>(), expected);
        run_status(context, "job --limit 1").expect_stderr("--all");
        context.write("go", "");
        holder.expect_exit_code(0);
        waiter.expect_exit_code(0);
        assert_eq!(
            run_status(context, "")
                .expect_stderr("no lock is held")
                .stdout(),
            ""
        );
    });
}

#[test]
fn control_characters_in_a_name_are_escaped() {
    let name = "a\x1b[2J\u{9b}31m\x7f\u{202e}\x07é🔒";
    let context = TestContext::local();
    let (run, _) = context.start_holder(name, WAIT_FOR_GO);
    assert_eq!(get_status_json(&context, "")["names"][0]["name"], name);
    for arguments in ["", "--json", "--all"] {
        let text = run_status(&context, arguments).stdout();
        let is_control_character = |it: char| (it.is_control() && it != '\n') || it == '\u{202e}';
        assert!(
            text.contains("[2J") && !text.contains(is_control_character),
            "{text:?}"
        );
    }
    context.write("go", "");
    run.expect_exit_code(0);
}

#[test]
fn a_long_listing_is_truncated_or_streamed_and_tolerates_a_closed_pipe() {
    let context = TestContext::local();
    let names: Vec<_> = (0..300).map(|number| format!("n{number}")).collect();
    let (run, _) = context.start_holder(&names.join(" "), WAIT_FOR_GO);
    let size = |it: Value| {
        (
            it["names"].as_array().unwrap().len(),
            it["complete"] == true,
        )
    };
    assert_eq!(size(get_status_json(&context, "")), (100, false));
    assert_eq!(size(get_status_json(&context, "--all")), (300, true));
    assert_eq!(size(get_status_json(&context, "--limit 300")), (300, true));
    assert_eq!(
        size(get_status_json(&context, "--contended --held-for 1h")),
        (0, true)
    );
    run_status(&context, "").expect_stderr("100 of about 300");
    run_status(&context, "--held-for 1ms").expect_stderr("more matching names");

    for arguments in ["status", "status --all", "status --all --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = context
            .build_hallpass(arguments)
            .stdout(writer)
            .output()
            .unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
    context.write("go", "");
    run.expect_exit_code(0);
}

#[test]
fn it_shows_a_quarantine() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, "1h");
    assert_eq!(get_status_json(&context, "")["state"], "unopened");
    context.start("--no-wait job", "true").expect_exit_code(69);
    let listing = get_status_json(&context, "job");
    assert_eq!(listing["state"], "quarantined");
    assert_eq!(listing["quarantine"]["cause"], "missing");
    assert!(run_status(&context, "").stdout().contains("in quarantine"));
}
