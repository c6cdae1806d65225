//! Job control, under an interactive bash on a pseudo-terminal.

use std::io::{Read, Write};
use std::process::Child;

use hallpass_test_support::wait_until;
use pty_process::blocking::{Command, Pty};
use rustix::io::ioctl_fionbio;

use crate::context::{BINARY, TestContext, get_process_state, is_running, run_ps};

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";
const PROMPT: &str = "ready>";

/// A command that reads one line from the terminal.
const READ_LINE: &str = "echo $$ > started; read line < /dev/tty; echo \"got $line\"";

/// Two commands that sleep: one does not access the terminal, and one has accessed it.
const SLEEPERS: [&str; 2] = [
    "ps -o ppid= -p $PPID > wrapper; echo $$ > started; exec sleep 600",
    "ps -o ppid= -p $PPID > wrapper; (stty sane < /dev/tty; true); echo $$ > started; exec sleep 600",
];

struct Session {
    context: TestContext,
    pty: Pty,
    shell: Child,
    unread: String,
}

impl Session {
    /// A shell in which `$RUN` runs `script` under a lock.
    fn open(context: TestContext, script: &str) -> Self {
        context.write("script", script);
        let (pty, pts) = pty_process::blocking::open().unwrap();
        ioctl_fionbio(&pty, true).unwrap();
        let shell = Command::new("env")
            .args(["--default-signal", "bash", "--norc", "--noediting", "-i"])
            .envs([("PS1", PROMPT), ("HISTFILE", ""), ("LC_ALL", "C")])
            .env("HALLPASS_STORE", &context.url)
            .env("RUN", format!("{BINARY} run job -- sh script"))
            .current_dir(&context.dir)
            .spawn(pts)
            .unwrap();
        let mut session = Self {
            context,
            pty,
            shell,
            unread: String::new(),
        };
        session.expect(PROMPT);
        session
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.pty.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Types `line`, and waits until the script runs.
    fn start(&mut self, line: &str) -> &mut Self {
        self.press(line)
            .press("\n")
            .context
            .wait_for_line("started");
        self
    }

    /// Skips to the end of the next `text` on the screen.
    #[track_caller]
    fn expect(&mut self, text: &str) -> &mut Self {
        wait_until(&format!("the terminal shows {text:?}"), || {
            let mut bytes = [0; 4096];
            let length = self.pty.read(&mut bytes).unwrap_or(0);
            let new = String::from_utf8_lossy(&bytes[..length]);
            print!("{new}");
            self.unread.push_str(&new);
            self.unread.contains(text)
        });
        self.unread = self.unread.split_once(text).unwrap().1.to_owned();
        self
    }

    #[track_caller]
    fn suspend(&mut self) -> &mut Self {
        self.press(CTRL_Z).expect("Stopped").expect(PROMPT)
    }

    #[track_caller]
    fn expect_status(&mut self, status: u8) {
        self.expect(PROMPT).press("echo status $?.\n");
        self.expect(&format!("status {status}."));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

#[test]
fn the_command_reads_the_terminal_and_gives_it_back() {
    let mut session = Session::open(TestContext::local(), READ_LINE);
    session.start("sh -c '$RUN; read line; echo then $line'");
    session.press("one\n").expect("got one");
    session.press("two\n").expect("then two").expect_status(0);
}

#[test]
fn a_command_outside_a_pipeline_starts_in_the_foreground() {
    let mut session = Session::open(TestContext::local(), "[ $(ps -o tpgid= -p $$) = $$ ]");
    session.press("$RUN\n").expect_status(0);
}

#[test]
fn ctrl_c_reaches_the_command_once() {
    let script = "trap 'echo int >> log' INT; echo $$ > started
        until [ -e log ]; do sleep 0.02; done; sleep 0.5; exit 5";
    for line in ["$RUN", "$RUN < /dev/null"] {
        let mut session = Session::open(TestContext::local(), script);
        session.start(line).press(CTRL_C).expect_status(5);
        assert_eq!(session.context.read("log"), "int\n");
    }
}

#[test]
fn ctrl_c_ends_the_calling_script_and_frees_the_lock() {
    for script in SLEEPERS {
        let mut session = Session::open(TestContext::local(), script);
        session.start("bash -c '$RUN; touch continued'");
        session.press(CTRL_C).expect_status(130);
        assert!(!session.context.path("continued").exists());
        session.context.assert_free("job");
    }
}

#[test]
fn ctrl_z_stops_the_job_and_fg_continues_it() {
    for line in ["$RUN", "$RUN | cat", "sh -c '$RUN; true'"] {
        for script in SLEEPERS {
            let mut session = Session::open(TestContext::local_with_lease("1h"), script);
            session.start(line).suspend();
            let [command, wrapper] =
                ["started", "wrapper"].map(|file| session.context.wait_for_pid(file));
            wait_until("the command is stopped", || {
                [command, wrapper].map(get_process_state) == [Some('T'); 2]
            });
            session.press("fg\n");
            wait_until("the command is running", || {
                get_process_state(command) == Some('S')
            });
            session.press(CTRL_C).expect_status(130);
        }
    }
}

#[test]
fn the_command_reads_the_terminal_again_after_fg() {
    let mut session = Session::open(TestContext::local_with_lease("1h"), READ_LINE);
    session.start("$RUN").suspend().press("fg\none\n");
    session.expect("got one").expect_status(0);
}

#[test]
fn a_job_that_is_suspended_past_its_lease_is_killed() {
    let mut session = Session::open(TestContext::local_with_lease("2s"), READ_LINE);
    session.start("$RUN").suspend();
    let command = session.context.wait_for_pid("started");
    wait_until("the command exits", || !is_running(command));
    session.press("fg\n").expect_status(74);
}

#[test]
fn a_pager_gets_the_terminal_even_after_the_command_had_it() {
    let script = format!("{READ_LINE}; until [ -e go ]; do sleep 0.02; done");
    let mut session = Session::open(TestContext::local(), &script);
    session.start("$RUN | sh -c 'head -n 1; read key < /dev/tty; echo paged $key; touch go'");
    session.press("one\n").expect("got one");
    session.press("two\n").expect("paged two").expect_status(0);
}

#[test]
fn a_background_job_leaves_the_terminal_alone_until_fg() {
    let mut session = Session::open(TestContext::local_with_lease("1h"), READ_LINE);
    session.start("set -b; $RUN &").expect("Stopped");
    session
        .press("echo shell $((1 + 1))\n")
        .expect("shell 2")
        .expect(PROMPT);
    session
        .press("fg\none\n")
        .expect("got one")
        .expect_status(0);
}

#[test]
fn kill_ends_a_stopped_job() {
    let mut session = Session::open(TestContext::local_with_lease("1h"), READ_LINE);
    session.start("set -b; $RUN").suspend();
    session.press("kill %1\n").expect("Exit 143");
    session.context.assert_free("job");
}

#[test]
fn an_orphaned_job_that_reads_the_terminal_gets_sighup() {
    let script = format!("until [ -e go ]; do sleep 0.02; done; {READ_LINE}");
    let mut session = Session::open(TestContext::local(), &script);
    session.press("( ($RUN; echo $? > status) & )\n");
    session.expect(PROMPT).context.write("go", "");
    assert_eq!(session.context.wait_for_line("status"), "129");
}

#[test]
fn a_killed_command_does_not_leave_the_terminal_raw() {
    let mut session = Session::open(TestContext::local(), "stty -echo; kill -9 $$");
    session.press("before=$(stty -g); $RUN; [ $before = $(stty -g) ]\n");
    session.expect_status(0);
}

#[test]
fn a_nested_command_reads_the_terminal_after_ctrl_z_and_fg() {
    for nested in ["$RUN", "bash -c '$RUN; exit $?'"] {
        let mut session = Session::open(TestContext::local_with_lease("1h"), READ_LINE);
        session.start(&format!("{BINARY} run job -- {nested}"));
        // The SIGCONT that follows the handover of the terminal discards an earlier Ctrl-Z.
        let command = session.context.wait_for_pid("started").to_string();
        wait_until("the command reads in the foreground", || {
            let state = run_ps(&["-o", "stat=", "-p", &command]);
            state.starts_with('S') && state.ends_with('+')
        });
        session.suspend().press("fg\none\n");
        session.expect("got one").expect_status(0);
    }
}

/// The script's shell stops at once, so `fg` can come before the run has acted on Ctrl-Z. This
/// command does not stop, which makes that order certain.
#[test]
fn fg_cancels_a_stop_that_the_run_has_not_completed() {
    let script = "trap 'echo > suspended' TSTP; trap 'echo > continued' CONT; echo $$ > started
        until [ -e continued ]; do :; done; trap - TSTP CONT
        read line < /dev/tty; echo \"got $line\"";
    for outer in [String::new(), format!("{BINARY} run job --")] {
        let mut session = Session::open(TestContext::local_with_lease("1h"), script);
        session.start(&format!("{outer} bash -c '$RUN; exit $?'"));
        session.suspend().context.wait_for_line("suspended");
        session.press("fg\none\n");
        session.expect("got one").expect_status(0);
    }
}

#[test]
fn ctrl_c_ends_a_nested_command_and_every_script_around_it() {
    for script in SLEEPERS {
        let mut session = Session::open(TestContext::local(), script);
        let outer = format!("{BINARY} run job -- bash -c '$RUN; touch continued'");
        session
            .context
            .write("outer", &format!("{outer}; touch continued"));
        session.start("bash outer").press(CTRL_C).expect_status(130);
        assert!(!session.context.path("continued").exists());
        session.context.assert_free("job");
    }
}
