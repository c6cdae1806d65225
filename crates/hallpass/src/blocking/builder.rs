use std::sync::Arc;
use std::time::Duration;

use super::{Inspector, Locks, runtime};
use crate::doctor::Report;
use crate::store::Store;
use crate::{Error, Quarantine};

/// Settings for a client, from [`Locks::builder`]. They override the URL's parameters.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder(pub(super) crate::Builder);

impl Builder {
    /// See [`crate::Builder::namespace`].
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self(self.0.namespace(namespace))
    }

    /// See [`crate::Builder::max_lease`].
    pub fn max_lease(self, max_lease: Duration) -> Self {
        Self(self.0.max_lease(max_lease))
    }

    /// See [`crate::Builder::lease`].
    pub fn lease(self, lease: Duration) -> Self {
        Self(self.0.lease(lease))
    }

    /// See [`crate::Builder::on_quarantine`]. `callback` runs on a hallpass background thread,
    /// where blocking calls fail.
    pub fn on_quarantine(self, callback: impl Fn(Quarantine) + Send + Sync + 'static) -> Self {
        Self(self.0.on_quarantine(callback))
    }

    /// See [`crate::Builder::quarantine_wait`].
    pub fn quarantine_wait(self, wait: Duration) -> Self {
        Self(self.0.quarantine_wait(wait))
    }

    /// See [`crate::Builder::store`]. For `memory:`, it returns the blocking clients' store.
    pub fn store(&self) -> Result<Arc<dyn Store>, Error> {
        let builder = self.0.clone();
        runtime::hand_over(async move { builder.store() })
    }

    /// Checks the deployment without starting a lease. See [`crate::Builder::check_up`].
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if the URL or the settings are invalid. Problems with the store are
    /// findings in the report.
    pub fn check_up(self) -> Result<Report, Error> {
        runtime::hand_over(self.0.check_up())
    }

    /// See [`crate::Builder::inspector`].
    pub fn inspector(self) -> Result<Inspector, Error> {
        runtime::hand_over(self.0.inspector()).map(Inspector)
    }

    /// Connects, checks the deployment, waits for any quarantine to end and starts a lease.
    ///
    /// # Errors
    ///
    /// - [`Error::Config`] if the URL, the settings, the credentials or the deployment are invalid.
    /// - [`Error::Unavailable`] if the store is unreachable, or if a quarantine lasts longer than
    ///   [`quarantine_wait`](Self::quarantine_wait).
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let locks = hallpass::blocking::Locks::builder("memory:")
    ///     .namespace("blocking-connect")
    ///     .lease(Duration::from_secs(5))
    ///     .connect()?;
    /// assert_eq!(locks.grace(), Duration::from_secs(1));
    /// locks.close()?;
    /// # Ok::<(), hallpass::Error>(())
    /// ```
    pub fn connect(self) -> Result<Locks, Error> {
        runtime::hand_over(self.0.connect()).map(Locks::new)
    }
}

/// Keeps the store and every setting of the async builder.
impl From<crate::Builder> for Builder {
    fn from(builder: crate::Builder) -> Self {
        Self(builder)
    }
}
