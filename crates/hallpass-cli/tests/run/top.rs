//! `hallpass top`, on a pseudo-terminal whose screen is emulated.

use std::io::{Read, Write};
use std::process::Child;

use hallpass::Locks;
use hallpass_test_support::{RedisServer, wait_until};
use pty_process::Size;
use pty_process::blocking::{Command, Pty};
use rustix::io::ioctl_fionbio;
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::{LocalModes, tcgetattr};

use crate::context::{BINARY, Process, TestContext, WAIT_FOR_GO, on_each_store};

const ROWS: u16 = 30;
const COLUMNS: u16 = 200;

struct Top {
    pty: Pty,
    child: Child,
    terminal: vt100::Parser,
}

impl Top {
    fn start(context: &TestContext) -> Self {
        let (pty, pts) = pty_process::blocking::open().unwrap();
        pty.resize(Size::new(ROWS, COLUMNS)).unwrap();
        ioctl_fionbio(&pty, true).unwrap();
        let child = Command::new("env")
            .args(["--default-signal", BINARY, "top", "-i", "0.1"])
            .env("HALLPASS_STORE", &context.url)
            .spawn(pts)
            .unwrap();
        Self {
            pty,
            child,
            terminal: vt100::Parser::new(ROWS.try_into().unwrap(), COLUMNS.try_into().unwrap(), 0),
        }
    }

    fn read(&mut self) {
        let mut bytes = [0; 4096];
        while let Ok(length @ 1..) = self.pty.read(&mut bytes) {
            self.terminal.process(&bytes[..length]);
        }
    }

    #[track_caller]
    fn wait_for_screen(
        &mut self,
        description: &str,
        condition: impl Fn(&str) -> bool,
    ) -> &mut Self {
        wait_until(description, || {
            self.read();
            condition(&self.terminal.screen().contents())
        });
        self
    }

    /// Waits for a row that has `parts` in this order.
    #[track_caller]
    fn wait_for_row(&mut self, parts: &[&str]) -> &mut Self {
        let after = |rest: &'_ str, part: &&str| Some(rest.split_once(part)?.1.to_owned());
        let has = |row: &str| {
            parts
                .iter()
                .try_fold(row.to_owned(), |rest, it| after(&rest, it))
        };
        self.wait_for_screen(&format!("a row contains {parts:?}"), |screen| {
            screen.lines().any(|row| has(row).is_some())
        })
    }

    #[track_caller]
    fn wait_until_absent(&mut self, text: &str) -> &mut Self {
        let description = format!("the screen no longer contains {text:?}");
        self.wait_for_screen(&description, |screen| !screen.contains(text))
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.pty.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for the exit, asserts that the terminal is restored, and returns the exit status.
    #[track_caller]
    fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until("top exits", || {
            self.read();
            self.child.try_wait().unwrap().is_some()
        });
        self.read();
        let screen = self.terminal.screen();
        assert!(!screen.alternate_screen() && !screen.hide_cursor());
        let modes = tcgetattr(&self.pty).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ICANON | LocalModes::ECHO));
        self.child.wait().unwrap().code()
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        println!("{}", self.terminal.screen().contents());
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn it_shows_holders_and_their_waiters() {
    on_each_store(|context| {
        let (holder, _) = context.start_holder("--label first deploy", WAIT_FOR_GO);
        let waiter = context.start("-s --label second deploy", "true");
        let [first, second] = [&holder, &waiter].map(|it| format!(":{}", it.pid()));
        let mut top = Top::start(context);
        top.wait_for_row(&["names 1 ", "contended 1 ", "waiters 1"])
            .wait_for_row(&["deploy", " 1 ", " 1 ", "first", &first])
            .wait_for_row(&["deploy", "exclusive", "first", &first])
            .wait_for_row(&["deploy", "shared", "second", &second, "first", &first]);
        top.press("2").wait_until_absent("Most contended");
        top.press("0").wait_for_row(&["Most contended"]);
        context.write("go", "");
        waiter.expect_exit_code(0);
        top.wait_until_absent("deploy").wait_for_row(&["waiters 0"]);
    });
}

#[test]
fn the_oldest_hold_and_the_most_contended_lock_rank_first() {
    on_each_store(|context| {
        let _holder = context.start_holder("oldest", WAIT_FOR_GO);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _guards = runtime.block_on(async {
            let locks = Locks::connect(&context.url).await.unwrap();
            let all = (0..1500).map(|n| locks.lock(format!("order:{n}")).into_future());
            futures_util::future::try_join_all(all).await.unwrap()
        });
        let _waiters = ["order:7", "order:1400", "order:1400"].map(|it| context.start(it, "true"));
        let is_first_row = |screen: &str, pane: &str, name: &str| {
            let mut rows = screen.lines().skip_while(|row| !row.contains(pane));
            rows.nth(2).is_some_and(|row| row.starts_with(name))
        };
        Top::start(context)
            .wait_for_row(&["contended 2 ", "waiters 3"])
            .wait_for_screen("the busiest name is first", |it| {
                is_first_row(it, "Most contended", "order:1400 ")
            })
            .wait_for_screen("the oldest hold is first", |it| {
                is_first_row(it, "Longest holds", "oldest ")
            });
    });
}

#[test]
fn names_and_labels_are_escaped() {
    let context = TestContext::local();
    let _holder = context.start_holder("--label \x1b[?1049l a\x1b[2Jb", WAIT_FOR_GO);
    Top::start(&context).wait_for_row(&[r"a\u{1b}[2Jb", r"\u{1b}[?1049l"]);
}

#[test]
fn keys_and_signals_restore_the_terminal() {
    let context = TestContext::local();
    for key in ["q", "\x03", "\x1b"] {
        let mut top = Top::start(&context);
        assert_eq!(
            top.wait_for_row(&["q quit"]).press(key).wait_for_exit(),
            Some(0)
        );
    }
    let mut top = Top::start(&context);
    top.wait_for_row(&["q quit"]);
    assert!(top.terminal.screen().alternate_screen());
    kill_process(Pid::from_child(&top.child), Signal::TERM).unwrap();
    assert_eq!(top.wait_for_exit(), Some(143));
}

#[test]
fn it_ends_with_its_terminal() {
    let context = TestContext::local();
    let mut top = Top::start(&context);
    top.wait_for_row(&["q quit"]);
    // Replacing the terminal closes it.
    top.pty = pty_process::blocking::open().unwrap().0;
    wait_until("top exits", || top.child.try_wait().unwrap().is_some());
    let status = top.child.wait().unwrap();
    // The signal and a failed read or write race.
    assert!(matches!(status.code(), Some(129 | 71)), "{status}");
}

#[test]
fn it_survives_a_quarantine_and_an_outage() {
    let mut server = RedisServer::start();
    let context = TestContext::redis(&server, "1h");
    let mut top = Top::start(&context);
    top.wait_for_row(&["next client starts a quarantine"]);
    context.start("-n job", "true").expect_exit_code(69);
    top.wait_for_row(&["in quarantine for another"]);
    server.kill();
    top.wait_for_row(&["NO RESPONSE", "unavailable"]);
    server.restart();
    top.wait_until_absent("NO RESPONSE")
        .wait_for_row(&["quarantine"]);
    server.freeze();
    assert_eq!(top.press("q").wait_for_exit(), Some(0));
}

#[test]
fn a_wrong_password_ends_it() {
    let server = RedisServer::start();
    let mut context = TestContext::redis(&server, "1s");
    context.url = context.url.replace("//", "//someone:hunter2@");
    let mut top = Top::start(&context);
    assert_eq!(top.wait_for_exit(), Some(64));
    top.wait_for_row(&["hallpass: "])
        .wait_until_absent("hunter2");
}

#[test]
fn it_rejects_a_pipe_and_an_interval_below_the_minimum() {
    let context = TestContext::local();
    for (arguments, cause) in [("top", "needs a terminal"), ("top -i 0", "100ms")] {
        let rejected = Process::start(&mut context.build_hallpass(arguments)).expect_exit_code(64);
        assert_eq!(rejected.expect_stderr(cause).stdout(), "");
    }
}
