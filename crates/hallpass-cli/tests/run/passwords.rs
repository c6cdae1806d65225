//! No output shows the password of a URL, wherever the URL is put.

use hallpass_test_support::{PostgresServer, ReservedPort};
use serde_json::Value;

use crate::context::{Process, TestContext, WAIT_FOR_GO};

/// Each password contains `hunter` and `xyzzy`, on either side of any special character.
fn list_urls(port: u16) -> [String; 4] {
    [
        format!("redis://:hunter-xyzzy@127.0.0.1:{port}"),
        format!("postgres://me:hunter/@ \"'xyzzy@127.0.0.1:{port}/db"),
        format!("redis+sentinel://127.0.0.1:{port}/main?sentinel_pass=hunter&xyzzy"),
        format!("etcd://me:hunter,xyzzy@127.0.0.1:{port}"),
    ]
}

#[track_caller]
fn assert_redacted(context: &str, process: &Process) {
    let output = (process.stdout() + &process.stderr()).to_lowercase();
    assert!(
        !output.contains("hunter") && !output.contains("xyzzy"),
        "{context}: {output}"
    );
}

#[test]
fn no_argument_of_any_command_is_printed_with_its_password() {
    let (context, database) = (TestContext::local(), PostgresServer::start());
    let port = ReservedPort::any();
    let command_lines = [
        "URL",
        "help URL",
        "doctor URL",
        "doctor --json=URL",
        "doctor --store URL",
        "top URL",
        "top --interval URL",
        "migrate URL",
        "migrate --db=URL --print URL",
        "completions URL",
        "man URL",
        "status URL",
        "status --json URL",
        "status job URL",
        "revoke URL",
        "revoke job --token URL",
        "runs URL",
        "run URL",
        "run -w URL job -- true",
        "run -EURL job -- true",
        "run job -- URL",
        "run --fixed-lease 200ms URL -- sleep 60",
        "once URL --every 3000d -- false",
        "once job --every URL -- true",
        "once job --every 1d --tz URL -- true",
        "once job --every 3000d -- URL",
        "runs job",
        "runs job --json",
        "cron job URL -- true",
        "run --help",
        "once --help",
    ];
    for url in list_urls(port.number()) {
        for line in command_lines {
            let mut command = context.build_hallpass("");
            command.args(line.split(' ').map(|word| word.replace("URL", &url)));
            match line.ends_with("--help") {
                true => command.envs([("HALLPASS_STORE", &url), ("HALLPASS_DB", &url)]),
                false => command.env("HALLPASS_DB", database.url()),
            };
            let mut process = Process::start(&mut command);
            process.wait();
            assert_redacted(line, &process);
        }
    }
}

#[test]
fn other_processes_do_not_print_the_password_in_a_name_or_label() {
    let port = ReservedPort::any();
    for url in list_urls(port.number()) {
        let context = TestContext::local();
        let mut command = context.build_hallpass("run job");
        command.args([&url, "--label", &url, "--", "sh", "-c", WAIT_FOR_GO]);
        let _holder = Process::start(&mut command);
        context.wait_for_line("started");
        let run = |line| {
            let mut process = Process::start(&mut context.build_hallpass(line));
            process.wait();
            assert_redacted(line, &process);
            assert!(
                (process.stdout() + &process.stderr()).contains("***"),
                "{line}"
            );
            process.stdout()
        };
        serde_json::from_str::<Value>(&run("status --json")).unwrap();
        for line in [
            "status",
            "run -n job -- true",
            "run -w 0.5 job -- true",
            "revoke job",
        ] {
            run(line);
        }
    }
}
