//! A real etcd cluster on loopback ports.

mod admin;
mod builder;
mod directory;
mod links;
mod member;

use std::path::Path;

pub use self::builder::EtcdClusterBuilder;
use self::directory::Directory;
use self::links::Links;
use self::member::Member;
use crate::{Certificates, wait_until};

/// Real etcd members, numbered from 0, with etcd's default timing. They are killed, and their data
/// is removed, on drop and when the test process dies, so a cluster can live in a `static`.
#[derive(Debug)]
pub struct EtcdCluster {
    members: Vec<Member>,
    links: Option<Links>,
    certificates: Option<Certificates>,
    authenticates: bool,
    dir: Directory,
}

impl EtcdCluster {
    /// Starts one member and waits until it serves.
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Returns a builder with the default settings.
    pub fn builder() -> EtcdClusterBuilder {
        EtcdClusterBuilder::default()
    }

    /// The numbers of the members.
    pub fn members(&self) -> std::ops::Range<usize> {
        0..self.members.len()
    }

    /// A member's port for clients, which stays the same across restarts.
    pub fn port(&self, member: usize) -> u16 {
        self.members[member].port()
    }

    /// `etcd://127.0.0.1:PORT,...` with every member, or `etcds://` with TLS.
    pub fn url(&self) -> String {
        self.url_of(self.members())
    }

    /// A URL that lists only these members, in this order.
    pub fn url_of(&self, members: impl IntoIterator<Item = usize>) -> String {
        let scheme = match self.certificates {
            Some(_) => "etcds",
            None => "etcd",
        };
        let address = |member| format!("127.0.0.1:{}", self.port(member));
        let addresses: Vec<_> = members.into_iter().map(address).collect();
        format!("{scheme}://{}", addresses.join(","))
    }

    /// The files of a cluster that was started with TLS.
    pub fn certificates(&self) -> &Certificates {
        self.certificates.as_ref().expect("the cluster has no TLS")
    }

    /// The directory that holds the members' data and logs.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The value of a member's Prometheus metric, such as `etcd_debugging_mvcc_watcher_total`.
    #[track_caller]
    pub fn get_metric(&self, member: usize, name: &str) -> f64 {
        let value = self.members[member].get_metric(name);
        value.unwrap_or_else(|| panic!("member {member} does not report {name}"))
    }

    /// Waits until there is exactly one leader among the members that are not killed, frozen or
    /// partitioned.
    pub fn leader(&self) -> usize {
        let is_leader =
            |&it: &usize| self.members[it].get_metric("etcd_server_is_leader") == Some(1.0);
        let mut leaders = Vec::new();
        wait_until("etcd has one leader", || {
            leaders = self.available_members().filter(is_leader).collect();
            leaders.len() == 1
        });
        leaders[0]
    }

    /// Waits until every member that is not killed, frozen or partitioned reaches a majority.
    pub fn wait_until_healthy(&mut self) {
        for member in self.available_members().collect::<Vec<_>>() {
            self.members[member].wait_until_healthy();
        }
    }

    /// Sends SIGKILL and waits until the member has exited. Its port then refuses connections.
    pub fn kill(&mut self, member: usize) {
        self.members[member].kill();
    }

    /// Kills the member if it runs, starts it on the same ports and data, and waits until it
    /// serves. That takes a majority.
    pub fn restart(&mut self, member: usize) {
        self.members[member].start();
        self.members[member].wait_until_healthy();
    }

    /// Kills every member that runs, starts them all, and waits until they serve.
    pub fn restart_all(&mut self) {
        self.members.iter_mut().for_each(Member::kill);
        self.members.iter_mut().for_each(Member::start);
        self.wait_until_healthy();
    }

    /// Stops a member with SIGSTOP. The kernel still accepts connections, but no request gets a
    /// response.
    pub fn freeze(&mut self, member: usize) {
        self.members[member].freeze();
    }

    /// Resumes a frozen member with SIGCONT.
    pub fn thaw(&mut self, member: usize) {
        self.members[member].thaw();
    }

    /// Pauses all links between a member and its peers. Clients still reach it. The cluster must
    /// be [`partitionable`](EtcdClusterBuilder::partitionable).
    pub fn partition_member(&self, member: usize) {
        self.links().set_partitioned_member(Some(member));
    }

    /// Ends the partition, and delivers the buffered traffic.
    pub fn end_partition(&self) {
        self.links().set_partitioned_member(None);
    }

    fn links(&self) -> &Links {
        let links = self.links.as_ref();
        links.expect("the cluster is not partitionable")
    }

    fn available_members(&self) -> impl Iterator<Item = usize> {
        let partitioned = self.links.as_ref().and_then(Links::partitioned_member);
        self.members()
            .filter(move |&it| self.members[it].is_running() && Some(it) != partitioned)
    }
}
