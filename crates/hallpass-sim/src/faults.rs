//! Fault injection: message faults, and *incidents*, which affect a whole process or the store.
//! Examples are a process pause, and a *network partition*, in which a process cannot reach the
//! store.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use hallpass::inspect::Filter;
use hallpass::store::{
    Batch, InspectQuery, PushEvent, Revocation, Store, StoreError, StoreErrorKind,
};
use hallpass_core::protocol::Op;
use tokio::time::Instant;

use crate::network::Network;
use crate::plan::{RunKind, WorkloadProfile};
use crate::process::Process;
use crate::simulation::{Simulation, sleep};

/// The duration of the fault phase, in lease lengths.
pub const FAULT_PHASE_LEASES: u32 = 5;
/// The maximum duration of a pause, network partition or delay, in lease lengths.
pub const MAX_FAULT_LEASES: u32 = 2;

#[derive(Debug)]
pub struct FaultProfile {
    /// The maximum message latency without faults.
    pub latency_ms: u64,
    /// The rate of the store's clock relative to the clients' clocks.
    pub store_clock_rate: f64,
    fault_phase_end: Option<Instant>,
    percent_messages_lost: u8,
    percent_messages_delayed: u8,
    percent_duplicated: u8,
    percent_notifications_lost: u8,
    remaining_incident_count: u8,
}

/// The simulated delivery outcome of one message.
pub enum MessageOutcome {
    /// It arrives after this delay.
    Delivered(Duration),
    /// The sender gets a connection error after this delay.
    Failed(Duration),
    /// It is lost, and the sender gets no error.
    Dropped,
}

impl MessageOutcome {
    pub fn connection_error() -> StoreError {
        StoreError::new(
            StoreErrorKind::Unreachable,
            "connection_dropped",
            "simulated connection failure",
        )
    }

    /// Resolves to `None` on delivery, or to the error of a failed delivery. Never resolves for a
    /// dropped message.
    pub async fn wait(self) -> Option<StoreError> {
        match self {
            Self::Delivered(delay) | Self::Failed(delay) => sleep(delay).await,
            Self::Dropped => std::future::pending().await,
        }
        matches!(self, Self::Failed(_)).then(Self::connection_error)
    }
}

impl FaultProfile {
    pub fn new(rng: &mut Rng, run_kind: RunKind) -> Self {
        let mut pick = |choices: [u8; 3]| choices[rng.usize(..3)];
        Self {
            latency_ms: pick([0, 1, 4]).into(),
            store_clock_rate: match run_kind {
                RunKind::Faulty => f64::from(pick([98, 100, 102])) / 100.0,
                _ => 1.0,
            },
            fault_phase_end: None,
            percent_messages_lost: pick([0, 2, 10]),
            percent_messages_delayed: pick([0, 2, 15]),
            percent_duplicated: pick([0, 0, 10]),
            percent_notifications_lost: pick([0, 10, 60]),
            remaining_incident_count: pick([1, 2, 5]),
        }
    }

    pub fn enable_faults(&mut self, workload: &WorkloadProfile) {
        let end = Instant::now() + FAULT_PHASE_LEASES * workload.lease_length;
        self.fault_phase_end = (workload.run_kind == RunKind::Faulty).then_some(end);
    }

    pub fn disable_faults(&mut self) {
        self.fault_phase_end = None;
    }

    fn should_inject(&self, rng: &mut Rng, percent: u8) -> bool {
        self.fault_phase_end.is_some_and(|end| Instant::now() < end) && rng.u8(..100) < percent
    }
}

impl Simulation {
    pub fn sample_outcome(&self, process: &Process) -> MessageOutcome {
        let (profile, rng) = &mut *self.fault_state.lock();
        let mut delay = Duration::from_millis(rng.u64(..=profile.latency_ms));
        if profile.should_inject(rng, profile.percent_messages_delayed) {
            delay += self.workload.lease_length.mul_f64(rng.f64().powi(2));
        }
        match process.get_network_partition_id().is_some()
            || profile.should_inject(rng, profile.percent_messages_lost)
        {
            false => MessageOutcome::Delivered(delay),
            true if rng.u8(..4) == 0 => MessageOutcome::Dropped,
            true => MessageOutcome::Failed(delay + Duration::from_millis(1)),
        }
    }

    /// Returns an extra delay for a batch that requeues tickets. Such batches are rare, and their
    /// preconditions matter only if they arrive late.
    pub fn sample_requeue_delay(&self, batch: &Batch) -> Duration {
        let (profile, rng) = &mut *self.fault_state.lock();
        let requeues =
            |op: &Op| matches!(op, Op::MoveToHead { requeue, .. } if !requeue.is_empty());
        if !batch.ops.iter().any(requeues) {
            return Duration::ZERO;
        }
        self.history.lock().coverage.increment("requeue");
        match profile.should_inject(rng, 80) {
            true => Duration::from_millis(rng.u64(10..200)),
            false => Duration::ZERO,
        }
    }

    /// Returns the extra delay of a duplicate, or `None` if the message is not duplicated.
    pub fn sample_duplicate_delay(&self) -> Option<Duration> {
        let (profile, rng) = &mut *self.fault_state.lock();
        let is_duplicated = profile.should_inject(rng, profile.percent_duplicated);
        is_duplicated.then(|| self.workload.lease_length.mul_f64(rng.f64().powi(6)))
    }

    /// Returns one delay per delivery of a grant notification: none if lost, two if duplicated.
    pub fn sample_notification_delays(&self, process: &Process) -> Vec<Duration> {
        let lost = {
            let (profile, rng) = &mut *self.fault_state.lock();
            profile.should_inject(rng, profile.percent_notifications_lost)
        };
        match self.sample_outcome(process) {
            MessageOutcome::Delivered(delay) if !lost => [delay]
                .into_iter()
                .chain(self.sample_duplicate_delay())
                .collect(),
            _ => Vec::new(),
        }
    }

    /// Starts an incident with some probability. It runs after each store call, so that incidents
    /// coincide with activity.
    pub fn maybe_start_incident(self: &Arc<Self>) {
        let mut fault_state = self.fault_state.lock();
        let (profile, rng) = &mut *fault_state;
        if profile.remaining_incident_count == 0 || !profile.should_inject(rng, 5) {
            return;
        }
        profile.remaining_incident_count -= 1;
        let process = self.processes[rng.usize(..self.processes.len())].clone();
        let duration = (MAX_FAULT_LEASES * self.workload.lease_length).mul_f64(rng.f64());
        let incident_number = rng.u8(..18);
        drop(fault_state);
        tokio::spawn(
            self.clone()
                .run_incident(incident_number, process, duration),
        );
    }

    async fn run_incident(
        self: Arc<Self>,
        incident_number: u8,
        process: Arc<Process>,
        duration: Duration,
    ) {
        let record_incident = |kind| {
            let mut history = self.history.lock();
            history.trace(|| format!("{kind}: P{}, {duration:?}", process.index));
            history.coverage.increment(kind);
        };
        match incident_number {
            0..3 => {
                record_incident("network partition");
                process.state.lock().network_partition_count += 1;
                sleep(duration).await;
                let mut state = process.state.lock();
                state.network_partition_count -= 1;
                state.ended_network_partition_count += 1;
            }
            3..6 => {
                record_incident("pause");
                process.state.lock().pause_count += 1;
                sleep(duration).await;
                process.resume();
            }
            6..8 => {
                record_incident("disconnection");
                process.state.lock().connection_generation += 1;
                let listeners = std::mem::take(&mut process.state.lock().listeners);
                process.spawn(async move {
                    listeners.iter().for_each(|it| it(PushEvent::Disconnected))
                });
            }
            8..10 => {
                record_incident("data loss");
                self.store.lose_data();
            }
            10 => {
                record_incident("crash");
                process.state.lock().pause_count += 1;
                self.crashed
                    .send_modify(|crashed| crashed.push(process.index));
            }
            11..14 => {
                record_incident("revocation");
                _ = self
                    .clone()
                    .revoke(process, duration.as_nanos() as usize)
                    .await;
            }
            14..16 => {
                record_incident("runtime stall");
                process.stall_runtime(duration).await;
            }
            16 => {
                record_incident("slow runtime");
                // Each stall is just long enough for the standby sender to take over.
                let end = Instant::now() + duration;
                while Instant::now() < end {
                    process.stall_runtime(Duration::from_millis(230)).await;
                    sleep(Duration::from_millis(1)).await;
                }
            }
            _ => {
                record_incident("close");
                let locks = self.clients.lock()[process.index].clone();
                process.spawn(async move { _ = locks.close().await });
            }
        }
    }

    /// Revokes the granted ticket at `ticket_index`, modulo their count, over the network of
    /// `process`.
    async fn revoke(
        self: Arc<Self>,
        process: Arc<Process>,
        ticket_index: usize,
    ) -> Result<(), StoreError> {
        let (filter, cursor) = (Filter::ALL, Vec::new());
        let connection = self.store.connect(None).await?;
        let result = connection
            .inspect(&InspectQuery::Page { filter, cursor })
            .await?;
        let tickets = result.segments.into_iter().flat_map(|it| it.tickets);
        let granted_tickets: Vec<_> = tickets.filter(|info| info.token != 0).collect();
        let Some(info) = granted_tickets.get(ticket_index % granted_tickets.len().max(1)) else {
            return Ok(());
        };
        let (ticket, token) = (info.ticket.id, info.token);
        let network = Network {
            simulation: self,
            process,
        };
        let connection = network.connect(None).await?;
        (connection.revoke(info.ticket.lease, Revocation { ticket, token })).await
    }
}
