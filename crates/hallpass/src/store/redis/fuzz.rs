use std::collections::BTreeMap;
use std::time::Duration;

use super::topology::Topology;
use super::wire::{batch, inspect, lease};
use crate::store::{LeaseId, LeaseParams};

/// The script's responses, notifications, and the response to `CLUSTER NODES`.
pub fn redis(bytes: &[u8]) {
    let params = LeaseParams {
        lease: LeaseId(1),
        length: Duration::ZERO,
        max_lease: Duration::ZERO,
        token_floor: 0,
        owner: Vec::new(),
    };
    assert!(batch::decode_notifications(bytes).len() <= bytes.len());
    let _ = batch::decode_outcomes(bytes);
    let _ = lease::decode_open_response(bytes, &params);
    let _ = lease::decode_renew_response(bytes);
    let _ = inspect::decode_result(bytes);
    let topology = Topology::new("redis+cluster://seed.invalid", &BTreeMap::new(), "key");
    let Ok(Topology::Cluster(cluster)) = topology else {
        unreachable!("the URL is a Cluster's");
    };
    let _ = cluster.parse_nodes(&String::from_utf8_lossy(bytes), &cluster.seeds[0], None);
}
