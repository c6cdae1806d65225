//! `hallpass migrate`: create the tables, or print the SQL that does.

use clap::Args;
use hallpass::postgres::MIGRATIONS;

use crate::database::DatabaseOption;
use crate::exit::{Exit, Failure};
use crate::stdout;

const EXAMPLES: &str = "\
Examples:
  hallpass migrate --db postgres://app@localhost/shop
  hallpass migrate --print > hallpass.sql";

/// Create hallpass's tables in PostgreSQL, or bring them up to date
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Migrate {
    #[command(flatten)]
    database: DatabaseOption,

    /// Print the SQL for another migration tool, without connecting
    #[arg(long)]
    print: bool,
}

impl Migrate {
    pub async fn execute(self) -> Result<Exit, Failure> {
        if self.print {
            let migrations = MIGRATIONS.iter();
            let migrations =
                migrations.map(|it| format!("-- Version {}: {}\n{}", it.version, it.name, it.sql));
            return stdout::print(&migrations.collect::<Vec<_>>().join("\n"));
        }
        self.database.open().await?.close().await;
        Ok(Exit::Code(0))
    }
}
