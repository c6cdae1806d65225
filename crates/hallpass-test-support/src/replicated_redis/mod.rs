//! Redis with replicas, in three topologies.

mod cluster;
mod faults;
mod node;
mod plain;
mod sentinel;

use std::ffi::OsString;
use std::fmt::Debug;
use std::time::Duration;

use self::node::{Node, Nodes};
use crate::RedisServer;

/// How clients find the primary, and what performs a failover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// Three Sentinels watch the primary.
    Sentinel,
    /// Two shards share the slots. A third primary has one slot, because a failover needs its vote.
    Cluster,
    /// As on a managed service, a fixed endpoint forwards to the primary. The test promotes.
    Plain,
}

/// The topology-specific operations. Nodes are identified by their index.
trait Control: Debug + Send + Sync {
    fn url(&self, nodes: &Nodes) -> String;
    fn stale_url(&self, nodes: &Nodes) -> String;
    /// Refers to the default namespace.
    fn primary(&self, nodes: &Nodes) -> usize;
    fn promote(&mut self, nodes: &Nodes, replica: usize);
    /// Isolates `primary` and the clients of the stale URL from topology changes.
    fn isolate(&mut self, nodes: &Nodes, primary: usize);
    /// Reverts the other methods' settings, and makes every other node replicate the primary.
    fn reset(&mut self, nodes: &Nodes);
    /// Whether all nodes agree on the primaries and report no failure.
    fn is_stable(&self, nodes: &Nodes) -> bool;
}

/// The settings of a [`ReplicatedRedis`].
#[derive(Debug)]
#[must_use]
pub struct ReplicatedRedisBuilder {
    topology: Topology,
    shard_size: usize,
    failure_timeout: Duration,
    faulty_links: bool,
    args: Vec<OsString>,
}

impl ReplicatedRedisBuilder {
    /// The data nodes of a shard, with its primary. The default is 3.
    pub fn nodes(mut self, nodes: usize) -> Self {
        self.shard_size = nodes;
        self
    }

    /// How long a node must be unresponsive before the Sentinels or the Cluster mark it as failed.
    /// The default is 60 s, so that a loaded machine causes no failover.
    pub fn failure_timeout(mut self, timeout: Duration) -> Self {
        self.failure_timeout = timeout;
        self
    }

    /// Puts a proxy in front of each server, so that a test can inject faults between them.
    pub fn faulty_links(mut self) -> Self {
        self.faulty_links = true;
        self
    }

    /// Adds command-line arguments for the data nodes. They and the Sentinels authenticate as a
    /// separate administrative user, so the default user can be disabled.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Starts the servers and waits until the replicas are in sync.
    pub fn start(self) -> ReplicatedRedis {
        let (nodes, control): (_, Box<dyn Control>) = match self.topology {
            Topology::Sentinel => sentinel::start(&self),
            Topology::Cluster => cluster::start(&self),
            Topology::Plain => plain::start(&self),
        };
        let redis = ReplicatedRedis {
            topology: self.topology,
            nodes,
            control,
        };
        redis.wait_until_stable();
        redis
    }
}

/// Real servers on loopback, with no persistence. They are killed on drop and when the test
/// process dies, so one in a `static` can serve many tests, each with a namespace of its own.
///
/// Data nodes are identified by their index. "The primary" is the primary of the default namespace.
#[derive(Debug)]
pub struct ReplicatedRedis {
    topology: Topology,
    nodes: Nodes,
    control: Box<dyn Control>,
}

impl ReplicatedRedis {
    /// Starts three data nodes and three Sentinels.
    pub fn sentinel() -> Self {
        Self::builder(Topology::Sentinel).start()
    }

    /// Starts a Cluster with two shards of three data nodes.
    pub fn cluster() -> Self {
        Self::builder(Topology::Cluster).start()
    }

    /// Starts three data nodes behind a fixed endpoint.
    pub fn plain() -> Self {
        Self::builder(Topology::Plain).start()
    }

    /// Returns a builder with the default settings.
    pub fn builder(topology: Topology) -> ReplicatedRedisBuilder {
        ReplicatedRedisBuilder {
            topology,
            shard_size: 3,
            failure_timeout: Duration::from_secs(60),
            faulty_links: false,
            args: Vec::new(),
        }
    }

    /// The topology that it was built with.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// The URL for clients, with no parameters.
    pub fn url(&self) -> String {
        self.control.url(&self.nodes)
    }

    /// Equivalent to [`url`](Self::url) until [`isolate_primary`](Self::isolate_primary), after
    /// which it still resolves to the old primary. In a Cluster it is the same URL, because clients
    /// discover all nodes.
    pub fn stale_url(&self) -> String {
        self.control.stale_url(&self.nodes)
    }

    /// The data nodes of all shards, by number.
    pub fn servers(&self) -> impl Iterator<Item = &RedisServer> {
        self.nodes.all.iter().map(|node| &node.server)
    }

    /// One data node.
    pub fn server(&self, node: usize) -> &RedisServer {
        &self.nodes.all[node].server
    }

    /// The primary, according to the newest configuration of the Sentinels, the Cluster or the
    /// endpoint.
    pub fn primary(&self) -> usize {
        self.control.primary(&self.nodes)
    }

    /// The other nodes of the primary's shard, whatever their state.
    pub fn replicas(&self) -> Vec<usize> {
        self.nodes.peers_of(self.primary()).collect()
    }

    /// Waits until each shard has one primary that its other nodes replicate, and all nodes agree
    /// on it.
    pub fn wait_until_stable(&self) {
        wait_until("the deployment is stable", || {
            self.nodes.are_in_sync() && self.control.is_stable(&self.nodes)
        });
    }
}

/// Polls at a longer interval, because each check makes many server calls.
#[track_caller]
fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    crate::wait_until(description, || {
        let is_met = condition();
        if !is_met {
            std::thread::sleep(Duration::from_millis(50));
        }
        is_met
    });
}

fn format_addresses<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> String {
    let address = |node: &Node| format!("127.0.0.1:{}", node.port());
    let addresses: Vec<_> = nodes.into_iter().map(address).collect();
    addresses.join(",")
}
