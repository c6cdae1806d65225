//! The local store's diagnostics. They create nothing, because an administrator's files could deny
//! access to the store's users.

use std::path::Path;
use std::time::Duration;

use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::database::{Database, DatabaseHandle, SpacePolicy};
use super::directory::{DEFAULT_PATH, Directory, io_error};
use super::{LocalNamespace, host, liveness, retry_while_locked};
use crate::store::diagnostics::{Diagnostics, run_check};
use crate::store::engine::{HeaderRecord, Tables};
use crate::store::{Finding, Level};
use crate::store::{Quarantine, StoreError};

/// With less free space, the store may be unable to reserve space for releases and renewals.
const LOW_SPACE_BYTES: u64 = 32 << 20;

pub(super) async fn run(
    namespace_state: &LocalNamespace,
    diagnostics: &mut Diagnostics,
) -> Result<(), Finding> {
    let path = namespace_state
        .path
        .as_deref()
        .unwrap_or(Path::new(DEFAULT_PATH));
    let exists = run_check("directory", async { check_directory(path, diagnostics) }).await?;
    if !exists {
        return Ok(());
    }
    let prepare = async { Directory::prepare(Some(path), &namespace_state.namespace) };
    let directory = &run_check("directory", prepare).await?;
    let new_namespace_finding = Finding::ok(
        "namespace",
        &format!("{} is new", namespace_state.namespace),
    );
    if directory.data_file().symlink_metadata().is_err() {
        let has_lost_data = run_check("namespace", async { liveness::is_held(directory) }).await?;
        diagnostics.record(if has_lost_data {
            deleted_file_finding()
        } else {
            new_namespace_finding
        });
        return Ok(());
    }
    let handle = &DatabaseHandle::get_or_create(directory.data_file());
    run_check("namespace", retry_while_locked(|| handle.attach(directory))).await?;
    match run_check("namespace", read_header(handle, directory)).await? {
        None => diagnostics.record(new_namespace_finding),
        Some(header) => {
            let now = Duration::from_nanos(crate::clock::system_now().0);
            let left = Duration::from_micros(header.opens_at).checked_sub(now);
            let cause = header.cause;
            diagnostics.check_namespace(
                header.max_lease,
                left.map(|left| Quarantine { cause, left }),
            );
        }
    }
    diagnostics
        .check_latency(|| read_header(handle, directory))
        .await
}

/// Checks the directory, or its nearest existing ancestor. Returns whether the directory exists.
fn check_directory(path: &Path, diagnostics: &mut Diagnostics) -> Result<bool, StoreError> {
    host::read_boot_id()?;
    host::require_host_clock()?;
    let path = std::path::absolute(path).map_err(|error| io_error(path, error))?;
    let nearest = path.ancestors().find(|it| it.symlink_metadata().is_ok());
    let nearest = nearest.unwrap_or(&path);
    let to_error = |error: rustix::io::Errno| io_error(nearest, error.into());
    let needed = Access::WRITE_OK | Access::EXEC_OK;
    // The dot makes a plain file fail as not a directory.
    accessat(CWD, nearest.join("."), needed, AtFlags::EACCESS).map_err(to_error)?;
    let exists = nearest == path;
    let state = if exists { "is writable" } else { "can be made" };
    diagnostics.record(Finding::ok("directory", &format!("{path:?} {state}")));

    host::require_local_disk(nearest)?;
    let message = "a local disk: other hosts do not share these locks";
    diagnostics.record(Finding::ok("topology", message));

    let disk = rustix::fs::statvfs(nearest).map_err(to_error)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let message = format!("{} MiB are free", free >> 20);
    // A file system with no set size reports no blocks.
    diagnostics.record(if disk.f_blocks > 0 && free < LOW_SPACE_BYTES {
        let remediation = "free some space, since a full disk rejects new requests";
        Finding::problem("space", Level::Warning, &message, remediation)
    } else {
        Finding::ok("space", &message)
    });
    Ok(exists)
}

fn deleted_file_finding() -> Finding {
    let message = "the data file was deleted under a live client, so a quarantine comes next";
    let remediation = "keep cleaners and systemd's RemoveIPC away from the directory";
    Finding::problem("namespace", Level::Warning, message, remediation)
}

async fn read_header(
    handle: &DatabaseHandle,
    directory: &Directory,
) -> Result<Option<HeaderRecord>, StoreError> {
    let read = |database: &mut Database| {
        database.transact(directory, SpacePolicy::UseReserve, |records, _| {
            records.get_header()
        })
    };
    retry_while_locked(|| handle.with_lock(directory, read)).await
}
