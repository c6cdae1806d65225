//! Connects the pure client in `hallpass-core` to a store and a clock.
//!
//! | Task | Thread | Job |
//! |---|---|---|
//! | [`sender`] | The caller's runtime | Sends batches, and applies responses and notifications |
//! | [`standby`] | `hallpass` | Runs a second sender while the caller's runtime is stalled |
//! | [`timers`] | `hallpass` | Fires timeouts, and closes the client |
//! | [`lease_keeper`] | `hallpass` | Opens leases, and applies revocations |
//! | [`abandoned`] | `hallpass` | Removes what a lost lease left in the store |
//! | [`renewer`] | `hallpass-renew` | Renews the lease and the Redisson entries |
//!
//! The tasks and the callers share one [`Driver`], whose mutable part is [`State`].

mod abandoned;
mod backoff;
mod holder_queries;
mod in_flight;
mod lease;
mod lease_keeper;
mod outage_state;
mod redisson;
mod renewer;
mod requests;
mod roles;
mod runtime;
mod sender;
mod slot;
mod standby;
mod startup;
mod state;
mod supervisor;
mod timers;

use std::ops::Deref;
use std::sync::Arc;

use hallpass_core::{MonotonicTime, Owner};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use self::abandoned::AbandonedLease;
use self::holder_queries::HolderQueries;
pub(crate) use self::lease::Lease;
use self::redisson::RedissonBridge;
pub(crate) use self::redisson::{EntryAcquisition, EntryAcquisitionOutcome};
pub(crate) use self::requests::{PendingRequest, to_error};
use self::runtime::Reporter;
pub(crate) use self::runtime::{
    RENEWAL_THREAD, REPORT_THREAD, RuntimeMode, RuntimeThread, TIMER_THREAD,
};
pub use self::runtime::{Simulated, TaskGroup};
pub(crate) use self::slot::{Completion, HoldValidity, RequestFailure, RequestSlot};
pub(crate) use self::startup::{ClientConfig, QuarantineCallback, start};
use self::state::{State, WakeList};
use self::supervisor::{Supervisor, catch_panic};
use crate::clock::Clock;
use crate::error::{Error, Loss};
use crate::fork::ForkDepth;
use crate::outage::OutageProbe;
use crate::settings::Settings;
use crate::store::Store;

/// What the tasks and the callers of one client share.
///
/// Invariant: no waker, metrics recorder, log subscriber or store method runs while `state` is
/// locked. [`update`](Self::update) runs them afterwards.
pub(crate) struct Driver {
    clock: Clock,
    settings: Settings,
    owner: Owner,
    fork_depth: ForkDepth,
    store: Arc<dyn Store>,
    max_names: usize,
    /// False for a store that ends with this process, whose leases never expire.
    renews_lease: bool,
    redisson: Option<RedissonBridge>,
    outage_probe: Arc<OutageProbe>,
    holder_queries: HolderQueries,
    reporter: Reporter,
    supervisor: Supervisor,
    state: Mutex<State>,
    signals: Signals,
}

/// How a change of state reaches the task that acts on it.
struct Signals {
    /// A timer is earlier than the one that the timer task sleeps for, or closing has progressed.
    timer_changed: Notify,
    /// The store has a revocation, which the next renewal fetches.
    revocation_pending: Notify,
    /// There is new work to monitor, or the primary sender is active again.
    standby_changed: Notify,
    abandoned_leases: mpsc::UnboundedSender<AbandonedLease>,
    /// The result of closing, once it is over.
    close_result: watch::Sender<Option<Result<(), Error>>>,
}

impl Driver {
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    #[inline]
    pub fn now(&self) -> MonotonicTime {
        self.clock.now()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    /// The most names that the store takes in one request.
    pub fn max_names(&self) -> usize {
        self.max_names
    }

    pub fn outage_probe(&self) -> &Arc<OutageProbe> {
        &self.outage_probe
    }

    /// Whether this process is a fork of the one that created the client. If so, the client has no
    /// tasks, and its mutexes may be locked for ever.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.fork_depth.is_inherited()
    }

    /// Fails the waiters, notifies the holders, and has the timer task finish closing.
    pub fn begin_closing(&self) {
        if !self.is_inherited() {
            self.update(State::begin_closing);
            self.signals.timer_changed.notify_one();
        }
    }

    pub async fn wait_until_closed(&self) -> Result<(), Error> {
        if self.is_inherited() {
            return Ok(());
        }
        let mut close_result = self.signals.close_result.subscribe();
        let result = close_result.wait_for(Option::is_some).await;
        result.ok().and_then(|it| it.clone()).unwrap_or(Ok(()))
    }

    /// Stops the client's tasks. The first `result` is the one that `close` returns.
    fn finish_closing(&self, result: Result<(), Error>) {
        let lease = self.state.lock().lease().cloned();
        // Holders and renewal must stop even if an earlier panic has left the state inconsistent.
        catch_panic(|| self.update(State::finish_closing));
        if let Some(lease) = lease {
            let stop_at = self.clock.now() + self.settings.timing.grace();
            lease.mark_ended(Loss::Closed, stop_at);
            lease.wake_waiters();
        }
        (self.signals.close_result).send_modify(|first| _ = first.get_or_insert(result));
        self.supervisor.abort_all();
    }

    /// Locks the state, fires its due timers and runs `change`. It then unlocks the state, and
    /// wakes the callers and tasks that the change concerns.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        self.update_at(|| self.clock.now(), change)
    }

    /// As [`update`](Self::update), with the time from `get_time`. With an earlier reading,
    /// the timers that `change` starts fire early.
    #[inline]
    fn update_at<R>(
        &self,
        get_time: impl FnOnce() -> MonotonicTime,
        change: impl FnOnce(&mut State) -> R,
    ) -> R {
        let mut wake_list = WakeList::default();
        let mut state = self.state.lock();
        state.advance_time(get_time());
        let result = change(&mut state);
        state.collect_wakeups(&mut wake_list);
        drop(state);
        wake_list.wake_all(self);
        result
    }

    /// Runs `emit`, which logs or records metrics, where it can neither block nor crash a task.
    fn report(&self, emit: impl FnOnce() + Send + 'static) {
        self.reporter.report(emit);
    }
}

/// The callers' reference to a client. The client closes when this is dropped.
pub(crate) struct Handle(Arc<Driver>);

impl Deref for Handle {
    type Target = Driver;

    #[inline]
    fn deref(&self) -> &Driver {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.begin_closing();
    }
}
