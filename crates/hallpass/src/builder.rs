//! The settings of a client, and connecting with them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::address::{StoreKind, StoreUrl};
use crate::driver::{self, ClientConfig, QuarantineCallback, RuntimeMode, Simulated};
use crate::settings::{PartialSettings, Settings};
use crate::store::Store;
use crate::{Error, Inspector, Locks, Quarantine};

/// Settings for a client, from [`Locks::builder`]. They override the URL's parameters.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), hallpass::Error> {
/// let builder = hallpass::Locks::builder("memory:").namespace("billing");
/// let locks = builder.lease(std::time::Duration::from_secs(5)).connect().await?;
/// assert_eq!(locks.grace().as_secs(), 1);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    source: StoreSource,
    settings: PartialSettings,
    on_quarantine: Option<QuarantineCallback>,
    quarantine_wait: Option<Duration>,
}

#[derive(Clone)]
enum StoreSource {
    Url(String),
    Custom(Arc<dyn Store>),
}

impl Builder {
    pub(crate) fn from_url(url: &str) -> Self {
        Self::new(StoreSource::Url(url.into()))
    }

    pub(crate) fn from_store(store: Arc<dyn Store>) -> Self {
        Self::new(StoreSource::Custom(store))
    }

    fn new(source: StoreSource) -> Self {
        Self {
            source,
            settings: PartialSettings::default(),
            on_quarantine: None,
            quarantine_wait: None,
        }
    }

    /// Keeps these locks apart from those of other namespaces. The default is `hallpass`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.settings.namespace = Some(namespace.into());
        self
    }

    /// The longest lease of any client, and so the length of a quarantine. All clients of a
    /// namespace must agree on it. The default is 10 s.
    pub fn max_lease(mut self, max_lease: Duration) -> Self {
        self.settings.max_lease = Some(max_lease);
        self
    }

    /// How long this client's locks outlive it. The default, and the maximum, is `max_lease`.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = Some(lease);
        self
    }

    /// Calls `callback` whenever the client begins to wait for a quarantine to end, which is also logged.
    pub fn on_quarantine(mut self, callback: impl Fn(Quarantine) + Send + Sync + 'static) -> Self {
        self.on_quarantine = Some(Arc::new(callback));
        self
    }

    /// Makes [`connect`](Self::connect) fail with [`Error::Unavailable`] when a quarantine would
    /// delay it for longer than this. By default it waits.
    pub fn quarantine_wait(mut self, wait: Duration) -> Self {
        self.quarantine_wait = Some(wait);
        self
    }

    /// Names the store and the namespace, without credentials or lease settings. On one host,
    /// builders with the same canonical address share their locks.
    #[doc(hidden)]
    pub fn canonical_address(&self) -> Result<String, Error> {
        let StoreSource::Url(url) = &self.source else {
            return Err(Error::Config("a custom store has no address".into()));
        };
        let (address, settings) = self.parse_url(url)?;
        Ok(format!(
            "{} {}",
            address.canonical_form(),
            settings.namespace
        ))
    }

    /// Returns the store that the URL names, bound to this builder's namespace and not yet
    /// connected. Use it to wrap a built-in store or to compare another store with it.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if the URL or a setting is not valid.
    ///
    /// # Panics
    ///
    /// If the URL is `memory:` and the caller is outside a tokio runtime.
    pub fn store(&self) -> Result<Arc<dyn Store>, Error> {
        Ok(self.create_config()?.store)
    }

    /// Connects, checks the deployment, waits for any quarantine to end and starts a lease.
    ///
    /// # Errors
    ///
    /// - [`Error::Config`] if the URL, a setting, the credentials or the deployment are wrong.
    /// - [`Error::Unavailable`] if the store is down or full, or if a quarantine would outlast
    ///   [`quarantine_wait`](Self::quarantine_wait).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves at most an empty lease, which ends by itself.
    pub async fn connect(self) -> Result<Locks, Error> {
        start_client(self.create_config()?).await
    }

    /// Checks the deployment as a client with these settings would find it, within 8 s. It takes
    /// no lease and starts no quarantine.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if the URL or a setting is not valid. Anything else is in the report.
    pub async fn check_up(self) -> Result<crate::doctor::Report, Error> {
        let config = self.create_config()?;
        let redisson = config.redisson.as_deref();
        Ok(crate::doctor::run_checks(&*config.store, redisson, config.settings).await)
    }

    /// Connects an [`Inspector`]. It needs no lease, so it works during a quarantine, starts none,
    /// and need not know the namespace's `max_lease`.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] as for [`connect`](Self::connect), and [`Error::Unavailable`] if the store
    /// is down.
    pub async fn inspector(self) -> Result<Inspector, Error> {
        let config = self.create_config()?;
        let inspector = Inspector::new(config.store, &config.settings);
        inspector.state().await?;
        Ok(inspector)
    }

    /// Connects with a simulation's scheduler and clock.
    #[doc(hidden)]
    pub async fn simulate(self, simulated: Simulated) -> Result<Locks, Error> {
        let mode = RuntimeMode::Simulated(simulated);
        start_client(ClientConfig {
            mode,
            ..self.create_config()?
        })
        .await
    }

    fn parse_url<'a>(&self, url: &'a str) -> Result<(StoreUrl<'a>, Settings), Error> {
        let address = StoreUrl::parse(url)?;
        let settings = self
            .settings
            .clone()
            .resolve(address.url_settings.clone())?;
        Ok((address, settings))
    }

    fn create_config(&self) -> Result<ClientConfig, Error> {
        let (store, redisson, settings, mode) = match &self.source {
            StoreSource::Custom(store) => {
                let settings = self.settings.clone().resolve(PartialSettings::default())?;
                (store.clone(), None, settings, RuntimeMode::Threads)
            }
            StoreSource::Url(url) => {
                let (address, settings) = self.parse_url(url)?;
                let store = address.build_store(&settings.namespace)?;
                let redisson = address.build_entry_store(&settings.namespace)?;
                let mode = match address.kind {
                    StoreKind::Memory => RuntimeMode::CurrentRuntime,
                    _ => RuntimeMode::Threads,
                };
                (store, redisson, settings, mode)
            }
        };
        Ok(ClientConfig {
            store,
            redisson,
            settings,
            mode,
            on_quarantine: self.on_quarantine.clone(),
            quarantine_wait: self.quarantine_wait,
        })
    }
}

async fn start_client(config: ClientConfig) -> Result<Locks, Error> {
    let inspector = Inspector::new(config.store.clone(), &config.settings);
    let client = driver::start(config).await?;
    Ok(Locks { client, inspector })
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The URL may hold a password.
        let mut builder = f.debug_struct("Builder");
        builder
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
