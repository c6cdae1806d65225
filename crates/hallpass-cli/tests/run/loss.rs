//! Losing the lock, the store or the wrapper under a running command.

use hallpass_test_support::{RedisServer, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::context::{
    ASSERT_STOPPED, IGNORE_TERM, Process, TestContext, WAIT_FOR_GO, is_running, run_ps,
};

/// Leaves 300 ms between the KILL and a successor's grant.
pub const LEASE: &str = "6s";

#[test]
fn the_end_of_a_fixed_lease_sends_term_then_kill_before_a_successor() {
    let context = TestContext::local();
    let (run, _) = context.start_holder(&format!("--fixed-lease {LEASE} job"), IGNORE_TERM);
    context.start("job", ASSERT_STOPPED).expect_exit_code(0);
    run.expect_exit_code(74)
        .expect_stderr("lock lost on \"job\"");
    assert!(context.path("got_sigterm").exists());
}

#[test]
fn a_command_that_exits_0_after_the_loss_still_gives_74() {
    let context = TestContext::local();
    let run = context.start(
        "--fixed-lease 2 job",
        &format!("trap 'exit 0' TERM; {WAIT_FOR_GO}"),
    );
    run.expect_exit_code(74);
}

#[test]
fn lost_data_stops_the_command_before_a_successor() {
    let data_losses: [fn(&mut RedisServer); 2] = [|server| server.flush(), RedisServer::restart];
    for lose_data in data_losses {
        let mut server = RedisServer::start();
        let context = TestContext::redis(&server, LEASE);
        let (run, _) = context.start_holder("job", IGNORE_TERM);
        lose_data(&mut server);
        context
            .start("job", ASSERT_STOPPED)
            .expect_exit_code(0)
            .expect_stderr("quarantine");
        run.expect_exit_code(74).expect_stderr("lock lost");
        assert!(context.path("got_sigterm").exists());
    }
}

#[test]
fn a_frozen_store_stops_the_command() {
    let server = RedisServer::start();
    let context = TestContext::redis(&server, LEASE);
    let (run, grandchild) = context.start_holder("job", IGNORE_TERM);
    server.freeze();
    run.expect_exit_code(74).expect_stderr("lock lost");
    assert!(!is_running(grandchild));
}

#[test]
fn a_failed_release_warns_and_keeps_the_status() {
    let mut server = RedisServer::start();
    let context = TestContext::redis(&server, LEASE);
    let (run, _) = context.start_holder("job", &format!("{WAIT_FOR_GO}; exit 3"));
    server.kill();
    context.write("go", "");
    run.expect_exit_code(3)
        .expect_stderr("release was not confirmed");
}

#[test]
fn the_group_does_not_outlive_a_killed_wrapper() {
    for kill in [Process::signal, Process::signal_group] {
        // The lease is so long that no deadline can kill the group.
        let context = TestContext::local_with_lease("1h");
        let (run, grandchild) = context.start_holder("job", IGNORE_TERM);
        kill(&run, Signal::KILL);
        wait_until("the grandchild exits", || !is_running(grandchild));
    }
}

#[test]
fn the_group_of_a_killed_or_frozen_wrapper_exits_before_a_successor() {
    for signal in [Signal::KILL, Signal::STOP, Signal::TSTP] {
        let context = TestContext::local_with_lease(LEASE);
        let (run, _) = context.start_holder("job", IGNORE_TERM);
        let successor = context.start_waiter("job", ASSERT_STOPPED);
        run.signal_group(signal);
        successor.expect_exit_code(0);
        if signal != Signal::KILL {
            run.signal(Signal::CONT);
            run.expect_exit_code(74);
        }
    }
}

pub fn find_watchdog(run: Pid) -> Option<Pid> {
    find_helper(run, "__watchdog")
}

pub fn find_helper(run: Pid, subcommand: &str) -> Option<Pid> {
    let children = run_ps(&["-o", "pid=,args=", "--ppid", &run.to_string()]);
    let line = children.lines().find(|line| line.contains(subcommand))?;
    Pid::from_raw(line.split_whitespace().next()?.parse().ok()?)
}

#[test]
fn a_killed_watchdog_is_replaced() {
    let context = TestContext::local_with_lease("1h");
    let script =
        format!("trap 'echo > signalled' USR1; sleep 600 & echo $! > started; wait; {WAIT_FOR_GO}");
    let (run, grandchild) = context.start_holder("job", &script);
    let first = find_watchdog(run.pid()).unwrap();
    kill_process(first, Signal::KILL).unwrap();
    wait_until("a new watchdog is running", || {
        find_watchdog(run.pid()).is_some_and(|pid| pid != first)
    });
    // The wrapper forwards this only after it has sent the new watchdog its schedule.
    run.signal(Signal::USR1);
    context.wait_for_line("signalled");
    assert!(is_running(grandchild));
    run.signal(Signal::KILL);
    wait_until("the grandchild exits", || !is_running(grandchild));
}
