use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// A shell script that removes the directory when its stdin closes, which happens however the test
/// ends. It retries once, because a terminating member may create another file.
const CLEANUP_SCRIPT: &str = r#"read -r _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#;

/// A temporary directory that is removed even if it is never dropped: each member fills 128 MB.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    cleanup_process: Child,
}

impl Directory {
    pub fn new() -> Self {
        let dir = TempDir::with_prefix("hallpass-etcd-").expect("create a directory");
        let cleanup_process = Command::new("sh")
            .args(["-c", CLEANUP_SCRIPT])
            .arg(dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Self {
            cleanup_process: cleanup_process.expect("run sh"),
            path: dir.keep(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // `wait` closes the cleanup process's stdin. Errors are ignored, so that they cannot hide
        // the test's own panic.
        let _ = self.cleanup_process.wait();
    }
}
