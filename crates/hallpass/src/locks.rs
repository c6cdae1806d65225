//! The client.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::Name;

use crate::driver::Handle;
use crate::inspect::Health;
use crate::request::request_methods;
use crate::store::Store;
use crate::store::timeout::with_call_timeout;
use crate::{Builder, Error, Holder, Inspector, Mode, Request};

/// A client of one lock store. It is cheap to clone, and one serves a whole process.
///
/// It closes by itself when its last clone and last guard are dropped. A forked child must connect
/// a client of its own.
#[derive(Clone)]
pub struct Locks {
    pub(crate) client: Arc<Handle>,
    pub(crate) inspector: Inspector,
}

impl Locks {
    /// Connects to the store at `url`, such as `redis://127.0.0.1`, `local` or `memory:`.
    ///
    /// The first use of a Redis or etcd namespace cannot be told from a loss of its data, so it
    /// waits for a quarantine of `max_lease`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// let locks = hallpass::Locks::connect("memory:?namespace=billing&lease=5s").await?;
    /// locks.close().await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Builder::connect`].
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Prepares a client with settings of its own.
    pub fn builder(url: impl AsRef<str>) -> Builder {
        Builder::from_url(url.as_ref())
    }

    /// Prepares a client of a [custom store](crate::store). It has the system's clock and the
    /// renewal thread, as a client of a built-in store has.
    ///
    /// `store` is one namespace, so [`Builder::namespace`] only labels fences, jobs and listings.
    pub fn builder_with_store(store: impl Store) -> Builder {
        Builder::from_store(Arc::new(store))
    }

    /// Requests several names, each in its own mode, all or none.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// use hallpass::Mode;
    ///
    /// let request = locks.request([("order:42", Mode::Exclusive), ("catalog", Mode::Shared)]);
    /// request.await?.release().await?;
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn request(&self, locks: impl IntoIterator<Item = (impl AsRef<str>, Mode)>) -> Request {
        Request::new(self.client.clone(), None, locks)
    }

    request_methods!(Request);

    /// Returns up to 16 holders of `name`, the oldest first.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// let guard = locks.lock("leader").await?;
    /// assert_eq!(locks.holders("leader").await?[0].token, guard.token());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the store does not respond, [`Error::Invalid`] if `name` is not
    /// valid, and [`Error::Closed`].
    pub async fn holders(&self, name: impl AsRef<str>) -> Result<Vec<Holder>, Error> {
        let name = Name::new(name.as_ref())?;
        self.client.list_holders(name).await
    }

    /// Returns an inspector of this client's namespace. It does not keep the client open.
    pub fn inspector(&self) -> Inspector {
        self.inspector.clone()
    }

    /// A check for readiness probes, which ends within 2 s. It passes if the namespace is open,
    /// and this client can make a call under its lease. It takes no lock.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// println!("ready, after {:?}", locks.health().await?.latency);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] in an outage or a quarantine, [`Error::Config`] and [`Error::Closed`].
    pub async fn health(&self) -> Result<Health, Error> {
        let start = tokio::time::Instant::now();
        let check = async {
            self.inspector.health().await?;
            self.holders("hallpass health").await
        };
        with_call_timeout(async { Ok(check.await) }).await??;
        let latency = start.elapsed();
        Ok(Health { latency })
    }

    /// The time that work gets to stop after `is_held()` turns false: a fifth of the lease.
    pub fn grace(&self) -> Duration {
        self.client.settings().timing.grace()
    }

    /// Sends the pending releases and ends the lease, for all clones.
    ///
    /// Waiting requests fail with [`Error::Closed`]. Guards that still hold report that they have
    /// lost the lock, and get their grace period before it is released.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), hallpass::Error> {
    /// # let locks = hallpass::Locks::connect("memory:").await?;
    /// locks.close().await?;
    /// assert!(matches!(locks.lock("a").await, Err(hallpass::Error::Closed)));
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the store did not confirm. The client is closed anyway, and its
    /// locks are free when its lease ends.
    ///
    /// # Cancel safety
    ///
    /// Closing goes on if the future is dropped.
    pub async fn close(&self) -> Result<(), Error> {
        self.client.begin_closing();
        self.client.wait_until_closed().await
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Locks")
            .field(self.client.settings())
            .finish()
    }
}
