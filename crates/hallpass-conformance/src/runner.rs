use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use hallpass::Builder;
use tokio::runtime::Runtime;

use crate::support::{LEASE, TEST_TIMEOUT, WorkerRole, reserve_idle_cpu};
use crate::{Fixture, TestContext};

const SCENARIO_TIMEOUT: Duration = TEST_TIMEOUT.saturating_mul(6);

/// The lease length of a scenario's clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseLength {
    /// The namespace's `max_lease`.
    Default,
    /// [`LEASE`], for a scenario that waits for a lease to expire.
    Short,
}

impl LeaseLength {
    pub(crate) fn configure(self, builder: Builder) -> Builder {
        match self {
            Self::Default => builder,
            Self::Short => builder.lease(LEASE),
        }
    }
}

/// One test, independent of the store.
#[derive(Clone, Copy)]
pub struct Scenario {
    /// The lease length of its clients.
    pub lease_length: LeaseLength,
    /// The test body, which panics on failure.
    pub body: fn(&TestContext) -> LocalBoxFuture<'_, ()>,
}

impl Scenario {
    /// Runs the scenario on a new fixture. `test_path` is the `module_path!()` and the name of the
    /// calling `#[test]` function, joined by `::`. Worker processes run that test again, and in
    /// them this function serves commands instead.
    ///
    /// # Panics
    ///
    /// If the scenario fails or runs for more than 120 s.
    pub fn run<F: Fixture>(self, test_path: &'static str, create_fixture: fn() -> F) {
        let create_fixture = Box::new(move || Box::new(create_fixture()) as Box<dyn Fixture>);
        self.run_with_timeout(test_path, create_fixture, F::worker_builder);
    }

    /// Uses a separate thread, so that the timeout also applies to a scenario that blocks.
    fn run_with_timeout(
        self,
        test_path: &'static str,
        create_fixture: Box<dyn FnOnce() -> Box<dyn Fixture> + Send>,
        worker_builder: fn(&str) -> Builder,
    ) {
        let (exit_sender, exit_receiver) = mpsc::channel::<()>();
        let thread = std::thread::spawn(move || {
            let _exit_sender = exit_sender;
            if let Some((role, address)) = WorkerRole::from_environment() {
                return build_runtime().block_on(role.run(worker_builder(&address)));
            }
            let context = TestContext {
                fixture: create_fixture(),
                lease_length: self.lease_length,
                test_path,
            };
            let _cpu_permit = (self.lease_length == LeaseLength::Short).then(reserve_idle_cpu);
            let runtime = build_runtime();
            runtime.block_on((self.body)(&context));
            context.fixture.check_after_scenario();
        });
        assert!(
            exit_receiver.recv_timeout(SCENARIO_TIMEOUT) != Err(RecvTimeoutError::Timeout),
            "the scenario did not finish within {SCENARIO_TIMEOUT:?}"
        );
        if let Err(panic) = thread.join() {
            std::panic::resume_unwind(panic);
        }
    }
}

fn build_runtime() -> Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().unwrap()
}
