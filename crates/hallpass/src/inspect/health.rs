//! The state and the health check of a namespace.

use std::time::Duration;

use tokio::time::Instant;

use super::{Inspector, State};
use crate::store::{InspectQuery, StoreError};
use crate::{Error, Quarantine};

/// The result of a successful [`Inspector::health`] check.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Health {
    /// How long the check took.
    pub latency: Duration,
}

impl Inspector {
    /// Whether the namespace is granting locks.
    pub async fn state(&self) -> Result<State, Error> {
        Ok(self.inspect(InspectQuery::State).await?.state)
    }

    /// Succeeds if the store responds within 2 s and the namespace is [open](State::Open).
    ///
    /// A current or pending quarantine gives [`Error::Unavailable`].
    pub async fn health(&self) -> Result<Health, Error> {
        let start = Instant::now();
        let result = self.inspect(InspectQuery::State).await?;
        let quarantine = match result.state {
            State::Open => {
                let latency = start.elapsed();
                return Ok(Health { latency });
            }
            State::Quarantined(quarantine) => quarantine,
            State::Unopened(cause) => Quarantine {
                cause,
                left: result.max_lease.unwrap_or(self.0.max_lease),
            },
        };
        Err(StoreError::quarantined(quarantine).into())
    }
}
