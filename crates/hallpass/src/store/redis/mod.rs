//! Redis 7+ and Valkey. A namespace is one hash with no TTL, so data loss is never partial.

mod connection;
mod diagnostics;
mod errors;
#[cfg(any(fuzzing, all(test, feature = "etcd", feature = "redis")))]
pub(crate) mod fuzz;
mod limit;
mod quorum;
pub(crate) mod redisson;
mod relay;
mod script;
mod server;
mod store_connection;
mod topology;
mod wire;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use parking_lot::Mutex;

use self::quorum::Quorum;
use self::script::Script;
use self::store_connection::RedisConnection;
use self::topology::Topology;
use super::{Epoch, LeaseId, PushListener, Store, StoreConnection, StoreError};

/// The warning about the guarantees that `best_effort` disables.
const BEST_EFFORT_RISK: &str = "best_effort is on: after a restart, flush, eviction or failover of \
                                Redis, a lock can have two holders, the old one may learn of it \
                                late, and tokens can go back";

static SCRIPT: LazyLock<Script> = LazyLock::new(|| build_script("nil"));

/// `relayed` is a Lua expression for the `INFO` output that the client supplies. Each file but the
/// last is a module: a function that runs only if the call needs it.
fn build_script(relayed: &str) -> Script {
    let files = concat!(
        "local function queue_module(...)\n",
        include_str!("lua/queue.lua"),
        "end\nlocal function operations_module(...)\n",
        include_str!("lua/operations.lua"),
        "end\nlocal function batch_module(...)\n",
        include_str!("lua/batch.lua"),
        "end\nlocal function quorum_module(...)\n",
        include_str!("lua/quorum.lua"),
        "end\nlocal function lease_module(...)\n",
        include_str!("lua/lease.lua"),
        "end\nlocal function inspect_module(...)\n",
        include_str!("lua/inspect.lua"),
        "end\n",
        include_str!("lua/main.lua"),
    );
    Script::new(format!("local relayed = {relayed}\n{files}"))
}

pub(crate) struct RedisStore(Arc<RedisNamespace>);

/// The state that outlives a connection.
struct RedisNamespace {
    key: String,
    topology: Topology,
    best_effort: bool,
    quorum: Quorum,
    /// The epoch of the client's latest lease.
    epoch: Mutex<Option<Epoch>>,
    /// Whether the URL has ever led to a primary.
    has_reached_primary: AtomicBool,
    /// Under `best_effort`, the last acknowledged batch. It detects a failover that lost batches.
    last_applied_batch: Mutex<(LeaseId, u64)>,
    /// Under `best_effort`, the number of batches that found their lease missing. Two primaries can
    /// then share an epoch, so this client's connections may lead to different servers.
    missing_lease_count: AtomicU64,
}

impl RedisStore {
    /// `url` has no parameters; those of this store are in `parameters`.
    pub fn new(
        url: &str,
        parameters: &BTreeMap<String, String>,
        namespace: &str,
    ) -> Result<Self, StoreError> {
        let key = format_namespace_key(namespace);
        let best_effort = parse_parameter(parameters, "best_effort", "true or false")?;
        let best_effort = best_effort.unwrap_or(false);
        if best_effort {
            tracing::warn!("{BEST_EFFORT_RISK}");
        }
        Ok(Self(Arc::new(RedisNamespace {
            topology: Topology::new(url, parameters, &key)?,
            key,
            best_effort,
            quorum: Quorum::new(parse_parameter(
                parameters,
                "replicas",
                "a number up to 255",
            )?),
            epoch: Mutex::default(),
            has_reached_primary: AtomicBool::new(false),
            last_applied_batch: Mutex::new((LeaseId(0), 0)),
            missing_lease_count: AtomicU64::new(0),
        })))
    }
}

/// The braces are a hash tag, which keeps the key and its channels in one Cluster hash slot.
fn format_namespace_key(namespace: &str) -> String {
    format!("hallpass:{{{namespace}}}")
}

fn parse_parameter<T: std::str::FromStr>(
    parameters: &BTreeMap<String, String>,
    name: &str,
    expected: &str,
) -> Result<Option<T>, StoreError> {
    let parsed = parameters.get(name).map(|value| {
        let to_error = |_| {
            StoreError::misconfigured("invalid_url", format!("{name}={value:?} is not valid"))
                .with_remediation(format!("use {expected}"))
        };
        value.trim().to_lowercase().parse().map_err(to_error)
    });
    parsed.transpose()
}

#[async_trait]
impl Store for RedisStore {
    async fn diagnose(&self, diagnostics: &mut super::Diagnostics) -> Result<(), super::Finding> {
        self::diagnostics::run(self, diagnostics).await
    }

    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError> {
        Ok(Arc::new(
            RedisConnection::connect(self.0.clone(), listener).await?,
        ))
    }
}
