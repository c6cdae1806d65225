//! `hallpass::blocking`, on threads with and without a runtime.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;

use hallpass::blocking::{Builder, Guard, Locks};
use hallpass::{Error, Loss, Outcome};

use crate::TestContext;
use crate::support::{LEASE, SHORT_DELAY, TEST_TIMEOUT, WorkerRole, assert_config_error};

fn connect(builder: &hallpass::Builder) -> Locks {
    Builder::from(builder.clone()).connect().unwrap()
}

fn run_on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Runs `scenario` with two clients, on a thread that has no runtime.
fn with_no_runtime(context: &TestContext, scenario: impl FnOnce(Locks, Locks) + Send) {
    let builder = context.builder();
    run_on_new_thread(|| scenario(connect(&builder), connect(&builder)));
}

fn is_busy(locks: &Locks, name: &str) -> bool {
    locks.lock(name).try_with(drop).unwrap().is_none()
}

pub(crate) async fn threads_of_several_clients_lose_no_update(context: &TestContext) {
    with_no_runtime(context, |locks, other_client| {
        let (count, last_token) = (AtomicU64::new(0), AtomicU64::new(0));
        let increment = |locks: &Locks| {
            locks.lock("a").with(|held| {
                assert!(last_token.swap(held.token(), SeqCst) < held.token());
                let before = count.load(SeqCst);
                thread::yield_now();
                count.store(before + 1, SeqCst);
            })
        };
        thread::scope(|scope| {
            for locks in [&locks, &other_client].repeat(3) {
                scope.spawn(|| (0..50).for_each(|_| increment(locks).unwrap()));
            }
        });
        assert_eq!(count.into_inner(), 300);
    });
}

pub(crate) async fn a_timeout_reports_the_holder_and_a_panic_releases_the_lock(
    context: &TestContext,
) {
    with_no_runtime(context, |locks, other_client| {
        let request = locks.lock("a").and_read("b").and_permit("c", 1);
        let guard = request.label("invoices").acquire().unwrap();
        assert_matches!(
            other_client.lock("a").wait(SHORT_DELAY).with(|_| unreachable!()),
            Err::<(), _>(Error::Timeout(timeout)) if timeout.to_string().contains("invoices")
        );
        assert_matches!(other_client.read("b").try_with(|_| 7), Ok(Some(7)));
        assert_matches!(other_client.permit("c", 1).try_acquire(), Ok(None));
        assert_eq!(
            Some(other_client.holders("c").unwrap()[0].token),
            guard.token_for("c")
        );
        run_on_new_thread(|| guard.release().unwrap());
        assert!(!is_busy(&other_client, "a"));

        let fail = || locks.lock("a").with(|_| panic!("the work fails"));
        assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());
        let _guard = other_client.lock("a").wait(TEST_TIMEOUT).acquire().unwrap();
        assert!(is_busy(&locks, "a"), "the scope ends with the panic");
    });
}

pub(crate) async fn nesting_follows_the_thread_or_the_guard(context: &TestContext) {
    with_no_runtime(context, |locks, other_client| {
        let nested = locks.lock("a").with(|held| {
            let inner = locks.lock("b").with(|_| is_busy(&locks, "a"));
            assert_matches!(inner, Ok(false));
            assert!(is_busy(&other_client, "a"));
            assert!(run_on_new_thread(|| is_busy(&locks, "a")));
            run_on_new_thread(|| held.lock("a").try_with(|_| 7).unwrap())
        });
        assert_matches!(nested, Ok(Some(7)));

        let mut guard = locks.lock("a").acquire().unwrap();
        assert!(
            is_busy(&locks, "a"),
            "a guard does not create a nesting scope"
        );
        assert_matches!(guard.lock("a").try_with(|_| 7), Ok(Some(7)));
        guard.downgrade().unwrap();
        other_client.read("a").with(drop).unwrap();
        let writer = guard.upgrade().acquire().unwrap();
        assert_matches!(other_client.read("a").try_acquire(), Ok(None));
        writer.release().unwrap();
    });
}

pub(crate) async fn a_deadlock_reports_the_call_sites(context: &TestContext) {
    with_no_runtime(context, |locks, other_client| {
        let both_hold = Barrier::new(2);
        let in_a_scope = || {
            let inner = locks.lock("a").with(|_| {
                both_hold.wait();
                (line!(), locks.lock("b").with(drop))
            });
            inner.unwrap()
        };
        let through_a_guard = || {
            let guard = other_client.lock("b").acquire().unwrap();
            both_hold.wait();
            (line!(), guard.lock("a").with(drop))
        };
        let (first, second) = thread::scope(|scope| {
            let first = scope.spawn(in_a_scope);
            let second = through_a_guard();
            (first.join().unwrap(), second)
        });
        let deadlock = match (first.1, second.1) {
            (Err(Error::Deadlock(it)), Ok(())) | (Ok(()), Err(Error::Deadlock(it))) => it,
            other => panic!("exactly one should fail, got {other:?}"),
        };
        assert_eq!(deadlock.edges.len(), 2);
        for line in [first.0, second.0] {
            let site = format!("{}:{line}:", file!());
            let mut edges = deadlock.edges.iter();
            assert!(edges.any(|it| it.waiter_site.contains(&site)), "{deadlock}");
        }
    });
}

pub(crate) async fn work_that_outlasts_its_lock_is_never_ok(context: &TestContext) {
    with_no_runtime(context, |locks, other_client| {
        let request = |name| locks.lock(name).fixed_lease(LEASE / 2);
        // This closure never checks its lock, and runs until another client has acquired it.
        let outlast = |name| other_client.lock(name).with(|_| 7).unwrap();
        let loss = Loss::FixedLeaseEnded;
        thread::scope(|scope| {
            scope.spawn(|| {
                let result = request("a").with(|_| outlast("a"));
                assert_matches!(result, Err(Error::Lost(it)) if it == loss);
            });
            scope.spawn(|| {
                let result = request("b").try_with(|_| outlast("b"));
                assert_matches!(result, Err(Error::Lost(it)) if it == loss);
            });
            scope.spawn(|| assert_eq!(request("c").acquire().unwrap().lost(), loss));
            let outcome = request("d").with_outcome(|_| outlast("d")).unwrap();
            let output = Some(7);
            assert_eq!(outcome, Outcome::Lost { loss, output });
        });
    });
}

pub(crate) async fn closing_wakes_waiters_and_holders(context: &TestContext) {
    with_no_runtime(context, |locks, other_client| {
        let guard = locks.lock("a").acquire().unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| locks.lock("a").wait_forever().acquire());
            assert_eq!(guard.lost_within(SHORT_DELAY), None);
            let holder = scope.spawn(move || guard.lost_within(TEST_TIMEOUT));
            locks.close().unwrap();
            assert_matches!(waiter.join().unwrap(), Err(Error::Closed));
            assert_eq!(holder.join().unwrap(), Some(Loss::Closed));
        });
        assert!(!is_busy(&other_client, "a"));
    });
}

pub(crate) async fn calls_work_inside_a_runtime(context: &TestContext) {
    let builder = context.builder();
    let task = async move {
        while tokio::task::coop::has_budget_remaining() {
            tokio::task::coop::consume_budget().await;
        }
        let locks = connect(&builder);
        let guard = locks.lock("a").acquire().unwrap();
        let timed_out = locks.lock("a").wait(SHORT_DELAY).acquire();
        assert_matches!(timed_out, Err(Error::Timeout(_)));
        assert_eq!(guard.lost_within(SHORT_DELAY), None);
        drop(guard);
        assert_matches!(locks.lock("a").with(|_| is_busy(&locks, "a")), Ok(false));
    };
    run_on_new_thread(|| {
        // This runtime has no timer driver, no I/O driver and no worker threads.
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let runtime = runtime.unwrap();
        runtime.block_on(runtime.spawn(task)).unwrap();
    });
}

pub(crate) async fn a_guard_in_a_thread_local_is_released(context: &TestContext) {
    struct NestedOnDrop(Guard, mpsc::Sender<Result<(), Error>>);
    impl Drop for NestedOnDrop {
        fn drop(&mut self) {
            _ = self.1.send(self.0.lock("b").with(drop));
        }
    }
    thread_local!(static GUARD_SLOT: Cell<Option<NestedOnDrop>> = const { Cell::new(None) });

    let (sender, receiver) = mpsc::channel();
    let builder = context.builder();
    let other_client = connect(&builder);
    // `GUARD_SLOT` is initialized before tokio's thread-locals, so it is dropped after them.
    let create_value = || NestedOnDrop(connect(&builder).lock("a").acquire().unwrap(), sender);
    run_on_new_thread(|| GUARD_SLOT.with(|it| it.set(Some(create_value()))));
    assert_config_error(receiver.recv().unwrap(), &["destructor"]);
    assert!(!is_busy(&other_client, "a"));
}

pub(crate) async fn a_short_program_leaks_no_lock(context: &TestContext) {
    let builder = context.builder();
    let other_client = connect(&builder);
    for _ in 0..5 {
        let mut program = context.start_worker(WorkerRole::ShortProgram);
        let exit_status = program.process.child().wait().unwrap();
        assert_eq!(
            exit_status.code(),
            Some(WorkerRole::SHORT_PROGRAM_EXIT_CODE)
        );
        assert!(!is_busy(&other_client, "a"));
    }
}
