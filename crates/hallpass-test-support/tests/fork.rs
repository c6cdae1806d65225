//! Needs a process of its own, so that no other test's thread holds a mutex at the fork.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::sleep;
use std::time::Duration;

use hallpass::blocking::Locks;
use hallpass_test_support::RedisServer;

const LEASE: Duration = Duration::from_secs(3);

/// Runs `check` in a forked child, and asserts that it does not panic.
#[allow(unsafe_code, reason = "the standard library has no fork")]
fn run_in_child(check: impl FnOnce()) {
    // SAFETY: the child runs only `check`, and ends with `_exit`.
    let child_id = unsafe { libc::fork() };
    assert_ne!(child_id, -1);
    if child_id == 0 {
        // SAFETY: neither call takes a pointer. The alarm ends a child that hangs.
        unsafe {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(check)).is_err().into());
        }
    }
    let mut exit_status = -1;
    // SAFETY: the pointer is to a live integer.
    unsafe { libc::waitpid(child_id, &raw mut exit_status, 0) };
    assert_eq!(exit_status, 0);
}

#[test]
fn a_forked_child_renews_new_clients_and_releases_no_inherited_guard() {
    let server = RedisServer::start();
    let directory = tempfile::tempdir().unwrap();
    let local_url = format!("local:{}", directory.path().display());
    for url in [server.url(), local_url] {
        let connect = || Locks::builder(&url).max_lease(LEASE).connect().unwrap();
        let parent = connect();
        let mut parent_guard = Some(parent.lock("parent").acquire().unwrap());

        run_in_child(|| {
            let inherited_guard = parent_guard.take().unwrap();
            assert!(!inherited_guard.is_held());
            drop(inherited_guard);
            assert!(parent.lock("other").acquire().is_err());

            let child = connect();
            let guard = child.lock("child").acquire().unwrap();
            sleep(LEASE + LEASE / 4);
            assert!(guard.is_held());
            assert!(child.lock("parent").try_acquire().unwrap().is_none());
            guard.release().unwrap();
        });

        assert!(parent_guard.as_ref().unwrap().is_held());
        assert!(connect().lock("parent").try_acquire().unwrap().is_none());
    }
}
