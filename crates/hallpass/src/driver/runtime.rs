//! The threads and runtimes on which a client's tasks run.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use hallpass_core::Owner;
use tokio::runtime::{self, Runtime};

use super::supervisor::catch_panic;
use crate::clock::Clock;
use crate::error::Error;
use crate::fork::ProcessLocal;

/// Runs the timers, lease keepers and standby senders of all clients in this process.
pub(crate) static TIMER_THREAD: RuntimeThread = RuntimeThread::new("hallpass");
/// Runs only renewals, so that nothing else can delay them.
pub(crate) static RENEWAL_THREAD: RuntimeThread = RuntimeThread::new("hallpass-renew");
/// Runs the log subscriber and the metrics recorder for the other two, since those may block.
pub(crate) static REPORT_THREAD: RuntimeThread = RuntimeThread::new("hallpass-report");

/// While a subscriber blocks, reports beyond this many are discarded.
const MAX_QUEUED_REPORTS: usize = 4096;

/// A runtime with one thread, which starts on first use, and again in a forked child.
pub(crate) struct RuntimeThread {
    name: &'static str,
    runtime: ProcessLocal<Result<Runtime, Error>>,
}

impl RuntimeThread {
    pub const fn new(name: &'static str) -> Self {
        let runtime = ProcessLocal::new();
        Self { name, runtime }
    }

    pub fn get_or_start(&'static self) -> Result<&'static Runtime, Error> {
        let runtime = self.runtime.get_or_init(|| {
            let mut builder = runtime::Builder::new_multi_thread();
            builder.worker_threads(1).thread_name(self.name);
            builder.enable_all().build().map_err(|cause| {
                Error::Config(format!("cannot start the thread {}: {cause}", self.name))
            })
        });
        runtime.as_ref().map_err(Error::clone)
    }

    /// Whether `handle` belongs to this runtime. It starts no thread.
    pub fn owns(&self, handle: &runtime::Handle) -> bool {
        matches!(self.runtime.get(), Some(Ok(runtime)) if runtime.handle().id() == handle.id())
    }
}

/// The tasks of a client that share a thread, and therefore stall together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskGroup {
    /// The primary sender and the heartbeat, on the runtime that connected the client.
    Caller,
    /// Timers, the lease keeper and the standby sender.
    Timers,
    /// The renewer.
    Renewal,
}

/// What a simulation gives a client in place of the real world. It runs on tokio's clock.
pub struct Simulated {
    /// Runs one of the client's tasks.
    pub spawn: Box<dyn Fn(TaskGroup, BoxFuture<'static, ()>) + Send + Sync>,
    /// The seed of lease ids and jitter.
    pub seed: u64,
    /// The host and process id that the client reports.
    pub owner: Owner,
}

/// Where a client's tasks run, and which clock they read.
pub(crate) enum RuntimeMode {
    /// Each [`TaskGroup`] has its own thread, and the clock is the system's.
    Threads,
    /// Every task runs on the caller's runtime, with that runtime's clock.
    CurrentRuntime,
    Simulated(Simulated),
}

impl RuntimeMode {
    pub(super) fn create_clock(&self) -> Clock {
        match self {
            Self::Threads => Clock::System,
            _ => Clock::of_current_runtime(),
        }
    }

    pub(super) fn create_reporter(&self) -> Reporter {
        match self {
            Self::Threads => Reporter::Thread,
            _ => Reporter::Inline,
        }
    }

    pub(super) fn get_owner(&self) -> Owner {
        match self {
            Self::Simulated(simulated) => simulated.owner.clone(),
            _ => Owner {
                host: gethostname::gethostname().to_string_lossy().into(),
                pid: std::process::id(),
            },
        }
    }

    pub(super) fn create_seed(&self) -> Result<u64, Error> {
        match self {
            Self::Simulated(simulated) => Ok(simulated.seed),
            _ => getrandom::u64()
                .map_err(|cause| Error::Config(format!("cannot get a random number: {cause}"))),
        }
    }

    pub(super) fn spawn(
        &self,
        group: TaskGroup,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        match (self, group) {
            (Self::Simulated(simulated), _) => (simulated.spawn)(group, Box::pin(task)),
            (Self::Threads, TaskGroup::Timers) => drop(TIMER_THREAD.get_or_start()?.spawn(task)),
            (Self::Threads, TaskGroup::Renewal) => drop(RENEWAL_THREAD.get_or_start()?.spawn(task)),
            _ => drop(tokio::spawn(task)),
        }
        Ok(())
    }
}

/// Where the driver's own logs and metrics are emitted.
pub(super) enum Reporter {
    /// On [`REPORT_THREAD`].
    Thread,
    /// On the calling thread.
    Inline,
}

impl Reporter {
    /// As [`report`](Self::report), but on the caller's runtime it runs `emit` with no thread switch.
    #[inline]
    pub fn report_from(&self, group: TaskGroup, emit: impl FnOnce() + Send + 'static) {
        match group {
            TaskGroup::Caller => catch_panic(emit),
            TaskGroup::Timers | TaskGroup::Renewal => self.report(emit),
        }
    }

    pub fn report(&self, emit: impl FnOnce() + Send + 'static) {
        static QUEUED_COUNT: AtomicUsize = AtomicUsize::new(0);
        let runtime = match self {
            Self::Thread => REPORT_THREAD.get_or_start().ok(),
            Self::Inline => None,
        };
        let Some(runtime) = runtime else {
            return catch_panic(emit);
        };
        let increment = |count| (count < MAX_QUEUED_REPORTS).then_some(count + 1);
        if QUEUED_COUNT.try_update(Relaxed, Relaxed, increment).is_ok() {
            runtime.spawn(async {
                QUEUED_COUNT.fetch_sub(1, Relaxed);
                emit();
            });
        }
    }
}
