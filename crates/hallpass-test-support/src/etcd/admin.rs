//! Administration through `etcdctl`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::EtcdCluster;
use super::member::{DATA, Member, build_command};

const ROOT_LOGIN: &str = "root:lab";

impl EtcdCluster {
    /// Runs `etcdctl` with all permissions, returns its stdout, and panics if it fails.
    #[track_caller]
    pub fn etcdctl(&self, arguments: &[&str]) -> String {
        let member = self.available_members().next().expect("a member runs");
        let mut etcdctl = build_command("etcdctl");
        etcdctl.args(["--dial-timeout=20s", "--command-timeout=20s"]);
        etcdctl.args(["--endpoints", &self.members[member].client_url()]);
        if let Some(files) = &self.certificates {
            etcdctl.arg("--cacert").arg(&files.ca_file);
            etcdctl.arg("--cert").arg(&files.cert_file);
            etcdctl.arg("--key").arg(&files.key_file);
        }
        if self.authenticates {
            etcdctl.args(["--user", ROOT_LOGIN]);
        }
        capture_stdout(etcdctl.args(arguments))
    }

    /// The keys that begin with `prefix`, with Go's escapes for bytes that are not text.
    pub fn list_keys(&self, prefix: &str) -> Vec<String> {
        let keys = self.list_fields("Key", &["get", "--prefix", "--keys-only", prefix]);
        let unquoted = keys.iter().map(|key| key[1..key.len() - 1].to_owned());
        unquoted.collect()
    }

    /// The ids of etcd's leases, in hexadecimal.
    pub fn list_leases(&self) -> Vec<String> {
        let list = self.etcdctl(&["lease", "list"]);
        list.lines().skip(1).map(str::to_owned).collect()
    }

    /// The revision of the last write.
    pub fn get_revision(&self) -> u64 {
        let revisions = self.list_fields("Revision", &["get", "none"]);
        revisions[0].parse().expect("a revision is a number")
    }

    /// Discards all history, so that no watch can start in the past.
    pub fn compact(&self) {
        // Compacting twice at one revision is an error.
        self.etcdctl(&["put", "lab", ""]);
        self.etcdctl(&["del", "lab"]);
        self.etcdctl(&["compact", "--physical", &self.get_revision().to_string()]);
    }

    /// Saves a snapshot, and returns its file.
    pub fn snapshot(&self) -> PathBuf {
        let file = self.dir().join(format!("snapshot{}", self.get_revision()));
        self.etcdctl(&["snapshot", "save", &file.to_string_lossy()]);
        file
    }

    /// Kills every member, and starts them all from a snapshot, on the same ports and with the same
    /// cluster id. The revision goes back.
    pub fn restore(&mut self, snapshot: &Path) {
        self.members.iter_mut().for_each(Member::kill);
        for member in &self.members {
            fs::remove_dir_all(member.dir().join(DATA)).expect("remove the member's data");
            let mut etcdctl = build_command("etcdctl");
            etcdctl.args(["snapshot", "restore"]).arg(snapshot);
            capture_stdout(etcdctl.args(member.build_identity_args()));
        }
        self.restart_all();
    }

    /// Adds a user who may read and write the keys that begin with `prefix`, and no others.
    pub fn add_user(&self, name: &str, password: &str, prefix: &str) {
        self.etcdctl(&["user", "add", name, "--new-user-password", password]);
        self.etcdctl(&["role", "add", name]);
        let grant = ["role", "grant-permission", name, "--prefix", "readwrite"];
        self.etcdctl(&[&grant[..], &[prefix]].concat());
        self.etcdctl(&["user", "grant-role", name, name]);
    }

    pub(super) fn enable_authentication(&mut self) {
        self.etcdctl(&["user", "add", ROOT_LOGIN]);
        self.etcdctl(&["auth", "enable"]);
        self.authenticates = true;
    }

    fn list_fields(&self, name: &str, arguments: &[&str]) -> Vec<String> {
        let label = format!("{name:?} : ");
        let text = self.etcdctl(&[&["--write-out=fields"], arguments].concat());
        let values = text.lines().filter_map(|line| line.strip_prefix(&label));
        values.map(str::to_owned).collect()
    }
}

#[track_caller]
fn capture_stdout(command: &mut Command) -> String {
    let output = command.output();
    let output = output.expect("run etcdctl, which scripts/test installs");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed: {stderr}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
