//! A primary behind a fixed endpoint, as a managed service provides it.

use super::node::{Nodes, State};
use super::{Control, ReplicatedRedisBuilder};
use crate::Proxy;

#[derive(Debug)]
struct Endpoints {
    primary: usize,
    /// As with a DNS name, retargeting an endpoint affects only new connections.
    current: Proxy,
    stale: Proxy,
    is_primary_isolated: bool,
}

pub(super) fn start(settings: &ReplicatedRedisBuilder) -> (Nodes, Box<dyn Control>) {
    let nodes = Nodes::start_one_shard(settings);
    let [current, stale] = [(); 2].map(|()| Proxy::start(nodes.all[0].server.port()));
    let endpoints = Endpoints {
        primary: 0,
        current,
        stale,
        is_primary_isolated: false,
    };
    (nodes, Box::new(endpoints))
}

impl Endpoints {
    fn publish_primary(&self, nodes: &Nodes) {
        let primary = &nodes.all[self.primary];
        for node in nodes.peers_of(self.primary).map(|peer| &nodes.all[peer]) {
            if node.state == State::Running && node.reaches(primary) {
                node.follow(primary);
            }
        }
        self.current.set_server_port(primary.server.port());
        if !self.is_primary_isolated {
            self.stale.set_server_port(primary.server.port());
        }
    }
}

impl Control for Endpoints {
    fn url(&self, _: &Nodes) -> String {
        self.current.url()
    }

    fn stale_url(&self, _: &Nodes) -> String {
        self.stale.url()
    }

    fn primary(&self, _: &Nodes) -> usize {
        self.primary
    }

    fn promote(&mut self, nodes: &Nodes, replica: usize) {
        nodes.all[replica].server.run(&["REPLICAOF", "NO", "ONE"]);
        self.primary = replica;
        self.publish_primary(nodes);
    }

    fn isolate(&mut self, _: &Nodes, _: usize) {
        self.is_primary_isolated = true;
    }

    fn reset(&mut self, nodes: &Nodes) {
        self.is_primary_isolated = false;
        self.publish_primary(nodes);
    }

    fn is_stable(&self, _: &Nodes) -> bool {
        true
    }
}
