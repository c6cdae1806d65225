//! The system calls that have no safe wrapper.
#![allow(unsafe_code, reason = "each block says why it is sound")]

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use heed::{CommitOrAbort, Env, EnvFlags, EnvOpenOptions};

use super::directory::FileIdentity;
use super::fork::ForkGuard;
use super::records::LmdbDatabase;

/// The largest data file. It takes address space, not memory.
pub(super) const MAP_BYTES: u64 = 4 << 30;

/// Takes a shared lock on `range` until `file` is closed. It belongs to the open file description,
/// and blocks nobody, because no client takes an exclusive range lock.
pub(super) fn lock_range(file: &File, range: Range<u64>) -> io::Result<()> {
    range_lock(file, libc::F_OFD_SETLK, libc::F_RDLCK as _, range).map(drop)
}

/// The start of a lock that overlaps `range` and belongs to another open file description.
pub(super) fn find_range_lock(file: &File, range: Range<u64>) -> io::Result<Option<u64>> {
    let found = range_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK as _, range)?;
    Ok((found.l_type != libc::F_UNLCK as libc::c_short).then_some(found.l_start as u64))
}

fn range_lock(
    file: &File,
    command: libc::c_int,
    kind: libc::c_short,
    range: Range<u64>,
) -> io::Result<libc::flock> {
    let offset = |number: u64| {
        libc::off_t::try_from(number).map_err(|_| io::Error::other("it needs a 64-bit system"))
    };
    // SAFETY: `flock` holds only integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind;
    lock.l_start = offset(range.start)?;
    lock.l_len = offset(range.end - range.start)?;
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// An LMDB environment that is closed under a [`ForkGuard`], because heed then takes a global lock.
pub(super) struct MappedEnv(ManuallyDrop<Env>);

impl Deref for MappedEnv {
    type Target = Env;

    fn deref(&self) -> &Env {
        &self.0
    }
}

impl Drop for MappedEnv {
    fn drop(&mut self) {
        let _guard = ForkGuard::acquire();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// Maps a data file. The caller holds the file's `flock` now and whenever it uses the result,
/// unless no other client knows the path.
pub(super) fn map(path: &Path) -> heed::Result<(MappedEnv, LmdbDatabase)> {
    let mut options = EnvOpenOptions::new();
    options.map_size(MAP_BYTES as usize);
    // SAFETY: the `flock` replaces LMDB's own lock, which would block the thread. Unsynced
    // writes are complete in the page cache, and a file is never read after the boot that wrote it.
    let env = unsafe {
        let _guard = ForkGuard::acquire();
        options.flags(EnvFlags::NO_SUB_DIR | EnvFlags::NO_LOCK | EnvFlags::NO_SYNC);
        MappedEnv(ManuallyDrop::new(options.open(path)?))
    };
    let lmdb = env.create_databases_and_commit(env.write_txn()?, |opener, transaction| {
        let lmdb = opener.create_database(transaction, None);
        lmdb.map(CommitOrAbort::<_, ()>::Commit)
    })?;
    Ok((env, lmdb.unwrap_commit()))
}

/// Sets `FD_CLOEXEC` on every descriptor of `file`. LMDB opens one without it, and heed does not
/// expose its number.
pub(super) fn close_on_exec(file: FileIdentity) -> io::Result<()> {
    for entry in fs::read_dir("/dev/fd")?.flatten() {
        let number = entry.file_name().to_string_lossy().parse::<RawFd>();
        if let Ok(descriptor) = number
            // SAFETY: the command takes no pointer and changes nothing.
            && unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == 0
            && fs::metadata(entry.path()).is_ok_and(|found| FileIdentity::from_metadata(&found) == file)
        {
            // SAFETY: the command takes no pointer, and only this store opens the file.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

pub(super) fn make_pipe(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the pointer is to a string that ends in NUL and outlives the call.
    match unsafe { libc::mkfifo(path.as_ptr(), 0o600) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
