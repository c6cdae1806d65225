//! A simulated process: tasks that are paused together, and connections that fail together.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use hallpass::store::PushListener;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::history::SharedHistory;

pub struct Process {
    pub index: usize,
    history: SharedHistory,
    pub state: Mutex<ProcessState>,
}

#[derive(Default)]
pub struct ProcessState {
    /// The number of active pauses. While it is above 0, no task of the process runs.
    pub pause_count: u32,
    /// The number of active network partitions. While it is above 0, the store is unreachable.
    pub network_partition_count: u32,
    /// The number of network partitions that have ended.
    pub ended_network_partition_count: u32,
    /// Incremented by each disconnection. A connection that was opened at a lower value fails.
    pub connection_generation: u32,
    pub listeners: Vec<PushListener>,
    paused_wakers: Vec<Waker>,
    /// The number of active stalls of the caller's runtime.
    pub stall_count: u32,
    stalled_wakers: Vec<Waker>,
}

impl Process {
    pub fn new(index: usize, history: SharedHistory) -> Arc<Self> {
        Arc::new(Self {
            index,
            history,
            state: Mutex::default(),
        })
    }

    pub fn spawn(
        self: &Arc<Self>,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        let process = self.clone();
        let mut task = Box::pin(AssertUnwindSafe(task).catch_unwind());
        tokio::spawn(std::future::poll_fn(move |cx| {
            let mut state = process.state.lock();
            if state.pause_count > 0 {
                state.paused_wakers.push(cx.waker().clone());
                return Poll::Pending;
            }
            drop(state);
            task.as_mut().poll(cx).map(|result| {
                if result.is_err() {
                    process
                        .history
                        .lock()
                        .record_violation("a task panicked".into());
                }
            })
        }))
    }

    /// Like [`spawn`](Self::spawn), for a task on the runtime that connected the client.
    pub fn spawn_stallable(
        self: &Arc<Self>,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        let (process, mut task) = (self.clone(), Box::pin(task));
        self.spawn(std::future::poll_fn(move |cx| {
            let mut state = process.state.lock();
            if state.stall_count > 0 {
                state.stalled_wakers.push(cx.waker().clone());
                return Poll::Pending;
            }
            drop(state);
            task.as_mut().poll(cx)
        }))
    }

    /// Stalls the primary sender and the heartbeat, so that the standby sender takes over.
    pub async fn stall_runtime(&self, duration: Duration) {
        self.state.lock().stall_count += 1;
        tokio::time::sleep(duration).await;
        let mut state = self.state.lock();
        state.stall_count -= 1;
        state.stalled_wakers.drain(..).for_each(Waker::wake);
    }

    pub fn resume(&self) {
        let mut state = self.state.lock();
        state.pause_count -= 1;
        // Wake in reverse order, because a real process does not resume in timer order either.
        state.paused_wakers.drain(..).rev().for_each(Waker::wake);
    }

    /// Returns the id of the active network partition, if there is one.
    pub fn get_network_partition_id(&self) -> Option<u32> {
        let state = self.state.lock();
        (state.network_partition_count > 0).then_some(state.ended_network_partition_count)
    }
}
