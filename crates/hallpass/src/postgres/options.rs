use std::time::Duration;

use super::completion::SET_MARKER;
use super::{Error, Fence};
use crate::Held;

/// How a transaction under a lock runs; see
/// [`Request::transaction_with`](crate::Request::transaction_with).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(super) fenced: bool,
    pub(super) isolation: Option<Isolation>,
    pub(super) idle_limit: Option<Duration>,
    pub(super) wait: Duration,
}

/// An isolation level of PostgreSQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are PostgreSQL's")]
pub enum Isolation {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

pub(super) const DEFAULT_WAIT: Duration = Duration::from_secs(30);

impl Default for Options {
    fn default() -> Self {
        Self {
            fenced: true,
            isolation: None,
            idle_limit: None,
            wait: DEFAULT_WAIT,
        }
    }
}

impl Options {
    /// Takes no fence, sets no idle limit and needs no tables. A holder that is paused just before
    /// its commit can then overwrite its successor's work.
    pub fn unfenced(mut self) -> Self {
        self.fenced = false;
        self
    }

    /// Overrides the database's default isolation level.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.isolation = Some(isolation);
        self
    }

    /// How long the work may go without a statement before PostgreSQL ends the transaction, and
    /// so how long a frozen holder blocks its successor. The default is the client's lease.
    pub fn idle_limit(mut self, limit: Duration) -> Self {
        self.idle_limit = Some(limit);
        self
    }

    /// How long to wait for each fence, and for the response to `COMMIT` or `ROLLBACK`. The default
    /// is 30 s.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    pub(super) fn resolve_idle_limit(&self, held: &Held) -> Duration {
        self.idle_limit
            .unwrap_or(held.client.settings().timing.lease_length)
    }

    pub(super) fn build_fence(&self, held: &Held) -> Result<Option<Fence>, Error> {
        let limit = |fence: Fence| {
            fence
                .idle_limit(self.resolve_idle_limit(held))
                .wait(self.wait)
        };
        self.fenced.then(|| Fence::of(held).map(limit)).transpose()
    }

    pub(super) fn format_begin(&self) -> String {
        let begin = match self.isolation {
            None => "BEGIN;",
            Some(Isolation::ReadCommitted) => "BEGIN ISOLATION LEVEL READ COMMITTED;",
            Some(Isolation::RepeatableRead) => "BEGIN ISOLATION LEVEL REPEATABLE READ;",
            Some(Isolation::Serializable) => "BEGIN ISOLATION LEVEL SERIALIZABLE;",
        };
        [begin, SET_MARKER].concat()
    }
}

/// Converts `timeout` to a PostgreSQL setting. The result is at least 1, because 0 disables it.
pub(super) fn to_timeout_millis(timeout: Duration) -> u128 {
    timeout.as_millis().clamp(1, i32::MAX as u128)
}
