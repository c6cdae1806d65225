//! One run: connect, execute the workload with faults, then check for progress and leaked records.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use hallpass::store::memory::MemoryStore;
use hallpass::{Locks, Owner, Simulated, TaskGroup};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::faults::{FAULT_PHASE_LEASES, FaultProfile, MAX_FAULT_LEASES};
use crate::history::{History, SharedHistory};
use crate::network::Network;
use crate::plan::{NAMES, Plan, RunKind, WorkloadProfile};
use crate::process::Process;
use crate::workload::Task;
use crate::{Report, check};

/// The store call count that indicates a busy loop, in which virtual time may never advance.
const MAX_STORE_CALLS: u32 = 100_000;
/// The extra time allowed for lost notifications, call timeouts and deadlock checks.
const PROGRESS_SLACK: Duration = Duration::from_secs(60);

/// The store, the processes and the history of one run.
pub struct Simulation {
    pub workload: WorkloadProfile,
    pub is_traced: bool,
    pub store: MemoryStore,
    pub history: SharedHistory,
    pub fault_state: Mutex<(FaultProfile, Rng)>,
    pub processes: Vec<Arc<Process>>,
    pub clients: Mutex<Vec<Locks>>,
    /// The indexes of the crashed processes.
    pub crashed: watch::Sender<Vec<usize>>,
    call_count: AtomicU32,
    busy_loop_detected: Notify,
}

/// Returns immediately if `duration` is zero, which `tokio::time::sleep` rounds up to 1 ms.
pub async fn sleep(duration: Duration) {
    if !duration.is_zero() {
        tokio::time::sleep(duration).await;
    }
}

pub async fn simulate_seed(seed: u64, is_traced: bool) -> Report {
    let simulation = Simulation::new(seed, is_traced);
    tokio::select! {
        biased;
        () = simulation.busy_loop_detected.notified() => {
            simulation.history.lock().record_violation("progress: the store call count exceeds MAX_STORE_CALLS".into());
        }
        () = simulation.run() => {}
    }
    simulation.clients.lock().clear();
    for process in &simulation.processes {
        process.state.lock().listeners.clear();
    }
    History::build_report(&simulation.history, seed)
}

impl Simulation {
    fn new(seed: u64, is_traced: bool) -> Arc<Self> {
        let mut rng = Rng::with_seed(seed);
        let workload = WorkloadProfile::new(&mut rng);
        let profile = FaultProfile::new(&mut rng, workload.run_kind);
        let history = History::new(&workload, profile.latency_ms, is_traced);
        history
            .lock()
            .trace(|| format!("{workload:?}\n{profile:?}"));
        let (started_at, rate) = (Instant::now(), profile.store_clock_rate);
        let processes = (0..rng.usize(1..=4)).map(|it| Process::new(it, history.clone()));
        Arc::new(Self {
            workload,
            is_traced,
            store: MemoryStore::new(move || started_at.elapsed().mul_f64(rate)),
            processes: processes.collect(),
            history,
            fault_state: Mutex::new((profile, rng)),
            clients: Mutex::default(),
            crashed: watch::Sender::default(),
            call_count: AtomicU32::new(0),
            busy_loop_detected: Notify::new(),
        })
    }

    /// Runs after each store call.
    pub fn on_store_call(self: &Arc<Self>) {
        if self.call_count.fetch_add(1, Relaxed) == MAX_STORE_CALLS {
            self.busy_loop_detected.notify_one();
        }
        check::sample_holders(&mut self.history.lock());
        self.maybe_start_incident();
    }

    async fn run(self: &Arc<Self>) {
        for process in &self.processes {
            let locks = self.connect(process).await;
            self.clients.lock().push(locks);
        }
        self.fault_state.lock().0.enable_faults(&self.workload);
        let fault_duration = (FAULT_PHASE_LEASES + MAX_FAULT_LEASES) * self.workload.lease_length;
        let mut time_limit = fault_duration + PROGRESS_SLACK;
        let mut tasks = Vec::new();
        for process in &self.processes {
            for plans in self.generate_plans() {
                time_limit += plans.iter().map(Plan::max_duration).sum::<Duration>();
                let task = Task {
                    locks: self.clients.lock()[process.index].clone(),
                    process: process.clone(),
                    history: self.history.clone(),
                };
                tasks.push((process.index, process.spawn(task.run(plans))));
            }
        }
        let finished = timeout(time_limit, async {
            for (index, task) in tasks {
                let mut crashed = self.crashed.subscribe();
                tokio::select! {
                    biased;
                    _ = task => {}
                    _ = crashed.wait_for(|crashed| crashed.contains(&index)) => {}
                }
            }
        });
        if finished.await.is_err() {
            return check::report_no_progress(&mut self.history.lock());
        }
        self.check_leaks().await;
        check::check_history(&mut self.history.lock());
    }

    fn generate_plans(&self) -> Vec<Vec<Plan>> {
        let rng = &mut self.fault_state.lock().1;
        let tasks = 0..match self.workload.high_contention {
            true => 3,
            false => rng.usize(1..=6 / self.processes.len() + 1),
        };
        let plans = |_| {
            (0..rng.usize(1..=3))
                .map(|_| self.workload.generate_plan(rng, 0))
                .collect()
        };
        tasks.map(plans).collect()
    }

    async fn connect(self: &Arc<Self>, process: &Arc<Process>) -> Locks {
        let (simulation, spawner) = (self.clone(), process.clone());
        let simulated = Simulated {
            spawn: Box::new(move |group, task| match group {
                TaskGroup::Caller => drop(spawner.spawn_stallable(task)),
                TaskGroup::Timers | TaskGroup::Renewal => drop(spawner.spawn(task)),
            }),
            seed: self.fault_state.lock().1.u64(..),
            owner: Owner {
                host: format!("P{}", process.index),
                pid: 1,
            },
        };
        let process = process.clone();
        let builder = Locks::builder_with_store(Network {
            simulation,
            process,
        })
        .max_lease(self.workload.lease_length);
        builder
            .simulate(simulated)
            .await
            .expect("no faults are injected while connecting")
    }

    /// Checks that the store becomes empty while the clients still run, and would renew any leaked
    /// ticket.
    async fn check_leaks(self: &Arc<Self>) {
        self.fault_state.lock().0.disable_faults();
        let mut time_left = Duration::from_millis(50);
        if self.workload.run_kind == RunKind::Faulty {
            time_left =
                (MAX_FAULT_LEASES + 3) * self.workload.lease_length + Duration::from_secs(5);
        }
        // This client's renewals make the store remove expired leases (the sweep), even if every
        // other client has stopped.
        let new_client = self.connect(&Process::new(9, self.history.clone())).await;
        let poll_interval = time_left / 25;
        while !time_left.is_zero() {
            time_left = time_left.saturating_sub(poll_interval);
            sleep(poll_interval).await;
            let all_names_request = new_client.lock_all(NAMES);
            if self.store.record_count() == 0
                && matches!(all_names_request.try_acquire().await, Ok(Some(_)))
            {
                return;
            }
        }
        let message = format!(
            "guarantee 4: {} records are leaked",
            self.store.record_count()
        );
        self.history.lock().record_violation(message);
    }
}
