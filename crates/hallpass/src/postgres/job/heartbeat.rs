//! A heartbeat row, which shows runners on other lock stores that an attempt is still running.

use std::time::Duration;

use sqlx::{PgConnection, PgPool};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Error, Job, table};
use crate::Held;

const RENEWALS_PER_LEASE: u32 = 5;

/// Renews `hallpass_jobs.heartbeat_expires_at` until it is dropped or the lock's grace period ends.
#[derive(Debug)]
pub struct Heartbeat {
    _stop_on_drop: oneshot::Sender<()>,
}

impl Heartbeat {
    pub fn start(job: &Job, held: &Held, pool: &PgPool) -> Self {
        let (sender, mut stopped) = oneshot::channel();
        let (job, held, pool) = (job.name.clone(), held.clone(), pool.clone());
        let interval = get_lifetime(&held) / RENEWALS_PER_LEASE;
        tokio::spawn(async move {
            while timeout(interval, &mut stopped).await.is_err() && !held.grace_left().is_zero() {
                if let Err(error) = table::with_timeout(&pool, renew(&pool, &job, &held)).await {
                    tracing::warn!(?job, %error, "cannot renew the job's heartbeat");
                }
            }
        });
        Self {
            _stop_on_drop: sender,
        }
    }
}

/// How long one renewal is valid.
pub fn get_lifetime(held: &Held) -> Duration {
    held.client.settings().timing.lease_length
}

async fn renew(pool: &PgPool, job: &str, held: &Held) -> Result<(), Error> {
    let sql = "UPDATE hallpass_jobs
        SET heartbeat_expires_at = clock_timestamp() + make_interval(secs => $4)
        WHERE job = $1 AND namespace = $2 AND token = $3";
    let mut connection = table::acquire_writable(pool).await?;
    let mut tx = table::begin(&mut connection).await?;
    table::query(sql)
        .bind(job)
        .bind(&held.client.settings().namespace)
        .bind(held.token() as i64)
        .bind(get_lifetime(held).as_secs_f64())
        .execute(&mut *tx)
        .await?;
    Ok(tx.commit().await?)
}

/// Whether the heartbeat of the job's latest attempt is unexpired.
pub async fn is_alive(db: &mut PgConnection, namespace: &str, job: &str) -> Result<bool, Error> {
    let sql = "SELECT FROM hallpass_jobs
        WHERE job = $1 AND namespace = $2 AND heartbeat_expires_at > clock_timestamp()";
    let query = table::query(sql).bind(job).bind(namespace);
    Ok(query.fetch_optional(db).await?.is_some())
}
