//! Transactions under a lock, fencing and idempotency keys on PostgreSQL, for any lock store.
//!
//! ```no_run
//! use hallpass::postgres::{self, Error};
//!
//! # async fn example(locks: hallpass::Locks) -> Result<(), Error> {
//! let pool = postgres::connect("postgres://shop@localhost/shop").await?;
//! postgres::migrate(&pool).await?;
//!
//! locks.lock("order:42").transaction(&pool, async |tx| {
//!     sqlx::query("UPDATE orders SET state = 'paid' WHERE id = 42").execute(&mut **tx).await?;
//!     Ok::<_, Error>(())
//! }).await?;
//! # Ok(())
//! # }
//! ```

// For compatibility with PgBouncer, each statement is either unnamed and inside a transaction, or
// plain text that contains only numbers, hex and validated namespaces. No setting outlives its
// transaction.

mod completion;
mod connect;
mod error;
mod fence;
mod idempotency;
pub mod job;
mod options;
mod overflow;
mod pool;
mod prune;
mod schema;
mod transaction;

pub use connect::connect;
pub use error::Error;
pub use fence::Fence;
pub use idempotency::{IdempotencyKey, IdempotentOutput};
pub use options::{Isolation, Options};
pub(crate) use pool::BlockedGuard;
pub use prune::{prune_fences, prune_idempotency_keys};
pub use schema::{MIGRATIONS, Migration, migrate};
pub use sqlx;
pub use transaction::Transaction;
