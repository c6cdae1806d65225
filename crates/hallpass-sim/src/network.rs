//! The simulated network between one process and the store. It delays, drops and duplicates calls
//! and grant notifications.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use hallpass::store::{
    Batch, Epoch, LeaseId, LeaseParams, Outcome, PushEvent, PushListener, StoreConnection,
    StoreError,
};
use hallpass::store::{InspectQuery, InspectResult, Renewal, Revocation, Store};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::check::record_lease_extension;
use crate::faults::MessageOutcome;
use crate::process::Process;
use crate::simulation::{Simulation, sleep};

pub struct Network {
    pub simulation: Arc<Simulation>,
    pub process: Arc<Process>,
}

/// A call in transit: its delivery time, and the closure that applies it to the store.
type Message = (Instant, Box<dyn FnOnce() + Send>);

struct SimulatedConnection {
    simulation: Arc<Simulation>,
    process: Arc<Process>,
    /// The process's `connection_generation` when this connection was opened.
    connection_generation: u32,
    connection: Arc<dyn StoreConnection>,
    /// Preserves the order of the calls on one connection, as TCP does.
    outgoing: mpsc::UnboundedSender<Message>,
}

#[async_trait]
impl Store for Network {
    async fn diagnose(
        &self,
        diagnostics: &mut hallpass::store::Diagnostics,
    ) -> Result<(), hallpass::store::Finding> {
        self.simulation.store.diagnose(diagnostics).await
    }

    async fn connect(
        &self,
        listener: Option<PushListener>,
    ) -> Result<Arc<dyn StoreConnection>, StoreError> {
        let (simulation, process) = (self.simulation.clone(), self.process.clone());
        if let Some(error) = simulation.sample_outcome(&process).wait().await {
            return Err(error);
        }
        process.state.lock().listeners.extend(listener.clone());
        let connection_generation = process.state.lock().connection_generation;
        if listener.is_some() && process.state.lock().stall_count > 0 {
            simulation
                .history
                .lock()
                .coverage
                .increment("standby connection");
        }
        let listener = listener.map(|listener| self.wrap_listener(listener));
        let (outgoing, mut messages) = mpsc::unbounded_channel::<Message>();
        tokio::spawn(async move {
            while let Some((delivery_time, deliver)) = messages.recv().await {
                sleep(delivery_time.saturating_duration_since(Instant::now())).await;
                deliver();
            }
        });
        Ok(Arc::new(SimulatedConnection {
            connection: simulation.store.connect(listener).await?,
            simulation,
            process,
            connection_generation,
            outgoing,
        }))
    }
}

impl Network {
    fn wrap_listener(&self, listener: PushListener) -> PushListener {
        // A weak reference avoids a cycle: the simulation owns the store, which owns listeners.
        let (simulation, process) = (Arc::downgrade(&self.simulation), self.process.clone());
        Arc::new(move |event: PushEvent| {
            let Some(simulation) = simulation.upgrade() else {
                return;
            };
            for delay in simulation.sample_notification_delays(&process) {
                let (listener, event) = (listener.clone(), event.clone());
                process.spawn(async move {
                    sleep(delay).await;
                    listener(event);
                });
            }
        })
    }
}

impl SimulatedConnection {
    fn create_extension_recorder(&self) -> impl Fn() + Clone + Send + use<> {
        let (history, process_index) = (self.simulation.history.clone(), self.process.index);
        move || record_lease_extension(&mut history.lock(), process_index)
    }

    async fn call<T: std::fmt::Debug + Send + 'static>(
        &self,
        description: impl FnOnce() -> String,
        extra_delay: Duration,
        call: impl Fn(&dyn StoreConnection) -> Option<Result<T, StoreError>> + Clone + Send + 'static,
    ) -> Result<T, StoreError> {
        let is_disconnected =
            || self.process.state.lock().connection_generation != self.connection_generation;
        let delay = match self.simulation.sample_outcome(&self.process) {
            _ if is_disconnected() => return Err(MessageOutcome::connection_error()),
            MessageOutcome::Delivered(delay) => delay + extra_delay,
            outcome => {
                return Err(outcome
                    .wait()
                    .await
                    .unwrap_or_else(MessageOutcome::connection_error));
            }
        };
        if let Some(duplicate_delay) = self.simulation.sample_duplicate_delay() {
            let (call, connection) = (call.clone(), self.connection.clone());
            tokio::spawn(async move {
                sleep(delay + duplicate_delay).await;
                call(&*connection);
            });
        }
        let (response_sender, response_receiver) = oneshot::channel();
        let (connection, simulation, index) = (
            self.connection.clone(),
            self.simulation.clone(),
            self.process.index,
        );
        let description = simulation.is_traced.then(description).unwrap_or_default();
        let deliver = move || {
            let response = call(&*connection).expect("the memory store never waits");
            (simulation.history.lock())
                .trace(|| format!("    P{index} {description} -> {response:?}"));
            simulation.on_store_call();
            _ = response_sender.send(response);
        };
        _ = self
            .outgoing
            .send((Instant::now() + delay, Box::new(deliver)));
        let response = response_receiver
            .await
            .map_err(|_| MessageOutcome::connection_error())?;
        match self.simulation.sample_outcome(&self.process).wait().await {
            Some(error) => Err(error),
            None if is_disconnected() => Err(MessageOutcome::connection_error()),
            None => response,
        }
    }
}

#[async_trait]
impl StoreConnection for SimulatedConnection {
    async fn open(&self, params: &LeaseParams) -> Result<Epoch, StoreError> {
        let (params, record_extension) = (params.clone(), self.create_extension_recorder());
        let call = move |connection: &dyn StoreConnection| {
            record_extension();
            connection.open(&params).now_or_never()
        };
        self.call(|| "opens".into(), Duration::ZERO, call).await
    }

    async fn renew(
        &self,
        epoch: Epoch,
        lease: LeaseId,
        length: Duration,
    ) -> Result<Renewal, StoreError> {
        let record_extension = self.create_extension_recorder();
        let call = move |connection: &dyn StoreConnection| {
            record_extension();
            connection.renew(epoch, lease, length).now_or_never()
        };
        self.call(|| "renews".into(), Duration::ZERO, call).await
    }

    async fn revoke(&self, lease: LeaseId, revocation: Revocation) -> Result<(), StoreError> {
        let call = move |connection: &dyn StoreConnection| {
            connection.revoke(lease, revocation).now_or_never()
        };
        self.call(|| "revokes".into(), Duration::ZERO, call).await
    }

    async fn inspect(&self, query: &InspectQuery) -> Result<InspectResult, StoreError> {
        let query = Arc::new(query.clone());
        let call =
            move |connection: &dyn StoreConnection| connection.inspect(&query).now_or_never();
        self.call(|| "inspects".into(), Duration::ZERO, call).await
    }

    async fn end(&self, epoch: Epoch, lease: LeaseId) -> Result<(), StoreError> {
        let call =
            move |connection: &dyn StoreConnection| connection.end(epoch, lease).now_or_never();
        self.call(|| "ends".into(), Duration::ZERO, call).await
    }

    async fn apply(&self, epoch: Epoch, batch: &Batch) -> Result<Vec<Outcome>, StoreError> {
        let extra_delay = self.simulation.sample_requeue_delay(batch);
        let shared_batch = Arc::new(batch.clone());
        let call = move |connection: &dyn StoreConnection| {
            connection.apply(epoch, &shared_batch).now_or_never()
        };
        self.call(|| format!("{:?}", batch.ops), extra_delay, call)
            .await
    }
}
