//! A Cluster of two replicated shards and one primary without replicas.

use std::time::Duration;

use super::node::{Node, NodeProxy, Nodes, data_node};
use super::{Control, ReplicatedRedis, ReplicatedRedisBuilder, format_addresses, wait_until};
use crate::ReservedPort;
use crate::proxy::LinkMode;

/// Refers to the default namespace.
const KEY: &str = "hallpass:{hallpass}";
const SLOTS: [[&str; 2]; 3] = [["0", "8191"], ["8192", "16382"], ["16383", "16383"]];

/// Any replica can be promoted however far it lags, and none leaves its shard.
const ARGS: &str = "--cluster-enabled yes --cluster-announce-ip 127.0.0.1 \
                    --cluster-replica-validity-factor 0 --cluster-allow-replica-migration no";

#[derive(Debug)]
struct Cluster {
    node_timeout: Duration,
    _bus_ports: Vec<ReservedPort>,
}

pub(super) fn start(settings: &ReplicatedRedisBuilder) -> (Nodes, Box<dyn Control>) {
    let shard_size = settings.shard_size;
    let bus_ports: Vec<_> = (0..=2 * shard_size).map(|_| ReservedPort::any()).collect();
    let start = |(number, bus)| start_node(settings, number, bus);
    let all: Vec<_> = bus_ports.iter().enumerate().map(start).collect();
    for (at, (shard, [from, to])) in all.chunks(shard_size).zip(SLOTS).enumerate() {
        let primary = &shard[0].server;
        primary.run(&["CLUSTER", "ADDSLOTSRANGE", from, to]);
        primary.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(at + 1).to_string()]);
    }
    // Gossip would take many seconds to do this.
    for (at, node) in all.iter().enumerate() {
        for other in &all[..at] {
            let [port, bus] = [0, 1]
                .map(|node_proxy| other.node_proxies[node_proxy].announced_port().to_string());
            (node.server).run(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus]);
        }
    }
    for shard in all.chunks(shard_size) {
        let replicate = ["CLUSTER", "REPLICATE", &id_of(&shard[0])];
        for replica in &shard[1..] {
            wait_until("the replica knows its primary", || {
                replica.server.try_query::<()>(&replicate).is_ok()
            });
        }
    }
    let nodes = Nodes { all, shard_size };
    let mut cluster = Cluster {
        node_timeout: settings.failure_timeout,
        _bus_ports: bus_ports,
    };
    wait_until("the nodes know each other", || cluster.is_stable(&nodes));
    cluster.reset(&nodes);
    (nodes, Box::new(cluster))
}

fn start_node(settings: &ReplicatedRedisBuilder, number: usize, bus: &ReservedPort) -> Node {
    let bus = NodeProxy::to(bus, settings);
    // Gossip propagates within half the node timeout, so a long timeout is set only after all nodes
    // know each other.
    let timeout = settings.failure_timeout.min(Duration::from_secs(3));
    let mut node = Node::start(settings, number, |port| {
        data_node(settings, port)
            .args(ARGS.split(' '))
            .args(["--cluster-node-timeout", &timeout.as_millis().to_string()])
            .args(["--cluster-port", &bus.server_port.to_string()])
            .args(["--cluster-announce-port", &port.to_string()])
            .args([
                "--cluster-announce-bus-port",
                &bus.announced_port().to_string(),
            ])
    });
    node.node_proxies.push(bus);
    node
}

fn id_of(node: &Node) -> String {
    node.server.query(&["CLUSTER", "MYID"])
}

fn get_namespace_slot(nodes: &Nodes) -> u16 {
    let node = nodes.running().next().expect("a node runs");
    node.server.query(&["CLUSTER", "KEYSLOT", KEY])
}

/// A line of `CLUSTER NODES`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    port: u16,
    is_healthy: bool,
    follows: String,
    /// Nodes report different values for a replica, so it is 0 for replicas.
    epoch: u64,
    slots: Vec<(u16, u16)>,
}

impl Member {
    fn parse(line: &str) -> Option<Self> {
        let columns: Vec<_> = line.split(' ').collect();
        let [_, address, flags, follows, _, _, epoch, _, ref slots @ ..] = columns[..] else {
            return None;
        };
        let range = |range: &&str| {
            let (from, to) = range.split_once('-').unwrap_or((range, range));
            Some((from.parse().ok()?, to.parse().ok()?))
        };
        Some(Self {
            port: address.split([':', '@']).nth(1)?.parse().ok()?,
            is_healthy: !flags.contains("fail") && !flags.contains("handshake"),
            follows: follows.into(),
            epoch: if follows == "-" {
                epoch.parse().ok()?
            } else {
                0
            },
            slots: slots.iter().filter_map(range).collect(),
        })
    }
}

/// Parses the node's `CLUSTER NODES`. The result is empty while the node loads a snapshot.
fn read_cluster_nodes(node: &Node) -> Vec<Member> {
    let lines: String = (node.server.try_query(&["CLUSTER", "NODES"])).unwrap_or_default();
    let mut members: Vec<_> = lines.lines().filter_map(Member::parse).collect();
    members.sort();
    members
}

impl Control for Cluster {
    fn url(&self, nodes: &Nodes) -> String {
        let seeds = nodes.all.iter().step_by(nodes.shard_size).take(2);
        format!("redis+cluster://{}", format_addresses(seeds))
    }

    fn stale_url(&self, nodes: &Nodes) -> String {
        self.url(nodes)
    }

    fn primary(&self, nodes: &Nodes) -> usize {
        let slot = get_namespace_slot(nodes);
        let owns = |it: &Member| (it.slots.iter()).any(|&(from, to)| (from..=to).contains(&slot));
        let owners = nodes.running().flat_map(read_cluster_nodes).filter(owns);
        let newest = owners.max_by_key(|owner| owner.epoch);
        nodes.find_index_by_port(newest.expect("the slot has an owner").port)
    }

    fn promote(&mut self, nodes: &Nodes, replica: usize) {
        wait_until("the replica takes over", || {
            // The node rejects the command if it has just won an election or is loading a snapshot.
            let takeover = ["CLUSTER", "FAILOVER", "TAKEOVER"];
            let _ = nodes.all[replica].server.try_query::<()>(&takeover);
            self.primary(nodes) == replica
        });
    }

    fn isolate(&mut self, nodes: &Nodes, primary: usize) {
        // With a short timeout the isolated primary would soon reject writes. With the default
        // timeout it does not.
        nodes.all[primary].configure("cluster-node-timeout", 60_000);
        let shard = primary / nodes.shard_size;
        for (number, node) in nodes.all.iter().enumerate() {
            if number / nodes.shard_size != shard {
                node.set_link(&nodes.all[primary], LinkMode::Paused);
            }
        }
    }

    fn reset(&mut self, nodes: &Nodes) {
        let timeout = self.node_timeout.as_millis();
        (nodes.all.iter()).for_each(|it| it.configure("cluster-node-timeout", timeout));
    }

    fn is_stable(&self, nodes: &Nodes) -> bool {
        let known_nodes = read_cluster_nodes(&nodes.all[0]);
        let agrees = |node: &Node| {
            let info = node.server.try_query::<String>(&["CLUSTER", "INFO"]);
            info.is_ok_and(|it| it.contains("cluster_state:ok"))
                && read_cluster_nodes(node) == known_nodes
        };
        (known_nodes.len() == nodes.all.len() && known_nodes.iter().all(|it| it.is_healthy))
            && nodes.all.iter().all(agrees)
    }
}

impl ReplicatedRedis {
    /// Moves the default namespace's slot to the Cluster's other shard, as `redis-cli` does.
    /// `midway` runs before and after the key moves, while the slot is open on both sides.
    pub fn move_slot(&self, mut midway: impl FnMut()) {
        let nodes = &self.nodes;
        let source = &nodes.all[self.primary()];
        let is_target = |node: &&Node| {
            node.port() != source.port() && node.server.info::<String>("role") == "master"
        };
        let target = nodes.all.iter().find(is_target).expect("it is a Cluster");
        let slot = get_namespace_slot(nodes).to_string();
        let set = |node: &Node, state, other| {
            (node.server).run(&["CLUSTER", "SETSLOT", &slot, state, &id_of(other)]);
        };
        set(target, "IMPORTING", source);
        set(source, "MIGRATING", target);
        midway();
        let port = target.server.port();
        let migrate = format!("MIGRATE 127.0.0.1 {port} {KEY} 0 20000 AUTH2 lab lab");
        source.server.run(&migrate.split(' ').collect::<Vec<_>>());
        midway();
        set(target, "NODE", target);
        set(source, "NODE", target);
    }
}
