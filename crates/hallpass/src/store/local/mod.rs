//! The store for the processes of one host: a file per namespace and boot, and no server.

mod database;
mod diagnostics;
mod directory;
mod fork;
mod host;
mod liveness;
mod notifications;
mod records;
mod sys;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use hallpass_core::protocol::Op;
use parking_lot::Mutex;

use self::database::{Database, DatabaseHandle, SpacePolicy};
use self::directory::Directory;
use self::liveness::LivenessLock;
use self::notifications::NotificationReceiver;
use self::records::LmdbTables;
use super::engine::QueueEngine;
use super::{
    Batch, Epoch, LeaseId, LeaseParams, Outcome, PushListener, Renewal, Revocation, Store,
    StoreConnection, StoreError, StoreErrorKind,
};
use super::{InspectQuery, InspectResult};

/// A write takes microseconds and a timer a millisecond, so the first attempts only yield.
const YIELD_ATTEMPTS: u32 = 16;
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// One namespace in a directory.
pub(crate) struct LocalStore(Arc<LocalNamespace>);

/// The state that outlives a connection, as a lease does.
struct LocalNamespace {
    path: Option<PathBuf>,
    namespace: String,
    attachment: Mutex<Option<Arc<Attachment>>>,
    liveness: Mutex<Option<LivenessLock>>,
}

/// The directory and data file as of the client's last `open` or reattachment.
struct Attachment {
    directory: Directory,
    handle: Arc<DatabaseHandle>,
}

struct LocalConnection {
    namespace_state: Arc<LocalNamespace>,
    address: u64,
    receiver: Option<NotificationReceiver>,
    /// Serializes batches. Renewals bypass it, so that a stalled task cannot delay them.
    batch_order: tokio::sync::Mutex<()>,
}

impl LocalStore {
    /// With no `path`, the store is in the default directory, `/dev/shm/hallpass`.
    pub(crate) fn new(path: Option<PathBuf>, namespace: &str) -> Self {
        Self(Arc::new(LocalNamespace {
            path,
            namespace: namespace.to_owned(),
            attachment: Mutex::default(),
            liveness: Mutex::default(),
        }))
    }
}

#[async_trait]
impl Store for LocalStore {
    async fn diagnose(&self, diagnostics: &mut super::Diagnostics) -> Result<(), super::Finding> {
        self::diagnostics::run(&self.0, diagnostics).await
    }

    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError> {
        let address = host::generate_random_id()?;
        Ok(Arc::new(LocalConnection {
            namespace_state: Arc::clone(&self.0),
            address,
            receiver: listener.map(|listener| NotificationReceiver::new(address, listener)),
            batch_order: tokio::sync::Mutex::default(),
        }))
    }
}

impl LocalNamespace {
    /// See [`Directory::resolve_if_missing`].
    fn resolve_missing_directory(&self) -> Result<Option<Directory>, StoreError> {
        let attachment = self.attachment.lock().clone();
        let previous = attachment
            .as_ref()
            .map(|attachment| &*attachment.directory.configured);
        Directory::resolve_if_missing(previous.or(self.path.as_deref()), &self.namespace)
    }

    /// Opens the data file that is at the path now, and creates it if it is missing.
    async fn attach(&self) -> Result<Arc<Attachment>, StoreError> {
        // A relative path must not move with the working directory.
        let previous = self.attachment.lock().clone();
        let directory = match previous {
            Some(attachment) => attachment.directory.prepare_same_path()?,
            None => Directory::prepare(self.path.as_deref(), &self.namespace)?,
        };
        let handle = DatabaseHandle::get_or_create(directory.data_file());
        retry_while_locked(|| handle.attach(&directory)).await?;
        let attachment = Arc::new(Attachment { directory, handle });
        *self.attachment.lock() = Some(Arc::clone(&attachment));
        Ok(attachment)
    }
}

impl LocalConnection {
    async fn write<R>(
        &self,
        space_policy: SpacePolicy,
        work: impl Fn(&mut QueueEngine<'_, LmdbTables<'_>>) -> Result<R, StoreError>,
    ) -> Result<R, StoreError> {
        let attachment = self
            .namespace_state
            .attachment
            .lock()
            .clone()
            .ok_or_else(StoreError::epoch_ended)?;
        let Attachment { directory, handle } = &*attachment;
        let transact = |database: &mut Database| {
            if let Some(receiver) = &self.receiver {
                receiver.ensure_open(directory)?;
            }
            database.transact(directory, space_policy, |records, token_floor| {
                let now = crate::clock::system_now().0 / 1000;
                let wall_clock = host::to_unix_micros(SystemTime::now());
                let mut engine = QueueEngine::new(records, now, wall_clock.max(token_floor));
                match work(&mut engine) {
                    Err(error) if !matches!(error.kind(), StoreErrorKind::Quarantined(_)) => {
                        Err(error)
                    }
                    result => Ok((result, engine.notifications)),
                }
            })
        };
        let (result, notifications) =
            retry_while_locked(|| handle.with_lock(directory, transact)).await?;
        notifications::send(directory, self.receiver.as_ref(), notifications);
        result
    }
}

#[async_trait]
impl StoreConnection for LocalConnection {
    async fn open(&self, params: &LeaseParams) -> Result<Epoch, StoreError> {
        let attachment = self.namespace_state.attach().await?;
        // A quarantine of our length would be too short for a holder with a longer lease.
        if let Some(other_max_lease) =
            liveness::find_longer_max_lease(&attachment.directory, params.max_lease)?
        {
            return Err(StoreError::max_lease_mismatch(
                other_max_lease,
                params.max_lease,
            ));
        }
        let open = |engine: &mut QueueEngine<'_, LmdbTables<'_>>| engine.open(params, self.address);
        let epoch = self.write(SpacePolicy::UseReserve, open).await?;
        // Every grant comes from a later call, which first checks that the file exists. So a client
        // that finds the file deleted after a grant also finds the liveness lock.
        let liveness = LivenessLock::acquire(&attachment.directory, params.max_lease)?;
        *self.namespace_state.liveness.lock() = Some(liveness);
        Ok(epoch)
    }

    async fn renew(
        &self,
        epoch: Epoch,
        lease: LeaseId,
        length: Duration,
    ) -> Result<Renewal, StoreError> {
        self.write(SpacePolicy::UseReserve, |engine| {
            engine.renew(epoch, lease, length)
        })
        .await
    }

    async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        let revoke =
            |engine: &mut QueueEngine<'_, LmdbTables<'_>>| engine.revoke(lease, revocation);
        self.write(SpacePolicy::UseReserve, revoke).await
    }

    async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        let read = |engine: &mut QueueEngine<'_, LmdbTables<'_>>| engine.inspect(query);
        match self.write(SpacePolicy::UseReserve, read).await {
            // The file was replaced or deleted, so inspect the one that is at the path now.
            Err(error) if *error.kind() == StoreErrorKind::EpochEnded => {
                // Do not create the directory: an administrator's could deny access to its users.
                if let Some(directory) = self.namespace_state.resolve_missing_directory()? {
                    return Ok(InspectResult::for_missing_namespace(liveness::is_held(
                        &directory,
                    )?));
                }
                self.namespace_state.attach().await?;
                self.write(SpacePolicy::UseReserve, read).await
            }
            result => result,
        }
    }

    async fn end(&self, _: Epoch, lease: LeaseId) -> Result<(), StoreError> {
        let _order = self.batch_order.lock().await;
        match self
            .write(SpacePolicy::UseReserve, |engine| engine.end(lease))
            .await
        {
            Err(error) if *error.kind() == StoreErrorKind::EpochEnded => Ok(()),
            result => result,
        }
    }

    async fn apply(&self, epoch: Epoch, batch: &Batch) -> Result<Vec<Outcome>, StoreError> {
        let _order = self.batch_order.lock().await;
        let adds = |op: &Op| matches!(op, Op::Enqueue { .. } | Op::TryGrant { .. });
        let space_policy = match batch.ops.iter().any(adds) {
            true => SpacePolicy::KeepReserve,
            false => SpacePolicy::UseReserve,
        };
        self.write(space_policy, |engine| {
            engine.apply(epoch, batch, self.address)
        })
        .await
    }
}

/// Retries `attempt` while another thread or process has the write lock. Nothing is held between
/// attempts, so dropping or stalling the future blocks nobody.
async fn retry_while_locked<R>(
    attempt: impl Fn() -> Result<Option<R>, StoreError>,
) -> Result<R, StoreError> {
    let mut yield_attempts = 0..YIELD_ATTEMPTS;
    loop {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        match yield_attempts.next() {
            Some(_) => tokio::task::yield_now().await,
            None => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    }
}
