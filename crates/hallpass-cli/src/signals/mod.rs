//! Signal handling. Signals that were ignored at startup stay ignored.

pub mod disposition;
pub mod suspend;

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::exit::Exit;

/// The signals that interrupt a wait, or are forwarded to a running command.
pub const FORWARDED_SIGNALS: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

/// The signals with which a terminal stops a job.
pub const STOP_SIGNALS: [Signal; 3] = [Signal::TSTP, Signal::TTIN, Signal::TTOU];

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Catches [`FORWARDED_SIGNALS`].
    pub fn for_command() -> io::Result<Self> {
        Self::catch(FORWARDED_SIGNALS)
    }

    /// Catches the signals needed to relay job control between a shell and a child.
    pub fn for_job_control() -> io::Result<Self> {
        let others = [Signal::CONT, Signal::WINCH, Signal::CHILD];
        Self::catch(STOP_SIGNALS.into_iter().chain(others))
    }

    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let mut streams = Vec::new();
        for signal in signals {
            // A handler would undo `nohup` for the command, as exec resets it to the default.
            // SIGCHLD and SIGCONT are always caught, because supervision depends on them.
            if matches!(signal, Signal::CHILD | Signal::CONT) || !disposition::is_ignored(signal) {
                streams.push((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
            }
        }
        Ok(Self(streams))
    }

    /// The next signal. Cancel-safe.
    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let arrived = self.0.iter_mut().find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Runs `work`, or drops it when a signal comes first.
    pub async fn run_until_signal<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Exit> {
        tokio::select! {
            biased;
            signal = self.next() => Err(Exit::Signal(signal.as_raw())),
            output = work => Ok(output),
        }
    }
}
