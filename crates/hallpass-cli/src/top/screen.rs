//! Entering and leaving the terminal's alternate screen.

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::thread;

use ratatui::crossterm::event::{self, Event};
use ratatui::{DefaultTerminal, Frame};
use tokio::sync::mpsc;

use crate::exit::{self, Failure};

/// The alternate screen in raw mode, until this is dropped or a thread panics.
pub struct Screen {
    /// Its own `drop` panics if the terminal has hung up.
    terminal: ManuallyDrop<DefaultTerminal>,
    events: mpsc::Receiver<io::Result<Event>>,
}

impl Screen {
    pub fn require_terminal() -> Result<(), Failure> {
        if io::stdin().is_terminal() && io::stdout().is_terminal() {
            return Ok(());
        }
        let message = "`top` needs a terminal for its input and output; \
                       in a script or a pipe, use `hallpass status`";
        Err(Failure::new(exit::USAGE, message))
    }

    pub fn open() -> Result<Self, Failure> {
        // This also sets a panic hook, which restores the terminal before the message is printed.
        let terminal = ratatui::try_init().inspect_err(|_| drop(ratatui::try_restore()));
        let terminal = ManuallyDrop::new(terminal.map_err(to_terminal_failure)?);
        let (sender, events) = mpsc::channel(16);
        let screen = Self { terminal, events };
        let read = move || while sender.blocking_send(event::read()).is_ok() {};
        thread::Builder::new()
            .spawn(read)
            .map_err(to_terminal_failure)?;
        Ok(screen)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame<'_>)) -> Result<(), Failure> {
        self.terminal
            .draw(draw)
            .map(drop)
            .map_err(to_terminal_failure)
    }

    /// The next key or resize event. Cancel-safe.
    pub async fn next_event(&mut self) -> Result<Event, Failure> {
        let ended = || Err(io::ErrorKind::UnexpectedEof.into());
        self.events
            .recv()
            .await
            .unwrap_or_else(ended)
            .map_err(to_terminal_failure)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // The panic hook has restored it. A second restore would move the cursor above the message.
        if !thread::panicking() {
            let _ = ratatui::try_restore();
        }
        let _ = self.terminal.show_cursor();
    }
}

fn to_terminal_failure(error: io::Error) -> Failure {
    Failure::new(exit::SYSTEM, format!("cannot use the terminal: {error}"))
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::io::Read;

    use pty_process::blocking::{self, Command};
    use rustix::termios::{LocalModes, tcgetattr};

    use super::*;

    const IN_CHILD: &str = "HALLPASS_TEST_PANIC";

    /// Runs itself again on a pseudo-terminal, and panics there.
    #[test]
    fn a_panic_restores_the_terminal_and_stays_readable() {
        if env::var_os(IN_CHILD).is_some() {
            let mut screen = Screen::open().ok().unwrap();
            assert!(screen.draw(|_| ()).is_ok());
            panic!("on purpose");
        }
        let (mut pty, pts) = blocking::open().unwrap();
        pty.resize(pty_process::Size::new(200, 80)).unwrap();
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--nocapture", "a_panic_restores_the_terminal"])
            .env(IN_CHILD, "1")
            .spawn(pts)
            .unwrap();
        let mut output = Vec::new();
        // A pseudo-terminal ends with an error.
        let _ = pty.read_to_end(&mut output);
        assert!(!child.wait().unwrap().success());

        let mut terminal = vt100::Parser::new(200.try_into().unwrap(), 80.try_into().unwrap(), 0);
        terminal.process(&output);
        let screen = terminal.screen();
        assert!(screen.contents().contains("on purpose"));
        assert!(!screen.alternate_screen() && !screen.hide_cursor());
        let modes = tcgetattr(&pty).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ICANON | LocalModes::ECHO));
    }
}
