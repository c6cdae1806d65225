//! Distinguishes an outage from a store that is only slow or full, or from one dead connection.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::Name;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::store::timeout::{with_call_timeout, with_connect_timeout};
use crate::store::{InspectQuery, State, Store, StoreErrorKind};

/// How long a store must not respond before it counts as down. A slow command blocks Redis for a
/// while, and after this long a script makes it respond with BUSY.
pub(crate) const MIN_OUTAGE_SILENCE: Duration = Duration::from_secs(5);

/// Queries the store on connections that no request has used.
pub(crate) struct OutageProbe {
    store: Arc<dyn Store>,
    /// Whether Redisson clients may hold a name, which the namespace does not show.
    has_external_holders: bool,
    /// When the last probe ended, and whether the store was down. Locked during a probe, so that
    /// concurrent callers share one connection attempt.
    last_result: Mutex<Option<(Instant, bool)>>,
}

impl OutageProbe {
    pub fn new(store: Arc<dyn Store>, has_external_holders: bool) -> Self {
        Self {
            store,
            has_external_holders,
            last_result: Mutex::default(),
        }
    }

    /// Whether a new connection fails, or none gets a response for [`MIN_OUTAGE_SILENCE`].
    pub async fn is_store_down(&self) -> bool {
        let started_at = Instant::now();
        let mut last_result = self.last_result.lock().await;
        if let Some((_, is_down)) = last_result.filter(|(ended_at, _)| *ended_at > started_at) {
            return is_down;
        }
        let ping_until_response = async {
            loop {
                let ping = async { self.store.connect(None).await?.ping().await };
                match with_connect_timeout(ping)
                    .await
                    .map_err(|error| *error.kind())
                {
                    Err(StoreErrorKind::ConnectTimedOut) => {}
                    result => return matches!(result, Err(StoreErrorKind::Unreachable)),
                }
            }
        };
        let is_down = timeout_at(started_at + MIN_OUTAGE_SILENCE, ping_until_response).await;
        let is_down = is_down.unwrap_or(true);
        *last_result = Some((Instant::now(), is_down));
        is_down
    }

    /// Whether the store shows an open namespace, and no holder or waiter for any of `names`.
    pub async fn are_names_free(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
        let connection = with_connect_timeout(self.store.connect(None)).await;
        let (Ok(connection), false) = (connection, self.has_external_holders) else {
            return false;
        };
        for name in names {
            let Ok(name) = Name::new(name.as_ref()) else {
                return false;
            };
            let query = InspectQuery::Name { name, from: None };
            let is_free = with_call_timeout(connection.inspect(&query))
                .await
                .is_ok_and(|it| {
                    let mut segments = it.segments.iter();
                    it.state == State::Open
                        && segments.all(|it| it.tickets.is_empty() && it.rest.is_none())
                });
            if !is_free {
                return false;
            }
        }
        true
    }
}

impl fmt::Debug for OutageProbe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutageProbe").finish_non_exhaustive()
    }
}
