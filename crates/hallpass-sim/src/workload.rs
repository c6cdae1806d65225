//! Executes plans through the public API, and reports the observed events to the checker.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::{BoxFuture, join, join_all};
use hallpass::{Error, Guard, Held, Locks, Mode, Request};

use crate::check;
use crate::history::SharedHistory;
use crate::plan::{Plan, ReleaseMethod, Wait};
use crate::process::Process;
use crate::simulation::sleep;

/// One task of a simulated process, which runs its plans in sequence.
pub struct Task {
    pub locks: Locks,
    pub process: Arc<Process>,
    pub history: SharedHistory,
}

#[derive(Clone, Copy)]
struct Parent<'a> {
    id: usize,
    /// The parent's hold, or `None` if the enclosing `with` nests the request implicitly.
    explicit_hold: Option<&'a Held>,
}

/// Marks a request's record as ended on drop, so that cancellation is recorded too.
struct RecordGuard<'a>(&'a SharedHistory, usize);

impl RecordGuard<'_> {
    fn end(&self) {
        let mut history = self.0.lock();
        let (now, id) = (history.now(), self.1);
        let held = history.requests[id].held.take();
        if history.requests[id].end_time.is_none() {
            history.requests[id].end_time = Some(now);
            history.trace(|| format!("r{id} ends"));
        }
        drop(history);
        drop(held);
    }
}

impl Drop for RecordGuard<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl Task {
    pub async fn run(self, plans: Vec<Plan>) {
        for plan in &plans {
            self.run_plan(plan, None).await;
        }
    }

    fn run_plan<'a>(&'a self, plan: &'a Plan, parent: Option<Parent<'a>>) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            sleep(plan.start_delay).await;
            let mut request = pin!(self.run_request(plan, parent));
            let mut poll_count = 0;
            std::future::poll_fn(|cx| {
                poll_count += 1;
                if plan.cancel_at_poll == Some(poll_count - 1) {
                    self.history.lock().coverage.increment("cancellation");
                    return Poll::Ready(());
                }
                request.as_mut().poll(cx)
            })
            .await;
        })
    }

    async fn run_request(&self, plan: &Plan, parent: Option<Parent<'_>>) {
        let (process_index, parent_id) = (self.process.index, parent.map(|it| it.id));
        let id = self
            .history
            .lock()
            .record_request(plan, process_index, parent_id);
        let record_guard = RecordGuard(&self.history, id);
        let network_partition_id = self.process.get_network_partition_id();
        let request = self.build_request(plan, parent);
        let work = async |held: Held| {
            let _work_record_guard = RecordGuard(&self.history, id);
            check::check_grant(&mut self.history.lock(), id, &held);
            self.run_work(plan, id, None).await;
        };
        let outcome = match (plan.release_method, plan.wait) {
            (ReleaseMethod::Scoped, Wait::Try) => request.try_with(work).await,
            (ReleaseMethod::Scoped, _) => request.with(work).await.map(Some),
            (_, wait) => {
                let guard = match wait {
                    Wait::Try => request.try_acquire().await,
                    _ => request.await.map(Some),
                };
                match guard {
                    Ok(Some(guard)) => self.hold_guard(plan, &record_guard, guard).await.map(Some),
                    other => other.map(|_| None),
                }
            }
        };
        let was_unreachable = network_partition_id.is_some()
            && network_partition_id == self.process.get_network_partition_id();
        check::check_outcome(&mut self.history.lock(), id, &outcome, was_unreachable);
    }

    fn build_request(&self, plan: &Plan, parent: Option<Parent<'_>>) -> Request {
        let requested_locks = plan.requested_locks.iter().copied();
        let mut request = match parent.and_then(|parent| parent.explicit_hold) {
            Some(held) => held.request(requested_locks),
            None => self.locks.request(requested_locks),
        };
        if let Some(lease) = plan.fixed_lease {
            request = request.fixed_lease(lease);
        }
        match plan.wait {
            Wait::For(timeout) => request.wait(timeout),
            _ => request.wait_forever(),
        }
    }

    async fn hold_guard(
        &self,
        plan: &Plan,
        record_guard: &RecordGuard<'_>,
        mut guard: Guard,
    ) -> Result<(), Error> {
        let (id, held) = (record_guard.1, guard.held().clone());
        check::check_grant(&mut self.history.lock(), id, &held);
        if plan.downgrades {
            sleep(plan.work_duration).await;
            if guard.downgrade().is_ok() {
                let mut history = self.history.lock();
                history.trace(|| format!("r{id} downgrades"));
                history.coverage.increment("downgrade");
                let modes = history.requests[id].requested_locks.values_mut();
                modes
                    .filter(|it| **it == Mode::Exclusive)
                    .for_each(|it| *it = Mode::Shared);
            }
        }
        let work = self.run_work(plan, id, Some(&held));
        if plan.release_method == ReleaseMethod::ReleasedEarly {
            let release = async {
                sleep(plan.work_duration).await;
                record_guard.end();
                guard.release().await
            };
            return join(work, release).await.1;
        }
        work.await;
        record_guard.end();
        match plan.release_method {
            ReleaseMethod::Released => guard.release().await,
            _ => Ok(()),
        }
    }

    async fn run_work(&self, plan: &Plan, id: usize, explicit_hold: Option<&Held>) {
        let parent = Some(Parent { id, explicit_hold });
        for round in &plan.child_rounds {
            join_all(round.iter().map(|child| self.run_plan(child, parent))).await;
        }
        sleep(plan.work_duration).await;
        if explicit_hold.is_none() {
            check::check_not_superseded(&mut self.history.lock(), id);
        }
    }
}
