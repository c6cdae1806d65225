//! Distinguishes the first use of a namespace from the deletion of its files under a live client.
//!
//! A client with a lease takes a shared byte-range lock on one offset of the store's directory and
//! of each ancestor. The kernel keeps the lock until the process exits, and a deletion leaves some
//! ancestors in place. The offset is a hash of the relative path to the namespace, followed by the
//! client's `max_lease` in milliseconds.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use hallpass_core::limits::MAX_LEASE;

use super::directory::{Directory, io_error};
use super::sys;
use crate::store::StoreError;

const HASH_COUNT: u64 = 1 << 40;
const OFFSETS_PER_HASH: u64 = 1 << 22;
const _: () = assert!(MAX_LEASE.as_millis() + 1 < OFFSETS_PER_HASH as u128);

/// Shows, until it is dropped, that a client may hold locks.
pub(super) struct LivenessLock {
    _locked_files: Vec<File>,
}

impl LivenessLock {
    pub fn acquire(directory: &Directory, max_lease: Duration) -> Result<Self, StoreError> {
        let locked = visit_ancestors(directory, |ancestor, base_offset| {
            let offset = base_offset + to_millis(max_lease);
            sys::lock_range(&ancestor, offset..offset + 1)?;
            Ok(Some(ancestor))
        })?;
        Ok(Self {
            _locked_files: locked,
        })
    }
}

/// Whether any client, in this process or another, holds a liveness lock.
pub(super) fn is_held(directory: &Directory) -> Result<bool, StoreError> {
    Ok(find_max_lease(directory, 0)?.is_some())
}

/// The `max_lease` of a live client, if it is above `max_lease`.
pub(super) fn find_longer_max_lease(
    directory: &Directory,
    max_lease: Duration,
) -> Result<Option<Duration>, StoreError> {
    find_max_lease(directory, to_millis(max_lease) + 1)
}

fn find_max_lease(directory: &Directory, min_millis: u64) -> Result<Option<Duration>, StoreError> {
    let mut max_leases = visit_ancestors(directory, |ancestor, base_offset| {
        let offset = sys::find_range_lock(
            &ancestor,
            base_offset + min_millis..base_offset + OFFSETS_PER_HASH,
        )?;
        Ok(offset.map(|offset| Duration::from_millis(offset.saturating_sub(base_offset))))
    })?;
    Ok(max_leases.pop())
}

/// Visits the store's directory and each ancestor, with the namespace's first offset in it.
fn visit_ancestors<T>(
    directory: &Directory,
    visit: impl Fn(File, u64) -> io::Result<Option<T>>,
) -> Result<Vec<T>, StoreError> {
    let mut paths = vec![&directory.canonical, &directory.configured];
    paths.dedup();
    let mut results = Vec::new();
    for path in paths {
        let mut hash = fnv::FnvHasher::default();
        hash.write(directory.namespace.as_bytes());
        for ancestor in path.ancestors() {
            let base_offset = hash.finish() % HASH_COUNT * OFFSETS_PER_HASH;
            match File::open(ancestor).and_then(|ancestor| visit(ancestor, base_offset)) {
                Ok(result) => results.extend(result),
                Err(e) if matches!(e.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => {
                }
                Err(error) => return Err(io_error(ancestor, error)),
            }
            hash.write(b"/");
            hash.write(ancestor.file_name().unwrap_or_default().as_bytes());
        }
    }
    Ok(results)
}

fn to_millis(max_lease: Duration) -> u64 {
    max_lease.min(MAX_LEASE).as_nanos().div_ceil(1_000_000) as u64
}
