//! Choosing the database and connecting to it.

use clap::Args;
use hallpass::postgres::{self, job};
use sqlx::PgPool;

use crate::exit::{self, Failure};

const ENV_VAR: &str = "HALLPASS_DB";

#[derive(Args)]
pub struct DatabaseOption {
    /// The PostgreSQL database, such as `postgres://USER@HOST/NAME`
    // The value stays out of --help, as it may hold a password.
    #[arg(long, value_name = "URL", env = ENV_VAR, hide_env_values = true)]
    db: Option<String>,
}

impl DatabaseOption {
    /// Connects, and applies pending migrations.
    pub async fn open(&self) -> Result<PgPool, Failure> {
        let url = self.db.as_deref().filter(|url| !url.is_empty());
        let url = url.ok_or_else(|| {
            Failure::new(
                exit::USAGE,
                format!("no database given: pass --db or set {ENV_VAR}"),
            )
        })?;
        let pool = postgres::connect(url).await?;
        postgres::migrate(&pool).await?;
        Ok(pool)
    }
}

impl From<postgres::Error> for Failure {
    fn from(error: postgres::Error) -> Self {
        use postgres::Error::{Config, Connect, Database, NotMigrated};
        let code = match &error {
            Config(_) | NotMigrated(_) => exit::USAGE,
            Connect { cause, .. } | Database(cause) => get_exit_code(cause),
            _ => exit::UNAVAILABLE,
        };
        Self::new(code, error.to_string())
    }
}

/// Authentication, catalog, schema and permission errors are usage errors: a retry cannot succeed.
fn get_exit_code(error: &sqlx::Error) -> u8 {
    let state = error.as_database_error().and_then(|error| error.code());
    match state.as_deref().and_then(|state| state.get(..2)) {
        Some("28" | "3D" | "3F" | "42") => exit::USAGE,
        _ => exit::UNAVAILABLE,
    }
}

impl From<job::Error> for Failure {
    fn from(error: job::Error) -> Self {
        let code = match error {
            job::Error::Lock(error) => return error.into(),
            job::Error::Database(error) => return error.into(),
            job::Error::Invalid(_)
            | job::Error::OtherStore { .. }
            | job::Error::OtherSchema { .. } => exit::USAGE,
            job::Error::TakenOver => exit::LOST,
            _ => exit::UNAVAILABLE,
        };
        Self::new(code, error.to_string())
    }
}
