//! `hallpass top`: a live view of contention.

use std::pin::pin;
use std::time::Duration;

use clap::Args;
use hallpass::Locks;
use ratatui::crossterm::event::{KeyCode, KeyModifiers};
use rustix::process::Signal;
use tokio::sync::watch;

use crate::duration;
use crate::exit::{Exit, Failure};
use crate::signals::Signals;
use crate::store::StoreOption;
use crate::top::scan::{self, Snapshot};
use crate::top::screen::Screen;
use crate::top::view::{self, Pane};

const MIN_INTERVAL: Duration = Duration::from_millis(100);

const AFTER_HELP: &str = "\
Examples:
  hallpass top --store redis://127.0.0.1
  # Update less often
  hallpass top --interval 5s

Keys: 1, 2 or 3 shows one pane, 0 shows all, and q, Esc or Ctrl-C quits.";

/// Show the most contended names, the longest holds and their waiters, live
#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Top {
    #[command(flatten)]
    store: StoreOption,

    /// The time between updates: 2, 0.5, 500ms
    #[arg(short, long, value_name = "DURATION", default_value = "1s")]
    #[arg(value_parser = parse_interval, allow_negative_numbers = true)]
    interval: Duration,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = Some(duration::parse(text)?).filter(|it| *it >= MIN_INTERVAL);
    interval.ok_or_else(|| format!("the minimum interval is {MIN_INTERVAL:?}"))
}

impl Top {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let store = Locks::builder(self.store.url()?);
        Screen::require_terminal()?;
        let mut signals = Signals::catch([Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM])?;
        let mut screen = Screen::open()?;
        let (sender, mut snapshot) = watch::channel(Snapshot::default());
        let mut scanning = pin!(scan::scan_repeatedly(store, self.interval, sender));
        let mut zoomed = None;
        loop {
            screen.draw(|frame| view::draw(frame, &snapshot.borrow_and_update(), zoomed))?;
            let event = tokio::select! {
                event = screen.next_event() => event?,
                Ok(()) = snapshot.changed() => continue,
                Err(error) = &mut scanning => return Err(error.into()),
                signal = signals.next() => return Ok(Exit::Signal(signal.as_raw())),
            };
            let Some(key) = event.as_key_press_event() else {
                continue;
            };
            zoomed = match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => break,
                KeyCode::Char('0') => None,
                KeyCode::Char('1') => Some(Pane::Contended),
                KeyCode::Char('2') => Some(Pane::Holds),
                KeyCode::Char('3') => Some(Pane::Waits),
                _ => zoomed,
            };
        }
        Ok(Exit::Code(0))
    }
}
