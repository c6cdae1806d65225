//! Completions and the manual page, as bash and groff read them.

use crate::context::{Process, TestContext};

fn run_bash(context: &TestContext, script: &str) -> Process {
    Process::start(&mut context.build_command(&["bash", "-eo", "pipefail", "-c", script], ""))
        .expect_exit_code(0)
}

#[test]
fn bash_completes_public_commands_and_their_options() {
    let context = TestContext::local();
    let complete = |before: &str, word: &str| {
        let script = format!(
            r#"source <(hallpass completions bash)
            COMP_WORDS=({before} '{word}'); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _hallpass hallpass '{word}' "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        run_bash(&context, &script).stdout()
    };
    assert_eq!(complete("hallpass", "ru"), "run runs\n");
    assert_eq!(complete("hallpass run", "--per"), "--permits\n");
    assert!(!complete("hallpass", "").contains("watchdog"));
}

#[test]
fn other_shells_get_a_script_and_unknown_ones_a_list() {
    let context = TestContext::local();
    for name in ["zsh", "fish", "elvish", "PowerShell"] {
        let script = run_bash(&context, &format!("hallpass completions {name}")).stdout();
        assert!(script.contains("fixed-lease") && !script.contains("watchdog"));
    }
    Process::start(&mut context.build_hallpass("completions csh"))
        .expect_exit_code(64)
        .expect_stderr("bash, elvish, fish");
}

#[test]
fn the_manual_covers_the_commands_and_shows_no_password() {
    let mut context = TestContext::local();
    context.url = "redis://someone:hunter2@127.0.0.1".into();
    let groff = run_bash(&context, "hallpass man | groff -man -ww -Tascii -P-cbou");
    assert_eq!(groff.stderr(), "");
    let page = groff.stdout();
    for text in [
        "HALLPASS RUN\n",
        "HALLPASS MIGRATE\n",
        "--fixed-lease",
        "HALLPASS_STORE",
        "  hallpass cron sync '*/10 * * * *' --max-attempts 5 -- ./sync.sh\n",
    ] {
        assert!(page.contains(text), "{text:?} is not in {page}");
    }
    assert!(!page.contains("hunter2") && !page.contains("WATCHDOG"));
}
