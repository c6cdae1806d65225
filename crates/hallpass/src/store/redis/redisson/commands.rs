//! Calls `entries.lua`, which takes, renews and releases entries.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use rmp::encode::{ByteBuf, write_array_len, write_bool, write_str};

use super::RedissonConfig;
use super::nodes::NodeConnections;
use crate::store::StoreError;
use crate::store::redis::script::Script;
use crate::store::redisson::{EntryConnection, EntryOp, EntryOutcome, EntrySet, HashSlot};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("entries.lua")));

const TOKEN_LIMIT: i64 = 1 << 53;
/// The script's result codes.
const DONE: i64 = 0;
const MISSING: i64 = 1;
const BUSY: i64 = 2;

type Operations<'a> = &'a [(EntryOp, &'a EntrySet)];

pub(super) struct CommandConnection {
    pub config: Arc<RedissonConfig>,
    pub nodes: NodeConnections,
}

impl CommandConnection {
    pub fn new(config: Arc<RedissonConfig>) -> Self {
        let nodes = NodeConnections::new(config.topology.clone(), None);
        Self { config, nodes }
    }

    /// Returns `None`, and changes nothing, if the user has no permission for one of the names.
    async fn call_script(
        &self,
        hash_slot: HashSlot,
        lease: Duration,
        operations: Operations<'_>,
    ) -> Result<Option<Vec<EntryOutcome>>, StoreError> {
        let config = &*self.config;
        let check_permissions = || async { self.check_permissions().await.map(drop) };
        config
            .permissions_checked
            .get_or_try_init(check_permissions)
            .await?;
        let locks = operations.iter().flat_map(|(_, set)| &set.locks);
        let keys: Vec<_> = locks.map(|lock| lock.name.as_str()).collect();
        let encoded = encode_operations(config, operations);
        let arguments = &(
            (keys.len(), keys),
            (&config.owner_prefix, lease.as_millis() as u64),
            (config.in_cluster, config.updates_token_counter),
            encoded.as_slice(),
        );
        let call = |connection| async move {
            match SCRIPT.call::<Vec<i64>>(connection, arguments).await {
                Err(error) if error.code() == Some("NOPERM") => Ok(None),
                response => response.map(Some),
            }
        };
        let Some(mut response) = self.nodes.run(hash_slot, call).await?.map(Vec::into_iter) else {
            return Ok(None);
        };
        let outcomes = operations
            .iter()
            .map(|(op, set)| decode_outcome(&mut response, *op, set));
        let outcomes = outcomes.collect::<Option<_>>().ok_or_else(|| {
            StoreError::transient(
                "invalid_response",
                "Redis sent a malformed list of outcomes",
            )
        });
        outcomes.map(Some)
    }
}

#[async_trait]
impl EntryConnection for CommandConnection {
    async fn apply(
        &self,
        hash_slot: HashSlot,
        lease: Duration,
        operations: &[(EntryOp, &EntrySet)],
    ) -> Vec<EntryOutcome> {
        match self.call_script(hash_slot, lease, operations).await {
            Ok(Some(outcomes)) => outcomes,
            Err(error) => (operations
                .iter()
                .map(|_| EntryOutcome::Failed(error.clone())))
            .collect(),
            // Retry each operation separately, so that a denied name fails only its own.
            Ok(None) => {
                let calls = operations.chunks(1).map(|operation| async move {
                    let outcomes = self.call_script(hash_slot, lease, operation).await;
                    let outcome = outcomes.and_then(|it| {
                        it.and_then(|mut it| it.pop())
                            .ok_or_else(build_name_denied_error)
                    });
                    outcome.unwrap_or_else(EntryOutcome::Failed)
                });
                join_all(calls).await
            }
        }
    }
}

fn build_name_denied_error() -> StoreError {
    let message = "with redisson=true a name is a Redis key, and this user has no permission for \
                   one of this request's";
    StoreError::misconfigured("permission_denied", message)
        .with_remediation("grant ~NAME with ACL SETUSER")
}

fn encode_operations(config: &RedissonConfig, operations: Operations) -> ByteBuf {
    let mut buffer = ByteBuf::new();
    _ = write_array_len(&mut buffer, operations.len() as u32);
    for (op, set) in operations {
        let op_name = match op {
            EntryOp::Take => "take",
            EntryOp::TryTake => "try",
            EntryOp::Renew => "renew",
            EntryOp::Share => "share",
            EntryOp::Release => "release",
        };
        let owner = format!(
            "{}:{:x}-{}:",
            config.owner_prefix, config.client_id, set.number
        );
        _ = write_array_len(&mut buffer, 3 + 2 * set.locks.len() as u32);
        _ = write_str(&mut buffer, op_name);
        _ = write_str(&mut buffer, &owner);
        _ = write_bool(&mut buffer, set.has_waited);
        for lock in &set.locks {
            _ = write_bool(&mut buffer, lock.is_exclusive);
            // As text, since some versions of Redis would round it as a Lua number.
            _ = write_str(&mut buffer, &lock.token.to_string());
        }
    }
    buffer
}

fn decode_outcome(
    response: &mut impl Iterator<Item = i64>,
    op: EntryOp,
    set: &EntrySet,
) -> Option<EntryOutcome> {
    let conflict = |message| {
        let error = StoreError::misconfigured("redisson_key_conflict", message);
        EntryOutcome::Failed(error.with_remediation("use another name"))
    };
    Some(match response.next()? {
        DONE if op.is_take() => {
            let tokens: Vec<_> = response.take(set.locks.len()).collect();
            match tokens.iter().position(|it| !(0..TOKEN_LIMIT).contains(it)) {
                Some(index) => conflict(format!(
                    "Redisson's token counter for {} has passed 2^53",
                    set.locks[index].name
                )),
                None => EntryOutcome::Taken(tokens.iter().map(|it| *it as u64).collect()),
            }
        }
        DONE => EntryOutcome::Done,
        MISSING => EntryOutcome::Missing,
        code => {
            let name = set.locks.get(response.next()? as usize)?.name.clone();
            let ttl = Duration::from_millis(response.next()?.max(0) as u64);
            match code {
                BUSY => EntryOutcome::Busy { name, ttl },
                _ => conflict(format!(
                    "the Redis key {name} holds something other than a Redisson lock, which is a \
                     hash with a TTL"
                )),
            }
        }
    })
}
