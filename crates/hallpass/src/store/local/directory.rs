//! The store's directory: file names, permissions and I/O errors.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use super::host;
use crate::store::{StoreError, StoreErrorKind};

/// Every user can write here, and neither tmp cleaners nor systemd's `PrivateTmp` touch it.
pub(super) const DEFAULT_PATH: &str = "/dev/shm/hallpass";

/// The last part of a file's name, which is `NAMESPACE.ID.KIND`.
pub(super) mod kind {
    /// The LMDB data file. The id is the host's boot id.
    pub const DATA: &str = "hallpass";
    /// A temporary name of a data file. The id is random.
    pub const TEMPORARY: &str = "hallpass-draft";
    /// A notification pipe. The id is the address of the connection that reads it.
    pub const NOTIFICATIONS: &str = "hallpass-hints";
}

/// A usable directory, as seen by one namespace.
pub(super) struct Directory {
    /// The path as it was given, made absolute. Its symbolic links may change.
    pub configured: PathBuf,
    /// The canonical path.
    pub canonical: PathBuf,
    pub namespace: String,
    boot_id: String,
}

/// Identifies a file for as long as it is open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileIdentity {
    device: u64,
    inode: u64,
}

impl FileIdentity {
    pub fn from_metadata(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
        }
    }
}

impl Directory {
    /// Creates the directory if needed, and rejects one in which locks would not be safe.
    pub fn prepare(path: Option<&Path>, namespace: &str) -> Result<Self, StoreError> {
        let boot_id = host::read_boot_id()?;
        host::require_host_clock()?;
        let path = path.unwrap_or(Path::new(DEFAULT_PATH));
        let to_error = |error| io_error(path, error);
        let configured = std::path::absolute(path).map_err(to_error)?;
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700);
        builder.create(&configured).map_err(to_error)?;
        if configured == Path::new(DEFAULT_PATH) {
            require_trusted_owner(&configured)?;
        }
        let canonical = configured.canonicalize().map_err(to_error)?;
        host::require_local_disk(&canonical)?;
        Ok(Self {
            configured,
            canonical,
            namespace: namespace.to_owned(),
            boot_id,
        })
    }

    /// Returns `None` if `path` exists. Otherwise resolves it, without creating it.
    pub fn resolve_if_missing(
        path: Option<&Path>,
        namespace: &str,
    ) -> Result<Option<Self>, StoreError> {
        let path = path.unwrap_or(Path::new(DEFAULT_PATH));
        let to_error = |error| io_error(path, error);
        let configured = std::path::absolute(path).map_err(to_error)?;
        if configured.try_exists().map_err(to_error)? {
            return Ok(None);
        }
        Ok(Some(Self {
            canonical: configured.clone(),
            configured,
            namespace: namespace.to_owned(),
            boot_id: host::read_boot_id()?,
        }))
    }

    pub fn prepare_same_path(&self) -> Result<Self, StoreError> {
        Self::prepare(Some(&self.configured), &self.namespace)
    }

    pub fn data_file(&self) -> PathBuf {
        self.canonical
            .join(self.format_file_name(&self.boot_id, kind::DATA))
    }

    /// The data file as a client that connects now would look for it.
    pub fn configured_data_file(&self) -> PathBuf {
        self.configured
            .join(self.format_file_name(&self.boot_id, kind::DATA))
    }

    pub fn format_numbered_path(&self, number: u64, kind: &str) -> PathBuf {
        self.canonical
            .join(self.format_file_name(&format!("{number:016x}"), kind))
    }

    fn format_file_name(&self, id: &str, kind: &str) -> String {
        format!("{}.{id}.{kind}", self.namespace)
    }

    /// The namespace's files of one kind.
    pub fn list_files(&self, kind: &str) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.canonical)? {
            let entry = entry?;
            let name = entry.file_name();
            let parts: Vec<_> = name.to_str().unwrap_or_default().rsplitn(3, '.').collect();
            if matches!(parts[..], [last, _, first] if last == kind && first == self.namespace) {
                files.push(entry.path());
            }
        }
        Ok(files)
    }

    pub fn list_data_files_of_other_boots(&self) -> io::Result<Vec<PathBuf>> {
        let (mut files, own_path) = (self.list_files(kind::DATA)?, self.data_file());
        files.retain(|path| *path != own_path);
        Ok(files)
    }

    /// Gives everyone who may write the directory access to a new file, whatever the umask.
    pub fn set_shared_permissions(&self, file: &File) -> io::Result<()> {
        const STICKY: u32 = 0o1000;
        let directory = fs::metadata(&self.canonical)?;
        // Only root can change a file's owner, and only a member of a group can assign it.
        let has_group = fchown(file, Some(directory.uid()), Some(directory.gid()))
            .or_else(|_| fchown(file, None, Some(directory.gid())))
            .is_ok();
        let writers = match directory.mode() {
            // As in /tmp, where all may write but each user's files are their own.
            mode if mode & STICKY != 0 => 0,
            mode if has_group || mode & 0o002 != 0 => mode & 0o022,
            _ => 0,
        };
        file.set_permissions(Permissions::from_mode(0o600 | writers | writers << 1))
    }
}

/// Options that neither follow a symbolic link nor block on a pipe.
pub(super) fn build_open_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

/// Any user can create the default directory first, and its owner can forge any grant.
fn require_trusted_owner(path: &Path) -> Result<(), StoreError> {
    let metadata = fs::symlink_metadata(path).map_err(|error| io_error(path, error))?;
    let owner = metadata.uid();
    if owner == 0 || owner == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    Err(StoreError::misconfigured(
        "untrusted_directory",
        format!("the local store {path:?} belongs to another user (uid {owner})"),
    )
    .with_remediation(
        "to share it, have root own it with a common group and mode 2770, or use \
         local:PATH for a store of your own",
    ))
}

pub(super) fn io_error(path: &Path, error: io::Error) -> StoreError {
    let (kind, code, remediation) = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => (
            StoreErrorKind::Full,
            "disk_full",
            "free some space there, or use local:PATH on another disk",
        ),
        ErrorKind::PermissionDenied => (
            StoreErrorKind::Misconfigured,
            "permission_denied",
            "give this user write access to the directory and its files, or use local:PATH with \
             a directory that it can write",
        ),
        ErrorKind::AlreadyExists | ErrorKind::NotADirectory => (
            StoreErrorKind::Misconfigured,
            "not_a_directory",
            "a file is where the directory should be, so move it or use another local:PATH",
        ),
        // LMDB reports a write that a full disk cut short as EIO.
        _ if error.raw_os_error() == Some(libc::EIO) => (
            StoreErrorKind::Full,
            "io_error",
            "check that the disk is neither full nor failing",
        ),
        _ if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => (
            StoreErrorKind::Transient,
            "local_resource_limit",
            "raise the limit on open files",
        ),
        ErrorKind::OutOfMemory => (
            StoreErrorKind::Misconfigured,
            "address_space_limit",
            "allow this process 4 GiB of address space for each namespace",
        ),
        _ => (
            StoreErrorKind::Misconfigured,
            "io_error",
            "use local:PATH with a writable directory on this host's own disk",
        ),
    };
    StoreError::new(
        kind,
        code,
        format!("the local store cannot use {path:?}: {error}"),
    )
    .with_remediation(remediation)
}

pub(super) fn invalid_file_error(path: &Path) -> StoreError {
    StoreError::misconfigured(
        "damaged_data",
        format!(
            "the local store cannot use {path:?}: it is damaged or was not written by \
             hallpass"
        ),
    )
    .with_remediation("remove it, or use another directory or namespace")
}
