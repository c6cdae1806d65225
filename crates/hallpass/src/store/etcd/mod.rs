//! The etcd store. etcd has no server-side scripting, so the client applies each batch to cached
//! copies of its queues with the [`QueueEngine`](super::engine::QueueEngine), and commits the
//! result with a compare-and-swap transaction.

mod api;
mod batch;
mod diagnostics;
#[cfg(any(fuzzing, all(test, feature = "etcd", feature = "redis")))]
pub(crate) mod fuzz;
mod inspect;
mod lease;
mod liveness;
mod records;
mod reservation;
mod restore;
mod sweep;
mod transaction;
mod working_set;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::api::canonicalize_address;
use self::api::{MemberConnection, Members, get};
use self::batch::BatchApplier;
use self::lease::OwnLease;
use self::liveness::LeaseObservation;
use self::records::KeyLayout;
use super::{
    Batch, Diagnostics, Epoch, Finding, InspectResult, LeaseId, PushListener, StoreConnection,
    StoreError,
};
use super::{InspectQuery, LeaseParams, Outcome, Renewal, Revocation, Store, Sweep};

/// etcd allows 128 operations in a transaction, and counts those of a nested transaction too.
const MAX_TXN_OPS: usize = 127;
/// The maximum number of queues in a transaction, and therefore of names in a request.
const MAX_QUEUES_PER_TXN: usize = 120;

pub(crate) struct EtcdStore {
    members: Arc<Members>,
    namespace: Arc<EtcdNamespace>,
}

/// The state that all store connections of one client share.
struct EtcdNamespace {
    keys: KeyLayout,
    own_lease: Mutex<Option<OwnLease>>,
    observations: Mutex<HashMap<LeaseId, LeaseObservation>>,
    /// The key of the last lease that the sweep checked.
    lease_sweep_cursor: Mutex<Vec<u8>>,
}

/// A namespace and a connection to one member.
struct Session {
    etcd: MemberConnection,
    namespace: Arc<EtcdNamespace>,
    /// Whether this connection has verified that the namespace does not predate a snapshot restore.
    is_restore_checked: AtomicBool,
}

impl Session {
    fn new(etcd: MemberConnection, store: &EtcdStore) -> Self {
        Self {
            etcd,
            namespace: store.namespace.clone(),
            is_restore_checked: false.into(),
        }
    }

    fn keys(&self) -> &KeyLayout {
        &self.namespace.keys
    }
}

impl EtcdStore {
    /// `rest` is the URL after the scheme's colon. `tls` has the URL parameters if TLS is enabled.
    pub fn new(
        rest: &str,
        tls: Option<&BTreeMap<String, String>>,
        namespace: &str,
    ) -> Result<Self, StoreError> {
        let keys = KeyLayout::new(namespace);
        Ok(Self {
            members: Arc::new(Members::new(rest, tls, &keys.prefix)?),
            namespace: Arc::new(EtcdNamespace {
                keys,
                own_lease: Mutex::default(),
                observations: Mutex::default(),
                lease_sweep_cursor: Mutex::default(),
            }),
        })
    }
}

#[async_trait]
impl Store for EtcdStore {
    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError> {
        Ok(Arc::new(EtcdConnection {
            session: Arc::new(Session::new(self.members.connect().await?, self)),
            listener,
            applier: tokio::sync::Mutex::default(),
            sweep: Mutex::default(),
        }))
    }

    async fn diagnose(&self, diagnostics: &mut Diagnostics) -> Result<(), Finding> {
        diagnostics::diagnose_cluster(self, diagnostics).await
    }

    fn max_names(&self) -> usize {
        MAX_QUEUES_PER_TXN
    }
}

struct EtcdConnection {
    session: Arc<Session>,
    listener: Option<PushListener>,
    /// The mutex is fair, so batches are applied in the order of their `apply` calls.
    applier: tokio::sync::Mutex<Option<BatchApplier>>,
    sweep: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl EtcdConnection {
    /// Starts a sweep unless one is running. It has its own task, so that it cannot delay renewals.
    fn start_sweep(&self, lease: LeaseId) {
        let mut running = self.sweep.lock();
        if running.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            *running = Some(AbortOnDropHandle::new(tokio::spawn(sweep::run_sweep(
                self.session.clone(),
                lease,
            ))));
        }
    }
}

#[async_trait]
impl StoreConnection for EtcdConnection {
    async fn ping(&self) -> Result<(), StoreError> {
        let read = get(self.session.keys().floor());
        self.session.etcd.read([read]).await.map(drop)
    }

    async fn open(&self, params: &LeaseParams) -> Result<Epoch, StoreError> {
        let epoch = self.session.open_lease(params).await?;
        self.start_sweep(params.lease);
        Ok(epoch)
    }

    async fn renew(&self, _: Epoch, lease: LeaseId, _: Duration) -> Result<Renewal, StoreError> {
        let revocations = self.session.renew_lease(lease).await?;
        self.start_sweep(lease);
        let sweep = Sweep::Complete;
        Ok(Renewal { sweep, revocations })
    }

    async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        self.session.revoke(lease, revocation).await
    }

    async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        self.session.inspect(query).await
    }

    async fn end(&self, _: Epoch, lease: LeaseId) -> Result<(), StoreError> {
        self.session.end_lease(lease).await
    }

    async fn apply(&self, _: Epoch, batch: &Batch) -> Result<Vec<Outcome>, StoreError> {
        let mut cached_applier = self.applier.lock().await;
        let applier = match cached_applier.take().filter(|it| it.lease == batch.lease) {
            Some(applier) => applier,
            None => BatchApplier::begin(&self.session, batch.lease, self.listener.clone()).await?,
        };
        cached_applier
            .insert(applier)
            .apply(&self.session, batch)
            .await
    }
}
