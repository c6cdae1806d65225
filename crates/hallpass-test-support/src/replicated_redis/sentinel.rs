//! Three Sentinels, of which any two can replace the primary.

use std::collections::HashMap;

use super::node::{Node, Nodes};
use super::{Control, ReplicatedRedisBuilder, format_addresses, wait_until};
use crate::RedisServer;
use crate::proxy::LinkMode;

const NAME: &str = "locks";

/// By default Sentinels take over 10 s to detect a restarted node, 2 s to discover each other, and
/// 30 s to leave TILT mode after a stall.
const SHORTEN_PERIODS_COMMAND: &str =
    "SENTINEL DEBUG info-period 300 publish-period 400 tilt-period 1000";

type Fields = HashMap<String, String>;

/// The first Sentinel is isolated together with a primary, and the last one performs promotions.
#[derive(Debug)]
struct Sentinels([Node; 3]);

pub(super) fn start(settings: &ReplicatedRedisBuilder) -> (Nodes, Box<dyn Control>) {
    let nodes = Nodes::start_one_shard(settings);
    let primary = nodes.all[0].port();
    let down_after = settings.failure_timeout.as_millis();
    // After a split vote they wait for twice this.
    let failover_timeout = 2 * down_after;
    let sentinels = [0, 1, 2].map(|number| {
        let sentinel = Node::start(settings, nodes.all.len() + number, |port| {
            RedisServer::builder().sentinel(format!(
                "sentinel announce-ip 127.0.0.1
                 sentinel announce-port {port}
                 sentinel monitor {NAME} 127.0.0.1 {primary} 2
                 sentinel auth-user {NAME} lab
                 sentinel auth-pass {NAME} lab
                 sentinel down-after-milliseconds {NAME} {down_after}
                 sentinel failover-timeout {NAME} {failover_timeout}"
            ))
        });
        sentinel
            .server
            .run(&SHORTEN_PERIODS_COMMAND.split(' ').collect::<Vec<_>>());
        sentinel
    });
    (nodes, Box::new(Sentinels(sentinels)))
}

fn primary_port(sentinel: &Node) -> u16 {
    let command = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", NAME];
    sentinel.server.query::<(String, u16)>(&command).1
}

fn primary_of(sentinel: &Node) -> Fields {
    sentinel.server.query(&["SENTINEL", "MASTER", NAME])
}

fn list_instances(sentinel: &Node, kind: &str) -> Vec<Fields> {
    sentinel.server.query(&["SENTINEL", kind, NAME])
}

impl Control for Sentinels {
    fn url(&self, _: &Nodes) -> String {
        format!("redis+sentinel://{}/{NAME}", format_addresses(&self.0))
    }

    fn stale_url(&self, _: &Nodes) -> String {
        format!("redis+sentinel://{}/{NAME}", format_addresses(&self.0[..1]))
    }

    fn primary(&self, nodes: &Nodes) -> usize {
        let epoch = |it: &&Node| primary_of(it)["config-epoch"].parse::<u64>().ok();
        let newest = self.0.iter().max_by_key(epoch).expect("there are three");
        nodes.find_index_by_port(primary_port(newest))
    }

    fn promote(&mut self, nodes: &Nodes, replica: usize) {
        let (leader, port) = (&self.0[2], nodes.all[replica].port());
        let others: Vec<_> = nodes.running().filter(|it| it.port() != port).collect();
        others
            .iter()
            .for_each(|it| it.configure("replica-priority", 0));
        let is_other_candidate = |replica: &Fields| {
            let has_port = |node: &&Node| node.port().to_string() == replica["port"];
            replica["slave-priority"] != "0" && others.iter().any(has_port)
        };
        wait_until("the Sentinels promote the replica", || {
            let is_promoted = primary_port(leader) == port;
            if !is_promoted
                && !list_instances(leader, "REPLICAS")
                    .iter()
                    .any(is_other_candidate)
            {
                // The Sentinel rejects the command during a failover.
                let _ = (leader.server).try_query::<()>(&["SENTINEL", "FAILOVER", NAME]);
            }
            is_promoted
        });
    }

    fn isolate(&mut self, nodes: &Nodes, primary: usize) {
        let [isolated, others @ ..] = &self.0;
        for other in others {
            other.set_link(isolated, LinkMode::Paused);
            other.set_link(&nodes.all[primary], LinkMode::Paused);
        }
        for peer in nodes.peers_of(primary) {
            isolated.set_link(&nodes.all[peer], LinkMode::Paused);
        }
    }

    fn reset(&mut self, nodes: &Nodes) {
        self.0.iter().for_each(Node::clear_link_faults);
        (nodes.all.iter()).for_each(|it| it.configure("replica-priority", 100));
    }

    fn is_stable(&self, nodes: &Nodes) -> bool {
        let port = primary_port(&self.0[0]);
        let is_stable = |sentinel: &Node| {
            let (replicas, peers) = (
                list_instances(sentinel, "REPLICAS"),
                list_instances(sentinel, "SENTINELS"),
            );
            let is_healthy = |it: &Fields| {
                (it["flags"] == "slave" && it["slave-priority"] != "0")
                    && it["master-link-status"] == "ok"
            };
            (primary_port(sentinel) == port && primary_of(sentinel)["flags"] == "master")
                && replicas.iter().filter(|it| is_healthy(it)).count() == nodes.all.len() - 1
                && peers.iter().filter(|it| it["flags"] == "sentinel").count() == 2
        };
        nodes.all[nodes.find_index_by_port(port)].is_primary() && self.0.iter().all(is_stable)
    }
}
