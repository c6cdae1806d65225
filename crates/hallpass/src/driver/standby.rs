//! Runs a second sender on the timer thread while the caller's runtime is blocked, idle or gone.
//! Otherwise a guard that is dropped there would stay locked for as long as the lease is renewed.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::roles::Role;
use super::sender::Sender;
use super::state::{Phase, State};
use super::{Driver, RuntimeMode};

/// How long work may be pending before the monitor checks the caller's runtime.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long the caller's runtime may take to respond to a heartbeat.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a runtime that shuts down waits for the last releases.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_millis(250);

/// Returns the heartbeat task for the caller's runtime, and the monitor for the timer thread.
pub(super) fn create_tasks(
    driver: &Arc<Driver>,
    mode: &RuntimeMode,
    rng: Rng,
) -> (
    impl Future<Output = ()> + use<>,
    impl Future<Output = ()> + use<>,
) {
    let (ping_sender, mut pings) = mpsc::channel(1);
    let (pong_sender, pongs) = mpsc::channel(1);
    let (_running, monitor_stopped) = std::sync::mpsc::channel();
    let mut guard = ShutdownFlushGuard {
        driver: driver.clone(),
        pong_sender: Some(pong_sender),
        monitor_stopped: matches!(mode, RuntimeMode::Threads).then_some(monitor_stopped),
    };
    let heartbeat = async move {
        let guard = &mut guard;
        while let (Some(()), Some(pong_sender)) = (pings.recv().await, &guard.pong_sender) {
            _ = pong_sender.try_send(());
        }
    };
    let monitor = Monitor {
        driver: driver.clone(),
        rng,
        ping_sender,
        pongs,
        _running,
    };
    (heartbeat, monitor.run())
}

struct Monitor {
    driver: Arc<Driver>,
    rng: Rng,
    ping_sender: mpsc::Sender<()>,
    /// Closes when the caller's runtime is gone.
    pongs: mpsc::Receiver<()>,
    _running: std::sync::mpsc::Sender<()>,
}

impl Monitor {
    async fn run(mut self) {
        loop {
            self.wait_for_stall().await;
            (self.driver).update(|state| state.activate_sender(Role::Standby));
            let sender = Sender::new(self.driver.clone(), Role::Standby, self.rng.fork());
            tokio::select! {
                biased;
                () = self.wait_for_handback() => {}
                () = Box::pin(sender.run(None)) => {}
            }
        }
    }

    /// Resolves when the caller's runtime is gone, or misses a heartbeat while work is pending.
    async fn wait_for_stall(&mut self) {
        loop {
            if !self.driver.update(check_pending_work) {
                tokio::select! {
                    biased;
                    None = self.pongs.recv() => return,
                    () = self.driver.signals.standby_changed.notified() => {}
                }
            }
            if timeout(CHECK_INTERVAL, self.pongs.recv()).await == Ok(None) {
                return;
            }
            if self.driver.update(check_pending_work) {
                _ = self.ping_sender.try_send(());
                if timeout(HEARTBEAT_TIMEOUT, self.pongs.recv()).await != Ok(Some(())) {
                    return;
                }
            }
        }
    }

    /// Resolves when the caller's runtime has run again, and the primary sender is active.
    async fn wait_for_handback(&mut self) {
        if self.pongs.recv().await.is_none() {
            return std::future::pending().await;
        }
        (self.driver).update(|state| state.senders().request_handback());
        while self.driver.update(|state| state.senders().active()) == Role::Standby {
            self.driver.signals.standby_changed.notified().await;
        }
    }
}

/// Returns whether work is pending. If none is, new work notifies the monitor.
fn check_pending_work(state: &mut State) -> bool {
    let is_pending = state.has_work() || !state.is_flushed();
    state.senders().set_monitor_idle(!is_pending);
    is_pending
}

/// Delays a runtime's shutdown until a closing client has sent its last releases. The shutdown is
/// often the end of the process, which would leave those names taken for a whole lease.
struct ShutdownFlushGuard {
    driver: Arc<Driver>,
    pong_sender: Option<mpsc::Sender<()>>,
    /// Disconnects when the client has closed. `None` if the monitor has no thread of its own.
    monitor_stopped: Option<std::sync::mpsc::Receiver<()>>,
}

impl Drop for ShutdownFlushGuard {
    fn drop(&mut self) {
        self.pong_sender = None;
        if let Some(monitor_stopped) = &self.monitor_stopped
            && self.driver.update(|state| state.phase() == Phase::Flushing)
        {
            _ = monitor_stopped.recv_timeout(SHUTDOWN_FLUSH_TIMEOUT);
        }
    }
}
