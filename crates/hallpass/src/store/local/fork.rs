//! Keeps the local store usable in a forked child, and keeps the child from holding its parent's
//! file locks.
//!
//! A child inherits two kinds of state:
//!
//! - Process-wide mutexes: the registry of data files, and heed's registry of environments. If
//!   another thread held one at the fork, the child could never take it. They are taken only under
//!   a [`ForkGuard`], for which `fork` waits.
//! - Open file descriptions, with their `flock`. If the parent were killed in a transaction, a
//!   child's copy would keep the write lock forever. The child detaches each [`LockFile`].
#![allow(unsafe_code, reason = "the standard library has no fork handlers")]

use std::fs::File;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

/// A flag and not a mutex, because one fork handler sets it and another clears it.
static IS_GUARDED: AtomicBool = AtomicBool::new(false);
static LOCK_DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
const RETRY_INTERVAL: Duration = Duration::from_micros(50);

/// Delays `fork` in other threads until it is dropped. It is not reentrant.
pub(super) struct ForkGuard(());

impl ForkGuard {
    pub fn acquire() -> Self {
        static REGISTRATION: Once = Once::new();
        // SAFETY: the child's handler allocates nothing, locks only a mutex that the flag keeps
        // free, and makes only async-signal-safe system calls.
        REGISTRATION.call_once(|| unsafe {
            libc::pthread_atfork(Some(set_flag), Some(clear_flag), Some(detach_lock_files));
        });
        set_flag();
        Self(())
    }

    fn lock_descriptors(&self) -> MutexGuard<'_, Vec<RawFd>> {
        LOCK_DESCRIPTORS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        clear_flag();
    }
}

extern "C" fn set_flag() {
    while IS_GUARDED.swap(true, Acquire) {
        std::thread::sleep(RETRY_INTERVAL);
    }
}

extern "C" fn clear_flag() {
    IS_GUARDED.store(false, Release);
}

/// Replaces each registered descriptor with one on which `flock` fails. The numbers stay allocated,
/// so that dropping an inherited `LockFile` cannot close an unrelated file.
extern "C" fn detach_lock_files() {
    // `set_flag` ran before the fork.
    let guard = ForkGuard(());
    // SAFETY: the path is NUL-terminated, and each descriptor is owned by a live `LockFile`.
    unsafe {
        let placeholder = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
        if placeholder != -1 {
            for &descriptor in guard.lock_descriptors().iter() {
                libc::dup3(placeholder, descriptor, libc::O_CLOEXEC);
            }
            libc::close(placeholder);
        }
    }
}

/// An open file whose locks a forked child does not share.
pub(super) struct LockFile(File);

impl LockFile {
    pub fn open(open_file: impl FnOnce() -> std::io::Result<File>) -> std::io::Result<Self> {
        let guard = ForkGuard::acquire();
        let file = open_file()?;
        guard.lock_descriptors().push(file.as_raw_fd());
        Ok(Self(file))
    }
}

impl Deref for LockFile {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        let guard = ForkGuard::acquire();
        guard
            .lock_descriptors()
            .retain(|descriptor| *descriptor != self.0.as_raw_fd());
    }
}
