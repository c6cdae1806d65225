//! The host's boot id, clocks and file systems.

use std::fs;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::directory::io_error;
use crate::store::StoreError;

const BOOT_ID_PATH: &str = "/proc/sys/kernel/random/boot_id";

/// The `statfs` types of file systems that other hosts, or other page caches, may share.
const REMOTE_FILE_SYSTEMS: [(u32, &str); 11] = [
    (0x0000_6969, "NFS"),
    (0x0000_517b, "SMB"),
    (0xfe53_4d42, "SMB"),
    (0xff53_4d42, "CIFS"),
    (0x00c3_6400, "Ceph"),
    (0x0102_1997, "9P"),
    (0x5346_414f, "AFS"),
    (0x0116_1970, "GFS2"),
    (0x7461_636f, "OCFS2"),
    (0x0bd0_0bd0, "Lustre"),
    (0x6573_5546, "FUSE"),
];

/// An id that all processes share until the host restarts.
pub(super) fn read_boot_id() -> Result<String, StoreError> {
    match fs::read_to_string(BOOT_ID_PATH) {
        Ok(text) => Ok(text.trim().to_owned()),
        Err(error) => Err(StoreError::misconfigured(
            "no_boot_id",
            format!("the local store cannot read {BOOT_ID_PATH}: {error}"),
        )
        .with_remediation(
            "it needs Linux with all of /proc mounted, so mount that or use a Redis \
             store",
        )),
    }
}

/// Rejects a process whose time namespace shifts the clock that leases are measured on.
pub(super) fn require_host_clock() -> Result<(), StoreError> {
    // A kernel without time namespaces has no such file.
    let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let shifted = offsets
        .lines()
        .filter_map(|line| line.strip_prefix("boottime"))
        .flat_map(str::split_whitespace)
        .any(|offset| offset != "0");
    if shifted {
        return Err(StoreError::misconfigured(
            "time_namespace",
            "this process is in a time namespace with a shifted clock, so it cannot \
             share leases through the local store",
        )
        .with_remediation("run it in the host's time namespace or use a Redis store"));
    }
    Ok(())
}

pub(super) fn require_local_disk(path: &Path) -> Result<(), StoreError> {
    let file_system = rustix::fs::statfs(path).map_err(|error| io_error(path, error.into()))?;
    let remote = REMOTE_FILE_SYSTEMS
        .iter()
        .find(|(magic, _)| i128::from(*magic) == i128::from(file_system.f_type));
    match remote {
        None => Ok(()),
        Some((_, name)) => Err(StoreError::misconfigured(
            "network_filesystem",
            format!(
                "the local store cannot use {path:?}: it is on {name}, which other hosts \
                 may share"
            ),
        )
        .with_remediation(
            "use local:PATH with a directory on this host's own disk, or a Redis \
             store",
        )),
    }
}

pub(super) fn to_unix_micros(time: SystemTime) -> u64 {
    let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(elapsed.as_micros()).unwrap_or(u64::MAX)
}

pub(super) fn generate_random_id() -> Result<u64, StoreError> {
    getrandom::u64().map_err(|error| {
        StoreError::misconfigured(
            "no_randomness",
            format!("the system gives no random numbers: {error}"),
        )
    })
}
