//! The Prometheus recorder and the readiness probe.

use std::time::Duration;

use axum::extract::State;
use hallpass::postgres;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::error::Error;
use crate::{FatalError, Shop};

const BUCKET_SECONDS: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];

pub fn install_recorder() -> Result<PrometheusHandle, FatalError> {
    hallpass::declare_resource_types(["order"]);
    let builder = PrometheusBuilder::new().set_buckets(BUCKET_SECONDS)?;
    let prometheus = builder.install_recorder()?;
    let upkeep_handle = prometheus.clone();
    // Without upkeep, histogram samples accumulate between scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep_handle.run_upkeep();
        }
    });
    Ok(prometheus)
}

/// 200 while locks can be granted, and 503 in an outage or a quarantine.
pub async fn health(State(shop): State<Shop>) -> Result<&'static str, Error> {
    shop.locks.health().await.map_err(postgres::Error::Lock)?;
    Ok("ok\n")
}
