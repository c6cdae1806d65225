//! The lock libraries, each with its default settings and through its public API.

mod baseline;
mod distkit;
mod hallpass;
pub mod redisson;
mod redissun;
mod rslock;
mod tasks;

use std::process::Command;

use anyhow::bail;

use crate::job::Pattern;
use tasks::{CriticalSection, serve};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    Hallpass,
    /// hallpass with `redisson=true`.
    Bridged,
    Redisson,
    Rslock,
    Distkit,
    Redissun,
    Baseline,
}

trait Contender: Sized + Send + Sync + 'static {
    /// The reusable lock object, which is created outside the measured loop.
    type Lock: Send + Sync;

    async fn connect(url: &str) -> anyhow::Result<Self>;

    fn prepare(&self, pattern: Pattern, names: Vec<String>) -> anyhow::Result<Self::Lock>;

    /// Acquires `lock`, runs `work` and releases. Any error ends the benchmark.
    fn run_op(
        &self,
        pattern: Pattern,
        lock: &Self::Lock,
        work: &mut CriticalSection,
    ) -> impl Future<Output = anyhow::Result<()>> + Send;
}

impl Kind {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Hallpass | Self::Bridged | Self::Baseline)
    }

    pub fn supports(self, pattern: Pattern) -> bool {
        match pattern {
            Pattern::Distinct | Pattern::Dropped => true,
            Pattern::One => self != Self::Baseline,
            Pattern::Fair => matches!(self, Self::Redisson | Self::Redissun),
            Pattern::Readers => !matches!(self, Self::Rslock | Self::Baseline),
            Pattern::Several => matches!(
                self,
                Self::Hallpass | Self::Bridged | Self::Redisson | Self::Redissun
            ),
        }
    }

    pub fn command(self, url: &str) -> anyhow::Result<Command> {
        if self == Self::Redisson {
            return redisson::command(url);
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["worker", &self.name(), url]);
        Ok(command)
    }

    pub fn serve(self, url: &str) -> anyhow::Result<()> {
        match self {
            Self::Hallpass => serve::<hallpass::Hallpass>(url),
            Self::Bridged => {
                serve::<hallpass::Hallpass>(&format!("{url}?redisson=true&namespace=bridged"))
            }
            Self::Rslock => serve::<rslock::Rslock>(url),
            Self::Distkit => serve::<distkit::Distkit>(url),
            Self::Redissun => serve::<redissun::Redissun>(url),
            Self::Baseline => serve::<baseline::Baseline>(url),
            Self::Redisson => bail!("Redisson's worker is a Java program"),
        }
    }
}
