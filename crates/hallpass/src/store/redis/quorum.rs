//! Requires a majority of the data nodes to confirm each write that a lease depends on.

use parking_lot::Mutex;
use redis::InfoDict;

use super::connection::ServerConnection;
use super::errors::ErrorContext;
use super::wire::{self, ReplicaStatus};
use crate::store::{Epoch, StoreError};

/// Well below the call timeout, so that the error can report the missing replicas.
const WAIT_MILLIS: u32 = 1000;

pub(super) const TWO_NODES_EXPLANATION: &str = "with two nodes, neither can distinguish the other's failure from its promotion, so three \
     are required to tolerate the loss of one";
pub(super) const MISSING_REPLICAS_REMEDIATION: &str = "restore the missing nodes as replicas or, if they were removed permanently, set replicas=N \
     in the URL of every client";

pub(super) struct Quorum {
    /// The URL's `replicas` plus one. It overrides the highest node count seen so far.
    configured_node_count: Option<u32>,
    state: Mutex<QuorumState>,
}

struct QuorumState {
    /// The highest node count seen so far. It survives a loss of the server's data.
    node_count: u32,
    /// The epoch and the server time of the last write that a majority confirmed.
    last_confirmed_write: (Epoch, u64),
}

impl Quorum {
    pub fn new(replicas: Option<u8>) -> Self {
        Self {
            configured_node_count: replicas.map(|replicas| u32::from(replicas) + 1),
            state: Mutex::new(QuorumState {
                node_count: 1,
                last_confirmed_write: (Epoch(0), 0),
            }),
        }
    }

    pub fn has_configured_node_count(&self) -> bool {
        self.configured_node_count.is_some()
    }

    pub fn observe_node_count(&self, node_count: u32) {
        let mut state = self.state.lock();
        state.node_count = state.node_count.max(node_count);
    }

    pub fn encode_quorum_state(&self) -> Vec<u8> {
        let state = self.state.lock();
        let node_count = self.configured_node_count.unwrap_or(state.node_count);
        wire::lease::encode_quorum_state(
            node_count,
            self.configured_node_count.is_some(),
            state.last_confirmed_write,
        )
    }

    /// `WAIT` covers only the writes of its own connection, so `connection` must be that of the
    /// write. `false` means that the result is inconclusive, and the write must be repeated.
    pub async fn confirm(
        &self,
        connection: &ServerConnection,
        context: &ErrorContext,
        epoch: Epoch,
        replica_status: ReplicaStatus,
    ) -> Result<bool, StoreError> {
        self.observe_node_count(replica_status.node_count);
        if replica_status.required_acks() == 0 {
            return Ok(true);
        }
        let mut wait = redis::cmd("WAIT");
        let acks = connection.query(wait.arg(replica_status.required_acks()).arg(WAIT_MILLIS));
        let acks = acks.await.map_err(|error| context.to_store_error(&error))?;
        replica_status.require_majority(context, acks)?;
        // WAIT counts connections, so a replica that confirmed and then reconnected counts twice.
        if replica_status.required_acks() > 1 {
            let stats = connection.query(redis::cmd("INFO").arg("stats")).await;
            if parse_sync_count(&stats.map_err(|error| context.to_store_error(&error))?)
                != Some(replica_status.sync_count)
            {
                return Ok(false);
            }
        }
        self.state.lock().last_confirmed_write = (epoch, replica_status.server_time);
        Ok(true)
    }
}

/// The number of replica synchronizations, full or partial.
pub(super) fn parse_sync_count(stats: &InfoDict) -> Option<u64> {
    Some(stats.get::<u64>("sync_full")? + stats.get::<u64>("sync_partial_ok")?)
}

impl ReplicaStatus {
    /// How many replicas make a majority with the primary.
    pub fn required_acks(self) -> u32 {
        self.node_count / 2
    }

    pub fn require_majority(
        self,
        context: &ErrorContext,
        ack_count: u32,
    ) -> Result<(), StoreError> {
        if ack_count >= self.required_acks() {
            return Ok(());
        }
        let (server, replicas) = (&context.server, self.node_count - 1);
        let problem = match replicas {
            1 => format!("does not reach its only replica, and {TWO_NODES_EXPLANATION}"),
            _ => format!(
                "reaches {ack_count} of its {replicas} known replicas, which is no majority: the \
                 others may follow a new primary"
            ),
        };
        Err(
            StoreError::unreachable("replicas_missing", format!("Redis at {server} {problem}"))
                .with_remediation(MISSING_REPLICAS_REMEDIATION),
        )
    }
}
