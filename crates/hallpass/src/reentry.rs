//! Rejects re-entry by unrelated work that a scheduler runs on a thread that is inside `with`.
//!
//! Such work sees the thread's scope, so it would share the lock with the suspended holder. It cannot
//! wait for the lock either, because the holder resumes only after it returns. Nor can a job on
//! another thread wait, if it has suspended a part of the holder's parallel work.

use std::backtrace::Backtrace;
use std::cell::{Cell, RefCell};
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use hallpass_core::{Invalid, LockSet, Mode, Name, RequestId};
use smallvec::SmallVec;
use tokio::sync::mpsc;
use tokio::task;

use crate::Held;
use crate::driver::{Handle, TIMER_THREAD};

/// How long a request waits on a rayon thread before it checks whether it blocks the holder.
const STALL_CHECK_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
struct ScopeFrame {
    client_address: usize,
    request_id: RequestId,
    task_id: Option<task::Id>,
}

thread_local! {
    /// One entry for each call of [`run_scope_frame`] on this thread's stack, the outermost first.
    static FRAMES: RefCell<SmallVec<ScopeFrame, 4>> = const { RefCell::new(SmallVec::new()) };
    /// The scope for which a request on this thread last failed with `Invalid::BlockedWorker`.
    static STALLED_HOLDER: Cell<Option<RequestId>> = const { Cell::new(None) };
}

struct FrameGuard;

impl Drop for FrameGuard {
    fn drop(&mut self) {
        let _ = FRAMES.try_with(|frames| frames.borrow_mut().pop());
    }
}

/// Calls `work`, which is the work under `held` or one poll of it.
#[inline(never)]
pub(crate) fn run_scope_frame<T>(held: &Held, work: impl FnOnce() -> T) -> T {
    let frame = ScopeFrame {
        client_address: Arc::as_ptr(&held.client).addr(),
        request_id: held.id,
        task_id: task::try_id(),
    };
    let _ = FRAMES.try_with(|frames| frames.borrow_mut().push(frame));
    // The guard also rules out a tail call, which would remove this frame.
    let _guard = black_box(FrameGuard);
    work()
}

/// Fails if a request for `locks` that is nested in `parent` would re-enter a scope that another
/// task or rayon job has suspended. `explicit_parent` is the hold that the caller named, if any.
pub(crate) fn check_reentry(
    parent: &Held,
    explicit_parent: Option<RequestId>,
    locks: &[(Name, Mode)],
) -> Result<(), Invalid> {
    let task_id = task::try_id();
    let is_rayon_thread = is_rayon_thread();
    let frames = FRAMES.try_with(|frames| {
        let frames = frames.borrow();
        let is_other_task = frames.first()?.task_id != task_id;
        (is_rayon_thread || is_other_task).then(|| frames.clone())
    });
    let Ok(Some(frames)) = frames else {
        return Ok(());
    };
    let client_address = Arc::as_ptr(&parent.client).addr();
    // The outermost scope that is re-entered implicitly, with the name.
    let reentered = parent.client.read_core(|client| {
        let find_scope = |(name, mode): &(Name, Mode)| {
            let holder = client.find_conflicting_ancestor(parent.id, name, *mode)?;
            let index = frames.iter().position(|it| {
                it.client_address == client_address && client.is_within(it.request_id, holder)
            })?;
            let is_explicit = explicit_parent.is_some_and(|explicit_parent| {
                client.is_within(explicit_parent, holder)
                    && client.is_within(frames[index].request_id, explicit_parent)
            });
            (!is_explicit).then(|| (index, name.clone()))
        };
        locks.iter().filter_map(find_scope).min()
    });
    match reentered {
        Some((index, name))
            if frames[index].task_id != task_id
                || is_rayon_thread && !is_same_job(frames.len() - index) =>
        {
            Err(Invalid::UnrelatedReentry { name })
        }
        _ => Ok(()),
    }
}

pub(crate) fn is_rayon_thread() -> bool {
    rayon_core::current_thread_index().is_some()
}

/// Awaits `grant` on a rayon thread, and fails if the wait may keep the holder from finishing.
pub(crate) async fn wait_on_worker<T>(
    client: &Arc<Handle>,
    request_id: RequestId,
    locks: &LockSet,
    grant: impl Future<Output = T>,
) -> Result<T, Invalid> {
    tokio::select! {
        biased;
        output = grant => Ok(output),
        Some(name) = find_stalled_holder(client, request_id, locks) => {
            Err(Invalid::BlockedWorker { name })
        }
    }
}

/// Returns a name of `locks` whose holder waits in this pool's scheduler, provided that this job
/// has suspended another, which may be the one that the holder waits for.
async fn find_stalled_holder(
    client: &Arc<Handle>,
    request_id: RequestId,
    locks: &LockSet,
) -> Option<Name> {
    // A stolen job can have many items. A delay for each would stall the holder for their sum.
    let is_still_stalled = STALLED_HOLDER
        .get()
        .is_some_and(|holder| client.read_core(|core| core.contains(holder)));
    if !is_still_stalled {
        // A rayon thread may have no runtime of its own.
        let delay = {
            let _runtime = TIMER_THREAD.get_or_start().ok()?.enter();
            tokio::time::sleep(STALL_CHECK_DELAY)
        };
        delay.await;
    }
    // Without symbols the stack shows no job, and a suspended one cannot be ruled out.
    if !is_rayon_thread() || count_scopes_above_jobs(&capture_backtrace()).len() == 1 {
        return None;
    }
    // Each thread runs a broadcast when it next enters the scheduler, and reports its scopes.
    let (sender, mut receiver) = mpsc::unbounded_channel();
    rayon_core::spawn_broadcast(move |_| {
        let _ = FRAMES.try_with(|frames| sender.send(frames.borrow().clone()));
    });
    let client_address = Arc::as_ptr(client).addr();
    loop {
        let frames = receiver.recv().await?;
        let mut frames = frames.iter().rev();
        let Some(scope) = frames.find(|it| it.client_address == client_address) else {
            continue;
        };
        let conflict = client.read_core(|core| {
            locks.as_slice().iter().find(|(name, mode)| {
                let holder = core.find_conflicting_ancestor(scope.request_id, name, *mode);
                // A request that is nested in the holder does not wait for it.
                holder.is_some_and(|holder| !core.is_within(request_id, holder))
            })
        });
        if let Some((name, _)) = conflict {
            STALLED_HOLDER.set(Some(scope.request_id));
            return Some(name.clone());
        }
    }
}

fn capture_backtrace() -> String {
    Backtrace::force_capture().to_string()
}

/// Whether the stack shows `scope_count` scope frames above the innermost rayon job. rayon does not
/// identify the running job, so only the stack can tell. Without symbols, the result is false.
fn is_same_job(scope_count: usize) -> bool {
    let scope_counts = count_scopes_above_jobs(&capture_backtrace());
    scope_counts
        .first()
        .is_some_and(|count| *count >= scope_count)
}

/// Counts the frames of [`run_scope_frame`] above each frame of rayon's `Job::execute`, which is
/// called explicit_parent a function pointer and so is never inlined away. A symbol is a full path, or with
/// `debug = "line-tables-only"` a bare name whose source file is on the next line.
fn count_scopes_above_jobs(backtrace: &str) -> Vec<usize> {
    let mut scope_counts = Vec::new();
    let mut scope_count = 0;
    let mut lines = backtrace.lines().peekable();
    while let Some(line) = lines.next() {
        let Some((_, symbol)) = line.split_once(": ") else {
            continue;
        };
        let is_in_job_module = lines.peek().is_some_and(|it| it.contains("job.rs:"));
        if symbol.contains("rayon_core::job::Job>::execute")
            || symbol.starts_with("execute<") && is_in_job_module
        {
            scope_counts.push(scope_count);
        }
        let name = symbol.trim_start_matches("hallpass::reentry::");
        scope_count += usize::from(name.starts_with("run_scope_frame"));
    }
    scope_counts
}

#[cfg(test)]
mod tests {
    use super::count_scopes_above_jobs;

    #[test]
    fn scopes_are_counted_in_each_symbol_format() {
        let full_paths = "0: hallpass::reentry::run_scope_frame::<()>
            1: core::mem::drop::<hallpass::reentry::run_scope_frame<()>::{closure#0}>
            2: <rayon_core::job::HeapJob<F> as rayon_core::job::Job>::execute
            3: hallpass::reentry::run_scope_frame::<()>";
        let bare_names = "0: execute<()>
                at ./src/main.rs:1:1
            1: run_scope_frame<()>
            2: execute<F>
                at rayon-core-1.13.0/src/job.rs:120:32
            3: run_scope_frame<()>";
        assert_eq!(count_scopes_above_jobs(full_paths), [1]);
        assert_eq!(count_scopes_above_jobs(bare_names), [1]);
        assert!(count_scopes_above_jobs("0: <unknown>\n1: <unknown>").is_empty());
    }
}
