//! Creates and locks a namespace's data file, and detects its replacement.
//!
//! The write lock is an `flock` on the data file itself, so no deletion can separate the two. A
//! file that cannot be trusted is deleted, so that every kind of data loss looks like a deletion.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::directory::{
    Directory, FileIdentity, build_open_options, invalid_file_error, io_error, kind,
};
use super::fork::{ForkGuard, LockFile};
use super::records::{FileOrigin, LmdbDatabase, LmdbTables, database_full_error, lmdb_error};
use super::sys::MappedEnv;
use super::{host, notifications, sys};
use crate::fork::ForkDepth;
use crate::store::{StoreError, StoreErrorKind};

/// The file's growth increment, and the minimum reserve for writes that add no ticket.
const GROWTH_BYTES: u64 = 256 << 10;
const MAX_RESERVE_BYTES: u64 = 32 << 20;
/// The size at which new tickets are rejected.
const FULL_BYTES: u64 = sys::MAP_BYTES / 8 * 7;
/// An upper bound on how far a file's modification time on disk lags behind its last write.
const WRITEBACK_LAG: Duration = Duration::from_secs(120);
/// How long a thread waits for another of its process before it yields.
const MUTEX_TIMEOUT: Duration = Duration::from_millis(1);
const LAST_OFFSET: u64 = i64::MAX as u64;

/// The space that a transaction may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SpacePolicy {
    /// It adds tickets, and must not use the reserve.
    KeepReserve,
    /// It may use the reserve.
    UseReserve,
}

/// This process's one handle on a path, because heed opens a path only once at a time.
///
/// Its methods return `None` when another thread or process has the write lock.
pub(super) struct DatabaseHandle {
    database: Mutex<Option<Database>>,
    /// The process that created the handle. A forked child must not use it.
    fork_depth: ForkDepth,
}

/// An open data file.
pub(super) struct Database {
    env: MappedEnv,
    lmdb: LmdbDatabase,
    /// Carries the write lock, and a shared lock on `0..last_commit` by which other clients detect
    /// a rollback.
    file: Arc<LockFile>,
    identity: FileIdentity,
    /// The length and the commit number never decrease, unless the file is overwritten.
    length: u64,
    last_commit: u64,
}

struct WriteLock(Arc<LockFile>);

impl DatabaseHandle {
    pub fn get_or_create(path: PathBuf) -> Arc<Self> {
        type Registry = BTreeMap<PathBuf, (ForkDepth, Weak<DatabaseHandle>)>;
        static REGISTRY: Mutex<Registry> = Mutex::new(BTreeMap::new());
        let fork_depth = ForkDepth::current();
        let _guard = ForkGuard::acquire();
        let mut registry = REGISTRY.lock();
        registry.retain(|_, (fork_depth, handle)| {
            !fork_depth.is_inherited() && handle.strong_count() > 0
        });
        if let Some(handle) = registry.get(&path).and_then(|(_, handle)| handle.upgrade()) {
            return handle;
        }
        let database = Mutex::default();
        let handle = Arc::new(Self {
            database,
            fork_depth,
        });
        registry.insert(path, (fork_depth, Arc::downgrade(&handle)));
        handle
    }

    /// Fails in a forked child, which must get a handle of its own from [`Self::get_or_create`].
    fn try_lock(&self) -> Result<Option<MutexGuard<'_, Option<Database>>>, StoreError> {
        if self.fork_depth.is_inherited() {
            return Err(StoreError::epoch_ended());
        }
        Ok(self.database.try_lock_for(MUTEX_TIMEOUT))
    }

    /// Opens the file at the path unless it is already open, and deletes stale files.
    pub fn attach(&self, directory: &Directory) -> Result<Option<()>, StoreError> {
        let Some(mut open) = self.try_lock()? else {
            return Ok(None);
        };
        if open.is_none() {
            *open = Database::open(directory)?;
        }
        let Some(database) = open.as_mut() else {
            return Ok(None);
        };
        let attached = database.with_lock(&directory.data_file(), |database| {
            database.transact(directory, SpacePolicy::UseReserve, |_, _| Ok(()))?;
            remove_stale_files(directory)
        });
        if matches!(
            attached.as_ref().map_err(StoreError::kind),
            Err(StoreErrorKind::EpochEnded)
        ) {
            *open = None;
            return Ok(None);
        }
        attached
    }

    /// Runs `work` under the write lock, if the open file is still the one at the path.
    pub fn with_lock<R>(
        &self,
        directory: &Directory,
        work: impl FnOnce(&mut Database) -> Result<R, StoreError>,
    ) -> Result<Option<R>, StoreError> {
        let Some(mut open) = self.try_lock()? else {
            return Ok(None);
        };
        let database = open.as_mut().ok_or_else(StoreError::epoch_ended)?;
        database.with_lock(&directory.configured_data_file(), work)
    }
}

impl Database {
    /// `None` means that the caller should retry.
    fn open(directory: &Directory) -> Result<Option<Self>, StoreError> {
        let path = &directory.data_file();
        let to_error = |error| io_error(path, error);
        let file = match LockFile::open(|| build_open_options().open(path)) {
            Ok(file) => Arc::new(file),
            Err(error) if is_not_found(&error) => {
                return create_data_file(directory).map(|()| None);
            }
            Err(error) if error.kind() == ErrorKind::IsADirectory => {
                return Err(invalid_file_error(path));
            }
            Err(error) => return Err(to_error(error)),
        };
        let Some(_lock) = WriteLock::take(&file).map_err(to_error)? else {
            return Ok(None);
        };
        let metadata = file.metadata().map_err(to_error)?;
        let identity = FileIdentity::from_metadata(&metadata);
        if !metadata.is_file() {
            return Err(invalid_file_error(path));
        }
        if find_same_file(path, identity)?.is_none() {
            return Ok(None);
        }
        if metadata.len() == 0 {
            return remove_if_exists(path).map(|()| None);
        }
        let (env, lmdb) = match sys::map(path) {
            Ok(mapped) => mapped,
            // The environment was inherited through `fork`, or another thread is still closing it.
            Err(heed::Error::EnvAlreadyOpened) => match map_through_link(directory)? {
                Some(mapped) => mapped,
                None => return Ok(None),
            },
            Err(error) => return Err(lmdb_error(path, error)),
        };
        // LMDB opened the path again, and the file may have been replaced since it was locked.
        let mapped = env
            .try_clone_inner_file()
            .map_err(|e| lmdb_error(path, e))?;
        if FileIdentity::from_metadata(&mapped.metadata().map_err(to_error)?) != identity {
            return Ok(None);
        }
        sys::close_on_exec(identity).map_err(to_error)?;
        Ok(Some(Self {
            env,
            lmdb,
            file,
            identity,
            length: metadata.len(),
            last_commit: 0,
        }))
    }

    fn with_lock<R>(
        &mut self,
        path: &Path,
        work: impl FnOnce(&mut Self) -> Result<R, StoreError>,
    ) -> Result<Option<R>, StoreError> {
        let to_error = |error| io_error(path, error);
        let lock = WriteLock::take(&self.file).map_err(to_error)?;
        let metadata = find_same_file(path, self.identity)?.ok_or_else(StoreError::epoch_ended)?;
        if lock.is_none() {
            return Ok(None);
        }
        if self.was_rolled_back(&metadata).map_err(to_error)? {
            remove_if_exists(path)?;
            return Err(StoreError::epoch_ended());
        }
        self.length = metadata.len();
        work(self).map(Some)
    }

    /// Whether the file is older than a version that a live client has seen.
    fn was_rolled_back(&self, metadata: &Metadata) -> io::Result<bool> {
        // The length comes first: reading the map beyond the end of the file is fatal.
        if metadata.len() < self.length {
            return Ok(true);
        }
        let commit = self.commit_number();
        Ok(commit < self.last_commit
            || sys::find_range_lock(&self.file, commit..LAST_OFFSET)?.is_some())
    }

    fn commit_number(&self) -> u64 {
        (self.env.info().last_txn_id as u64).min(LAST_OFFSET - 1)
    }

    /// Commits what `work` wrote if it returns `Ok`. It is also given the file's token floor.
    pub fn transact<R>(
        &mut self,
        directory: &Directory,
        space_policy: SpacePolicy,
        work: impl FnOnce(&mut LmdbTables<'_>, u64) -> Result<R, StoreError>,
    ) -> Result<R, StoreError> {
        let to_error = |error| io_error(&directory.data_file(), error);
        let mut records = LmdbTables::begin(&self.env, self.lmdb, directory)?;
        let origin = records.read_origin()?;
        let metadata = self.file.metadata().map_err(to_error)?;
        if !origin.matches_file(&metadata) {
            remove_if_exists(&directory.data_file())?;
            return Err(StoreError::epoch_ended());
        }
        if space_policy == SpacePolicy::KeepReserve {
            self.fill_reserve(directory)?;
        }
        let result = work(&mut records, origin.token_floor)?;
        records.commit()?;
        self.last_commit = self.commit_number();
        sys::lock_range(&self.file, 0..self.last_commit).map_err(to_error)?;
        Ok(result)
    }

    /// Preallocates disk space, so that releases and renewals succeed when the disk is full.
    fn fill_reserve(&self, directory: &Directory) -> Result<(), StoreError> {
        let tree = self.env.unnamed_database_stat();
        let pages = tree.branch_pages + tree.leaf_pages + tree.overflow_pages;
        let used = pages as u64 * u64::from(tree.page_size);
        if used >= FULL_BYTES {
            return Err(database_full_error(&directory.data_file()));
        }
        // A write copies each page that it changes, and the old one is free two commits later.
        let reserve = (2 * used).clamp(GROWTH_BYTES, MAX_RESERVE_BYTES);
        let Some(shortfall) = (used + reserve).checked_sub(self.length) else {
            return Ok(());
        };
        let (start, bytes) = (self.length, shortfall + GROWTH_BYTES);
        match fallocate(&**self.file, FallocateFlags::empty(), start, bytes) {
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::INTR) => Ok(()),
            Err(error) => Err(io_error(&directory.data_file(), error.into())),
        }
    }
}

impl WriteLock {
    fn take(file: &Arc<LockFile>) -> io::Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(Arc::clone(file)))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for WriteLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Maps the data file through a temporary hard link, because heed rejects a path that it has open.
/// The caller holds the write lock. Returns `None` if the file was deleted in the meantime.
fn map_through_link(
    directory: &Directory,
) -> Result<Option<(MappedEnv, LmdbDatabase)>, StoreError> {
    let path = &directory.data_file();
    let link_path = directory.format_numbered_path(host::generate_random_id()?, kind::TEMPORARY);
    match fs::hard_link(path, &link_path) {
        Ok(()) => {}
        Err(error) if is_not_found(&error) => return Ok(None),
        Err(error) => return Err(io_error(path, error)),
    }
    let mapped = sys::map(&link_path).map_err(|error| lmdb_error(path, error));
    remove_if_exists(&link_path)?;
    mapped.map(Some)
}

/// Creates the data file under a temporary name first, so that no client opens a partial one.
fn create_data_file(directory: &Directory) -> Result<(), StoreError> {
    let to_error = |error| io_error(&directory.canonical, error);
    let temporary_path =
        directory.format_numbered_path(host::generate_random_id()?, kind::TEMPORARY);
    let file = build_open_options()
        .create_new(true)
        .open(&temporary_path)
        .map_err(to_error)?;
    let created = initialize_file(directory, &temporary_path, &file).and_then(|()| {
        match fs::hard_link(&temporary_path, directory.data_file()) {
            // Another client created it first, and may have deleted this temporary file.
            Err(error) if error.kind() == ErrorKind::AlreadyExists || is_not_found(&error) => {
                Ok(())
            }
            linked => linked.map_err(to_error),
        }
    });
    remove_if_exists(&temporary_path).and(created)
}

fn initialize_file(
    directory: &Directory,
    temporary_path: &Path,
    file: &File,
) -> Result<(), StoreError> {
    let to_error = |error| io_error(&directory.canonical, error);
    directory.set_shared_permissions(file).map_err(to_error)?;
    let metadata = file.metadata().map_err(to_error)?;
    let (env, lmdb) =
        sys::map(temporary_path).map_err(|error| lmdb_error(temporary_path, error))?;
    let mut records = LmdbTables::begin(&env, lmdb, directory)?;
    records.put_origin(FileOrigin {
        inode: metadata.ino(),
        created: metadata.created().ok(),
        token_floor: compute_token_floor(directory).map_err(to_error)?,
    })?;
    records.commit()
}

/// Tokens follow the wall clock. If a reboot set it back before the last write, they continue from
/// the time of that write.
fn compute_token_floor(directory: &Directory) -> io::Result<u64> {
    let files = directory.list_data_files_of_other_boots()?;
    let writes = files.iter().flat_map(|it| it.metadata()?.modified());
    let future_write_time = writes.max().filter(|last| *last > SystemTime::now());
    Ok(future_write_time.map_or(0, |last| host::to_unix_micros(last + WRITEBACK_LAG)))
}

fn remove_stale_files(directory: &Directory) -> Result<(), StoreError> {
    let to_error = |error| io_error(&directory.canonical, error);
    for path in directory
        .list_data_files_of_other_boots()
        .map_err(to_error)?
    {
        let locked = build_open_options().open(&path);
        match locked.and_then(|file| sys::find_range_lock(&file, 0..LAST_OFFSET)) {
            Ok(None) => remove_if_exists(&path)?,
            Ok(Some(_)) => {
                return Err(StoreError::misconfigured(
                    "boot_id_mismatch",
                    format!(
                        "{path:?} is in use by a process that sees another boot id, such as one \
                         in a system container"
                    ),
                )
                .with_remediation("the two cannot share a local store, so use a Redis store"));
            }
            Err(error) if is_not_found(&error) => {}
            Err(error) => return Err(io_error(&path, error)),
        }
    }
    for temporary_path in directory.list_files(kind::TEMPORARY).map_err(to_error)? {
        let _ = fs::remove_file(temporary_path);
    }
    notifications::remove_abandoned(directory).map_err(to_error)
}

/// Returns the metadata of the file at `path`, if that file has `identity`.
fn find_same_file(path: &Path, identity: FileIdentity) -> Result<Option<Metadata>, StoreError> {
    match fs::symlink_metadata(path) {
        Ok(metadata) => {
            Ok((FileIdentity::from_metadata(&metadata) == identity).then_some(metadata))
        }
        Err(error) if is_not_found(&error) => Ok(None),
        Err(error) => Err(io_error(path, error)),
    }
}

fn remove_if_exists(path: &Path) -> Result<(), StoreError> {
    match fs::remove_file(path) {
        Err(error) if !is_not_found(&error) => Err(io_error(path, error)),
        _ => Ok(()),
    }
}

fn is_not_found(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
