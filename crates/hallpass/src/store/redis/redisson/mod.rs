//! Redisson's lock entries, which are stored beside the namespace under the locks' own names.

mod commands;
mod diagnostics;
mod nodes;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{join, try_join_all};
use hallpass_core::Name;
use redis::aio::MultiplexedConnection;
use redis::{PushInfo, PushKind, RedisResult, Value};
use tokio::sync::OnceCell;

use self::commands::CommandConnection;
use self::nodes::NodeConnections;
use super::topology::{Topology, compute_hash_slot};
use super::{format_namespace_key, parse_parameter};
use crate::store::redisson::{EntryConnection, EntryStore, HashSlot, ReleaseSignals};
use crate::store::{Diagnostics, Epoch, Finding, StoreError};

const CHANNEL_PREFIXES: [&str; 2] = ["redisson_lock__channel:", "redisson_rwlock:"];
/// A slot number that routes to the primary of the namespace.
const NO_SLOT: u16 = u16::MAX;

pub(crate) struct RedissonEntries {
    config: Arc<RedissonConfig>,
    /// Separate from the command connections, where an unawaited response could be mistaken for a
    /// script's.
    subscriptions: NodeConnections,
    release_signals: Arc<ReleaseSignals>,
}

/// What all command connections of one client share.
struct RedissonConfig {
    topology: Arc<Topology>,
    namespace_key: String,
    /// The prefix of the owner of every entry from this namespace.
    owner_prefix: String,
    client_id: u64,
    /// A script cannot be rolled back, so permissions are checked once before any write.
    permissions_checked: OnceCell<()>,
    in_cluster: bool,
    /// The URL's `redisson_tokens`: whether a grant also advances Redisson's fencing token counter.
    updates_token_counter: bool,
}

impl RedissonEntries {
    /// Returns `None` unless `parameters` has `redisson=true`.
    pub fn new(
        url: &str,
        parameters: &BTreeMap<String, String>,
        namespace: &str,
    ) -> Result<Option<Self>, StoreError> {
        let parse_flag = |name| parse_parameter::<bool>(parameters, name, "true or false");
        let updates_token_counter = parse_flag("redisson_tokens")?;
        if parse_flag("redisson")? != Some(true) {
            let message = "redisson_tokens needs redisson=true in the URL";
            let error = StoreError::misconfigured("invalid_url", message);
            return updates_token_counter.map_or(Ok(None), |_| Err(error));
        }
        let namespace_key = format_namespace_key(namespace);
        let topology = Arc::new(Topology::new(url, parameters, &namespace_key)?);
        let client_id = getrandom::u64()
            .map_err(|cause| StoreError::misconfigured("no_randomness", cause.to_string()))?;
        let release_signals = Arc::<ReleaseSignals>::default();
        let signals = release_signals.clone();
        let listener = move |push: PushInfo| {
            if let (PushKind::Message | PushKind::SMessage, [Value::BulkString(channel), ..]) =
                (push.kind, push.data.as_slice())
            {
                parse_names(&String::from_utf8_lossy(channel)).for_each(|it| signals.notify(it));
            }
        };
        Ok(Some(Self {
            subscriptions: NodeConnections::new(topology.clone(), Some(Arc::new(listener))),
            release_signals,
            config: Arc::new(RedissonConfig {
                in_cluster: matches!(*topology, Topology::Cluster(_)),
                topology,
                namespace_key,
                owner_prefix: format!("hallpass:{namespace}"),
                client_id,
                permissions_checked: OnceCell::new(),
                updates_token_counter: updates_token_counter.unwrap_or(true),
            }),
        }))
    }

    /// Sends a subscription command for each channel of `name`.
    async fn send_subscription(
        &self,
        slot: u16,
        command: &str,
        name: &Name,
    ) -> Result<(), StoreError> {
        let send = |prefix| async move {
            let channel = &format!("{prefix}{}", to_hash_tag(name));
            let call = |mut connection| async move {
                match command {
                    "SUNSUBSCRIBE" => unsubscribe_shard_channel(connection, channel).await,
                    _ => {
                        redis::cmd(command)
                            .arg(channel)
                            .exec_async(&mut connection)
                            .await
                    }
                }
            };
            self.subscriptions.run(slot, call).await
        };
        try_join_all(CHANNEL_PREFIXES.map(send)).await.map(drop)
    }
}

#[async_trait]
impl EntryStore for RedissonEntries {
    fn get_hash_slot(&self, name: &Name) -> Result<HashSlot, StoreError> {
        if !self.config.in_cluster {
            return Ok(0);
        }
        let slot = compute_hash_slot(name.as_str());
        if slot == compute_hash_slot(&to_hash_tag(name)) {
            return Ok(slot);
        }
        let message = format!("in a Cluster, Redisson's keys for {name} are in different slots");
        Err(StoreError::misconfigured("cross_slot_name", message)
            .with_remediation("use braces in a name only as one pair with text between them"))
    }

    fn connect(&self) -> Arc<dyn EntryConnection> {
        Arc::new(CommandConnection::new(self.config.clone()))
    }

    fn release_signals(&self) -> &ReleaseSignals {
        &self.release_signals
    }

    async fn set_subscribed(
        &self,
        epoch: Epoch,
        name: &Name,
        is_subscribed: bool,
    ) -> Result<(), StoreError> {
        self.subscriptions.set_epoch(epoch);
        let command = if is_subscribed {
            "SUBSCRIBE"
        } else {
            "UNSUBSCRIBE"
        };
        let sharded = async {
            if !self.config.in_cluster {
                return Ok(());
            }
            let slot = self.get_hash_slot(name)?;
            self.send_subscription(slot, &format!("S{command}"), name)
                .await
        };
        // Plain messages reach every node of a Cluster, so their subscriptions stay on one.
        let (sharded, plain) = join(sharded, self.send_subscription(NO_SLOT, command, name)).await;
        sharded.and(plain)
    }

    async fn diagnose(&self, diagnostics: &mut Diagnostics) -> Result<(), Finding> {
        diagnostics::run(&CommandConnection::new(self.config.clone()), diagnostics).await
    }
}

/// The redis crate discards the response to `SUNSUBSCRIBE`, and would then match each response with
/// the request before it. A second command supplies the one response that it waits for.
async fn unsubscribe_shard_channel(
    mut connection: MultiplexedConnection,
    channel: &str,
) -> RedisResult<()> {
    let mut pipeline = redis::pipe();
    pipeline.cmd("SUNSUBSCRIBE").arg(channel);
    pipeline.cmd("UNSUBSCRIBE").arg(channel);
    match *connection.send_packed_commands(&pipeline, 0, 1).await? {
        [Value::Push { .. }] => Ok(()),
        // An error is one response too many, so the connection must be dropped.
        _ => Err(std::io::Error::other("the server rejected SUNSUBSCRIBE").into()),
    }
}

/// A name as Redisson writes it in the names of its other keys and its channels.
fn to_hash_tag(name: &Name) -> String {
    match name.as_str() {
        name if name.contains('{') => name.into(),
        name => format!("{{{name}}}"),
    }
}

/// The names that use `channel`. Both `job` and `{job}` have the channels of `{job}`.
fn parse_names(channel: &str) -> impl Iterator<Item = &str> {
    let tagged = (CHANNEL_PREFIXES.iter()).find_map(|prefix| channel.strip_prefix(prefix));
    let bare = tagged.and_then(|it| it.strip_prefix('{')?.strip_suffix('}'));
    tagged.into_iter().chain(bare)
}
