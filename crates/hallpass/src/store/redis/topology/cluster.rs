//! Queries the nodes of a Cluster for the owner of the namespace's slot.

use parking_lot::Mutex;

use super::{MultiHostUrl, Parameters, PrimaryInfo, Server, build_url_error, select_newest};
use crate::store::StoreError;
use crate::store::redis::errors::ErrorContext;

/// How many discovered nodes are queried in addition to the URL's, which may all be replaced.
const MAX_DISCOVERED_NODES: usize = 4;

pub(in crate::store::redis) struct Cluster {
    pub seeds: Vec<Server>,
    /// The nodes from the last response, each with its id, because an address may be reassigned to
    /// a node of another Cluster.
    discovered: Mutex<Vec<(Server, String)>>,
    slot: u16,
}

/// A line of `CLUSTER NODES`.
struct Node<'a> {
    id: &'a str,
    server: Server,
    primary_id: &'a str,
    config_epoch: u64,
    is_myself: bool,
    has_address: bool,
    has_failed: bool,
    has_slot: bool,
}

impl Cluster {
    pub(super) fn new(
        url: &MultiHostUrl,
        parameters: &Parameters,
        key: &str,
    ) -> Result<Self, StoreError> {
        if !matches!(url.path, "" | "0") {
            return Err(build_url_error("a Cluster has no database but 0"));
        }
        let seeds = url
            .hosts
            .iter()
            .map(|it| url.build_data_node(it, "", parameters));
        Ok(Self {
            seeds: seeds.collect::<Result<_, _>>()?,
            discovered: Mutex::default(),
            slot: compute_hash_slot(key),
        })
    }

    pub async fn find_primary(&self) -> Result<PrimaryInfo, StoreError> {
        let discovered = self.discovered.lock().clone();
        let others = discovered
            .iter()
            .map(|(node, id)| (node, Some(id.as_str())));
        let nodes = self.seeds.iter().map(|seed| (seed, None)).chain(others);
        let queries: Vec<_> = nodes.map(|(node, id)| self.query(node, id)).collect();
        select_newest(queries).await
    }

    async fn query(
        &self,
        queried_node: &Server,
        id: Option<&str>,
    ) -> Result<PrimaryInfo, StoreError> {
        let context = ErrorContext::for_cluster_node(queried_node);
        let response = queried_node.query(redis::cmd("CLUSTER").arg("NODES")).await;
        let response: String = response.map_err(|error| context.to_store_error(&error))?;
        self.parse_nodes(&response, queried_node, id)
    }

    pub fn parse_nodes(
        &self,
        response: &str,
        queried_node: &Server,
        id: Option<&str>,
    ) -> Result<PrimaryInfo, StoreError> {
        let server = queried_node.format_address();
        let nodes: Vec<_> = response
            .lines()
            .filter_map(|it| self.parse_node(it, queried_node))
            .collect();
        if id.is_some_and(|id| !nodes.iter().any(|it| it.is_myself && it.id == id)) {
            let cause = format!("Redis at {server} has left the Cluster");
            return Err(StoreError::unreachable("node_removed", cause));
        }
        let owner = nodes.iter().find(|node| node.has_slot).ok_or_else(|| {
            let slot = self.slot;
            StoreError::unreachable(
                "slot_unassigned",
                format!("the Cluster at {server} has no node for slot {slot}"),
            )
            .with_remediation("assign the slot")
        })?;
        let is_seed = |node: &Node| {
            self.seeds
                .iter()
                .any(|it| it.format_address() == node.server.format_address())
        };
        let mut others: Vec<_> = nodes
            .iter()
            .filter(|it| it.has_address && !is_seed(it))
            .collect();
        // A partitioned node marks all others as failed, so failed nodes are kept too, but last.
        others.sort_by_key(|it| it.has_failed);
        let others = others
            .iter()
            .take(MAX_DISCOVERED_NODES)
            .map(|it| (it.server.clone(), it.id.into()));
        *self.discovered.lock() = others.collect();
        Ok(PrimaryInfo {
            primary: owner.server.clone(),
            node_count: nodes.iter().filter(|it| it.primary_id == owner.id).count() as u32 + 1,
            config_epoch: owner.config_epoch,
        })
    }

    fn parse_node<'a>(&self, line: &'a str, queried_node: &Server) -> Option<Node<'a>> {
        let columns: Vec<_> = line.split(' ').collect();
        let [
            id,
            address,
            flags,
            primary_id,
            _,
            _,
            epoch,
            _,
            ref slots @ ..,
        ] = columns[..]
        else {
            return None;
        };
        let (endpoint, rest) = address.split_once('@')?;
        let (ip, port) = endpoint.rsplit_once(':')?;
        let hostname = rest.split(',').nth(1).filter(|it| !it.is_empty());
        let covers = |range: &&str| {
            let (from, to) = range.split_once('-').unwrap_or((range, range));
            matches!((from.parse(), to.parse()), (Ok(from), Ok(to)) if (from..=to).contains(&self.slot))
        };
        Some(Node {
            id,
            server: match hostname.unwrap_or(ip) {
                // A node that has met no other does not know its own address.
                "" if flags.contains("myself") => queried_node.clone(),
                host => queried_node.with_address(host, port.parse().ok()?),
            },
            primary_id,
            config_epoch: epoch.parse().ok()?,
            is_myself: flags.contains("myself"),
            has_address: !flags.contains("noaddr"),
            has_failed: flags.contains("fail"),
            has_slot: slots.iter().any(covers),
        })
    }
}

pub(crate) fn compute_hash_slot(key: &str) -> u16 {
    let tag = key
        .split_once('{')
        .and_then(|(_, rest)| rest.split_once('}'));
    let tag = tag.map(|(tag, _)| tag).filter(|tag| !tag.is_empty());
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key).as_bytes()) % 16384
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partitioned_seed_does_not_remove_the_discovered_nodes() {
        let url = MultiHostUrl::parse("redis", "//10.0.0.1:7000").unwrap();
        let cluster = Cluster::new(&url, &Parameters::new(), "key").unwrap();
        let response = "a 10.0.0.1:7000@17000 myself,master - 0 0 1 connected 0-16383\n\
                      b 10.0.0.2:7000@17000,two slave,fail? a 1 1 1 disconnected\n\
                      c :0@0 slave,fail,noaddr a 1 1 1 disconnected\n";
        let primary_info = cluster
            .parse_nodes(response, &cluster.seeds[0], None)
            .unwrap();
        assert_eq!(primary_info.node_count, 3);
        let discovered = cluster.discovered.lock();
        let names: Vec<_> = discovered.iter().map(|it| it.0.format_address()).collect();
        assert_eq!(names, ["two:7000"]);
    }
}
