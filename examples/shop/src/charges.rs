//! One charge per payment key: an idempotency key, and no lock.
//!
//! A lock would keep two requests from running at once, but not a repeat from running later.

use std::num::NonZeroU32;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use hallpass::postgres::IdempotencyKey;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::PgConnection;

use crate::Shop;
use crate::error::Error;

#[derive(Deserialize, Serialize)]
pub struct Charge {
    cents: NonZeroU32,
}

pub async fn charge(
    State(shop): State<Shop>,
    headers: HeaderMap,
    Json(charge): Json<Charge>,
) -> Result<Json<Value>, Error> {
    let key = headers
        .get("idempotency-key")
        .and_then(|key| key.to_str().ok());
    let key = key.ok_or_else(|| Error::new(StatusCode::BAD_REQUEST, "send an Idempotency-Key"))?;
    // With accounts, put the customer in the scope, so that nobody can replay another's key.
    let idempotency_key = IdempotencyKey::new("charge", key, &charge);
    let idempotency_key =
        idempotency_key.map_err(|error| Error::new(StatusCode::BAD_REQUEST, error))?;
    let response = idempotency_key
        .run(&shop.pool, async |tx| insert_charge(tx, key, &charge).await)
        .await?;
    Ok(Json(response.value))
}

/// A call to a payment provider would go here and carry `key`, as no rollback undoes it.
async fn insert_charge(tx: &mut PgConnection, key: &str, charge: &Charge) -> Result<Value, Error> {
    let sql = "INSERT INTO charges (payment_key, cents) VALUES ($1, $2) RETURNING id";
    let insert = sqlx::query_scalar(sql)
        .bind(key)
        .bind(i64::from(charge.cents.get()));
    let id: i64 = insert.fetch_one(tx).await?;
    Ok(json!({ "id": id, "cents": charge.cents }))
}
