//! Reads `INFO` for the script, on a server that allows it only outside of one.
//!
//! The script then cannot detect a new replication id, and may work on stale data. But a
//! replication id is never reused. So a response is accepted only after a later `INFO` on the same
//! connection shows the same id.

use std::sync::{Arc, LazyLock, Weak};

use redis::{InfoDict, RedisError, RedisResult, ToRedisArgs};

use super::connection::ServerConnection;
use super::errors::ErrorContext;
use super::quorum::parse_sync_count;
use super::script::Script;
use crate::store::timeout::CALL_TIMEOUT;
use crate::store::{PushEvent, PushListener, StoreError};

const IDENTITY_SECTIONS: &[&str] = &["replication"];
const REPLICA_STATUS_SECTIONS: &[&str] = &["replication", "stats", "cluster"];

static SCRIPT: LazyLock<Script> = LazyLock::new(|| super::build_script("table.remove(ARGV)"));

#[derive(Clone)]
pub(super) struct InfoRelay {
    /// Weak, because the connection owns the listener that owns this relay.
    connection: Weak<ServerConnection>,
    /// The role and the replication id, in the format of `INFO`.
    server_identity: String,
}

impl InfoRelay {
    pub async fn start(
        connection: &Arc<ServerConnection>,
        context: &ErrorContext,
    ) -> Result<Self, StoreError> {
        let info = connection
            .query(redis::cmd("INFO").arg(REPLICA_STATUS_SECTIONS))
            .await;
        let info = info.map_err(|error| match error.code() {
            Some("ERR") => context.info_unavailable_error("it does not run"),
            _ => context.to_store_error(&error),
        })?;
        parse_sync_count(&info)
            .ok_or_else(|| context.info_unavailable_error("it has no sync_full"))?;
        Ok(Self {
            connection: Arc::downgrade(connection),
            server_identity: parse_server_identity(&info)
                .ok_or_else(|| context.info_unavailable_error("it has no master_replid"))?,
        })
    }

    pub async fn call(
        &self,
        key: &str,
        call: impl ToRedisArgs,
        needs_replica_status: bool,
    ) -> RedisResult<Vec<u8>> {
        let info = match needs_replica_status {
            true => self.check_identity(REPLICA_STATUS_SECTIONS).await?,
            false => self.server_identity.clone(),
        };
        let reply = self
            .connection()?
            .invoke(&SCRIPT, (1, key, call, info))
            .await?;
        self.check_identity(IDENTITY_SECTIONS).await.map(|_| reply)
    }

    /// A notification grants a lock, so it needs the same check as a response.
    pub fn forward(&self, notifications: PushEvent, listener: &PushListener) {
        let (relay, listener) = (self.clone(), listener.clone());
        tokio::spawn(async move {
            match tokio::time::timeout(CALL_TIMEOUT, relay.check_identity(IDENTITY_SECTIONS)).await
            {
                Ok(Ok(_)) => listener(notifications),
                _ => listener(PushEvent::Disconnected),
            }
        });
    }

    /// Returns these sections of `INFO`.
    async fn check_identity(&self, sections: &[&str]) -> RedisResult<String> {
        let connection = self.connection()?;
        let info: String = connection.query(redis::cmd("INFO").arg(sections)).await?;
        match parse_server_identity(&InfoDict::new(&info))
            .is_some_and(|it| it == self.server_identity)
        {
            true => Ok(info),
            false => Err(connection_error("its role or replication id has changed")),
        }
    }

    fn connection(&self) -> RedisResult<Arc<ServerConnection>> {
        (self.connection.upgrade()).ok_or_else(|| connection_error("the connection was closed"))
    }
}

fn parse_server_identity(info: &InfoDict) -> Option<String> {
    let (role, id): (String, String) = (info.get("role")?, info.get("master_replid")?);
    Some(format!("role:{role} master_replid:{id}"))
}

fn connection_error(cause: &str) -> RedisError {
    std::io::Error::other(cause).into()
}
