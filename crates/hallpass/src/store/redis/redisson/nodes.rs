//! Connections to the primaries that own the slots of the names.

use std::collections::HashMap;
use std::sync::Arc;

use hallpass_core::MonotonicTime;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, PushInfo, RedisError, RedisResult};
use tokio::sync::OnceCell;

use crate::clock::system_now;
use crate::store::redis::connection::ServerConnection;
use crate::store::redis::errors::ErrorContext;
use crate::store::redis::server::Server;
use crate::store::redis::topology::Topology;
use crate::store::timeout::{MAX_IDLE_TIME, with_call_timeout};
use crate::store::{Epoch, StoreError, StoreErrorKind};

/// The limit on `MOVED` redirects for one call. A second occurs only while the nodes disagree.
const MAX_REDIRECTS: usize = 4;
/// The texts of an ACL denial inside a script: that of Redis 7.0, and that of later servers.
const DENIALS_IN_SCRIPTS: [&str; 2] = ["user executing the script", "ACL failure in script"];

type RawPushListener = Arc<dyn Fn(PushInfo) + Send + Sync>;
/// `None` is the primary of the namespace, which is tried first.
type NodeAddress = Option<(String, u16)>;
type LazyNode = Arc<OnceCell<Node>>;

pub(super) struct NodeConnections {
    topology: Arc<Topology>,
    listener: Option<RawPushListener>,
    routes: Mutex<Routes>,
}

#[derive(Default)]
struct Routes {
    epoch: Option<Epoch>,
    /// Each connection, and when it was last used.
    nodes: HashMap<NodeAddress, (LazyNode, MonotonicTime)>,
    slots: HashMap<u16, NodeAddress>,
}

struct Node {
    connection: ServerConnection,
    server: Server,
}

impl NodeConnections {
    pub fn new(topology: Arc<Topology>, listener: Option<RawPushListener>) -> Self {
        Self {
            topology,
            listener,
            routes: Mutex::default(),
        }
    }

    /// Drops the connections of an earlier epoch, which may lead to an old primary.
    pub fn set_epoch(&self, epoch: Epoch) {
        let mut routes = self.routes.lock();
        if routes.epoch != Some(epoch) {
            *routes = Routes {
                epoch: Some(epoch),
                ..Routes::default()
            };
        }
    }

    pub async fn run<T, F: Future<Output = RedisResult<T>>>(
        &self,
        slot: u16,
        call: impl Fn(MultiplexedConnection) -> F,
    ) -> Result<T, StoreError> {
        for _ in 0..MAX_REDIRECTS {
            let (address, lazy_node) = self.get_node(slot);
            let response = with_call_timeout(async {
                let node = lazy_node.get_or_try_init(|| self.connect(&address)).await?;
                match node.connection.run(&call).await {
                    Ok(response) => Ok(Ok(response)),
                    Err(error) => {
                        let address = parse_moved(&error, &node.server);
                        address
                            .map(Err)
                            .ok_or_else(|| to_store_error(&node.server, &error))
                    }
                }
            });
            match response.await {
                Ok(Ok(response)) => return Ok(response),
                Ok(Err(owner)) => _ = self.routes.lock().slots.insert(slot, Some(owner)),
                Err(error) => {
                    if error.is_retryable() {
                        self.remove_node(&address, &lazy_node);
                    }
                    return Err(error);
                }
            }
        }
        let message = format!("the Cluster's nodes disagree on the owner of slot {slot}");
        Err(StoreError::transient("slot_moving", message))
    }

    fn get_node(&self, slot: u16) -> (NodeAddress, LazyNode) {
        let mut routes = self.routes.lock();
        let address = routes.slots.get(&slot).cloned().flatten();
        let (node, used_at) = routes.nodes.entry(address.clone()).or_default();
        let now = system_now();
        if now - std::mem::replace(used_at, now) > MAX_IDLE_TIME {
            *node = LazyNode::default();
        }
        (address, node.clone())
    }

    fn remove_node(&self, address: &NodeAddress, node: &LazyNode) {
        let mut routes = self.routes.lock();
        if routes
            .nodes
            .get(address)
            .is_some_and(|(it, _)| Arc::ptr_eq(it, node))
        {
            routes.nodes.remove(address);
            routes.slots.retain(|_, owner| owner != address);
        }
    }

    async fn connect(&self, address: &NodeAddress) -> Result<Node, StoreError> {
        let primary = self.topology.find_primary().await?.primary;
        let server = match address {
            Some((host, port)) => primary.with_address(host, *port),
            None => primary,
        };
        let mut config = AsyncConnectionConfig::new();
        if let Some(listener) = self.listener.clone() {
            config = config.set_push_sender(move |push| {
                listener(push);
                Ok::<(), ()>(())
            });
        }
        let connection = server.connect(config).await;
        let connection = connection.map_err(|error| to_store_error(&server, &error))?;
        Ok(Node { connection, server })
    }
}

fn parse_moved(error: &RedisError, server: &Server) -> Option<(String, u16)> {
    let errors = error.clone().into_server_errors()?;
    let (_, moved) = errors.iter().find(|(_, it)| it.code() == "MOVED")?;
    let (_slot, address) = moved.details()?.split_once(' ')?;
    let (host, port) = address.rsplit_once(':')?;
    let own_address = server.format_address();
    // An empty host means the same one.
    let host = if host.is_empty() {
        own_address.rsplit_once(':')?.0
    } else {
        host
    };
    Some((host.into(), port.parse().ok()?))
}

/// The store's own messages for these errors would refer to the namespace.
fn to_store_error(server: &Server, error: &RedisError) -> StoreError {
    let (name, detail) = (server.format_address(), error.detail().unwrap_or_default());
    match error.code().unwrap_or_default() {
        "ASK" | "TRYAGAIN" => StoreError::transient(
            "slot_moving",
            format!("Redis at {name} is moving the slot of a lock's name"),
        )
        .with_remediation("wait for the migration to end"),
        _ if DENIALS_IN_SCRIPTS.iter().any(|it| detail.contains(it)) => StoreError::new(
            StoreErrorKind::Denied,
            "permission_denied",
            format!(
                "Redis at {name} denies this user a key or channel that redisson=true \
                 needs"
            ),
        )
        .with_remediation(
            "grant ~redisson_* ~hallpass_yield:* &redisson_* and ~{NAME}:* with ACL \
                 SETUSER",
        ),
        _ => ErrorContext::for_cluster_node(server).to_store_error(error),
    }
}
