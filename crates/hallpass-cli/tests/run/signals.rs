//! Signals to the wrapper that it can catch.

use hallpass_test_support::wait_until;
use rustix::process::{Signal, kill_process};

use crate::context::{BINARY, Process, TestContext, WAIT_FOR_GO, get_process_state, is_running};

const FORWARDED: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

#[test]
fn signals_reach_the_command() {
    for signal in FORWARDED {
        let context = TestContext::local();
        let script = format!(
            "ulimit -c 0; trap 'exit 7' {}; {WAIT_FOR_GO}",
            signal.as_raw()
        );
        let (run, _) = context.start_holder("job", &script);
        run.signal(signal);
        run.expect_exit_code(7);
        context.assert_free("job");
    }
}

#[test]
fn term_reaches_the_whole_group() {
    let context = TestContext::local();
    let (run, grandchild) = context.start_holder("job", "sleep 600 & echo $! > started; wait");
    run.signal(Signal::TERM);
    assert_eq!(run.expect_exit_code(143).stderr(), "");
    assert!(!is_running(grandchild));
}

#[test]
fn term_ends_a_paused_command() {
    let context = TestContext::local();
    let (run, command) = context.start_holder("job", "echo $$ > started; exec sleep 600");
    kill_process(command, Signal::STOP).unwrap();
    wait_until("the command is stopped", || {
        get_process_state(command) == Some('T')
    });
    run.signal(Signal::TERM);
    run.expect_exit_code(143);
}

#[test]
fn signals_ignored_at_the_start_stay_ignored() {
    let context = TestContext::local();
    let mut command = context.build_command(&["nohup", BINARY], "run job -- sh -c");
    let run = Process::start(command.arg(format!("kill -HUP $$; {WAIT_FOR_GO}")));
    context.wait_for_line("started");
    run.signal(Signal::HUP);
    context.write("go", "");
    run.expect_exit_code(0);
}

#[test]
fn the_status_survives_an_ignored_sigchld() {
    let context = TestContext::local();
    let mut command = context.build_command(&["--ignore-signal=CHLD", BINARY], "run job -- false");
    Process::start(&mut command).expect_exit_code(1);
}

#[test]
fn a_signal_while_waiting_removes_the_ticket() {
    let context = TestContext::local_with_lease("1h");
    let _reader = context.start_holder("-s job", WAIT_FOR_GO);
    for (signal, writer) in
        FORWARDED.map(|signal| (signal, context.start_waiter("job", "touch ran")))
    {
        let writer = writer.expect_stderr("waiting");
        writer.signal(signal);
        writer.expect_exit_code(128 + signal.as_raw());
    }
    // A writer's ticket would block this reader.
    context
        .start("-n -s job", "test ! -e ran")
        .expect_exit_code(0);
}
