//! A connection to the server that was the primary when it was made.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::{AsyncConnectionConfig, PushInfo, PushKind, ToRedisArgs, Value};
use redis::{RedisError, RedisResult};

use super::connection::ServerConnection;
use super::errors::{ErrorContext, Role};
use super::relay::InfoRelay;
use super::topology::Topology;
use super::wire::lease::OpenResponse;
use super::wire::{self, ConnectionParams, ReplicaStatus};
use super::{RedisNamespace, SCRIPT};
use crate::store::{
    Batch, Epoch, InspectResult, LeaseId, LeaseParams, PushEvent, PushListener, StoreConnection,
    StoreError, StoreErrorKind,
};
use crate::store::{InspectQuery, Outcome, Renewal, Revocation};

pub(super) struct RedisConnection {
    pub connection: Arc<ServerConnection>,
    pub namespace: Arc<RedisNamespace>,
    pub context: ErrorContext,
    /// The suffix of this connection's notification channel.
    address: String,
    /// The epoch that was current when it connected, or that it has opened since. `None` once a
    /// batch has found that the server does not have it.
    epoch: Mutex<Option<Epoch>>,
    /// The value of `RedisNamespace::missing_lease_count` when it connected.
    missing_lease_count: u64,
    /// Set once the script has reported that it cannot read `INFO`.
    relay: Arc<OnceLock<InfoRelay>>,
    /// Whether it has a listener, and its subscription is still to be made.
    needs_subscription: AtomicBool,
}

impl RedisConnection {
    pub async fn connect(
        namespace: Arc<RedisNamespace>,
        listener: Option<PushListener>,
    ) -> Result<Self, StoreError> {
        let epoch = *namespace.epoch.lock();
        let missing_lease_count = namespace.missing_lease_count.load(Relaxed);
        let primary_info = namespace.topology.find_primary().await?;
        namespace.quorum.observe_node_count(primary_info.node_count);
        let role = match namespace.topology {
            Topology::Cluster(_) => Role::ClusterNode,
            _ => Role::Primary,
        };
        let context = ErrorContext::new(&primary_info.primary, &namespace.key, role);
        let mut config = AsyncConnectionConfig::new();
        let listens = listener.is_some();
        let relay = Arc::<OnceLock<InfoRelay>>::default();
        if let Some(listener) = listener {
            let relay = relay.clone();
            config = config.set_push_sender(move |push| {
                match (to_push_event(push), relay.get()) {
                    (Some(notifications @ PushEvent::Granted(_)), Some(relay)) => {
                        relay.forward(notifications, &listener)
                    }
                    (event, _) => event.into_iter().for_each(&*listener),
                }
                Ok::<(), ()>(())
            });
        }
        let connecting = primary_info.primary.connect(config);
        let connection = connecting
            .await
            .map_err(|error| context.to_store_error(&error))?;
        let random = getrandom::u64()
            .map_err(|cause| StoreError::misconfigured("no_randomness", cause.to_string()))?;
        let connection = Self {
            connection: Arc::new(connection),
            namespace,
            context,
            address: format!("{random:016x}"),
            epoch: Mutex::new(epoch),
            missing_lease_count,
            relay,
            needs_subscription: listens.into(),
        };
        connection.ensure_subscribed().await?;
        Ok(connection)
    }

    /// A full Redis 8 rejects SUBSCRIBE. The connection must still carry releases, so its waiters
    /// poll until a later ping subscribes.
    async fn ensure_subscribed(&self) -> Result<(), StoreError> {
        if self.needs_subscription.load(Relaxed) {
            match self.subscribe().await {
                Ok(()) => self.needs_subscription.store(false, Relaxed),
                Err(error) if error.code() == Some("OOM") => {}
                Err(error) => return Err(self.context.to_store_error(&error)),
            }
        }
        Ok(())
    }

    pub async fn subscribe(&self) -> RedisResult<()> {
        let mut command = redis::cmd(match self.connection_params().in_cluster {
            true => "SSUBSCRIBE",
            false => "SUBSCRIBE",
        });
        let channel = format!("{}:{}", self.context.key, self.address);
        self.connection.query(command.arg(channel)).await
    }

    pub fn connection_params(&self) -> ConnectionParams<'_> {
        ConnectionParams {
            best_effort: self.namespace.best_effort,
            in_cluster: self.context.role == Role::ClusterNode,
            address: &self.address,
        }
    }

    /// Runs a query, even on a primary that has no majority.
    pub async fn run_query(
        &self,
        query: &InspectQuery,
    ) -> Result<(InspectResult, ReplicaStatus), StoreError> {
        let call = wire::inspect::encode_call(self.connection_params(), query);
        wire::inspect::decode_result(&self.call_with_replica_status(&call).await?)
    }

    pub async fn start_relay(&self) -> Result<&InfoRelay, StoreError> {
        let relay = InfoRelay::start(&self.connection, &self.context).await?;
        Ok(self.relay.get_or_init(|| relay))
    }

    async fn call(&self, call: impl ToRedisArgs) -> Result<Vec<u8>, StoreError> {
        self.invoke(call, false).await
    }

    /// For the calls that run `quorum.lua`.
    async fn call_with_replica_status(
        &self,
        call: impl ToRedisArgs,
    ) -> Result<Vec<u8>, StoreError> {
        let quorum_state = self.namespace.quorum.encode_quorum_state();
        let reply = self.invoke((call, quorum_state), true).await?;
        self.namespace.has_reached_primary.store(true, Relaxed);
        Ok(reply)
    }

    async fn invoke(
        &self,
        call: impl ToRedisArgs,
        needs_replica_status: bool,
    ) -> Result<Vec<u8>, StoreError> {
        if self.missing_lease_count != self.namespace.missing_lease_count.load(Relaxed) {
            return Err(stale_connection_error());
        }
        let key = &self.context.key;
        // The relay's futures are boxed, so that those of the usual call stay small.
        let relay = match self.relay.get() {
            Some(relay) => relay,
            None => match self.connection.invoke(&SCRIPT, (1, key, &call)).await {
                Err(error) if error.code() == Some("HP_BLIND") => {
                    Box::pin(self.start_relay()).await?
                }
                reply => return reply.map_err(|error| self.to_store_error(&error)),
            },
        };
        let reply = Box::pin(relay.call(key, call, needs_replica_status)).await;
        reply.map_err(|error| self.to_store_error(&error))
    }

    fn to_store_error(&self, error: &RedisError) -> StoreError {
        let is_configured_address = matches!(self.namespace.topology, Topology::Fixed(_))
            && !self.namespace.has_reached_primary.load(Relaxed);
        match error.code() {
            Some("HP_REPLICA" | "READONLY") if is_configured_address => {
                self.context.replica_error()
            }
            _ => self.context.to_store_error(error),
        }
    }

    /// A connection from before a failover may lead to the old primary, which would wrongly report
    /// that the new epoch has ended.
    fn check_epoch(&self, epoch: Epoch) -> Result<(), StoreError> {
        match *self.epoch.lock() == Some(epoch) {
            true => Ok(()),
            false => Err(stale_connection_error()),
        }
    }

    /// The last batch that the server must have applied, or 0 if the check of the replication id
    /// covers all batches.
    fn get_last_applied_batch(&self, lease: LeaseId) -> u64 {
        let last_applied_batch =
            (self.namespace.best_effort).then(|| *self.namespace.last_applied_batch.lock());
        last_applied_batch
            .filter(|it| it.0 == lease)
            .map_or(0, |it| it.1)
    }

    async fn call_open(&self, params: &LeaseParams) -> Result<OpenResponse, StoreError> {
        let call = wire::lease::encode_open(self.connection_params(), params);
        wire::lease::decode_open_response(&self.call_with_replica_status(call).await?, params)
    }

    async fn confirm(
        &self,
        epoch: Epoch,
        replica_status: ReplicaStatus,
    ) -> Result<bool, StoreError> {
        let quorum = &self.namespace.quorum;
        (quorum.confirm(&self.connection, &self.context, epoch, replica_status)).await
    }
}

#[async_trait]
impl StoreConnection for RedisConnection {
    async fn ping(&self) -> Result<(), StoreError> {
        self.ensure_subscribed().await?;
        // PING would need a permission of its own.
        let exists = redis::cmd("EXISTS").arg(&self.context.key).take();
        (self.connection.query(&exists).await).map_err(|error| self.to_store_error(&error))
    }

    async fn open(&self, params: &LeaseParams) -> Result<Epoch, StoreError> {
        let mut opened = self.call_open(params).await?;
        while opened.replica_status.required_acks() > 0 {
            let has_majority = self.confirm(opened.epoch, opened.replica_status).await?;
            // This starts a quarantine's timer, and detects a replica that resynchronized
            // meanwhile.
            let earlier = std::mem::replace(&mut opened, self.call_open(params).await?);
            let lease_is_confirmed = has_majority
                && earlier.quarantine.left.is_zero()
                && earlier.epoch == opened.epoch
                && earlier.replica_status.required_acks() >= opened.replica_status.required_acks();
            let is_final = match opened.quarantine.left.is_zero() {
                true => lease_is_confirmed,
                // Otherwise the caller would wait for a quarantine that has not begun.
                false => !opened.is_unconfirmed,
            };
            if is_final {
                break;
            }
        }
        if !opened.quarantine.left.is_zero() {
            return Err(StoreError::quarantined(opened.quarantine));
        }
        *self.epoch.lock() = Some(opened.epoch);
        *self.namespace.epoch.lock() = Some(opened.epoch);
        Ok(opened.epoch)
    }

    async fn renew(
        &self,
        epoch: Epoch,
        lease: LeaseId,
        length: Duration,
    ) -> Result<Renewal, StoreError> {
        self.check_epoch(epoch)?;
        let call = wire::lease::encode_renew(
            self.connection_params(),
            epoch,
            lease,
            length,
            self.get_last_applied_batch(lease),
        );
        let (renewal, replica_status) =
            wire::lease::decode_renew_response(&self.call_with_replica_status(call).await?)?;
        match self.confirm(epoch, replica_status).await? {
            true => Ok(renewal),
            false => Err(StoreError::transient(
                "replica_connected",
                "a replica connected meanwhile",
            )),
        }
    }

    async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        let call = wire::lease::encode_revoke(self.connection_params(), lease, revocation);
        self.call(call).await.map(drop)
    }

    async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        let (result, replica_status) = self.run_query(query).await?;
        // Such a server grants nothing, and what it shows may be out of date.
        replica_status.require_majority(&self.context, replica_status.responsive_replicas)?;
        Ok(result)
    }

    async fn end(&self, epoch: Epoch, lease: LeaseId) -> Result<(), StoreError> {
        self.check_epoch(epoch)?;
        match self
            .call(wire::lease::encode_end(
                self.connection_params(),
                epoch,
                lease,
            ))
            .await
        {
            Ok(_) => Ok(()),
            Err(error)
                if matches!(
                    error.kind(),
                    StoreErrorKind::EpochEnded | StoreErrorKind::LeaseEnded
                ) =>
            {
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    async fn apply(&self, epoch: Epoch, batch: &Batch) -> Result<Vec<Outcome>, StoreError> {
        self.check_epoch(epoch)?;
        let call = wire::batch::encode_call(
            self.connection_params(),
            epoch,
            batch,
            self.get_last_applied_batch(batch.lease),
        );
        let reply = self.call(&call).await.inspect_err(|error| {
            // If this connection leads to an old primary, the next lease will have the same epoch.
            if *error.kind() == StoreErrorKind::EpochEnded {
                *self.epoch.lock() = None;
            }
            let has_ended = matches!(
                error.kind(),
                StoreErrorKind::EpochEnded | StoreErrorKind::LeaseEnded
            );
            if has_ended && self.namespace.best_effort {
                self.namespace.missing_lease_count.fetch_add(1, Relaxed);
            }
        })?;
        if self.namespace.best_effort {
            *self.namespace.last_applied_batch.lock() = (batch.lease, batch.number);
        }
        wire::batch::decode_outcomes(&reply)
    }
}

fn stale_connection_error() -> StoreError {
    StoreError::transient("primary_changed", "the primary may have changed")
}

fn to_push_event(push: PushInfo) -> Option<PushEvent> {
    match (push.kind, push.data.as_slice()) {
        (PushKind::Message | PushKind::SMessage, [_, Value::BulkString(notifications)]) => Some(
            PushEvent::Granted(wire::batch::decode_notifications(notifications)),
        ),
        // A Cluster node ends a subscription when its slot moves.
        (PushKind::Disconnection | PushKind::SUnsubscribe, _) => Some(PushEvent::Disconnected),
        _ => None,
    }
}
