//! PostgreSQL, on real servers.

mod commits;
mod fence_matrix;
mod fencing;
mod frozen;
mod idempotency;
mod jobs;
mod pool;
mod setup;
mod support;
mod transactions;
mod upgrade;
