use std::any::Any;

use hallpass::{Builder, Locks};

/// The store under test, with an empty namespace for one scenario.
///
/// The suite creates a fixture for each test, outside any tokio runtime, and drops it after the
/// test. Tests run concurrently, so two fixtures must not share a namespace.
pub trait Fixture: Any + Send + Sync {
    /// Returns a builder for this fixture's namespace. All clients that are built from it must
    /// share their locks. Keep `max_lease` at its default of 10 s, and do not set `lease`.
    fn builder(&self) -> Builder;

    /// Returns a builder for an additional namespace of the same store. Only one scenario asks for
    /// each `namespace`. Override this if the builder has a `Store` value instead of a URL, because
    /// a `Store` is bound to one namespace.
    fn builder_for_namespace(&self, namespace: &str) -> Builder {
        self.builder().namespace(namespace)
    }

    /// The documented maximum number of names in one request.
    fn max_names(&self) -> usize {
        hallpass::limits::MAX_NAMES
    }

    /// Whether a lease expires unless it is renewed. It is false only for `memory:`.
    fn leases_expire(&self) -> bool {
        true
    }

    /// Returns the string that a worker process passes to [`worker_builder`](Self::worker_builder)
    /// to reach this fixture's namespace. A `multi_process` store must return `Some`.
    fn worker_address(&self) -> Option<String> {
        None
    }

    /// The equivalent of [`builder`](Self::builder) in a worker process, which has no fixture. By
    /// default `address` is a store URL.
    fn worker_builder(address: &str) -> Builder
    where
        Self: Sized,
    {
        Locks::builder(address)
    }

    /// Runs after a scenario has passed. Panic to fail the test, for example because the server
    /// logged an error.
    fn check_after_scenario(&self) {}
}
