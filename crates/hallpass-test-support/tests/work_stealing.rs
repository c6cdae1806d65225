//! Schedulers that run unrelated work on a thread that is inside `with`.

use std::assert_matches;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use hallpass::Error;
use hallpass::blocking::Locks;
use hallpass_test_support::{TEST_TIMEOUT, wait_until};
use rayon::prelude::*;

fn connect(namespace: &str) -> Locks {
    Locks::connect(format!("memory:?namespace={namespace}")).unwrap()
}

fn run_on_pool<T: Send>(thread_count: usize, work: impl FnOnce() -> T + Send) -> T {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(thread_count);
    builder.build().unwrap().install(work)
}

/// On a pool of one thread, runs `job` through the scheduler, on top of the caller's stack.
fn run_as_job<T: Send>(job: impl FnOnce() -> T + Send) -> T {
    let mut output = None;
    rayon::scope(|scope| scope.spawn(|_| output = Some(job())));
    output.unwrap()
}

#[track_caller]
fn assert_reentry_rejected(result: Result<(), Error>) {
    let message = result.expect_err("an unrelated job re-entered").to_string();
    assert!(message.contains("work stealing"), "{message}");
}

#[test]
fn rayon_jobs_lose_no_update() {
    let (locks, count) = (connect("updates"), AtomicU64::new(0));
    let increment = |_| {
        locks.lock("a").with(|_| {
            let before = count.load(SeqCst);
            (0..64)
                .into_par_iter()
                .for_each(|_| std::thread::yield_now());
            rayon::yield_now();
            count.store(before + 1, SeqCst);
        })
    };
    let results: Vec<_> = run_on_pool(4, || (0..200).into_par_iter().map(increment).collect());
    let (successes, failures): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!(count.into_inner(), successes.len() as u64);
    failures.into_iter().for_each(assert_reentry_rejected);
}

#[test]
fn an_unrelated_job_cannot_reenter_directly_or_through_its_own_hold() {
    let locks = connect("unrelated");
    let work = |_| {
        run_as_job(|| {
            assert_reentry_rejected(locks.lock("a").with(drop));
            assert_reentry_rejected(locks.read("a").with(drop));
            assert_reentry_rejected(locks.lock("shared").with(drop));
            let reader = locks.read("shared").acquire().unwrap();
            assert_reentry_rejected(reader.upgrade().with(drop));
            let own_work = locks.lock("b").with(|held| {
                assert_reentry_rejected(held.lock("a").with(drop));
                locks.lock("b").with(drop).unwrap();
            });
            own_work.unwrap();
        })
    };
    run_on_pool(1, || locks.lock("a").and_read("shared").with(work)).unwrap();
}

#[test]
fn a_waiter_that_suspends_the_work_of_the_holder_fails() {
    let locks = connect("suspended");
    let is_stolen = AtomicBool::new(false);
    // The second closure runs on the other thread, and its job waits for the lock above it.
    let work = |_| {
        rayon::join(
            || wait_until("the job is stolen", || is_stolen.load(SeqCst)),
            || {
                run_as_job(|| {
                    is_stolen.store(true, SeqCst);
                    let request = |_| locks.lock("a").wait(TEST_TIMEOUT).with(drop);
                    (0..3).map(request).collect::<Vec<_>>()
                })
            },
        )
    };
    let ((), results) = run_on_pool(2, || locks.lock("a").with(work)).unwrap();
    results.into_iter().for_each(assert_reentry_rejected);
}

#[test]
fn a_job_waits_for_a_holder_whose_work_is_sequential() {
    let locks = connect("sequential");
    let (is_held, is_job_running) = (AtomicBool::new(false), AtomicBool::new(false));
    let hold = || {
        locks.lock("a").with(|_| {
            is_held.store(true, SeqCst);
            wait_until("the job is running", || is_job_running.load(SeqCst));
            // The job's request must not fail during this time.
            std::thread::sleep(Duration::from_secs(1));
        })
    };
    let wait = || {
        wait_until("the lock is held", || is_held.load(SeqCst));
        run_as_job(|| {
            is_job_running.store(true, SeqCst);
            locks.lock("a").with(drop)
        })
    };
    assert_matches!(run_on_pool(2, || rayon::join(hold, wait)), (Ok(()), Ok(())));
}

#[test]
fn ordinary_and_explicit_reentry_work_on_a_rayon_thread() {
    let locks = connect("ordinary");
    let reenter = || locks.lock("a").with(|_| 7);
    let work = || {
        locks.lock("a").with(|held| {
            assert_matches!(reenter(), Ok(7));
            let explicit = run_as_job(|| held.lock("a").with(|_| reenter()));
            assert_matches!(explicit, Ok(Ok(7)));
            assert_matches!(reenter(), Ok(7));
        })
    };
    run_on_pool(1, work).unwrap();
}

#[test]
fn a_task_of_a_runtime_inside_blocking_with_cannot_reenter() {
    let locks = connect("runtime");
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let task_locks = locks.clone();
    let task = runtime.spawn(async move { task_locks.lock("a").with(drop) });
    let work = locks.lock("a").with(|_| {
        assert_reentry_rejected(runtime.block_on(task).unwrap());
        runtime.block_on(async { locks.lock("a").with(drop) })
    });
    assert_matches!(work, Ok(Ok(())));
}

#[test]
fn an_unrelated_job_cannot_reenter_async_with() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let locks = runtime
        .block_on(hallpass::Locks::connect("memory:"))
        .unwrap();
    let work = locks.lock("a").with(async |_| {
        let reenter = || locks.lock("a").with(async |_| ());
        let job = || futures_util::FutureExt::now_or_never(reenter());
        assert_reentry_rejected(run_as_job(job).expect("a re-entry needs no store call"));
        reenter().await
    });
    assert_matches!(run_on_pool(1, || runtime.block_on(work)), Ok(Ok(())));
}
