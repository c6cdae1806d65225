use std::any::Any;

use futures_util::future::join_all;
use hallpass::{Builder, Locks};

use crate::support::{LEASE, Worker, WorkerRole, with_timeout};
use crate::{Fixture, LeaseLength};

/// A scenario's access to the store under test.
pub struct TestContext {
    pub(crate) fixture: Box<dyn Fixture>,
    pub(crate) lease_length: LeaseLength,
    /// The test's path, starting with the crate name. A worker process runs the same test.
    pub(crate) test_path: &'static str,
}

impl TestContext {
    /// Returns the fixture, and panics if its type is not `F`.
    pub fn fixture<F: Fixture>(&self) -> &F {
        let fixture: &dyn Any = &*self.fixture;
        (fixture.downcast_ref()).expect("the fixture has the requested type")
    }

    /// Returns a builder with the scenario's namespace and lease length.
    pub fn builder(&self) -> Builder {
        self.lease_length.configure(self.fixture.builder())
    }

    /// Connects one client.
    pub async fn client(&self) -> Locks {
        with_timeout(self.builder().connect()).await.unwrap()
    }

    /// Connects `N` clients that share only the store.
    pub async fn clients<const N: usize>(&self) -> [Locks; N] {
        let clients = join_all([(); N].map(|()| self.client())).await;
        clients.try_into().unwrap()
    }

    /// Connects a client to an additional namespace, whose `max_lease` is [`LEASE`].
    pub async fn connect_to_namespace(&self, namespace: &str) -> Locks {
        let builder = self.fixture.builder_for_namespace(namespace);
        let connect = builder.max_lease(LEASE).connect();
        with_timeout(connect).await.unwrap()
    }

    /// Starts a client in a separate process.
    pub fn worker(&self) -> Worker {
        self.start_worker(WorkerRole::Server(self.lease_length))
    }

    pub(crate) fn start_worker(&self, role: WorkerRole) -> Worker {
        let address = (self.fixture.worker_address())
            .expect("Fixture::worker_address must return Some for a multi_process store");
        Worker::start(self.test_path, &address, role)
    }
}
