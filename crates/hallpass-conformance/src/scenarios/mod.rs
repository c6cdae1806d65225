//! The scenarios that every store must pass. `registry.rs` lists them.

pub(crate) mod blocking;
pub(crate) mod cancellation;
pub(crate) mod closing;
pub(crate) mod deadlocks;
pub(crate) mod exclusion;
pub(crate) mod inspection;
pub(crate) mod leases;
pub(crate) mod names;
pub(crate) mod nesting;
pub(crate) mod order;
pub(crate) mod permits;
pub(crate) mod processes;
pub(crate) mod revocation;
pub(crate) mod runtimes;
pub(crate) mod scoped;
pub(crate) mod several_names;
pub(crate) mod upgrades;
pub(crate) mod waiting;
