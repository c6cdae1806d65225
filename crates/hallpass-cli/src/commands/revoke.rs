//! `hallpass revoke`: revoke the holds on a lock.

use std::future::pending;
use std::time::Duration;

use clap::Args;
use hallpass::inspect::Revoked;
use hallpass::{Holder, Locks, Name};

use crate::exit::{self, Exit, Failure};
use crate::stderr::log_line;
use crate::stdout;
use crate::store::StoreOption;

/// The exit status when there was no such hold.
const NO_SUCH_HOLD: u8 = 1;
/// The wait after which a progress message is printed.
const WAIT_MESSAGE_DELAY: Duration = Duration::from_secs(1);
const MAX_LISTED_HOLDERS: usize = 8;

const EXAMPLES: &str = "\
Examples:
  # End the hold that `hallpass status deploy` showed, and no later one
  hallpass revoke deploy --token 1799175000123456
  # End whatever holds it now
  hallpass revoke deploy

Exit status: 0 the holds have ended, 1 there was no such hold, 75 one is still there.";

/// Revoke the holds on a lock, and wait until they have ended
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Revoke {
    /// The lock
    #[arg(value_parser = Name::new)]
    name: Name,

    #[command(flatten)]
    store: StoreOption,

    /// Revoke only the hold with this token, as `status` shows it [default: all present holds]
    #[arg(long, value_name = "N")]
    token: Option<u64>,
}

impl Revoke {
    pub async fn execute(self) -> Result<Exit, Failure> {
        let name = &self.name;
        let inspector = Locks::builder(self.store.url()?).inspector().await?;
        let report_wait = async {
            tokio::time::sleep(WAIT_MESSAGE_DELAY).await;
            log_line!("waiting for the holder of {name} to release it, or for its lease to expire");
            pending().await
        };
        let revoked = tokio::select! {
            revoked = inspector.revoke(name.as_str(), self.token) => revoked?,
            never = report_wait => never,
        };
        let (code, message) = match revoked {
            Revoked::Ended(holders) => {
                let line = |holder| format!("revoked {name}, which was {holder}\n");
                return stdout::print(&holders.iter().map(line).collect::<String>());
            }
            Revoked::NotHeld => (
                NO_SUCH_HOLD,
                format!("nothing was revoked: {name} has no holder"),
            ),
            Revoked::WrongToken(holders) => (
                NO_SUCH_HOLD,
                format!(
                    "nothing was revoked: no holder has that token; {name} is {}",
                    format_holders(&holders)
                ),
            ),
            Revoked::StillHeld(holders) => (
                exit::BUSY,
                format!(
                    "{name} is still {}; it may be waiting for other names of the same request, \
                     so revoke their holders or stop the process",
                    format_holders(&holders)
                ),
            ),
        };
        Err(Failure::new(code, message))
    }
}

fn format_holders(holders: &[Holder]) -> String {
    let mut clauses: Vec<_> = holders
        .iter()
        .take(MAX_LISTED_HOLDERS)
        .map(<_>::to_string)
        .collect();
    if holders.len() > MAX_LISTED_HOLDERS {
        clauses.push(format!("by {} more", holders.len() - MAX_LISTED_HOLDERS));
    }
    clauses.join(" and ")
}
