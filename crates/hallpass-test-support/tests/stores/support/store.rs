//! The conformance fixtures of the built-in stores.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard};

use hallpass::{Builder, Locks};
use hallpass_conformance::Fixture;
use hallpass_test_support::{EtcdCluster, RedisServer, Topology, minimal_acl};

use super::{Deployment, LEASE, Namespaces, with_default_lease, with_parameter};

/// Defines a test for each scenario and store. A scenario is an `async fn(&Store)` outside the
/// conformance suite, and a store is a constructor of [`StoreFixture`].
macro_rules! on_stores {
    (@tests $scenario:ident [$($store:ident)+]) => {
        mod $scenario {
            use hallpass_conformance::{LeaseLength, Scenario};

            const SCENARIO: Scenario = Scenario {
                lease_length: LeaseLength::Default,
                body: |context| Box::pin(super::$scenario(context)),
            };
            $(#[test]
            fn $store() {
                let test_path = concat!(module_path!(), "::", stringify!($store));
                SCENARIO.run(test_path, crate::support::StoreFixture::$store);
            })+
        }
    };
    ($stores:tt $($scenario:ident),+ $(,)?) => {
        $(on_stores!(@tests $scenario $stores);)+
    };
}

/// The argument of a scenario.
pub type Store = hallpass_conformance::TestContext;

/// An empty namespace for one test.
pub struct StoreFixture {
    url: String,
    resources: Box<dyn Any + Send + Sync>,
}

impl StoreFixture {
    /// Blocking clients share `memory:` across the process, so each test has its own namespace.
    pub fn memory() -> Self {
        static FIXTURE_COUNT: AtomicU64 = AtomicU64::new(0);
        let url = format!(
            "memory:?namespace=suite{}",
            FIXTURE_COUNT.fetch_add(1, SeqCst)
        );
        Self::new(with_default_lease(&url), ())
    }

    pub fn local() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let url = format!("local:{}", dir.path().display());
        Self::new(with_default_lease(&url), dir)
    }

    /// One shared server. Clients have only the permissions that the manual lists, for any
    /// namespace.
    pub fn redis() -> Self {
        static SHARED: LazyLock<(Namespaces, RedisServer)> = LazyLock::new(|| {
            let server = RedisServer::builder().minimal_user().start();
            let rules = minimal_acl().join(" ").replace("{hallpass}", "*");
            let words = ["ACL", "SETUSER"].into_iter().chain(rules.split(' '));
            server.run(&Vec::from_iter(words));
            (Namespaces::on(server.minimal_user_url()), server)
        });
        Self::new(SHARED.0.fresh_url(), &SHARED.1)
    }

    /// A server that the scenario may restart. Its quarantines last for [`LEASE`].
    pub fn own_redis() -> Self {
        let server = RedisServer::builder().minimal_user().start();
        let url = with_parameter(&server.minimal_user_url(), &format!("max_lease={LEASE:?}"));
        Self::new(url, Mutex::new(server))
    }

    pub fn sentinel() -> Self {
        Self::on_shared(Topology::Sentinel)
    }

    pub fn cluster() -> Self {
        Self::on_shared(Topology::Cluster)
    }

    /// A plain URL whose primary has replicas.
    pub fn replicated() -> Self {
        Self::on_shared(Topology::Plain)
    }

    /// One shared member. Clients may access only hallpass's key prefix.
    pub fn etcd() -> Self {
        static SHARED: LazyLock<(Namespaces, EtcdCluster)> = LazyLock::new(|| {
            let etcd = EtcdCluster::builder().authentication().start();
            etcd.add_user("app", "PASSWORD", "hallpass/");
            let url = etcd.url().replace("://", "://app:PASSWORD@");
            (Namespaces::on(url), etcd)
        });
        Self::new(SHARED.0.fresh_url(), ())
    }

    fn on_shared(topology: Topology) -> Self {
        let deployment = Deployment::shared(topology);
        Self::new(deployment.namespaces.fresh_url(), deployment)
    }

    fn deployment(&self) -> Option<&'static Deployment> {
        self.resources.downcast_ref().copied()
    }

    fn new(url: String, resources: impl Any + Send + Sync) -> Self {
        let resources = Box::new(resources);
        Self { url, resources }
    }

    /// The URL without its query parameters.
    pub fn address(&self) -> &str {
        self.url.split('?').next().unwrap()
    }
}

impl Fixture for StoreFixture {
    fn builder(&self) -> Builder {
        Locks::builder(&self.url)
    }

    fn builder_for_namespace(&self, namespace: &str) -> Builder {
        Locks::builder(format!("{}?namespace={namespace}", self.address()))
    }

    fn max_names(&self) -> usize {
        match self.url.starts_with("etcd") {
            true => 120,
            false => 1024,
        }
    }

    fn leases_expire(&self) -> bool {
        self.address() != "memory:"
    }

    fn worker_address(&self) -> Option<String> {
        Some(self.url.clone())
    }

    /// Checks the ACL log, because a denied background call may not fail the scenario.
    fn check_after_scenario(&self) {
        let check = |server: &RedisServer| {
            assert_eq!(server.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
        };
        if let Some(server) = self.resources.downcast_ref::<Mutex<RedisServer>>() {
            check(&server.lock().unwrap());
        } else if let Some(server) = self.resources.downcast_ref::<&RedisServer>() {
            check(server);
        } else if let Some(deployment) = self.deployment() {
            deployment.redis.servers().for_each(check);
        }
    }
}

/// Gives a scenario the server that [`StoreFixture::own_redis`] started.
pub trait RedisServerAccess {
    fn redis_server(&self) -> MutexGuard<'_, RedisServer>;
}

impl RedisServerAccess for Store {
    fn redis_server(&self) -> MutexGuard<'_, RedisServer> {
        let server = self.fixture::<StoreFixture>().resources.downcast_ref();
        let server: &Mutex<_> = server.expect("the fixture is own_redis");
        server.lock().unwrap()
    }
}
