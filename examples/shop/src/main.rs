//! A shop whose data stays consistent on any number of replicas. Each module keeps one invariant.

mod charges;
mod demo;
mod error;
mod monitoring;
mod orders;
mod report;
mod stock;

use std::env;
use std::process::ExitCode;

use axum::Router;
use axum::routing::{get, post};
use hallpass::{Locks, postgres};
use sqlx::{PgPool, PgTransaction};
use tokio::net::TcpListener;

type FatalError = Box<dyn std::error::Error>;

#[derive(Clone)]
struct Shop {
    locks: Locks,
    pool: PgPool,
}

impl Shop {
    /// A plain transaction. Row locks have no lease, so PostgreSQL is told to end it if this
    /// replica freezes.
    async fn begin(&self) -> sqlx::Result<PgTransaction<'static>> {
        let begin = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '1s'";
        self.pool.begin_with(begin).await
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().init();
    let result = match env::args().nth(1).as_deref() {
        None => serve().await,
        Some("demo") => demo::run().await,
        Some(_) => Err("usage: shop [demo]".into()),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("shop: {error}");
    ExitCode::FAILURE
}

async fn serve() -> Result<(), FatalError> {
    let read_setting = |name| env::var(name).map_err(|_| format!("set {name}, or run `shop demo`"));
    let report = report::job(
        read_setting("SHOP_REPORT_SCHEDULE")
            .as_deref()
            .unwrap_or("@daily"),
    )?;
    let address = read_setting("SHOP_ADDRESS")?;

    let prometheus = monitoring::install_recorder()?;
    let pool = postgres::connect(&read_setting("DATABASE_URL")?).await?;
    postgres::migrate(&pool).await?;
    sqlx::raw_sql(include_str!("../schema.sql"))
        .execute(&pool)
        .await?;
    let locks = Locks::connect(read_setting("HALLPASS_STORE")?).await?;
    let shop = Shop { locks, pool };

    let routes = Router::new()
        .route("/charges", post(charges::charge))
        .route("/stock", get(stock::list).post(stock::deliver))
        .route("/orders", post(orders::place))
        .route("/orders/{id}/{action}", post(orders::transition))
        .route("/metrics", get(async move || prometheus.render()))
        .route("/health", get(monitoring::health))
        .with_state(shop.clone());
    let listener = TcpListener::bind(&address).await;
    let listener = listener.map_err(|error| format!("cannot listen on {address}: {error}"))?;
    tracing::info!("serving http://{address}");
    tokio::select! {
        served = axum::serve(listener, routes) => Ok(served?),
        Err(error) = report.run_forever(&shop.locks, &shop.pool, |it| report::write(&shop, it)) => {
            Err(error.into())
        }
    }
}
