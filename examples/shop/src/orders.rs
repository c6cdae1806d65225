//! Each transition of an order is applied once: a fenced transaction under a lock.
//!
//! A transition waits for the warehouse. Competing requests queue for the lock, where they hold no
//! database connection, and the fence rejects a replica that resumes after its lease expired.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};
use sqlx::PgConnection;

use crate::error::Error;
use crate::{Shop, stock};

const WAIT: Duration = Duration::from_secs(5);

pub async fn place(
    State(shop): State<Shop>,
    Json(items): Json<stock::Items>,
) -> Result<Json<Value>, Error> {
    if items.is_empty() {
        return Err(Error::new(StatusCode::BAD_REQUEST, "the order is empty"));
    }
    let mut tx = shop.begin().await?;
    stock::take(&mut tx, &items).await?;
    let insert = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id");
    let id: i64 = insert.fetch_one(&mut *tx).await?;
    for (sku, count) in items {
        let insert = sqlx::query("INSERT INTO order_items VALUES ($1, $2, $3)");
        let insert = insert.bind(id).bind(sku).bind(i64::from(count.get()));
        insert.execute(&mut *tx).await?;
    }
    tx.commit().await?;
    Ok(Json(json!({ "id": id })))
}

pub async fn transition(
    State(shop): State<Shop>,
    Path((id, action)): Path<(i64, String)>,
) -> Result<Json<Value>, Error> {
    // The name is the order's and not the action's, so that shipping excludes cancelling.
    let lock = shop.locks.lock(format!("order:{id}")).wait(WAIT);
    let state = lock
        .transaction(&shop.pool, async |tx| apply(tx, id, &action).await)
        .await?;
    Ok(Json(json!({ "id": id, "state": state })))
}

async fn apply(tx: &mut PgConnection, id: i64, action: &str) -> Result<&'static str, Error> {
    let select = sqlx::query_scalar("SELECT state FROM orders WHERE id = $1").bind(id);
    let from: Option<String> = select.fetch_optional(&mut *tx).await?;
    let from = from.ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "no such order"))?;
    let to = match (from.as_str(), action) {
        ("placed", "pack") => "packed",
        ("packed", "ship") => "shipped",
        ("placed" | "packed", "cancel") => "cancelled",
        (_, "pack" | "ship" | "cancel") => {
            return Err(Error::conflict(format!("cannot {action} a {from} order")));
        }
        _ => {
            return Err(Error::new(
                StatusCode::NOT_FOUND,
                "use pack, ship or cancel",
            ));
        }
    };

    // Simulates a call to the warehouse. No rollback undoes such a call, so a real one would
    // carry the order and the action as its idempotency key.
    tokio::time::sleep(Duration::from_millis(20)).await;

    let update = sqlx::query("UPDATE orders SET state = $2 WHERE id = $1");
    update.bind(id).bind(to).execute(&mut *tx).await?;
    let insert = sqlx::query("INSERT INTO transitions VALUES ($1, $2, $3)");
    insert
        .bind(id)
        .bind(from)
        .bind(to)
        .execute(&mut *tx)
        .await?;
    if to == "cancelled" {
        restock(tx, id).await?;
    }
    Ok(to)
}

async fn restock(tx: &mut PgConnection, id: i64) -> Result<(), Error> {
    let select = sqlx::query_as("SELECT sku, count FROM order_items WHERE order_id = $1");
    let mut items: Vec<(String, i64)> = select.bind(id).fetch_all(&mut *tx).await?;
    // Sorted here, as the database's collation may give another order than `stock::take` uses.
    items.sort();
    for (sku, count) in items {
        stock::put(tx, &sku, count).await?;
    }
    Ok(())
}
