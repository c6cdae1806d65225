//! Fault injection for a deployment.

use super::ReplicatedRedis;
use super::node::{Node, State};
use crate::proxy::LinkMode;

impl ReplicatedRedis {
    /// Sends SIGKILL to a node.
    pub fn kill(&mut self, node: usize) {
        let node = &mut self.nodes.all[node];
        node.server.kill();
        node.state = State::Killed;
    }

    /// Kills a node if it runs, and starts it with no data. Outside a Cluster it is a primary.
    pub fn restart(&mut self, node: usize) {
        let node = &mut self.nodes.all[node];
        node.server.restart();
        node.state = State::Running;
    }

    /// Stops a node with SIGSTOP.
    pub fn freeze(&mut self, node: usize) {
        let node = &mut self.nodes.all[node];
        node.server.freeze();
        node.state = State::Frozen;
    }

    /// Buffers all traffic between two nodes, and keeps their connections open.
    pub fn pause_link(&self, one: usize, other: usize) {
        self.set_link(one, other, LinkMode::Paused);
    }

    /// Closes the connections between two nodes, and any new ones.
    pub fn drop_link(&self, one: usize, other: usize) {
        self.set_link(one, other, LinkMode::Rejected);
    }

    /// Ends the fault of the link between two nodes.
    pub fn restore_link(&self, one: usize, other: usize) {
        self.set_link(one, other, LinkMode::Served);
    }

    fn set_link(&self, one: usize, other: usize, link_mode: LinkMode) {
        self.nodes.all[one].set_link(&self.nodes.all[other], link_mode);
    }

    /// Hides later promotions from the primary and from the clients of
    /// [`stale_url`](Self::stale_url). Its replication links are unaffected.
    pub fn isolate_primary(&mut self) {
        let primary = self.primary();
        self.control.isolate(&self.nodes, primary);
    }

    /// Promotes `replica` immediately, regardless of its lag: by `SENTINEL FAILOVER`, by `CLUSTER
    /// FAILOVER TAKEOVER`, or by `REPLICAOF` on the nodes that reach it and retargeting the
    /// endpoint.
    pub fn promote(&mut self, replica: usize) {
        self.control.promote(&self.nodes, replica);
    }

    /// Makes `replica` replicate `primary`, without updating the endpoint or the Sentinels.
    pub fn follow(&self, replica: usize, primary: usize) {
        self.nodes.all[replica].follow(&self.nodes.all[primary]);
    }

    /// Ends every fault, restarts the killed nodes, and waits until the deployment is stable.
    pub fn clear_faults(&mut self) {
        for node in &mut self.nodes.all {
            match std::mem::replace(&mut node.state, State::Running) {
                State::Running => {}
                State::Frozen => node.server.thaw(),
                State::Killed => node.server.restart(),
            }
        }
        self.nodes.all.iter().for_each(Node::clear_link_faults);
        self.control.reset(&self.nodes);
        self.wait_until_stable();
    }
}
