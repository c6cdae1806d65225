//! The duration of an AB/BA deadlock on Redis, from the request that closes the cycle to the error.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hallpass::{Error, Guard, Locks};
use hallpass_test_support::RedisServer;

use crate::report::Row;

const ROUNDS: usize = 100;

pub async fn measure_detection() -> Result<Vec<Row>> {
    let server = RedisServer::start();
    let url = format!("{}?max_lease=2s", server.url());
    let clients = (Locks::connect(&url).await?, Locks::connect(&url).await?);
    let mut rows = Vec::new();
    for delay in [Duration::ZERO, Duration::from_millis(50)] {
        let mut durations = Vec::new();
        for _ in 0..ROUNDS {
            let (a, b) = (clients.0.lock("a").await?, clients.1.lock("b").await?);
            let (first, (closed_at, second)) = tokio::join!(acquire_nested(a, "b"), async {
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                }
                (Instant::now(), acquire_nested(b, "a").await)
            });
            let failed_at = first?
                .xor(second?)
                .context("expected exactly one deadlock victim")?;
            durations.push(failed_at - closed_at);
        }
        durations.sort_unstable();
        let (median, max) = (durations[ROUNDS / 2], durations[ROUNDS - 1]);
        rows.push(Row::new(
            format!(
                "Deadlock detection, requests {} ms apart",
                delay.as_millis()
            ),
            format!("median {median:.1?}, maximum {max:.1?}"),
        ));
    }
    clients.0.close().await?;
    clients.1.close().await?;
    Ok(rows)
}

/// Returns the time of the failure if the request was the deadlock victim.
async fn acquire_nested(parent: Guard, name: &str) -> Result<Option<Instant>> {
    match parent.lock(name).await {
        Ok(_) => Ok(None),
        Err(Error::Deadlock(_)) => Ok(Some(Instant::now())),
        Err(error) => Err(error.into()),
    }
}
