//! The `hallpass` command, built for release from this tree.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Result, ensure};

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Cli(PathBuf);

impl Cli {
    /// Builds it on first use, so that one run measures one program.
    pub fn get() -> Result<&'static Self> {
        static BUILT: OnceLock<Cli> = OnceLock::new();
        match BUILT.get() {
            Some(cli) => Ok(cli),
            None => Self::build().map(|cli| BUILT.get_or_init(|| cli)),
        }
    }

    fn build() -> Result<Self> {
        // The CLI's profile differs from the benchmark's, so they could share no build artifacts.
        let target = Path::new(REPOSITORY).join("bench/target/cli");
        let status = Command::new(env!("CARGO"))
            .current_dir(REPOSITORY)
            .args(["build", "--release", "--package", "hallpass-cli"])
            .arg("--target-dir")
            .arg(&target)
            .status()?;
        ensure!(status.success(), "cannot build the hallpass command");
        Ok(Self(target.join("release/hallpass")))
    }

    /// Runs `true` inside one `hallpass run` for each list of arguments, the outermost first.
    pub fn command(&self, url: &str, runs: &[Vec<String>]) -> Command {
        let mut command = Command::new(&self.0);
        for (depth, arguments) in runs.iter().enumerate() {
            if depth > 0 {
                command.arg(&self.0);
            }
            command.args(["run", "--quiet"]).args(arguments).arg("--");
        }
        command.arg("true").env("HALLPASS_STORE", url);
        // Cargo sets it, and every program that starts would search those directories.
        command.env_remove("LD_LIBRARY_PATH").stdin(Stdio::null());
        command
    }
}

pub fn run_to_success(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    ensure!(status.success(), "hallpass run ended with {status}");
    Ok(())
}
