//! One server of a deployment, and its links.
//!
//! With `faulty_links`, a server announces the ports of its proxies, and connects to other servers
//! from its own loopback address. A proxy identifies the peer by that address.

use std::net::Ipv4Addr;

use redis::InfoDict;

use super::{ReplicatedRedisBuilder, wait_until};
use crate::proxy::LinkMode;
use crate::{Proxy, RedisServer, RedisServerBuilder, ReservedPort};

/// A full sync starts immediately, and leaves no file that a restart would load.
const DATA_ARGS: &str = "--masteruser lab --masterauth lab --repl-diskless-sync-delay 0 \
                         --repl-diskless-load swapdb --replica-announce-ip 127.0.0.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Running,
    Frozen,
    Killed,
}

/// A port that a server listens on, and the optional proxy for it.
#[derive(Debug)]
pub(super) struct NodeProxy {
    pub server_port: u16,
    proxy: Option<Proxy>,
}

impl NodeProxy {
    pub fn to(port: &ReservedPort, settings: &ReplicatedRedisBuilder) -> Self {
        let server_port = port.number();
        let proxy = settings.faulty_links.then(|| Proxy::start(server_port));
        Self { server_port, proxy }
    }

    pub fn announced_port(&self) -> u16 {
        self.proxy.as_ref().map_or(self.server_port, Proxy::port)
    }
}

#[derive(Debug)]
pub(super) struct Node {
    pub server: RedisServer,
    pub state: State,
    /// The client port is at index 0.
    pub node_proxies: Vec<NodeProxy>,
    source: Ipv4Addr,
}

impl Node {
    /// `configure` receives the port to announce.
    pub fn start(
        settings: &ReplicatedRedisBuilder,
        number: usize,
        configure: impl FnOnce(u16) -> RedisServerBuilder,
    ) -> Self {
        let port = ReservedPort::any();
        let node_proxy = NodeProxy::to(&port, settings);
        let mut builder = configure(node_proxy.announced_port());
        let source = Ipv4Addr::new(127, 0, 0, 2 + number as u8);
        if settings.faulty_links {
            builder = builder.args(["--bind-source-addr", &source.to_string()]);
        }
        Self {
            server: builder.start_on(port),
            state: State::Running,
            node_proxies: vec![node_proxy],
            source,
        }
    }

    /// The announced port.
    pub fn port(&self) -> u16 {
        self.node_proxies[0].announced_port()
    }

    pub fn follow(&self, primary: &Node) {
        (self.server).run(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()]);
    }

    /// Retries, because a Sentinel closes all client connections whenever it changes a node's role.
    pub fn configure(&self, name: &str, value: impl ToString) {
        let command = ["CONFIG", "SET", name, &value.to_string()];
        crate::wait_until("the node is configured", || {
            match self.server.try_query::<()>(&command) {
                Err(error) if error.is_io_error() => false,
                response => response.map(|()| true).expect("the setting is valid"),
            }
        });
    }

    /// Sets the link mode for the connections between the two nodes, in both directions.
    pub fn set_link(&self, other: &Node, link_mode: LinkMode) {
        for (callee, caller) in [(self, other), (other, self)] {
            for node_proxy in &callee.node_proxies {
                let proxy = node_proxy
                    .proxy
                    .as_ref()
                    .expect("it was built with faulty_links");
                proxy.set_link_mode(caller.source, link_mode);
            }
        }
    }

    pub fn clear_link_faults(&self) {
        let proxies = self
            .node_proxies
            .iter()
            .filter_map(|node_proxy| node_proxy.proxy.as_ref());
        proxies.for_each(Proxy::clear_faults);
    }

    pub fn reaches(&self, other: &Node) -> bool {
        let proxy = other.node_proxies[0].proxy.as_ref();
        proxy.is_none_or(|proxy| proxy.get_link_mode(self.source) == LinkMode::Served)
    }

    pub fn is_primary(&self) -> bool {
        let role = self
            .read_replication_info()
            .and_then(|it| it.get::<String>("role"));
        role.is_some_and(|it| it == "master")
    }

    /// `None` while it loads a snapshot, or if a Sentinel has just closed the connection.
    fn read_replication_info(&self) -> Option<InfoDict> {
        self.server.try_query(&["INFO", "replication"]).ok()
    }
}

pub(super) fn data_node(settings: &ReplicatedRedisBuilder, port: u16) -> RedisServerBuilder {
    RedisServer::builder()
        .args(DATA_ARGS.split(' '))
        .args(["--replica-announce-port", &port.to_string()])
        .args(&settings.args)
}

/// The data nodes, ordered by shard.
#[derive(Debug)]
pub(super) struct Nodes {
    pub all: Vec<Node>,
    pub shard_size: usize,
}

impl Nodes {
    /// Node 0 is its primary.
    pub fn start_one_shard(settings: &ReplicatedRedisBuilder) -> Self {
        let shard_size = settings.shard_size;
        let start = |number| Node::start(settings, number, |port| data_node(settings, port));
        let all: Vec<_> = (0..shard_size).map(start).collect();
        all[1..].iter().for_each(|node| node.follow(&all[0]));
        let nodes = Self { all, shard_size };
        wait_until("the replicas are in sync", || nodes.are_in_sync());
        nodes
    }

    pub fn running(&self) -> impl Iterator<Item = &Node> {
        self.all.iter().filter(|node| node.state == State::Running)
    }

    pub fn find_index_by_port(&self, port: u16) -> usize {
        let number = self.all.iter().position(|node| node.port() == port);
        number.expect("a node has the port")
    }

    pub fn peers_of(&self, node: usize) -> impl Iterator<Item = usize> {
        let shard = node / self.shard_size;
        (0..self.all.len()).filter(move |&peer| peer != node && peer / self.shard_size == shard)
    }

    pub fn are_in_sync(&self) -> bool {
        (self.all.chunks(self.shard_size)).all(|shard| is_in_sync(shard) == Some(true))
    }
}

fn is_in_sync(shard: &[Node]) -> Option<bool> {
    let infos: Vec<_> = shard
        .iter()
        .map(Node::read_replication_info)
        .collect::<Option<_>>()?;
    let has = |info: &InfoDict, field: &str, part: &str| {
        info.get(field).is_some_and(|it: String| it.contains(part))
    };
    let primary = infos.iter().position(|it| has(it, "role", "master"))?;
    let follows = |info: &&InfoDict| {
        has(info, "master_link_status", "up")
            && info.get("master_port") == Some(shard[primary].port())
    };
    let is_online = |at| has(&infos[primary], &format!("slave{at}"), "state=online");
    let replicas = shard.len() - 1;
    Some(infos.iter().filter(follows).count() == replicas && (0..replicas).all(is_online))
}
