//! One replicated Redis of each topology for the whole suite, with a namespace for each test.

use std::sync::OnceLock;

use hallpass_test_support::{ReplicatedRedis, Topology, minimal_acl};

use super::Namespaces;

const PAGE: &str = include_str!("../../../../../docs/store-redis-replicated.md");

pub struct Deployment {
    pub redis: ReplicatedRedis,
    /// Clients authenticate as the manual's ACL user, with access to any namespace.
    pub namespaces: Namespaces,
}

impl Deployment {
    pub fn shared(topology: Topology) -> &'static Self {
        static ALL: [OnceLock<Deployment>; 3] = [const { OnceLock::new() }; 3];
        ALL[topology as usize].get_or_init(|| Self::start(topology))
    }

    fn start(topology: Topology) -> Self {
        let (_, rest) = PAGE
            .split_once("```text\n")
            .expect("the page has a block of ACL rules");
        let (added, _) = rest.split_once("```").expect("the code block is closed");
        let rules = minimal_acl().into_iter().chain(added.split_whitespace());
        let unused = ["+publish", "+subscribe"];
        let rules = rules.filter(|rule| topology != Topology::Cluster || !unused.contains(rule));
        let redis = ReplicatedRedis::builder(topology)
            .args(["--user", "default", "off", "--user"])
            .args(rules.map(|rule| rule.replace("{hallpass}", "*")))
            .start();
        let namespaces = Namespaces::on(redis.url().replace("://", "://hallpass:PASSWORD@"));
        Self { redis, namespaces }
    }
}
