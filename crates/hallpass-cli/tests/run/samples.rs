//! The shell samples of the README and the manual.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hallpass_test_support::{EtcdCluster, PostgresServer, RedisServer, list_samples};

use crate::context::{Process, TestContext};

/// `cron` is stopped, `top` only has its options read, and `revoke` finds no holder. Commands that
/// would build or test the project do nothing.
const PRELUDE: &str = r#"
set -euo pipefail
PATH=$PWD:$PATH
hallpass() {
    case $1 in
    cron) timeout --preserve-status 2 hallpass "$@" || [[ $? == 143 ]] ;;
    top) command hallpass "$@" --help >/dev/null ;;
    revoke) command hallpass "$@" || [[ $? == 1 ]] ;;
    *) command hallpass "$@" ;;
    esac
}
cargo() {
    if [[ $* == "run -q -p hallpass-cli -- "* ]]; then hallpass "${@:6}"; fi
}
etcdctl() {
    if [[ $* == "user add "* ]]; then set -- "$@" --new-user-password typed; fi
    command etcdctl "$@"
}
man() { groff -man -Tutf8 >/dev/null; }
"#;

/// The programs that the samples call, which are replaced with empty scripts.
const STUB_PROGRAMS: &str = "dump load bash backup.sh deploy.sh export.sh encode.sh migrate.sh \
    report.sh rebuild is-fresh scripts/test scripts/test-redisson scripts/mutate scripts/fuzz";

/// `word`, with the test's own server in place of any that it names.
fn redirect(word: &str, context: &TestContext, postgres: &PostgresServer) -> String {
    match word.split_once("://") {
        Some((start, rest)) if start.ends_with("redis") => {
            let (_, parameters) = rest
                .trim_end_matches('\'')
                .split_once('?')
                .unwrap_or_default();
            let start = start.trim_end_matches("redis").trim_end_matches('\'');
            format!("{start}'{}&{parameters}'", context.url)
        }
        Some((start, _)) if start.ends_with("postgres") => {
            format!("{}'{}'", start.trim_end_matches("postgres"), postgres.url())
        }
        Some(_) => panic!("{word} would lead to a server that is not the test's"),
        None if word == "local" => format!("local:{}/store", context.dir.path().display()),
        None => word.into(),
    }
}

/// What cron would run, with the programs looked up on the `PATH`.
fn convert_crontab_to_script(crontab: &str) -> String {
    let lines = crontab
        .lines()
        .map(|line| match line.splitn(6, ' ').nth(5) {
            Some(command) => command.replace("/usr/local/bin/", "").replace("/srv/", "") + "\n",
            None => format!("export {line}\n"),
        });
    lines.collect()
}

#[test]
fn every_shell_sample_runs() {
    let (redis, postgres) = (RedisServer::start(), PostgresServer::start());
    let (context, etcd) = (TestContext::redis(&redis, "3s"), EtcdCluster::start());
    fs::create_dir(context.path("scripts")).unwrap();
    for program in STUB_PROGRAMS.split_whitespace().map(|it| context.path(it)) {
        fs::write(&program, "#!/bin/sh\n").unwrap();
        fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
    }
    // The shop example's test runs the samples that use curl.
    let scripts = list_samples("sh")
        .into_iter()
        .filter(|it| !it.1.contains("curl"));
    let crontabs = list_samples("crontab").into_iter();
    for (page, code) in
        scripts.chain(crontabs.map(|(page, it)| (page, convert_crontab_to_script(&it))))
    {
        let mut script = String::from(PRELUDE);
        for line in code.lines() {
            let arguments = line.split(' ').map(|it| redirect(it, &context, &postgres));
            script += &(Vec::from_iter(arguments).join(" ") + "\n");
        }
        println!("{page}:\n{code}");
        let mut shell = context.build_command(&["bash", "-c", &script], "");
        shell.env("HALLPASS_DB", postgres.url());
        shell.env("ETCDCTL_ENDPOINTS", format!("127.0.0.1:{}", etcd.port(0)));
        Process::start(&mut shell).expect_exit_code(0);
    }
}
