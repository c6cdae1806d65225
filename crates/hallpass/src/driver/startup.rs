//! Connects a new client, opens its first lease and spawns its tasks.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use super::abandoned::{self, AbandonedLease};
use super::holder_queries::HolderQueries;
use super::lease_keeper::LeaseKeeper;
use super::outage_state::SHORT_OUTAGE;
use super::redisson::RedissonBridge;
use super::renewer::Renewer;
use super::roles::Role;
use super::sender::{Sender, SenderConnection};
use super::state::State;
use super::supervisor::{Supervisor, supervise};
use super::{Driver, Handle, RuntimeMode, Signals, TaskGroup, standby, timers};
use crate::error::Error;
use crate::fork::ForkDepth;
use crate::outage::OutageProbe;
use crate::settings::Settings;
use crate::store::redisson::EntryStore;
use crate::store::{Quarantine, Store, StoreError, StoreErrorKind};
use crate::telemetry::events;

/// The delay between attempts to connect while the URL leads to a replica.
const REPLICA_RETRY_DELAY: Duration = Duration::from_millis(250);

pub(crate) type QuarantineCallback = Arc<dyn Fn(Quarantine) + Send + Sync>;

/// All that a client is made from.
pub(crate) struct ClientConfig {
    pub store: Arc<dyn Store>,
    pub redisson: Option<Arc<dyn EntryStore>>,
    pub settings: Settings,
    pub mode: RuntimeMode,
    pub on_quarantine: Option<QuarantineCallback>,
    /// The longest wait for a quarantine to end. `None` is no limit.
    pub quarantine_wait: Option<Duration>,
}

pub(crate) async fn start(config: ClientConfig) -> Result<Arc<Handle>, Error> {
    events::describe_metrics();
    let mut rng = Rng::with_seed(config.mode.create_seed()?);
    let (driver, abandoned_leases) = create_driver(&config);
    let mut keeper = LeaseKeeper::new(driver.clone(), rng.fork(), config.on_quarantine);
    let connection = open_first_lease(&driver, &mut keeper, config.quarantine_wait).await;
    let connection =
        connection.map_err(|error| Error::from(error).with_probe(&driver.outage_probe))?;
    // From here on, an early return closes the client.
    let handle = Arc::new(Handle(driver.clone()));

    let mode = &config.mode;
    let spawn = |group, task| mode.spawn(group, supervise(&driver, task));
    let (renewer, renewal_requests) = Renewer::new(driver.clone(), rng.fork());
    let sender = Sender::new(driver.clone(), Role::Primary, rng.fork()).run(Some(connection));
    spawn(TaskGroup::Renewal, Box::pin(renewer.run()))?;
    spawn(TaskGroup::Timers, Box::pin(keeper.run(renewal_requests)))?;
    spawn(TaskGroup::Timers, Box::pin(timers::run(driver.clone())))?;
    if driver.renews_lease {
        let cleanup = abandoned::run(driver.clone(), abandoned_leases, rng.fork());
        let (heartbeat, monitor) = standby::create_tasks(&driver, mode, rng.fork());
        spawn(TaskGroup::Timers, Box::pin(cleanup))?;
        spawn(TaskGroup::Timers, Box::pin(monitor))?;
        spawn(TaskGroup::Caller, Box::pin(heartbeat))?;
        spawn(TaskGroup::Caller, Box::pin(sender))?;
    } else {
        let close_on_drop = CloseOnDrop(driver.clone());
        let sender = async move {
            let _close_on_drop = close_on_drop;
            sender.await;
        };
        spawn(TaskGroup::Caller, Box::pin(sender))?;
    }
    if let Some(bridge) = &driver.redisson {
        spawn(TaskGroup::Timers, Box::pin(bridge.run_subscriptions()))?;
    }
    Ok(handle)
}

fn create_driver(config: &ClientConfig) -> (Arc<Driver>, mpsc::UnboundedReceiver<AbandonedLease>) {
    let (abandoned_leases, receiver) = mpsc::unbounded_channel();
    let redisson = config.redisson.clone().map(RedissonBridge::new);
    let entry_outbox = redisson.as_ref().map(RedissonBridge::create_outbox);
    let driver = Driver {
        clock: config.mode.create_clock(),
        settings: config.settings.clone(),
        owner: config.mode.get_owner(),
        fork_depth: ForkDepth::current(),
        store: config.store.clone(),
        max_names: config.store.max_names(),
        renews_lease: !matches!(config.mode, RuntimeMode::CurrentRuntime),
        outage_probe: Arc::new(OutageProbe::new(config.store.clone(), redisson.is_some())),
        redisson,
        holder_queries: HolderQueries::default(),
        reporter: config.mode.create_reporter(),
        supervisor: Supervisor::default(),
        state: Mutex::new(State::new(config.settings.timing, entry_outbox)),
        signals: Signals {
            timer_changed: Notify::new(),
            revocation_pending: Notify::new(),
            standby_changed: Notify::new(),
            abandoned_leases,
            close_result: watch::Sender::new(None),
        },
    };
    (Arc::new(driver), receiver)
}

/// Returns the connection that opened the lease, which the primary sender goes on to use.
async fn open_first_lease(
    driver: &Arc<Driver>,
    keeper: &mut LeaseKeeper,
    quarantine_wait: Option<Duration>,
) -> Result<SenderConnection, StoreError> {
    let quarantine_deadline = quarantine_wait.map(|wait| driver.now() + wait);
    let replica_deadline = driver.now() + SHORT_OUTAGE;
    loop {
        let connection = SenderConnection::open(driver).await?;
        let Err(error) = keeper.open_lease(connection.store_connection()).await else {
            return Ok(connection);
        };
        let delay = match *error.kind() {
            StoreErrorKind::Quarantined(quarantine)
                if quarantine_deadline.is_none_or(|it| driver.now() + quarantine.left <= it) =>
            {
                keeper.announce_quarantine(quarantine);
                quarantine.left
            }
            // During a failover, a shared endpoint leads to a replica for a moment.
            StoreErrorKind::Replica if driver.now() < replica_deadline => REPLICA_RETRY_DELAY,
            _ => return Err(error),
        };
        tokio::time::sleep(delay).await;
    }
}

/// Closes a client whose tasks are all dropped with the caller's runtime.
struct CloseOnDrop(Arc<Driver>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.finish_closing(Ok(()));
    }
}
