//! Discovers the primary. A stale result causes a delay, and never a double grant.

mod cluster;
mod sentinel;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use self::cluster::Cluster;
pub(super) use self::cluster::compute_hash_slot;
use self::sentinel::Sentinels;
use super::server::{Server, build_url_error};
use crate::store::host_list::HostList;
use crate::store::{StoreError, StoreErrorKind};

/// The timeout of the whole discovery.
const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long to wait for more responses after a valid one, while fewer than half have arrived.
const MAJORITY_TIMEOUT: Duration = Duration::from_millis(750);
/// How long to wait for the remaining responses once half have arrived.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(100);

type Parameters = BTreeMap<String, String>;

pub(super) enum Topology {
    Fixed(Server),
    Sentinel(Sentinels),
    Cluster(Cluster),
}

/// The primary according to one node.
pub(super) struct PrimaryInfo {
    pub primary: Server,
    /// The number of data nodes, including failed replicas.
    pub node_count: u32,
    /// Increases with each failover.
    config_epoch: u64,
}

/// The components of a URL with several hosts.
struct MultiHostUrl<'a> {
    scheme: &'a str,
    credentials: Option<&'a str>,
    hosts: Vec<&'a str>,
    path: &'a str,
}

impl Topology {
    pub fn new(url: &str, parameters: &Parameters, key: &str) -> Result<Self, StoreError> {
        let (scheme, rest) = url.split_once(':').unwrap_or_default();
        Ok(match scheme.split_once('+') {
            Some((scheme, "sentinel")) => Self::Sentinel(Sentinels::new(
                &MultiHostUrl::parse(scheme, rest)?,
                parameters,
            )?),
            Some((scheme, "cluster")) => Self::Cluster(Cluster::new(
                &MultiHostUrl::parse(scheme, rest)?,
                parameters,
                key,
            )?),
            _ => Self::Fixed(Server::new(url, parameters)?),
        })
    }

    pub async fn find_primary(&self) -> Result<PrimaryInfo, StoreError> {
        match self {
            Self::Fixed(server) => Ok(PrimaryInfo {
                primary: server.clone(),
                node_count: 1,
                config_epoch: 0,
            }),
            Self::Sentinel(sentinels) => sentinels.find_primary().await,
            Self::Cluster(cluster) => cluster.find_primary().await,
        }
    }
}

impl<'a> MultiHostUrl<'a> {
    fn parse(scheme: &'a str, rest: &'a str) -> Result<Self, StoreError> {
        let HostList {
            credentials,
            mut hosts,
            path,
        } = HostList::split(rest).ok_or(build_url_error("it has no '//'"))?;
        // Otherwise a part of such a password would be taken for a host, and be printed as one.
        if credentials.is_some_and(|it| it.contains('/')) || rest.contains('#') {
            return Err(build_url_error("it has a bare '#', '/' or '@'"));
        }
        hosts.retain(|host| !host.is_empty());
        if hosts.is_empty() {
            return Err(build_url_error("it has no host"));
        }
        Ok(Self {
            scheme,
            credentials,
            hosts,
            path,
        })
    }

    fn build_data_node(
        &self,
        host: &str,
        db: &str,
        parameters: &Parameters,
    ) -> Result<Server, StoreError> {
        let scheme = self.scheme;
        let login = self
            .credentials
            .map_or(String::new(), |it| format!("{it}@"));
        Server::new(&format!("{scheme}://{login}{host}/{db}"), parameters)
    }
}

/// A partitioned node responds with stale data. So all nodes are queried, and the highest
/// configuration epoch wins.
async fn select_newest(
    queries: impl IntoIterator<Item = impl Future<Output = Result<PrimaryInfo, StoreError>>>,
) -> Result<PrimaryInfo, StoreError> {
    let mut responses: FuturesUnordered<_> = queries.into_iter().collect();
    let query_count = responses.len();
    let mut deadline = Instant::now() + DISCOVERY_TIMEOUT;
    let mut best: Result<PrimaryInfo, _> = Err(StoreError::connect_timed_out(DISCOVERY_TIMEOUT));
    while let Ok(Some(response)) = timeout_at(deadline, responses.next()).await {
        best = match (best, response) {
            // A Sentinel that has just started or been reset knows no replicas yet.
            (Ok(best), Ok(other))
                if (other.config_epoch, other.node_count)
                    > (best.config_epoch, best.node_count) =>
            {
                Ok(other)
            }
            (kept @ Ok(_), _) => kept,
            (Err(kept), Err(_))
                if matches!(
                    kept.kind(),
                    StoreErrorKind::Misconfigured | StoreErrorKind::Denied
                ) =>
            {
                Err(kept)
            }
            (Err(_), response) => response,
        };
        if best.is_ok() {
            let timeout = match responses.len() * 2 > query_count {
                true => MAJORITY_TIMEOUT,
                false => STRAGGLER_TIMEOUT,
            };
            deadline = deadline.min(Instant::now() + timeout);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn respond_after(
        (millis, config_epoch, node_count): (u64, u64, u32),
    ) -> Result<PrimaryInfo, StoreError> {
        tokio::time::sleep(Duration::from_millis(millis)).await;
        Ok(PrimaryInfo {
            primary: Server::new("redis://a", &Parameters::new())?,
            node_count,
            config_epoch,
        })
    }

    #[tokio::test]
    async fn a_fast_stale_response_does_not_override_newer_ones() {
        let responses = [(1, 1, 9), (300, 2, 3), (5000, 2, 3)].map(respond_after);
        assert_eq!(select_newest(responses).await.unwrap().config_epoch, 2);
    }

    #[tokio::test]
    async fn the_highest_node_count_wins_among_the_newest_responses() {
        let responses = [(1, 1, 9), (2, 2, 1), (3, 2, 3), (4, 2, 2)].map(respond_after);
        assert_eq!(select_newest(responses).await.unwrap().node_count, 3);
    }
}
